"""A model's size, from its config alone."""

from dataclasses import dataclass
from statistics import mean
from typing import Any, Self

from transformers import PreTrainedConfig

from quartet.attention_limits import PACKABLE_LAYERS
from quartet.layouts import Heads, heads_by_layer

# Their feed-forward blocks have two matrices, where newer models have a third as a gate.
_UNGATED = {
    *("gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "bloom", "falcon", "phi"),
    *("starcoder2", "bert", "distilbert", "roberta", "xlm-roberta", "deberta-v2"),
}


def _first(config: PreTrainedConfig, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), 0)


def _tower(whole: PreTrainedConfig) -> int:
    config: Any = getattr(whole, "vision_config", None)
    layers, hidden = _first(config, "depth", "num_hidden_layers"), _first(config, "hidden_size")
    return int(12 * layers * hidden**2)


@dataclass(frozen=True)
class Shape:
    """Norms and biases are left out. Of a model that is not a plain transformer, it is a guess."""

    config: PreTrainedConfig  # of its text part
    whole_config: PreTrainedConfig
    layers: int
    hidden: int
    heads: frozenset[Heads]  # each kind that a layer has
    queries: int  # the width of all heads together, as a mean over the layers
    keys: int
    inner: int  # the width that a token has in the feed-forward block
    matrices: int  # of that block, or of each expert
    experts: int  # the parameters of one layer's
    vocabulary: int
    embeddings: int  # parameters, with the output layer's
    tower: int = 0  # the parameters that read images

    @classmethod
    def of(cls, whole: PreTrainedConfig, *, has_logits: bool = True, sees: bool = False) -> Self:
        config = whole.get_text_config()
        hidden, heads = config.hidden_size, heads_by_layer(config)
        matrices = 2 if config.model_type in _UNGATED else 3
        inner = _first(config, "moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")
        inner = inner or 4 * hidden
        count = _first(config, "num_local_experts", "num_experts", "n_routed_experts")
        shared = _first(config, "shared_expert_intermediate_size")
        shared += _first(config, "n_shared_experts") * inner
        untied = has_logits and not getattr(whole, "tie_word_embeddings", False)
        return cls(
            config,
            whole,
            layers=config.num_hidden_layers,
            hidden=hidden,
            heads=frozenset(heads),
            queries=round(mean(layer.queries * layer.size for layer in heads)),
            keys=round(mean(layer.keys * layer.size for layer in heads)),
            inner=inner * (_first(config, "num_experts_per_tok") or 1) + shared,
            matrices=matrices,
            experts=matrices * hidden * (count * inner + shared) if count else 0,
            vocabulary=config.vocab_size if has_logits else 0,
            embeddings=config.vocab_size * hidden * (1 + untied),
            tower=_tower(whole) if sees else 0,
        )

    @property
    def is_plain(self) -> bool:
        """Whether it has only attention and dense feed-forward blocks, whose sizes are known."""
        kinds = set(getattr(self.config, "layer_types", None) or ())
        other = self.experts or self.tower or _first(self.config, "mamba_d_state", "state_size")
        return not other and kinds <= PACKABLE_LAYERS

    @property
    def attention(self) -> int:
        return 2 * self.hidden * (self.queries + self.keys)

    @property
    def feed_forward(self) -> int:
        """The parameters that one token meets."""
        return self.matrices * self.hidden * self.inner

    @property
    def linear(self) -> int:
        """The parameters of all layers that can be adapted, rounded to 4 bits or divided."""
        return self.layers * (self.attention + (0 if self.experts else self.feed_forward))

    @property
    def parameters(self) -> int:
        return self.linear + self.layers * self.experts + self.embeddings + self.tower

    def adapter(self, rank: int) -> int:
        sides = 4 * self.hidden + 2 * (self.queries + self.keys)
        sides += 0 if self.experts else self.matrices * (self.hidden + self.inner)
        return self.layers * rank * sides

    def flops(self, context: float) -> float:
        """For one token's way through the layers, with so many before it."""
        return self.layers * (2 * (self.attention + self.feed_forward) + 4 * self.queries * context)
