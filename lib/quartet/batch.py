"""Token sequences end to end, with what a loss needs to know about them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from quartet.errors import InputError
from quartet.v1 import types_pb2

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Offsets = NDArray[np.int64]

CHUNK_BYTES = 1 << 20
_DTYPES = {
    "lengths": "<i4",
    "token_ids": "<i4",
    "mask": "?",
    "kept_counts": "<i4",
    "kept_ids": "<i4",
    "teacher_ids": "<i4",
    "image_sizes": "<i4",
    "images": "u1",
    "responses": "<i4",
}
PER_SEQUENCE = ("weights", "baselines", "classes", "responses")


def offsets_of(lengths: NDArray[np.integer[Any]]) -> Offsets:
    """Returns where each of several consecutive spans starts, followed by their total length."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def image_columns(images: Sequence[bytes]) -> dict[str, Any]:
    """Builds the image columns from each sequence's packed images. Repeats are sent once."""
    repeats = [at > 0 and packed == images[at - 1] for at, packed in enumerate(images)]
    kept = [b"" if repeat else packed for packed, repeat in zip(images, repeats, strict=True)]
    sizes = np.where(repeats, -1, list(map(len, kept))).astype(np.int32)
    return {"image_sizes": sizes, "images": np.frombuffer(b"".join(kept), np.uint8)}


def byte_chunks(array: NDArray[Any]) -> Iterator[bytes]:
    data = np.ascontiguousarray(array).view(np.uint8)
    for start in range(0, len(data), CHUNK_BYTES):
        yield data[start : start + CHUNK_BYTES].tobytes()


