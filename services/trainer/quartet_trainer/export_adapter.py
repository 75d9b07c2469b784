"""An export of only the adapter."""

from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from quartet.models.adapter_plan import AdapterPlan, token_weights
from quartet.models.adapter_writing import save_adapter
from quartet.models.starting_weights import StartingWeights
from quartet.pretrained import base_of
from quartet.v1 import types_pb2
from quartet.vocabulary import Vocabulary
from quartet_trainer.export_weights import TrainedWeights
from quartet_trainer.stored import StoredModel


def _untrained_names(
    model: PreTrainedModel, plan: AdapterPlan, spec: types_pb2.ModelSpec
) -> set[str]:
    """Returns the tensors that the adapter's file must hold, even if they were not trained."""
    names = {*plan.replaced, *filter(plan.is_whole, model.state_dict())}
    if Vocabulary.of(spec.name, spec.special_tokens).new_tokens:
        # Without trained rows, only the whole matrix can give peft the new tokens' first values.
        names |= set(token_weights(model)) - plan.rows.keys()
    return names


def write_adapter(
    folder: Path,
    stored: StoredModel,
    model: PreTrainedModel,
    plan: AdapterPlan,
    trained: TrainedWeights,
    spec: types_pb2.ModelSpec,
    task: str,
) -> None:
    """`model` is the skeleton of `stored`. The base model is read only if the file needs a part."""
    start, weights = StartingWeights(model, plan, spec), {k: trained[k] for k in trained.keys}
    tensors = model.state_dict(keep_vars=True)
    saved = {id(tensors[name]) for name in weights if name in tensors}
    needed = {n for n in _untrained_names(model, plan, spec) if id(tensors[n]) not in saved}
    frozen: dict[str, Tensor] = {}

    def keep(stored_name: str, base: Tensor) -> None:
        for source, value in start.of(stored_name, base):
            frozen.update({name: value for name in needed if tensors[name] is tensors.get(source)})

    for name in needed & plan.replaced.keys():
        keep(name, plan.replaced[name])
    if needed - frozen.keys():
        for name, buffer in stored.stream(keep).named_buffers():
            keep(name, buffer)
    options = {"base": base_of(spec.name), "task": task}
    save_adapter(folder, model, plan, weights, frozen, dropout=spec.adapter.dropout, **options)
