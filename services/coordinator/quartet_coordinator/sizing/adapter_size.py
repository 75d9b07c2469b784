"""How many parameters an adapter has, from its file or from the settings for a new one."""

import math
import re
from dataclasses import dataclass
from typing import Self

from quartet.pretrained import adapter_of
from quartet.saved_adapter import EMBEDDING, OUTPUT
from quartet_coordinator.settings.model import ModelConfig
from quartet_coordinator.sizing.shape import Shape

_TOKEN_LAYER = rf"({EMBEDDING}|{OUTPUT})$"
_NOT_WHOLE = r"\.lora_|\.base_layer\.|\.original_module\."


def _whole(shape: Shape, name: str) -> int:
    """Guesses the size of the modules with this name. A norm or a router counts as nothing."""
    parts, layers = name.split("."), 1 if re.search(r"\d", name) else shape.layers
    block = shape.experts or shape.feed_forward
    if re.search(_TOKEN_LAYER, name):
        return shape.config.vocab_size * shape.hidden  # type: ignore[no-any-return]
    if parts[-1].isdecimal():
        return shape.attention + block
    sizes = dict.fromkeys(["mlp", "experts", "feed_forward", "block_sparse_moe"], block)
    sizes |= dict.fromkeys(["self_attn", "attn", "attention"], shape.attention)
    sizes |= dict.fromkeys(["gate_proj", "up_proj", "down_proj"], shape.hidden * shape.inner)
    sizes |= dict.fromkeys(["q_proj", "o_proj"], shape.hidden * shape.queries)
    sizes |= dict.fromkeys(["k_proj", "v_proj"], shape.hidden * shape.keys)
    return layers * sizes.get(parts[-1], 0)


def _of_experts(shape: Shape, rank: int) -> int:
    """Each expert has two adapted matrices, since its gate is fused with its first projection."""
    names = ("num_local_experts", "num_experts", "n_routed_experts")
    count: int = next(filter(None, (getattr(shape.config, name, 0) for name in names)), 0)
    return shape.layers * rank * (2 * count * shape.hidden + shape.experts // shape.hidden)


@dataclass(frozen=True)
class AdapterSize:
    """Each figure counts parameters."""

    low_rank: int = 0
    whole: int = 0  # These are trained in place, or in a copy of a tied matrix.
    copied: int = 0  # A layer's pass makes a changed copy of this many, for its experts.

    @property
    def trained(self) -> int:
        return self.low_rank + self.whole

    @classmethod
    def of(cls, name: str, model: ModelConfig, shape: Shape) -> Self:
        """`name` is the model that is trained, and `model` has the settings for a new adapter."""
        if saved := adapter_of(name):
            sizes = {key: math.prod(size) for key, size in saved.shapes.items()}
            low_rank = sum(size for key, size in sizes.items() if ".lora_" in key)
            has_experts = any(".experts." in key and ".lora_" in key for key in sizes)
            copied = shape.experts if has_experts else 0
            # peft also saves the frozen matrix of an adapted embedding.
            whole = sum(size for key, size in sizes.items() if not re.search(_NOT_WHOLE, key))
            return cls(low_rank, whole, copied)
        if not (rank := model.new_adapter[0]):
            return cls()
        token_layers = sum(bool(re.search(_TOKEN_LAYER, t)) for t in model.lora_targets)
        low_rank = shape.adapter(rank) + token_layers * rank * (shape.vocabulary + shape.hidden)
        has_experts = any("experts" in target.split(".") for target in model.lora_targets)
        low_rank += _of_experts(shape, rank) if has_experts else 0
        whole = sum(_whole(shape, module) for module in model.lora_whole_modules)
        return cls(low_rank, whole, shape.experts if has_experts else 0)
