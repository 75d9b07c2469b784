"""Running a model that cannot be packed: each group is a batch, with transformers' cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel

from quartet.models.decoder import default_token_budget
from quartet.models.vision_inputs import VisionInputs
from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup


def _tensors_in(cache: Cache) -> list[Tensor]:
    """Returns the cache's keys and values, and any convolutional or recurrent states."""
    leaves = tree_leaves([vars(layer) for layer in cache.layers])
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class PlainRunner:
    def __init__(
        self, model: PreTrainedModel, cache_bytes: int, vision_inputs: VisionInputs | None
    ) -> None:
        self._model, self._cache_bytes, self._vision = model, cache_bytes, vision_inputs
        # Without explicit positions, Bamba would count from 0 at each step, and a multimodal model
        # would use the position shift of whichever prompt it read last.
        takes_positions = "position_ids" in inspect.signature(model.base_model.forward).parameters
        self._needs_positions = vision_inputs.has_2d_positions if vision_inputs else takes_positions
        # This holds each group's cache, and each sequence's row in that cache.
        self._caches: dict[SequenceGroup, tuple[Any, dict[SampledSequence, int]]] = {}
        # A sample's cache grows with each token, and recurrent layers add a fixed size.
        shorter, longer = self._measure_cache(2), self._measure_cache(3)
        self._bytes_per_token = longer - shorter
        self._bytes_per_sample = shorter - 2 * self._bytes_per_token

    def _measure_cache(self, tokens: int) -> int:
        ids = torch.ones((1, tokens), dtype=torch.long, device=self._model.device)
        cache = self._model.base_model(input_ids=ids, use_cache=True).cache
        return sum(tensor.nbytes for tensor in _tensors_in(cache))

    def fits(self, groups: Sequence[SequenceGroup], ahead: int) -> bool:
        return sum(self._bytes(group, ahead) for group in groups) <= self._cache_bytes

    def _bytes(self, group: SequenceGroup, ahead: int) -> int:
        """Returns the group's cache size, in which each sequence has a copy of the prompt."""
        tokens = len(group.prompt) + group.response_inputs(ahead)
        # The rows of sequences that have just finished are only dropped by the next decode.
        rows = self._caches[group][1] if group in self._caches else group.sequences
        return len(rows) * (self._bytes_per_sample + self._bytes_per_token * tokens)

    def prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        states = []
        for group in groups:
            if group.generated:
                hidden, cache = self._recompute(group)
                rows = {sequence: row for row, sequence in enumerate(group.sequences)}
            else:
                hidden, cache = self._run(group, [group.prompt.tolist()], None)
                rows = dict.fromkeys(group.sequences, 0)
            self._caches[group] = cache, rows
            states.append(hidden)
            group.prefilled += len(group.prompt)
        return torch.cat(states)

    def _recompute(self, group: SequenceGroup) -> tuple[Tensor, Any]:
        """Runs the sequences a few at a time, within the token budget, and joins their caches.

        Texts are run whole, since Mamba layers ignore their cache when given several tokens.
        """
        texts = [group.prompt.tolist() + sequence.token_ids for sequence in group.sequences]
        at_once = max(1, default_token_budget(self._model.device) // len(texts[0]))
        hidden, cache = self._run(group, texts[:at_once], None)
        states = [hidden]
        if len(texts) > at_once:
            cache.reorder_cache(torch.arange(len(texts), device=self._model.device) % at_once)
        for start in range(at_once, len(texts), at_once):
            hidden, part = self._run(group, texts[start : start + at_once], None)
            states.append(hidden)
            for joined, piece in zip(_tensors_in(cache), _tensors_in(part), strict=True):
                # Tensors of equal shape are counters, which have no row per sequence.
                if joined.shape != piece.shape:
                    joined[start : start + at_once] = piece
        return torch.cat(states), cache

    def decode(self, groups: Sequence[SequenceGroup]) -> Tensor:
        states = []
        for group in groups:
            cache, rows = self._caches[group]
            kept = [rows[sequence] for sequence in group.sequences]
            if kept != list(range(max(rows.values()) + 1)):
                cache.reorder_cache(torch.tensor(kept, device=self._model.device))
            last = [sequence.token_ids[-1:] for sequence in group.sequences]
            hidden, cache = self._run(group, last, cache)
            self._caches[group] = cache, {sequence: i for i, sequence in enumerate(group.sequences)}
            states.append(hidden)
        return torch.cat(states)

    def _run(self, group: SequenceGroup, ids: list[list[int]], cache: Any) -> tuple[Tensor, Any]:
        input_ids = torch.tensor(ids, device=self._model.device)
        extra = {}
        if cache is None and self._vision:
            extra = self._vision.inputs(input_ids, [group.images] * len(ids))
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)
            group.shift = int(self._vision.shifts(input_ids[0], extra, positions)[0, -1])
        elif cache is not None and self._needs_positions:
            position = len(group.prompt) + group.generated - 1 + group.shift
            extra = {"position_ids": torch.full_like(input_ids, position)}
        output = self._model.base_model(input_ids=input_ids, cache=cache, use_cache=True, **extra)
        # A view would keep the states of all the other tokens in memory.
        return output.last_hidden_state[:, -1].clone(), output.cache

    def release(self, group: SequenceGroup) -> None:
        del self._caches[group]

    def finish(self, group: SequenceGroup, sequence: SampledSequence) -> None:
        """Keeps no prefix, since transformers' cache cannot be cut down to one sequence."""

    def clear_prefixes(self) -> None:
        pass

    def cached_prefix(self, group: SequenceGroup) -> int:
        return 0
