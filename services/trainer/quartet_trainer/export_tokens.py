"""An export's tokens: those that it stops at, and the rows of those that were added or trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor
from transformers import PreTrainedModel

from quartet.models.new_tokens import add_new_tokens
from quartet.models.rounding import round_weight
from quartet.models.token_rows import ROWS
from quartet.pretrained import load_generation_config, stop_ids_of
from quartet.v1 import types_pb2

if TYPE_CHECKING:
    from quartet_trainer.export_weights import TrainedWeights


def write_generation_config(folder: Path, name: str, stop_ids: Sequence[int]) -> None:
    """That of the model `name`, which also stops where the run did."""
    generation = load_generation_config(name)
    known = stop_ids_of(generation)
    if added := [stop for stop in stop_ids if stop not in known]:
        generation.eos_token_id = [*known, *added]
    # transformers loads generation configs that it refuses to save, such as greedy with top_p.
    generation.to_json_file(folder / "generation_config.json")


class RowMerger:
    """From a stored tensor to one with the run's rows. It grows the skeleton `model` to match."""

    def __init__(
        self, model: PreTrainedModel, trained: "TrainedWeights", spec: types_pb2.ModelSpec
    ) -> None:
        self._new_tokens, self._trained = add_new_tokens(model, spec), trained
        self._parameters, self._tokens = dict(model.named_parameters()), list(spec.adapter.tokens)

    def __call__(self, name: str, stored: Tensor) -> Tensor:
        weight = self._new_tokens.extend(self._parameters.get(name), stored)
        if name + ROWS in self._trained.keys:
            rows, weight = self._trained[name + ROWS], weight.clone()
            # Rounded to the nearest, the live rows are the very ones that the run evaluated.
            average = self._trained.is_average
            weight[self._tokens] = (
                round_weight(rows, weight.dtype, name) if average else rows.to(weight)
            )
        return weight
