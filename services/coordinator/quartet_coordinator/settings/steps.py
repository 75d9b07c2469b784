"""The settings for a step's sampling and its updates."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from quartet.sampling import MAX_STOP_STRINGS, MAX_TOP_K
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
    """The number of prompts in each step."""
    samples_per_prompt: Count = 8
    """The number of responses to each prompt. Together they form a group."""
    max_new_tokens: Count = 256
    """The token limit of a response. It is lower if the prompt leaves less room in the context."""
    temperature: Temperature = 1.0
    """The logits are divided by this, both in sampling and in the loss."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the most probable tokens that hold this share of the `top_k` tokens' mass."""
    top_k: Annotated[int, Field(ge=1, le=MAX_TOP_K)] | Auto = "auto"
    """Sample from this many most probable tokens. `auto` is all, or 512 if `top_p` is below 1."""
    stop: Annotated[list[Text], Field(max_length=MAX_STOP_STRINGS)] = []
    """A response ends with the token that completes one of these strings, at most 4."""
    filter: Literal["none", "equal", "range"] = "none"
    """Replace groups whose rewards are all `equal`, or whose mean is outside `filter_range`."""
    filter_range: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.0, 1.0]
    """With `filter = "range"`, a group is kept if its mean reward is strictly between these."""
    filter_by: Text | None = None
    """Filter by this metric of a scorer, such as `grader/correct`, instead of by the reward."""
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """How many steps sampling may run ahead of training. Above 0, the two overlap."""
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """The inference engine. `auto` is vLLM wherever it can run the model."""
    replicas: Count | Auto = "auto"
    """Replicas to start. `auto` is as many as their GPUs hold, or one on a CPU."""
    tensor_parallel: Count | Auto = "auto"
    """For vLLM, the GPUs that split each layer. `auto` is the fewest that hold the model."""
    pipeline_parallel: Count = 1
    """For vLLM, the number of pipeline stages, each with `tensor_parallel` GPUs."""
    speculate: Text | None = None
    """For vLLM's speculative decoding: `ngram`, or a draft model with the policy's tokenizer."""
    speculative_tokens: Annotated[int, Field(ge=1, le=32)] = 4
    """The number of tokens that speculative decoding drafts at a time."""
    engine_args: dict[str, Any] = {}
    """Further arguments for vLLM, from [a fixed list](large-models.md#rollout)."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    """A replica's share of its GPU. `auto` is up to 0.85, or 0.3 beside a trainer that is awake."""

    @property
    def kept_tokens(self) -> int:
        """Returns the effective top-k, or 0 if sampling uses the whole vocabulary."""
        return (512 if self.top_p < 1 else 0) if self.top_k == "auto" else self.top_k


class BatchKeys(Section, title="Steps and batches"):
    steps: Count | None = None
    """The number of steps. Give this or `epochs`; with neither, the run is one epoch."""
    epochs: Count | None = None
    """The number of passes over `data.train`."""
    batch_size: Count = 16
    """Examples in each update, for methods that train on a data set or on selected responses."""
    passes: Count = 1
    """The number of passes over each step's episodes, also known as PPO epochs."""
    mini_batches: Count = 1
    """The number of updates in each pass, each on an equal share of the episodes."""


class ObjectiveKeys(Section, title="Supervised and preference losses"):
    beta: Positive = 0.1
    """For DPO, IPO and KTO, the KL constraint's strength; for ORPO, the odds ratio's weight."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """For DPO, the share of preference labels that are assumed to be wrong."""
    nll_coef: Amount = 0.0
    """For preference pairs, the weight of the chosen response's negative log-likelihood."""
    per_token: bool = False
    """For DPO and IPO, divide each response's log-ratio by its length."""
    margin: Amount = 0.0
    """For a reward model, the score gap to learn for pairs that have no margin field."""
    desirable_weight: Amount = 1.0
    """For KTO, the weight of a desirable response."""
    undesirable_weight: Amount = 1.0
    """For KTO, the weight of an undesirable response."""
    distill_coef: Annotated[float, Field(gt=0, le=1)] = 0.4
    """For `distill`, the weight of the teacher's term. The data's term gets 1 minus this."""
    distill_top_k: Annotated[int, Field(ge=1, le=1024)] = 64
    """How many of the teacher's most probable tokens are matched. The rest count as one class."""


