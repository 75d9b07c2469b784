"""What an adapter changes in a model, by the names that the model has without the adapter."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from quartet.errors import InputError
from quartet.models.loading import text_part
from quartet.models.new_tokens import token_layers
from quartet.v1 import types_pb2

ALL_LINEAR = "all-linear"
# These layers choose experts, and vLLM takes no adapter for them.
_ROUTERS = {"gate", "router", "shared_expert_gate"}
# peft refuses their `out_proj`, whose weight Mamba's fused kernel reads directly.
_MAMBA_MODELS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


@dataclass(frozen=True)
class LowRank:
    """Describes one weight's change, which is a scale times `up @ down`."""

    rank: int
    alpha: float
    rslora: bool
    start: tuple[Tensor, Tensor] | None = None  # These are a saved adapter's `down` and `up`.

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


@dataclass(frozen=True)
class AdapterPlan:
    changes: Mapping[str, LowRank] = field(default_factory=dict)  # by the weight's name
    whole: tuple[str, ...] = ()  # These modules are trained whole.
    rows: Mapping[str, list[int]] = field(default_factory=dict)  # trained rows, by weight
    # A saved adapter holds these tensors in place of the base model's, and these rows of others.
    replaced: Mapping[str, Tensor] = field(default_factory=dict)
    replaced_rows: Mapping[str, tuple[list[int], Tensor]] = field(default_factory=dict)
    # The model's embedding and output layer are tied, and the adapter changes them differently.
    unties: bool = False
    is_saved: bool = False

    def renamed(self, rename: Callable[[str], str]) -> Self:
        tables = ("changes", "rows", "replaced", "replaced_rows")
        moved = {t: {rename(k): v for k, v in getattr(self, t).items()} for t in tables}
        whole = tuple(rename(f"{module}.").removesuffix(".") for module in self.whole)
        return replace(self, whole=whole, **moved)  # type: ignore[arg-type]

    def is_whole(self, name: str) -> bool:
        """Returns whether a module or a tensor is, or is part of, a module trained whole."""
        return any(f"{name}.".startswith(f"{module}.") for module in self.whole)

    def with_rows(self, model: PreTrainedModel, tokens: Iterable[int]) -> Self:
        """Also trains these tokens' rows, in each token layer that is not trained otherwise."""
        if (tokens := list(tokens)) != sorted(set(tokens)):
            raise InputError("an adapter's tokens must be in the vocabulary, and in rising order")
        weights = token_weights(model)
        free = [name for name in weights if name not in self.changes and not self.is_whole(name)]
        if not tokens or (is_tied(model) and free != weights):
            # peft would give the other layer these rows too.
            return self
        rows = {name: sorted({*tokens, *self.rows.get(name, ())}) for name in free}
        return replace(self, rows={**self.rows, **rows})


def token_weights(model: PreTrainedModel) -> list[str]:
    """Returns the names of the embedding's weight and, if there is one, the output layer's."""
    names = {module: name for name, module in model.named_modules()}
    return [f"{names[layer]}.weight" for layer in token_layers(model)]


def is_tied(model: PreTrainedModel) -> bool:
    embedding, *output = token_layers(model)
    return bool(output) and output[0].weight is embedding.weight


def ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def _block_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Returns all modules in the text layers' blocks. Some models' blocks have no common class."""
    text = list(text_part(model).modules())
    blocks: list[nn.Module] = [m for m in text if isinstance(m, GradientCheckpointingLayer)]
    blocks = blocks or [m for m in text if isinstance(m, nn.ModuleList)]
    inside = {module for block in blocks for module in block.modules()}
    return {name: module for name, module in model.named_modules() if module in inside}


def _adaptable(model: PreTrainedModel) -> Iterator[tuple[str, set[str]]]:
    """Yields each weight that can be adapted, with the names and the groups that select it."""
    for name, layer in _block_modules(model).items():
        groups = {"experts"} & set(name.split("."))
        if isinstance(layer, nn.Linear | Conv1D) and not _ROUTERS & set(name.split(".")):
            if not (name.endswith(".out_proj") and model.config.model_type in _MAMBA_MODELS):
                yield f"{name}.weight", {name, ALL_LINEAR, *groups}
        elif groups:
            for key, weight in layer.named_parameters(name, recurse=False):
                if weight.ndim == 3:
                    yield key, {key, *groups}
    for weight_name in token_weights(model):
        yield weight_name, {weight_name.removesuffix(".weight")}


def _targets(model: PreTrainedModel, wanted: Iterable[str]) -> list[str]:
    weights, chosen = dict(_adaptable(model)), set()
    for target in wanted:
        found = {
            weight
            for weight, names in weights.items()
            if any(ends_with(name, target) for name in names)
            # A bare `down_proj` means linear layers, though a stack of experts has that name too.
            and (weight.endswith(".weight") or "experts" in target.split("."))
        }
        if not found:
            layers = (names for weight, names in weights.items() if weight.endswith(".weight"))
            known = {name.rpartition(".")[2] for names in layers for name in names}
            known |= {"experts" for names in weights.values() if "experts" in names}
            raise InputError(
                f"model.lora_targets must be among {type(model).__name__}'s {sorted(known)}, "
                f"not {target!r}"
            )
        chosen |= found
    return [weight for weight in weights if weight in chosen]


def _whole_modules(model: PreTrainedModel, wanted: Iterable[str], *, sees: bool) -> tuple[str, ...]:
    used = {*(model if sees else text_part(model)).modules(), *token_layers(model)}
    names = [n for n, m in model.named_modules() if n and m in used and list(m.parameters())]
    for ending in wanted:
        if not any(ends_with(name, ending) for name in names):
            known = sorted({name.rpartition(".")[2] for name in names if not name[-1].isdigit()})
            raise InputError(
                f"model.lora_whole_modules must be among {type(model).__name__}'s {known}, "
                f"not {ending!r}"
            )
    chosen = [name for name in names if any(ends_with(name, ending) for ending in wanted)]
    if containers := [n for n in chosen if isinstance(model.get_submodule(n), nn.ModuleList)]:
        raise InputError(
            f"model.lora_whole_modules: peft cannot save the list {containers[0]}; name its "
            f"members, as in {containers[0]}.0"
        )
    return tuple(n for n in chosen if not any(n.startswith(f"{outer}.") for outer in chosen))


def new_plan(model: PreTrainedModel, spec: types_pb2.Adapter, *, sees: bool = False) -> AdapterPlan:
    """Returns the plan of a new adapter. `model` may be on the meta device."""
    if not (spec.rank and spec.alpha > 0):
        raise InputError("an adapter needs a rank and an alpha above 0")
    plan = AdapterPlan(whole=_whole_modules(model, spec.whole_modules, sees=sees))
    change = LowRank(spec.rank, spec.alpha, spec.rslora)
    targets = _targets(model, spec.targets or [ALL_LINEAR])
    if not (changes := {name: change for name in targets if not plan.is_whole(name)}):
        raise InputError("model.lora_whole_modules leaves none of model.lora_targets to adapt")
    treatments = {(name in changes, plan.is_whole(name)) for name in token_weights(model)}
    plan = replace(plan, changes=changes, unties=is_tied(model) and len(treatments) > 1)
    return plan.with_rows(model, spec.tokens)
