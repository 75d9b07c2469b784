"""Every setting. docs/config.md is generated from this file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

Count = Annotated[int, Field(ge=1, lt=2**31)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Temperature = Annotated[float, Field(ge=0.01)]
Text = Annotated[str, Field(min_length=1)]
Gpus = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Auto = Literal["auto"]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Run(Section):
    dir: Text
    """The run folder. By default `runs/` and the config file's name, under the current folder."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the order of prompts and every sample."""
    logged_samples: Annotated[int, Field(ge=0)] = 1024
    """The most episodes of a step that go into `samples.jsonl`."""


class Model(Section):
    name: Text
    """The policy's starting point, and the reference: a hub id or a folder."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """For every model of the run. `auto` is bfloat16 on CUDA and float32 on a CPU."""


class Data(Section):
    train: Text
    """A JSONL file of prompts."""
    eval: Text | None = None
    """A JSONL file of held-out prompts."""
    prompt_key: Text = "prompt"
    """The field with the prompt: text, or a list of chat messages."""
    label_key: Text = "label"
    """The field whose value goes to the scorers."""
    chat: bool | Auto = "auto"
    """Wrap text prompts in the model's chat template. `auto` does so if it has one."""
    system_prompt: Text | None = None
    """A system message for each conversation that has none."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    shuffle: bool = True
    """Take the rows in a new random order in each epoch."""


class Reward(Section):
    """The reward is their weighted sum. Each has a `model`, `function`, `rule` or `address`."""

    model: Text | None = None
    """A classifier or reward model: a hub id or a folder."""
    label: Text | None = None
    """The class of `model` whose probability is the score. Without it, the model's one output."""
    function: Text | None = None
    """`FILE.py:NAME` of a function `(prompt, response, label)`."""
    rule: Literal["exact"] | None = None
    """A built-in check against the row's label."""
    address: Text | None = None
    """`HOST:PORT` of your own `ScoringService`, on loopback."""
    token_env: Text | None = None
    """The environment variable whose value is sent to `address` as a bearer token."""
    name: Text | None = None
    """Its name in the metrics. By default the model's, function's or rule's, or `service`."""
    weight: float = 1.0
    """Multiplies its score."""
    timeout: Positive = 600.0
    """Seconds to wait for one call: a group, or up to 64 samples."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if [self.model, self.function, self.rule, self.address].count(None) != 3:
            raise ValueError("give exactly one of model, function, rule and address")
        if self.token_env and not self.address:
            raise ValueError("token_env is for an address")
        if self.label and not self.model:
            raise ValueError(
                "label names a class of a model; a row's label comes from data.label_key"
            )
        return self

    @property
    def title(self) -> str:
        source = Path(self.model).name if self.model else self.function or self.rule or "service"
        return self.name or str(source).rpartition(":")[2]


class Rollout(Section):
    prompts_per_step: Count = 8
    """Prompts in each step."""
    samples_per_prompt: Count = 8
    """Responses to each prompt: a group."""
    max_new_tokens: Count = 256
    """The most tokens in a response. A prompt that leaves less of the context gets what is left."""
    temperature: Temperature = 1.0
    """Divides the logits, in sampling and in the loss."""
    max_staleness: Literal[0] = 0
    """How many updates sampling may lag behind training."""
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` takes vLLM where it can run the model."""
    replicas: Count | Auto = "auto"
    """Replicas to start. `auto` is one per GPU of `gpus.rollout`, or one on a CPU."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, le=1)] | Auto = "auto"
    """A replica's share of its GPU. `auto` is 0.85 if it is alone there, otherwise 0.3."""


class Train(Section):
    steps: Count | None = None
    """Steps in the run. Give this or `epochs`; with neither, the run is one epoch."""
    epochs: Count | None = None
    """Passes over `data.train`."""
    learning_rate: Amount = 1e-6
    """AdamW's learning rate."""
    kl_coef: Amount
    """The weight of the KL divergence from the reference. At 0 no reference is loaded."""
    kl_in: Literal["loss", "reward"]
    """`loss` adds the k3 estimate to each token's loss; `reward` takes k1 from its reward."""
    average: Literal["sequence", "token"]
    """Whether each response or each token counts equally in the loss."""
    passes: Count = 1
    """Updates on each step's episodes."""
    clip: Amount = 0.2
    """How far a token's probability ratio may move from 1. It binds only after the first pass."""
    gamma: Fraction = 1.0
    """The discount per token, with a critic."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, with a critic."""
    value_clip: Amount = 0.2
    """How far the critic's values may move within a step."""
    critic_learning_rate: Amount | Auto = "auto"
    """`auto` is `learning_rate`."""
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
    max_logprob_gap: Positive = 0.5
    """The run stops if `logprob_gap/mean` passes this: the sampler is then another model."""
    micro_batch_tokens: Count | Auto = "auto"
    """The most tokens in one pass on one rank. `auto` is 16384 on CUDA and 2048 on a CPU."""
    activation_checkpointing: bool | Auto = "auto"
    """Recompute layers in the backward pass, to save memory. `auto` does so on CUDA."""
    ranks: Count | Auto = "auto"
    """Trainer processes to start. `auto` is one per GPU of `gpus.trainer`, or one on a CPU."""
    zero_stage: Literal[0, 1, 2, 3] | Auto = "auto"
    """`auto` is 0 for one float32 rank, otherwise 2. Under bfloat16, 0 is taken as 1."""
    checkpoint_every: Count = 50
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Eval(Section):
    """With `data.eval`, rewards are measured there before training and after the last step."""

    every: Count | None = None
    """Also evaluate after every so many steps."""
    samples_per_prompt: Count = 1
    """Responses to each held-out prompt."""
    temperature: Amount | Auto = "auto"
    """0 is greedy. `auto` is `rollout.temperature`."""

    @field_validator("temperature")
    @classmethod
    def _greedy_or_warm(cls, value: float | str) -> float | str:
        if isinstance(value, float) and 0 < value < 0.01:
            raise ValueError("it should be 0, or at least 0.01")
        return value


class Weights(Section):
    transport: Literal["auto", "collective", "shared"] = "auto"
    """`auto` shares memory with a replica on a trainer rank's device, and else broadcasts."""


class Services(Section):
    """`HOST:PORT` of services that are already running. Those left out are started by the run."""

    rollout: list[str] = []
    """Rollout replicas."""
    trainer: Text | None = None
    """The policy's trainer."""
    critic: Text | None = None
    """The critic's trainer."""
    reward: list[str] = []
    """Reward replicas."""
    reference: list[str] = []
    """Reward services that hold the reference model. By default those of `reward`."""


class GpuPlan(Section):
    """GPUs for the services that the run starts, numbered among the visible ones."""

    trainer: Gpus | None = None
    """One per rank."""
    critic: Gpus | None = None
    """One per rank. By default the trainer's."""
    rollout: Gpus | None = None
    """One per replica."""
    reward: Gpus | None = None
    """One per reward replica, each with the scorers and the reference."""


class Config(Section):
    algorithm: str = "grpo"
    """The training method. It sets the defaults of some `train` settings."""
    run: Run
    model: Model
    data: Data
    rewards: Annotated[list[Reward], Field(min_length=1)]
    rollout: Rollout = Rollout()
    train: Train
    eval: Eval = Eval()
    weights: Weights = Weights()
    services: Services = Services()
    gpus: GpuPlan = GpuPlan()

    @property
    def needs_frozen_models(self) -> bool:
        return self.train.kl_coef > 0 or any(reward.model for reward in self.rewards)