class LossKeys(Section, title="Policy loss"):
    average: Literal["sequence", "token", "constant", "sum"] = "token"
    """Divide a response's loss by its length, the mean length, `max_new_tokens`, or nothing."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether the probability ratio is per token, or the geometric mean over the response."""
    clip: Amount = 0.2
    """How far the probability ratio may fall below 1. It has no effect on a step's first update."""
    clip_high: Amount | Auto = "auto"
    """How far the probability ratio may rise above 1. `auto` is `clip`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """For a token with a negative advantage, the probability ratio is capped at this."""
    entropy_coef: Amount = 0.0
    """The weight of the entropy bonus."""
    loss: Text | None = None
    """`FILE.py:NAME` of your own function in place of the clipped objective."""
    router_coef: Amount = 0.0
    """For a mixture of experts, the weight of the load-balancing loss."""


class AdvantageKeys(Section, title="Advantages and the critic"):
    estimator: Text | None = None
    """`FILE.py:NAME` of your own function that computes advantages from a step's episodes."""
    whiten_advantages: bool | Literal["centre"] = False
    """`true` standardises advantages over the step's tokens; `"centre"` only subtracts the mean."""
    gamma: Fraction = 1.0
    """The discount per token, for `ppo` and `reinforce++`."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, with a critic."""
    critic_warmup: Annotated[int, Field(ge=0)] = 0
    """The number of steps at the start in which only the critic is trained."""
    value_clip: Amount = 0.2
    """How far the critic's values may move within a step."""
    critic_learning_rate: Amount | Auto = "auto"
    """The critic's peak learning rate. `auto` is `learning_rate`."""


class KlKeys(Section, title="KL penalty"):
    kl_coef: Amount = 0.0
    """The weight of the KL divergence from the reference. At 0 no reference is loaded."""
    kl_in: Literal["loss", "reward", "score"] = "loss"
    """Whether the penalty goes into each token's `loss` or `reward`, or the response's `score`."""
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = "auto"
    """The per-token estimator of the KL divergence. `auto` is k3 in the loss, and otherwise k1."""
    kl_target: Positive | None = None
    """Adapt `kl_coef` so as to bring the `kl` metric to this."""
    kl_horizon: Count = 10000
    """With `kl_target`, the adaptation's horizon in episodes. A longer one adapts more slowly."""


class CorrectionKeys(Section, title="Off-policy correction"):
    correction: Literal["truncate", "mask-tokens", "mask-sequences", "none"] = "truncate"
    """How the [importance weight](async.md#correction) for the sampler's mismatch is bounded."""
    correction_low: Fraction | Auto = "auto"
    """The importance weight's lower bound. `auto` is 0 when truncating, and 0.5 when masking."""
    correction_high: Annotated[float, Field(ge=1)] = 5.0
    """The importance weight's upper bound."""
    max_logprob_gap: Positive = 0.5
    """The run saves and stops if `logprob_gap/mean` exceeds this x (1 + the step's staleness)."""


class OptimizerKeys(Section, title="Learning rate and optimizer"):
    learning_rate: Amount = 1e-6
    """The peak learning rate."""
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    """The number of steps over which the learning rate rises linearly to its peak."""
    warmup_share: Fraction = 0.0
    """The warmup as a share of the run's steps. The longer of this and `warmup_steps` applies."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays from the end of the warmup to the last step."""
    final_rate_share: Fraction = 0.1
    """The learning rate at the last step of a decaying schedule, as a share of the peak."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """With `muon`, Muon updates the layers' matrices at AdamW's scale, and AdamW all else."""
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
    """The gradient is clipped to this norm. 0 turns clipping off."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the policy with this decay per update, and save it as `model/`."""


class MemoryKeys(Section, title="Memory and parallelism"):
    micro_batch_tokens: Count | Auto = "auto"
    """The most tokens in a micro-batch on one rank. `auto` is 2048 on a CPU, else up to 16384."""
    activation_checkpointing: bool | Auto = "auto"
    """Recompute layers in the backward pass, to save memory. `auto` does so on CUDA, for the
    layers whose activations do not fit."""
    ranks: Count | Auto = "auto"
    """Trainer processes to start. `auto` is one per GPU of `gpus.trainer`, or one on a CPU."""
    zero_stage: Literal[0, 1, 2, 3] | Auto = "auto"
    """The ZeRO stage. `auto` is 0 for one float32 rank, otherwise 2, or 3 if that does not fit."""
    offload: Literal["auto", "none", "optimizer", "all"] = "auto"
    """What is offloaded to host memory; `all` needs ZeRO-3. `auto` offloads as little as it can."""
    tensor_parallel: Count = 1
    """The number of ranks that split each layer's matrices."""
    sequence_parallel: Count = 1
    """The number of ranks, or of tensor-parallel groups, that split each micro-batch's tokens."""


class CheckpointKeys(Section, title="Checkpoints"):
    checkpoint_every: Count = 50
    """Steps between checkpoints. The last step always has one."""
    checkpoint_minutes: Positive = 15.0
    """Also save after any step that ends this many minutes after the last checkpoint."""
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
    @property
    def model_parallel_size(self) -> int:
        return self.tensor_parallel * self.sequence_parallel

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self
