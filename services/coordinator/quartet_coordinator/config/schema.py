"""Every setting. docs/config.md is generated from this file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from quartet_coordinator.config.agents import Environment, Frozen
from quartet_coordinator.config.deployment import GpuPlan, Layout, Ray, Services, Weights
from quartet_coordinator.config.section import (
    Amount,
    Auto,
    Count,
    Decay,
    Fraction,
    Positive,
    Section,
    Temperature,
    TemperatureOrGreedy,
    Text,
)
from quartet_coordinator.config.watching import Alerts, Suite


class Run(Section):
    dir: Text
    """The run folder. By default `runs/` and the config file's name, under the current folder."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Decides the order of prompts and every sample."""
    logged_samples: Annotated[int, Field(ge=0)] = 1024
    """The most episodes of a step that go into `samples.jsonl`."""
    priority: Annotated[int, Field(ge=1, le=100)] = 10
    """Its weight at a shared reward service, and its rank in a queue for other services."""
    log_to: list[Literal["tensorboard", "wandb"]] = []
    """Where else the metrics go. Each needs the extra of its name."""


class Model(Section):
    name: Text
    """The starting point: a folder, or a hub id, which may end in `@REVISION`."""
    reference: Text | None = None
    """What the policy is kept close to, if not its starting point. It needs the same tokenizer."""
    critic: Text | None = None
    """The critic's starting point, such as a reward model with the policy's tokenizer."""
    teacher: Text | None = None
    """The model to imitate, for `distill` and `on-policy-distill`. It needs the same tokenizer."""
    raw_scores: bool = False
    """Take reward models' outputs, and a critic's, without the offset and scale that they store."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """For every model of the run. `auto` is bfloat16 on CUDA and float32 on a CPU."""
    lora_rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """Train a LoRA adapter of this rank, and leave the model's own weights alone."""
    lora_alpha: Positive = 16.0
    """The adapter's output is multiplied by this, over its rank."""
    lora_targets: list[Text] = []
    """The linear layers to adapt, such as `q_proj`. By default all but experts and routers."""
    four_bit: bool = False
    """Keep the frozen weights in 4 bits (QLoRA). It needs `lora_rank`."""
    freeze_vision: bool = False
    """With `data.images_key`, leave the vision tower and its projector alone, as LoRA does."""
    save: Literal["merged", "adapter"] = "merged"
    """With `lora_rank`, what `model/` holds."""


class Source(Section):
    """Further data sets. Each takes what it leaves out from `[data]`, but files and weight."""

    train: Text | None = None
    """A file, a folder or a hub data set."""
    eval: Text | None = None
    """Held-out data, likewise."""
    reference: Text | None = None
    """Prompts and answers on which a new reward model's score is to average 0."""
    subset: Text | None = None
    """The configuration of a hub data set."""
    subfolder: Text | None = None
    """Or the folder within it."""
    split: Text = "train"
    """The part of a folder or a hub data set to train on."""
    eval_split: Text = "auto"
    """The part to hold out. `auto` is `validation` or `test`, if there are parts."""
    rows: Count | None = None
    """Read only so many rows of `train`."""
    eval_rows: Count | None = None
    """Read only so many rows of `eval` and of `reference`."""
    weight: Positive | None = None
    """Its share of a blend, relative to the others'. Without weights, each row counts once."""
    environment: Text | None = None
    """`FILE.py:NAME` of the environment for these rows, in place of `environment.function`."""
    prompt_key: str = "prompt"
    """The field with the prompt: text, or chat messages. `a.b` and `a.0` reach into a field.
    Empty if pairs or steps hold their prompt themselves.
    """
    prompt_template: Text | None = None
    """Builds the prompt from fields, as in `"{title}: {info.post}"`."""
    shorten: Text | None = None
    """A field of that template that loses lines from its end, to fit `max_prompt_tokens`."""
    images_key: Text | None = None
    """The field with the prompt's [images](images.md), for a vision-language model."""
    response_key: Text = "response"
    """The field with the response to learn or to score."""
    messages_key: Text = "messages"
    """Without a response, the field with a whole conversation."""
    text_key: Text = "text"
    """Without either, the field with plain text to learn."""
    label_key: Text = "label"
    """The field whose value goes to the scorers. For `kto`, whether the response is desirable."""
    chosen_key: Text = "chosen"
    """The field with the better response, or with a whole transcript."""
    rejected_key: Text = "rejected"
    """The field with the worse one."""
    choice_key: Text | None = None
    """A field that says which of those two is better, if that varies."""
    choices: Annotated[list[int | str], Field(min_length=2, max_length=2)] = [0, 1]
    """Its values for the first and for the second. A row with another is a tie, and is left out."""
    margin_key: str = "margin"
    """If a pair has this field, a reward model learns to separate the two by so much."""
    head: Text = "reward"
    """The reward model's head that these pairs train."""
    head_key: Text | None = None
    """A field that names the head for each pair."""
    steps_key: Text = "steps"
    """The field with a solution's steps, as a list."""
    step_mark: Text | None = None
    """If they are one text, what ends each."""
    step_verdicts: Annotated[list[Text], Field(min_length=2, max_length=2)] = ["+", "-"]
    """The labels of a good and of a bad step, if those are text."""
    step_labels_key: Text = "labels"
    """The field that says of each step whether it is good, or how likely that is."""
    first_error_key: Text | None = None
    """In its place, a field with the first bad step's number, or null if there is none."""
    first_step: Literal[0, 1] = 0
    """The number of the first step in that field."""
    score_key: Text = "score"
    """For `conditional-sft` without `[[rewards]]`, the field with the response's score."""

    def is_set(self, setting: str) -> bool:
        return bool(getattr(self, setting) != Source.model_fields[setting].default)


