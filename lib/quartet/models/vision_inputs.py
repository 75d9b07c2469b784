"""The inputs that a vision-language model needs besides token ids."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.images import Processor, open_images, pack_images
from quartet.models.loading import text_part
from quartet.models.towers import whole_class
from quartet.pretrained import load_config
from quartet.v1 import types_pb2

_TOKEN_TYPES = {"mm_token_type_ids", "token_type_ids"}
# The dummy image is flat, since some processors scale up the longer side and then cut tiles.
_DUMMY_SIZE = (96, 24)


def language_model_class(spec: types_pb2.ModelSpec) -> Any:
    """Returns the auto class. For text alone, towers are loaded only if no class omits them."""
    if spec.sees:
        return AutoModelForImageTextToText
    config = load_config(spec.name)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    return whole_class(config)


def vision_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """Returns the parameters of the model's towers and their projectors, if it has any."""
    text = set(map(id, text_part(model).parameters()))
    return [parameter for parameter in model.base_model.parameters() if id(parameter) not in text]


class VisionInputs:
    def __init__(self, model: PreTrainedModel, name: str) -> None:
        self._model, self._processor = model.base_model, Processor(name)
        self.token = self._processor.token
        # As in Qwen's models, an image's tokens have positions in two dimensions.
        self.has_2d_positions = hasattr(self._model, "get_rope_index")
        Image.effect_mandelbrot(_DUMMY_SIZE, (-2, -1, 1, 1), 50).save(file := io.BytesIO(), "PNG")
        self.dummy_image = pack_images([file.getvalue()])
        processed = self._process([self.dummy_image])
        self.dummy_ids = np.array([1, *processed["input_ids"][0].tolist(), 1], np.int32)
        self._types = _TOKEN_TYPES & set(processed)
        # Other models use the token types to let an image's tokens attend to each other.
        self.is_causal = self.has_2d_positions or not self._types

    @classmethod
    def of(cls, model: PreTrainedModel, spec: types_pb2.ModelSpec) -> "VisionInputs | None":
        return cls(model, spec.name) if spec.sees else None

    def _process(self, packed: Sequence[bytes]) -> Any:
        images = list(map(open_images, packed))
        return self._processor([self._processor.mark * len(row) for row in images], images, "pt")

    def check(self, batch: Batch) -> None:
        """Checks the image tokens now, since the model would refuse them only in mid-update."""
        seen = set()
        for sequence, packed in enumerate(batch.packed_images):
            span = batch.span(sequence)
            ids, start = batch.token_ids[span][:-1], batch.mask[span].argmax()
            if self.token in ids[start:]:
                raise InputError("a sequence has an image token after its first target")
            if (key := (np.count_nonzero(ids == self.token), packed)) not in seen:
                seen.add(key)
                self.check_prompt(ids, packed)

    def check_prompt(self, ids: np.ndarray, packed: bytes) -> None:
        needed = int((self._process([packed])["input_ids"] == self.token).sum()) if packed else 0
        if (count := np.count_nonzero(ids == self.token)) != needed:
            raise InputError(f"a sequence has {count} image tokens, but its images need {needed}")

    def inputs(self, ids: Tensor, packed: Sequence[bytes]) -> dict[str, Tensor]:
        """Returns the image inputs for `ids` of [rows, tokens], which use `packed` in order."""
        if not any(packed):
            return {}
        processed = self._process(list(filter(None, packed))).to(ids.device, self._model.dtype)
        inputs = {key: processed[key] for key in processed.keys() - {"input_ids", "attention_mask"}}
        return inputs | dict.fromkeys(self._types, (ids == self.token).long())

    def shifts(self, ids: Tensor, inputs: dict[str, Tensor], positions: Tensor) -> Tensor:
        """Returns [axes, tokens]: what images add to the plain `positions` of packed sequences."""
        if not (self.has_2d_positions and inputs):
            return torch.zeros_like(positions)[None]
        index = torch.arange(len(ids), device=ids.device)
        get_rope_index: Any = self._model.get_rope_index
        in_row: Tensor = get_rope_index(ids[None], **inputs)[0][:, 0] - index
        starts = torch.where(positions == 0, index, 0).cummax(0).values
        return in_row - in_row[:, starts]
