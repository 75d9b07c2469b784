"""A model's size, from its config alone."""

from dataclasses import dataclass
from statistics import mean
from typing import Any, Self

from transformers import PreTrainedConfig

from quartet.attention_limits import PACKABLE_LAYERS
from quartet.errors import InputError
from quartet.layouts import Heads, heads_by_layer
from quartet.quantization import FOUR_BIT, stored_format

# These models' feed-forward blocks have two matrices, where newer models have a third as a gate.
_UNGATED = {
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi"),
    *("starcoder2", "bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2"),
    *("nemotron", "nemotron_h", "mamba2"),
}


def _setting(config: PreTrainedConfig, *names: str) -> Any:
    """Returns the first of `names` that is set, averaged if it has a value for each layer."""
    value = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    return round(mean(value)) if isinstance(value, list | tuple) else value


def _text_config(whole: PreTrainedConfig) -> PreTrainedConfig:
    config = whole.get_text_config(decoder=True) if whole.sub_configs else whole
    for size in ("hidden_size", "num_hidden_layers", "vocab_size"):
        if not getattr(config, size, None):
            raise InputError(f"a {whole.model_type} is not supported: its config has no {size}")
    return config


def _inner(config: PreTrainedConfig) -> int:
    """Returns the width of a feed-forward block or an expert, averaged over the layers."""
    inner = _setting(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
    if config.model_type == "distilbert":
        return int(config.hidden_dim)
    if config.model_type == "mamba2":
        # Mamba 2 has no feed-forward block, but its projections are about this large.
        return int(3 * config.hidden_size)
    if config.model_type == "nemotron_h":
        # A layer is either a feed-forward block or a mixer.
        kinds = config.layers_block_type
        kind, width = ("moe", inner) if "moe" in kinds else ("mlp", config.intermediate_size)
        return int(width * kinds.count(kind) // len(kinds))
    if getattr(config, "block_auto_adjust_ff_dim", False):
        return int(inner * 2 // 3)
    return int(inner or 4 * config.hidden_size)


def _experts(config: PreTrainedConfig) -> float:
    """Returns the mean number of experts in a layer."""
    if config.model_type == "nemotron_h" and "moe" not in config.layers_block_type:
        return 0
    count = _setting(config, "num_local_experts", "num_experts", "n_routed_experts")
    # In Jamba and Llama 4 Maverick, only one layer in so many has any.
    period = _setting(config, "expert_layer_period", "interleave_moe_layer_step") or 1
    return float(count / period)


def _vision_tower(whole: PreTrainedConfig) -> int:
    config: Any = getattr(whole, "vision_config", None)
    layers, hidden = _setting(config, "depth", "num_hidden_layers"), _setting(config, "hidden_size")
    return int(12 * layers * hidden**2)


@dataclass(frozen=True)
class Shape:
    """It leaves out norms and biases, and is a guess for a model that is no plain transformer."""

    config: PreTrainedConfig  # This describes only the text model.
    whole_config: PreTrainedConfig
    layers: int
    hidden: int
    heads: frozenset[Heads]  # Layers may differ, and this holds each kind once.
    queries: int  # This is the width of all heads together, averaged over the layers.
    keys: int
    inner: int  # A token has this width in the feed-forward block.
    matrices: int  # That block, or each expert, has this many matrices.
    experts: int  # One layer's experts have this many parameters.
    vocabulary: int
    embeddings: int  # This counts parameters, including the output layer's.
    tower: int = 0  # The vision tower has this many parameters.

    @classmethod
    def of(
        cls, whole: PreTrainedConfig, *, has_logits: bool = True, multimodal: bool = False
    ) -> Self:
        config = _text_config(whole)
        hidden, heads = config.hidden_size, heads_by_layer(config)
        matrices = 2 if config.model_type in _UNGATED else 3
        inner, count = _inner(config), _experts(config)
        shared = _setting(config, "shared_expert_intermediate_size")
        shared += _setting(config, "n_shared_experts") * inner if count else 0
        active = (count and _setting(config, "num_experts_per_tok", "top_k_experts")) or 1
        # Gemma 3n and 4 have a further embedding of each token for every layer.
        by_layer = _setting(config, "vocab_size_per_layer_input") * config.num_hidden_layers
        by_layer *= _setting(config, "hidden_size_per_layer_input")
        untied = has_logits and not getattr(whole, "tie_word_embeddings", False)
        return cls(
            config,
            whole,
            layers=config.num_hidden_layers,
            hidden=hidden,
            heads=frozenset(heads),
            queries=round(mean(layer.queries * layer.size for layer in heads)),
            keys=round(mean(layer.keys * layer.size for layer in heads)),
            inner=inner * active + shared,
            matrices=matrices,
            experts=round(matrices * hidden * (count * inner + shared)) if count else 0,
            vocabulary=config.vocab_size if has_logits else 0,
            embeddings=config.vocab_size * hidden * (2 if untied else 1) + by_layer,
            tower=_vision_tower(whole) if multimodal else 0,
        )

    @property
    def four_bit(self) -> bool:
        return stored_format(self.whole_config) == FOUR_BIT

    @property
    def is_plain(self) -> bool:
        """A plain model has only attention and dense feed-forward blocks, of known sizes."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        other = self.experts or self.tower or _setting(self.config, "mamba_d_state", "state_size")
        return not other and kinds <= PACKABLE_LAYERS

    @property
    def attention(self) -> int:
        return 2 * self.hidden * (self.queries + self.keys)

    @property
    def feed_forward(self) -> int:
        """Counts the parameters of the block that one token passes through."""
        return self.matrices * self.hidden * self.inner

    @property
    def linear(self) -> int:
        """Counts the parameters that can be adapted, quantized or divided among GPUs."""
        return self.layers * (self.attention + (0 if self.experts else self.feed_forward))

    @property
    def parameters(self) -> int:
        return self.linear + self.layers * self.experts + self.embeddings + self.tower

    def adapter(self, rank: int) -> int:
        sides = 4 * self.hidden + 2 * (self.queries + self.keys)
        sides += 0 if self.experts else self.matrices * (self.hidden + self.inner)
        return self.layers * rank * sides

    def flops(self, context: float) -> float:
        """Counts the operations for one token that has `context` tokens before it."""
        return self.layers * (2 * (self.attention + self.feed_forward) + 4 * self.queries * context)