class Data(Source):
    """[Data](data.md) describes the formats, and what each method reads."""

    blend: list[Source] = []
    blend_rows: Count | None = None
    """Train on only so many of the blend's rows."""
    held_out: Count | Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this number or share of the training rows. No prompt is on both sides."""
    chat: bool | Auto = "auto"
    """Wrap text in the model's chat template. `auto` does so if it has one."""
    chat_template: Text | None = None
    """In place of the model's: a `.jinja` file, or `plain`. It is saved with the result."""
    opening_tokens: bool = True
    """Open plain text with the special tokens that the tokenizer puts there, such as BOS."""
    system_prompt: Text | None = None
    """A system message for each conversation that has none."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking`."""
    response_prefix: str = ""
    """Put before each response that does not start with it, such as a space."""
    step_separator: Text = "\n"
    """Ends each step for a process reward model, which later splits responses at it."""
    condition: Text = " <rm_score>: {score:.2f} "
    """What `conditional-sft` adds to each prompt."""
    train_on: Literal["auto", "last", "assistant", "all"] = "auto"
    """The tokens with a loss. `auto` is the response, or all assistant turns of a conversation."""
    max_prompt_tokens: Count | None = None
    """A row whose prompt is longer is shortened, or else treated as `overlong` says."""
    max_image_pixels: Count | None = None
    """A larger image is scaled down to so many, before the model's processor gets it."""
    max_length: Annotated[int, Field(ge=2)] | Auto = "auto"
    """The most tokens in a prompt and its response. `auto` is the model's context."""
    overlong: Literal["drop", "cut"] = "drop"
    """Whether a longer example is left out or loses its end, and a prompt to sample from its
    start. Either is counted.
    """
    shuffle: bool = True
    """Take the rows in a new random order in each epoch."""

    @property
    def sources(self) -> list[Source]:
        return [self, *self.blend]

    @property
    def has_images(self) -> bool:
        return any(source.images_key for source in self.sources)

    @property
    def holds_out(self) -> bool:
        return bool(self.held_out or any(source.eval for source in self.sources))


