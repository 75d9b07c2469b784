"""The settings for a step's sampling and its updates."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from quartet_coordinator.settings.section import (
    Amount,
    Auto,
    Count,
    Decay,
    Fraction,
    Positive,
    Section,
    Temperature,
    Text,
)


class RolloutConfig(Section):
    prompts_per_step: Count = 8
    """Prompts in each step."""
    samples_per_prompt: Count = 8
    """Responses to each prompt: a group."""
    max_new_tokens: Count = 256
    """The most tokens in a response. A prompt that leaves less of the context gets what is left."""
    temperature: Temperature = 1.0
    """Divides the logits, in sampling and in the loss."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest of the `top_k` tokens that hold this share of their mass."""
    top_k: Annotated[int, Field(ge=1, le=4096)] | Auto = "auto"
    """Sample from so many of the likeliest tokens. `auto` is all, or 512 with a `top_p`."""
    stop: Annotated[list[Text], Field(max_length=4)] = []
    """A response ends with the token that completes one of these strings, at most 4."""
    filter: Literal["none", "equal", "range"] = "none"
    """Replace groups whose rewards are all `equal`, or whose mean is outside `filter_range`."""
    filter_range: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    """A group is kept if its mean reward lies strictly between these."""
    filter_by: Text | None = None
    """Filter by this figure of a scorer's, such as `grader/correct`, and not by the reward."""
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """How many steps sampling may run ahead of training. Above 0, the two overlap."""
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` takes vLLM where it can run the model."""
    replicas: Count | Auto = "auto"
    """Replicas to start. `auto` is as many as their GPUs hold, or one on a CPU."""
    tensor_parallel: Count | Auto = "auto"
    """For vLLM, the GPUs that divide each layer. `auto` is the fewest that hold the model."""
    pipeline_parallel: Count = 1
    """For vLLM, how many such sets of GPUs divide the layers."""
    speculate: Text | None = None
    """For vLLM, what guesses tokens ahead: `ngram`, or a small model with the same tokenizer."""
    speculative_tokens: Annotated[int, Field(ge=1, le=32)] = 4
    """How many it guesses at a time."""
    engine_args: dict[str, Any] = {}
    """Further arguments for vLLM, from [a fixed list](large-models.md#rollout)."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    """A replica's share of its GPU. `auto` is up to 0.85, or 0.3 beside a waking trainer."""

    @property
    def kept_tokens(self) -> int:
        """The most tokens that a draw is made from, or 0 if none is left out."""
        return (512 if self.top_p < 1 else 0) if self.top_k == "auto" else self.top_k


class BatchKeys(Section, title="Steps and batches"):
    steps: Count | None = None
    """Steps in the run. Give this or `epochs`; with neither, the run is one epoch."""
    epochs: Count | None = None
    """Passes over `data.train`."""
    batch_size: Count = 16
    """Examples in each update, for the methods that learn from a data set or pick responses."""
    passes: Count = 1
    """Passes over each step's episodes."""
    mini_batches: Count = 1
    """Updates in each pass, on equal shares of the episodes."""


class ObjectiveKeys(Section, title="Supervised and preference losses"):
    beta: Positive = 0.1
    """For DPO, IPO and KTO, how close to the reference to stay; for ORPO, the odds' weight."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For DPO, the share of preferences that are taken to be wrong."""
    nll_coef: Amount = 0.0
    """For pairs, the weight of the chosen response's negative log-likelihood."""
    per_token: bool = False
    """For DPO and IPO, divide each response's log-ratio by its length."""
    margin: Amount = 0.0
    """For a reward model, the gap to learn in pairs that have no margin of their own."""
    desirable_weight: Amount = 1.0
    """For KTO, the weight of a desirable response."""
    undesirable_weight: Amount = 1.0
    """And of an undesirable one."""
    distill_coef: Annotated[float, Field(gt=0, le=1)] = 0.4
    """For `distill`, the teacher's share of the loss. The rest is the data's."""
    distill_top_k: Annotated[int, Field(ge=1, le=1024)] = 64
    """How many of the teacher's likeliest tokens are matched one by one."""


class LossKeys(Section, title="Policy loss"):
    average: Literal["sequence", "token", "constant", "sum"] = "token"
    """Divide a response's loss by its length, the mean length, `max_new_tokens`, or nothing."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether each token has its own probability ratio, or its response's geometric mean."""
    clip: Amount = 0.2
    """How far the ratio may fall below 1. It binds only after a step's first update."""
    clip_high: Amount | Auto = "auto"
    """How far it may rise above 1. `auto` is `clip`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """The largest ratio that counts against a negative advantage."""
    entropy_coef: Amount = 0.0
    """The weight of the entropy bonus."""
    loss: Text | None = None
    """`FILE.py:NAME` of your own function in place of the clipped objective."""
    router_coef: Amount = 0.0
    """For a mixture of experts, the weight of the load-balancing loss."""


class AdvantageKeys(Section, title="Advantages and the critic"):
    estimator: Text | None = None
    """`FILE.py:NAME` of your own function from a step's episodes to advantages."""
    whiten_advantages: bool | Literal["centre"] = False
    """Standardise advantages over the step's tokens, or only take away their mean."""
    gamma: Fraction = 1.0
    """The discount per token, for `ppo` and `reinforce++`."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, with a critic."""
    critic_warmup: Annotated[int, Field(ge=0)] = 0
    """Steps at the start in which only the critic learns."""
    value_clip: Amount = 0.2
    """How far the critic's values may move within a step."""
    critic_learning_rate: Amount | Auto = "auto"
    """`auto` is `learning_rate`."""


class KlKeys(Section, title="KL penalty"):
    kl_coef: Amount = 0.0
    """The weight of the KL divergence from the reference. At 0 no reference is loaded."""
    kl_in: Literal["loss", "reward", "score"] = "loss"
    """Add it to each token's `loss`, or take it from each token's `reward` or the whole `score`."""
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = "auto"
    """`auto` is k3 in the loss, and otherwise k1."""
    kl_target: Positive | None = None
    """Adapt `kl_coef` so as to bring the `kl` metric to this."""
    kl_horizon: Count = 10000
    """The number of episodes over which that adaptation acts."""


class CorrectionKeys(Section, title="Off-policy correction"):
    correction: Literal["truncate", "mask-tokens", "mask-sequences", "none"] = "truncate"
    """How the weight for a sampler that differs from the trainer is bounded."""
    correction_low: Fraction | Auto = "auto"
    """That weight's lower bound. `auto` is 0 when truncating, and 0.5 when masking."""
    correction_high: Annotated[float, Field(ge=1)] = 5.0
    """Its upper bound."""
    max_logprob_gap: Positive = 0.5
    """The run saves and stops if `logprob_gap/mean` passes this, times 1 + the step's staleness."""


class OptimizerKeys(Section, title="Learning rate and optimizer"):
    learning_rate: Amount = 1e-6
    """The highest learning rate."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """Steps over which the rate rises linearly."""
    warmup_share: Fraction = 0.0
    """Or that share of the run's steps, if it is more."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate then falls, up to the run's last step."""
    final_rate_share: Fraction = 0.1
    """The share of the rate that a falling schedule ends at."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon updates the layers' matrices at AdamW's scale, and leaves the rest to AdamW."""
    muon_momentum: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """Decay of Muon's momentum."""
    adam_beta1: Decay = 0.9
    """Decay of Adam's first moment."""
    adam_beta2: Decay = 0.999
    """Decay of Adam's second moment."""
    adam_epsilon: Positive = 1e-8
    """Added to Adam's denominator."""
    weight_decay: Amount = 0.0
    """Decoupled weight decay."""
    max_grad_norm: Amount = 1.0
    """The gradient is scaled down to this norm. 0 leaves it alone."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the policy with this decay per update, and save it as `model/`."""


class MemoryKeys(Section, title="Memory and parallelism"):
    micro_batch_tokens: Count | Auto = "auto"
    """The most tokens in one pass on one rank. `auto` is 2048 on a CPU, and up to 16384."""
    activation_checkpointing: bool | Auto = "auto"
    """Recompute layers in the backward pass, to save memory. `auto` does so on CUDA, for the
    layers whose activations do not fit."""
    ranks: Count | Auto = "auto"
    """Trainer processes to start. `auto` is one per GPU of `gpus.trainer`, or one on a CPU."""
    zero_stage: Literal[0, 1, 2, 3] | Auto = "auto"
    """`auto` is 0 for one float32 rank, otherwise 2, or 3 if that does not fit."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What stays in host memory; `all` needs ZeRO-3. `auto` is the least with which it fits."""
    tensor_parallel: Count = 1
    """Ranks that divide each layer's matrices."""
    sequence_parallel: Count = 1
    """Ranks, or such sets of them, that divide each micro-batch's tokens."""


class CheckpointKeys(Section, title="Checkpoints"):
    checkpoint_every: Count = 50
    """Steps between checkpoints. The last step always has one."""
    checkpoint_minutes: Positive = 15.0
    """A step that ends so long after the last checkpoint gets one too."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep."""


# pydantic takes the fields of the last base first. Each base is a subheading in docs/config.md.
class TrainConfig(
    CheckpointKeys,
    MemoryKeys,
    OptimizerKeys,
    CorrectionKeys,
    KlKeys,
    AdvantageKeys,
    LossKeys,
    ObjectiveKeys,
    BatchKeys,
    title="TrainConfig",
):
    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self
