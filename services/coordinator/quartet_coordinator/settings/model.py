"""The settings for the model that is trained, and for its adapter."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from quartet_coordinator.settings.section import Auto, Decay, Positive, Section, Text


def _distinct_tokens(tokens: list[str]) -> list[str]:
    if len(set(tokens)) < len(tokens) or any(token != token.strip() for token in tokens):
        raise ValueError("each token should come once, with no space around it")
    return tokens


@dataclass(frozen=True)
class TokenPlan:
    """Holds the token ids that `model.special_tokens` and `model.lora_tokens` resolve to."""

    new: list[int] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)  # those whose rows an adapter trains
    unchecked: str = ""  # why the model could not be searched for untrained tokens


class ModelConfig(Section):
    name: Text
    """The model to start from: a folder, or a hub id, which may end in `@REVISION`. It may be
    [a LoRA adapter](lora.md#going-on-from-an-adapter), which is then trained further.
    """
    reference: Text | None = None
    """The reference model, if it is not the starting model. It needs the policy's tokenizer."""
    critic: Text | None = None
    """The critic's starting point, such as a reward model with the policy's tokenizer."""
    teacher: Text | None = None
    """The model to imitate, for `distill` and `on-policy-distill`. It needs the same tokenizer."""
    trust_remote_code: bool = False
    """Run [the Python code](models.md#models-with-their-own-code) that comes with any of the
    config's models and tokenizers.
    """
    raw_scores: bool = False
    """Use reward models' and the critic's outputs without the offset and scale stored with them."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of all the run's models. `auto` is bfloat16 on a GPU and float32 on a CPU.
    [GPUs without bfloat16](large-models.md#precision) get float16 or float32.
    """
    special_tokens: Annotated[list[Text], AfterValidator(_distinct_tokens)] = []
    """[Tokens to add](tokens.md) to the tokenizer and the model, such as a chat template's."""
    lora_rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """Train a LoRA adapter of this rank, and keep the model's weights frozen."""
    lora_alpha: Positive = 16.0
    """The adapter's output is scaled by `lora_alpha` / `lora_rank`."""
    lora_targets: list[Text] = []
    """[What to adapt](lora.md#what-is-trained), by the ends of its names: layers such as `q_proj`,
    `embed_tokens` or `lm_head`, and `experts`. The default is `all-linear`, which is the blocks'
    linear layers without experts and routers.
    """
    lora_whole_modules: list[Text] = []
    """Modules that are trained whole and saved with the adapter, such as `lm_head` or `norm`."""
    lora_rslora: bool = False
    """Scale by `lora_alpha` / sqrt(`lora_rank`), as rank-stabilized LoRA does."""
    lora_dropout: Decay = 0.0
    """Dropout on the adapter's inputs in training passes, for methods that sample nothing."""
    lora_tokens: list[Text] | Auto = "auto"
    """Tokens whose embedding and output rows the adapter trains too, besides any that are added.
    `auto` is the chat and stop tokens that [the model never learned](tokens.md).
    """
    four_bit: bool = False
    """Keep the frozen weights in 4 bits (QLoRA). It needs an adapter."""
    freeze_vision: bool = False
    """With `data.images_key`, do not train the vision tower and its projector. LoRA never does."""
    save: Literal["merged", "adapter"] = "merged"
    """Under LoRA, whether `model/` holds the merged model or only the adapter."""

    @property
    def new_adapter(self) -> tuple[int, float]:
        """Returns the rank, which is 0 without LoRA, and the alpha of a model's new adapter.

        If the policy is a saved adapter, a critic's new one is like it.
        """
        # Importing transformers takes longer than most commands' other checks.
        from quartet.pretrained import adapter_of

        if not self.lora_rank and (saved := adapter_of(self.name)):
            return saved.settings.r, saved.settings.lora_alpha
        return self.lora_rank or 0, self.lora_alpha

    @property
    def has_adapter(self) -> bool:
        """Returns whether the policy has an adapter: a new one, or the one that `name` is."""
        return bool(self.lora_rank or self.new_adapter[0])