class Reward(Section):
    """The reward is their weighted sum.

    Each is a `model`, `function`, `rule`, `judge`, `address` or `url`.
    """

    model: Text | None = None
    """A classifier or reward model: a hub id or a folder."""
    label: Text | None = None
    """The class or head of `model` that is the score. Without it, the model's one output."""
    function: Text | None = None
    """`FILE.py:NAME` of a function `(prompt, response, label)`."""
    rule: Literal["exact", "math", "rouge", "ifeval"] | None = None
    """A built-in check against the row's label."""
    judge: Text | None = None
    """The name of a `[[frozen]]` model, which grades each response by the `rubric`."""
    rubric: Text | None = None
    """What the judge is to look for."""
    scale: Annotated[list[int], Field(min_length=2, max_length=2)] = [1, 10]
    """The judge's lowest and highest grade, which become scores of 0 and 1."""
    address: Text | None = None
    """`HOST:PORT` of your own gRPC `ScoringService`."""
    url: Text | None = None
    """Your own HTTP service, which speaks OpenRLHF's reward protocol."""
    token_env: Text | None = None
    """The environment variable whose value is sent to that service as a bearer token."""
    ca_file: Text | None = None
    """The authority that signed that service's certificate. By default, the system's."""
    certs: Text | None = None
    """If `address` is a `quartet serve reward`, its QUARTET_CERTS: TLS and a token."""
    plaintext: bool = False
    """Call that service without TLS, although it is not on loopback."""
    name: Text | None = None
    """Its name in the metrics. By default its model's, function's, rule's or judge's."""
    weight: float = 1.0
    """Multiplies its score."""
    timeout: Positive = 600.0
    """Seconds to wait for one call: a group, or up to 64 samples."""
    on_failure: Literal["auto", "stop", "drop"] = "auto"
    """What becomes of an episode that cannot be scored. `auto` drops for `math` and judges."""

    @property
    def is_custom(self) -> bool:
        return bool(self.address or self.url)

    @property
    def drops(self) -> bool:
        by_text = self.rule == "math" or bool(self.judge)
        return self.on_failure == "drop" or (self.on_failure == "auto" and by_text)

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [self.model, self.function, self.rule, self.judge, self.address, self.url]
        if sum(map(bool, kinds)) != 1:
            raise ValueError("give exactly one of model, function, rule, judge, address and url")
        if bool(self.judge) != bool(self.rubric):
            raise ValueError("a judge and a rubric need each other")
        if not 0 <= self.scale[0] < self.scale[1]:
            raise ValueError("scale must go from low to high, and not below 0")
        if not self.is_custom and (self.token_env or self.ca_file or self.plaintext):
            raise ValueError("token_env, ca_file and plaintext are for an address or a url")
        if self.certs and not self.address:
            raise ValueError("certs is for an address")
        if sum(map(bool, (self.ca_file, self.certs, self.plaintext))) > 1:
            raise ValueError("give only one of ca_file, certs and plaintext")
        if self.label and not self.model:
            raise ValueError(
                "label names a class of a model; a row's label comes from data.label_key"
            )
        return self

    @property
    def title(self) -> str:
        source = Path(self.model).name if self.model else self.function or self.rule or self.judge
        return self.name or (source or "service").rpartition(":")[2]


class Rollout(Section):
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


class Shaping(Section):
    """Changes to an episode's reward before advantages are taken, in this order."""

    overlong_share: Fraction = 0.0
    """Over this last share of `max_new_tokens`, a penalty grows from 0 to `overlong_penalty`."""
    overlong_penalty: Amount = 1.0
    """What is taken from the reward of a response of full length."""
    unfinished_scale: Fraction = 1.0
    """Multiplies the reward of a response that reached the limit without stopping."""
    unfinished_reward: float | None = None
    """Replaces the reward of such a response."""
    normalize: bool = False
    """Standardise by the mean and deviation of all the run's rewards so far."""
    whiten: bool = False
    """Scale the step's rewards to a deviation of 1, keeping their mean."""
    clip: Positive | None = None
    """Hold the reward within plus and minus this."""
    advantage_clip: Positive | None = None
    """Hold the reward within plus and minus this after any group baseline."""