@dataclass(frozen=True, eq=False)
class Batch:
    """Holds S sequences, T tokens and N targets. `Column` in types.proto describes each field."""

    lengths: Ints  # [S]
    token_ids: Ints  # [T]
    mask: NDArray[np.bool_]  # [T]
    weights: Floats | None = None  # [S]
    advantages: Floats | None = None  # [N], like all below
    sampler_logprobs: Floats | None = None
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None
    returns: Floats | None = None
    old_values: Floats | None = None
    kept_counts: Ints | None = None
    kept_ids: Ints | None = None  # [sum of kept_counts]
    baselines: Floats | None = None  # [S]
    classes: Floats | None = None  # [S]
    labels: Floats | None = None  # [N]
    teacher_ids: Ints | None = None  # [N x K]
    teacher_logprobs: Floats | None = None  # [N x K]
    image_sizes: Ints | None = None  # [S]
    images: NDArray[np.uint8] | None = None
    responses: Ints | None = None  # [S]

    @classmethod
    def of(cls, pairs: Sequence[tuple[Ints, Ints]]) -> Self:
        """Builds one sequence from each prompt and response, with the response as its targets."""
        parts = [part for pair in pairs for part in pair]
        sizes = np.array([len(part) for part in parts])
        return cls(
            lengths=sizes.reshape(-1, 2).sum(axis=1).astype(np.int32),
            token_ids=np.concatenate(parts, dtype=np.int32),
            mask=np.repeat(np.tile([False, True], len(pairs)), sizes),
        )

    @cached_property
    def offsets(self) -> Offsets:
        return offsets_of(self.lengths)

    @cached_property
    def target_offsets(self) -> Offsets:
        counts = [np.count_nonzero(self.mask[self.span(i)]) for i in range(len(self.lengths))]
        return offsets_of(np.array(counts))

    @cached_property
    def kept_offsets(self) -> Offsets:
        assert self.kept_counts is not None
        return offsets_of(self.kept_counts)

    @cached_property
    def packed_images(self) -> list[bytes]:
        if self.image_sizes is None or self.images is None:
            return [b""] * len(self.lengths)
        has_new_images = self.image_sizes >= 0
        parts = np.split(self.images, offsets_of(self.image_sizes[has_new_images])[1:-1])
        packed = [part.tobytes() for part in parts]
        return [packed[index] for index in has_new_images.cumsum() - 1]

    @property
    def response_numbers(self) -> Ints:
        if self.responses is None:
            return np.arange(len(self.lengths), dtype=np.int32)
        return self.responses

    @property
    def targets(self) -> int:
        return int(self.target_offsets[-1])

    def span(self, sequence: int) -> slice:
        return slice(self.offsets[sequence], self.offsets[sequence + 1])

    def columns(self) -> dict[str, NDArray[Any]]:
        present = ((field.name, getattr(self, field.name)) for field in fields(self))
        return {name: array for name, array in present if array is not None}

    def chunks(self) -> Iterator[types_pb2.BatchChunk]:
        for name, array in self.columns().items():
            column = types_pb2.Column.Value(f"COLUMN_{name.upper()}")
            for data in byte_chunks(array.astype(_DTYPES.get(name, "<f4"), copy=False)):
                yield types_pb2.BatchChunk(column=column, data=data)

    @classmethod
    def from_chunks(cls, chunks: Iterable[types_pb2.BatchChunk]) -> Self:
        joined: dict[int, bytearray] = {}
        for chunk in chunks:
            joined.setdefault(chunk.column, bytearray()).extend(chunk.data)
        try:
            arrays: dict[str, Any] = {}
            for column, data in joined.items():
                name = types_pb2.Column.Name(types_pb2.Column.ValueType(column))
                name = name.removeprefix("COLUMN_").lower()
                arrays[name] = np.frombuffer(data, _DTYPES.get(name, "<f4"))
            return cls(**arrays)
        except (TypeError, ValueError) as error:
            raise InputError(f"malformed batch: {error}") from error

    def check(self, vocab_size: int, max_length: int | None) -> None:
        """Refuses a batch that would crash a model or silently corrupt its weights."""
        if not len(self.lengths) or self.lengths.min() < 2:
            raise InputError("a batch needs a sequence, and each sequence two tokens")
        if not self.offsets[-1] == len(self.token_ids) == len(self.mask):
            raise InputError("the batch's lengths do not add up to its token ids and mask")
        if self.token_ids.min() < 0 or self.token_ids.max() >= vocab_size:
            raise InputError(f"the batch has a token outside the vocabulary of {vocab_size}")
        if max_length is not None and self.lengths.max() > max_length:
            raise InputError(f"the batch has a sequence beyond the model's {max_length} tokens")
        if self.mask[self.offsets[:-1]].any() or not np.diff(self.target_offsets).all():
            raise InputError("each sequence needs a target, and its first token cannot be one")
        if self.kept_counts is not None or self.kept_ids is not None:
            self._check_kept(vocab_size)
        if (sizes := self.image_sizes) is not None and (
            len(sizes) != len(self.lengths)
            or sizes[0] < 0
            or sizes.clip(0).sum() != (0 if self.images is None else len(self.images))
        ):
            raise InputError("the batch's image sizes do not fit its sequences and its images")
        numbers = self.response_numbers
        counts_up = np.isin(np.diff(numbers), (0, 1)).all()
        if len(numbers) != len(self.lengths) or numbers[0] or not counts_up:
            raise InputError(
                "the batch's responses must count up from 0, with one for each sequence"
            )
        for name, array in self.columns().items():
            if name in _DTYPES:
                continue
            expected = len(self.lengths) if name in PER_SEQUENCE else self.targets
            if name == "teacher_logprobs":
                expected = self._check_teacher_ids(vocab_size)
            if len(array) != expected:
                raise InputError(f"the batch has {len(array)} {name}, but needs {expected}")
            if not np.isfinite(array).all():
                raise InputError(f"the batch's {name} are not all finite")

    def _check_teacher_ids(self, vocab_size: int) -> int:
        ids = self.teacher_ids
        if ids is None or len(ids) % self.targets or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError("the teacher's ids must be tokens, equally many for each target")
        return len(ids)

    def _check_kept(self, vocab_size: int) -> None:
        counts, ids = self.kept_counts, self.kept_ids
        if counts is None or ids is None or len(counts) != self.targets or counts.min() < 1:
            raise InputError("kept tokens need their ids, and a count above 0 for each target")
        if self.kept_offsets[-1] != len(ids) or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError("the kept tokens do not add up to their counts, or are not tokens")
        drawn = ids == np.repeat(self.token_ids[self.mask], counts)
        if not np.logical_or.reduceat(drawn, self.kept_offsets[:-1]).all():
            raise InputError("a target is not among its kept tokens")
