"""An export's weights: the starting point's, replaced or adapted, and written a few at a time."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from quartet.errors import DamagedError
from quartet.models.adapted_layers import factors_of
from quartet.models.adapter_plan import AdapterPlan
from quartet.models.adapters import is_linear, matrix_names
from quartet.models.loading import (
    FOUR_BIT,
    is_roundable,
    named_weights,
    rounds_on_loading,
    unrounded_layers,
)
from quartet.models.rounding import round_weight
from quartet.models.starting_weights import StartingWeights
from quartet.models.token_rows import ROWS
from quartet.v1 import types_pb2
from quartet_trainer.state_files import State
from quartet_trainer.stored import StoredModel

_MIN_FILE_BYTES, _MAX_FILES = 64 << 20, 64


class TrainedWeights:
    """Reads the saved weights, or their moving average if there is one, by transformers' names."""

    def __init__(self, state: State) -> None:
        self._is_average = any(key.startswith("average/") for key in state)
        kind = "average/" if self._is_average else "weight/"
        self._state = state
        self.keys = {key.partition(".")[2]: key for key in state if key.startswith(kind)}

    def rename(self, new_name: Callable[[str], str]) -> None:
        self.keys = {new_name(name): key for name, key in self.keys.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self._state[self.keys[name]]

    def rounded(self, key: str, dtype: torch.dtype, name: str) -> Tensor:
        """Returns the tensor `key` in `dtype`, for the exported weight `name`."""
        # Rounding the live weights to the nearest value gives exactly what the run evaluated.
        return round_weight(self[key], dtype, name) if self._is_average else self[key].to(dtype)


class Merger:
    """Turns a tensor of the pretrained model into the tensor to export."""

    def __init__(
        self,
        model: PreTrainedModel,
        plan: AdapterPlan,
        trained: TrainedWeights,
        spec: types_pb2.ModelSpec,
        device: torch.device,
    ) -> None:
        self._model, self._plan, self._trained, self._device = model, plan, trained, device
        self._rounds, self._unrounded = rounds_on_loading(spec), unrounded_layers(model)
        self.start = StartingWeights(model, plan, spec)  # This amends the skeleton to match.
        self._matrices = matrix_names(model, plan)
        known = {*named_weights(model), *(weight + ROWS for weight in plan.rows)}
        if not trained.keys.keys() <= known.union(*self._matrices.values()):
            raise DamagedError("the state belongs to another model")

    def __call__(self, name: str, base: Tensor) -> Tensor:
        """`base` is the tensor's value at the start of the run."""
        if name in self._trained.keys:
            return self._trained.rounded(name, base.dtype, name)
        if name + ROWS in self._trained.keys:
            rows, base = self._trained.rounded(name + ROWS, base.dtype, name), base.clone()
            base[self._plan.rows[name]] = rows
        path = name.rpartition(".")[0]
        layer = self._model.get_submodule(path)
        is_transposed = isinstance(layer, Conv1D) and is_linear(self._model, name)
        weight = base.T if is_transposed else base
        rounds = self._rounds and name.endswith(".weight") and is_roundable(layer)
        if rounds and should_convert_module(path, self._unrounded):
            from bitsandbytes.functional import dequantize_4bit, quantize_4bit

            # The adapter was trained beside the rounded weights.
            rounded = quantize_4bit(weight.to(self._device).contiguous(), **FOUR_BIT)
            weight = dequantize_4bit(*rounded).cpu()
        if change := self._plan.changes.get(name):
            # A saved adapter's part in a tower that was not loaded stays as it was.
            trained = [self._trained[m] for m in self._matrices[name] if m in self._trained.keys]
            down, up = (matrix.float() for matrix in trained or change.start or ())
            stack = weight.float().reshape(-1, *weight.shape[-2:])
            factors = factors_of(layer, down, up, change.rank)
            merged = torch.baddbmm(stack, *factors, alpha=change.scale).view(weight.shape)
            weight = round_weight(merged, base.dtype, name)
        return weight.T if is_transposed else weight


class _ShardWriter:
    """Writes safetensors files, and their index if there are several."""

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self._folder, self._model = folder, model
        self._size = sum(weight.nbytes for weight in named_weights(model).values())
        self._pending: dict[str, Tensor] = {}
        self._block = ""
        self._names: list[list[str]] = []

    def add(self, name: str, tensor: Tensor) -> None:
        # A block stays together, since transformers may store several of its tensors as one.
        block = match[0] if (match := re.match(r".*?\.\d+\.", name)) else name
        pending_bytes = sum(pending.nbytes for pending in self._pending.values())
        if block != self._block and pending_bytes >= max(_MIN_FILE_BYTES, self._size // _MAX_FILES):
            self._flush()
        self._block, self._pending[name] = block, tensor

    def _flush(self) -> None:
        stored = revert_weight_conversion(self._model, self._pending)
        # Views are cloned, since experts are stored separately but share one tensor in memory.
        separate = {
            name: t.contiguous() if t._base is None else t.contiguous().clone()
            for name, t in stored.items()
        }
        path = self._folder / f"{len(self._names)}.part"
        safetensors.torch.save_file(separate, path, {"format": "pt"})
        self._names.append(list(stored))
        self._pending = {}

    def finish(self) -> None:
        self._flush()
        count, weight_map = len(self._names), dict[str, str]()
        for number, names in enumerate(self._names):
            stem = f"model-{number + 1:05}-of-{count:05}" if count > 1 else "model"
            file = f"{stem}.safetensors"
            (self._folder / f"{number}.part").rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._size}, "weight_map": weight_map}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_weights(folder: Path, stored: StoredModel, model: PreTrainedModel, merge: Merger) -> None:
    files = _ShardWriter(folder, model)
    remaining = {id(weight): name for name, weight in named_weights(model).items()}
    tensors: Mapping[str, Tensor] = model.state_dict(keep_vars=True)
    embedding = next(model.get_input_embeddings().parameters())

    def write(stored_name: str, base: Tensor) -> None:
        for source, start in merge.start.of(stored_name, base):
            if name := remaining.pop(id(tensors.get(source)), None):
                weight = merge(name, start)
                missing_rows = model.config.get_text_config().vocab_size - len(embedding)
                if tensors[name] is embedding and missing_rows > 0:
                    weight = torch.nn.functional.pad(weight, (0, 0, 0, missing_rows))
                files.add(name, weight)

    for name, buffer in stored.stream(write).named_buffers():
        write(name, buffer)
    files.finish()