class Train(Section):
    steps: Count | None = None
    """Steps in the run. Give this or `epochs`; with neither, the run is one epoch."""
    epochs: Count | None = None
    """Passes over `data.train`."""
    batch_size: Count = 16
    """Examples in each update, for the methods that learn from a data set or pick responses."""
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
    average: Literal["sequence", "token", "constant", "sum"] = "token"
    """Divide a response's loss by its length, the mean length, `max_new_tokens`, or nothing."""
    passes: Count = 1
    """Passes over each step's episodes."""
    mini_batches: Count = 1
    """Updates in each pass, on equal shares of the episodes."""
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
    correction: Literal["truncate", "mask-tokens", "mask-sequences", "none"] = "truncate"
    """How the weight for a sampler that differs from the trainer is bounded."""
    correction_low: Fraction | Auto = "auto"
    """That weight's lower bound. `auto` is 0 when truncating, and 0.5 when masking."""
    correction_high: Annotated[float, Field(ge=1)] = 5.0
    """Its upper bound."""
    estimator: Text | None = None
    """`FILE.py:NAME` of your own function from a step's episodes to advantages."""
    loss: Text | None = None
    """`FILE.py:NAME` of your own function in place of the clipped objective."""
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
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon updates the layers' matrices at AdamW's scale, and leaves the rest to AdamW."""
    muon_momentum: Annotated[float, Field(gt=0, lt=1)] = 0.95
    """Decay of Muon's momentum."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the policy with this decay per update, and save it as `model/`."""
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
    """The run stops if `logprob_gap/mean` passes this, times 1 + the step's staleness."""
    micro_batch_tokens: Count | Auto = "auto"
    """The most tokens in one pass on one rank. `auto` is 2048 on a CPU, and up to 16384."""
    activation_checkpointing: bool | Auto = "auto"
    """Recompute layers in the backward pass, to save memory. `auto` does so on CUDA."""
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
    router_coef: Amount = 0.0
    """For a mixture of experts, the weight of the load-balancing loss."""
    checkpoint_every: Count = 50
    """Steps between checkpoints. The last step always has one."""
    checkpoint_minutes: Positive = 15.0
    """A step that ends so long after the last checkpoint gets one too."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints to keep."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Eval(Section):
    """Held-out data and suites are measured before training and after the last step."""

    rewards: list[Reward] = []
    suites: list[Suite] = []
    best: Text = "auto"
    """The figure by which the best checkpoint is kept, as its key after `eval/`; or `none`.
    `auto` is the first there is of a suite's, a watched scorer's, `reward` and `loss`.
    """
    every: Count | None = None
    """Also evaluate after every so many steps."""
    samples_per_prompt: Count = 1
    """Responses to each held-out prompt."""
    temperature: TemperatureOrGreedy | Auto = "auto"
    """0 is greedy. `auto` is `rollout.temperature`."""


class Config(Section):
    algorithm: str = "grpo"
    """The training method. It sets the defaults of some other settings."""
    run: Run
    model: Model
    data: Data
    rewards: list[Reward] = []
    environment: Environment = Environment()
    frozen: list[Frozen] = []
    shaping: Shaping = Shaping()
    rollout: Rollout = Rollout()
    train: Train = Train()
    eval: Eval = Eval()
    alerts: Alerts = Alerts()
    weights: Weights = Weights()
    services: Services = Services()
    placement: Layout = Layout()
    gpus: GpuPlan = GpuPlan()
    ray: Ray = Ray()

    _job: str = PrivateAttr("train")

    @property
    def job(self) -> str:
        """The command that these settings are for."""
        return self._job

    def for_job(self, job: str) -> Self:
        other = self.model_copy()
        other._job = job
        return other

    @property
    def scorers(self) -> list[Reward]:
        """Those that are trained on, and those that are only watched."""
        return [*self.rewards, *self.eval.rewards]

    def environment_of(self, source: Source) -> str:
        """Empty for one scored turn."""
        return source.environment or self.environment.function or ""

    @property
    def environments(self) -> list[str]:
        """Those of all the data, or none if that is only ever one scored turn."""
        used = (source for source in self.data.sources if source.train or source.eval)
        references = list(dict.fromkeys(map(self.environment_of, used)))
        return references if any(references) else []

    @property
    def guests(self) -> list[Frozen]:
        """The frozen models that rollout replicas hold."""
        return [model for model in self.frozen if not model.url]
