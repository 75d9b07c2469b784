"""Computing the hidden states that predict a micro-batch's targets."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from quartet.attention_limits import gated_delta_layers, unpackable_layers
from quartet.batch import Batch, Ints, image_columns
from quartet.errors import InputError, is_device_error, summary
from quartet.models import attention
from quartet.models.device import to_device
from quartet.models.fusion import fuse_layers
from quartet.models.gated_delta import take_over_gated_delta_layers
from quartet.models.last_layer import LastLayer
from quartet.models.loading import text_part
from quartet.models.packing import Bundle, MicroBatch, find_trees, plan_micro_batches, split_trees
from quartet.models.promotion import Float32Activations
from quartet.models.recurrence import SegmentRecurrence
from quartet.models.segments import Segment, SegmentLayout
from quartet.models.ulysses import Ulysses
from quartet.models.vision_inputs import VisionInputs
from quartet.pretrained import context_length

log = logging.getLogger(__name__)


class _UnsuitedError(Exception):
    """The model's architecture does not allow what was tried."""


def default_token_budget(device: torch.device) -> int:
    return 16384 if device.type == "cuda" else 2048


class Decoder:
    """Runs a model packed if that gives what transformers' own attention gives, else padded."""

    def __init__(self, model: PreTrainedModel, vision_inputs: VisionInputs | None = None) -> None:
        self.model, self.vision_inputs = model, vision_inputs
        self.config = model.config.get_text_config()
        self.padding_reason = "packing has not been tried"
        self.trims_last_layer = False
        self._is_recurrent = bool(gated_delta_layers(self.config))
        # A trainer sets these: the ranks that divide each row, and a callback that is told how many
        # sequences each of this rank's tokens stands for.
        self.sequence_group: ProcessGroup | None = None
        self.on_tokens: Callable[[Tensor], None] | None = None
        if model.device.type == "cuda":
            fuse_layers(text_part(model))
        plain = self.config._attn_implementation
        try:
            self._start_packing()
        except _UnsuitedError as error:
            self.padding_reason = str(error)
            log.info("%s runs padded: %s", type(model).__name__, error)
            self._set_attention(plain)
            self._check_causal()
        if self.packs and model.dtype != torch.float32:
            # The probes ran in float32, so they have not called the kernels that training will.
            self.probe()

    @property
    def packs(self) -> bool:
        return not self.padding_reason

    def _set_attention(self, implementation: Any) -> None:
        """Sets the text layers' attention implementation, and leaves a vision tower's alone."""
        only_text = {"text_config": implementation}
        has_towers = hasattr(self.model.config, "text_config")
        self.model.set_attn_implementation(only_text if has_towers else implementation)

    @torch.no_grad()
    def _check_causal(self) -> None:
        ids = self._tensor(np.array([[1, 2, 3, 4], [1, 2, 5, 6]]))
        hidden = self.model.base_model(input_ids=ids, use_cache=False).last_hidden_state
        if not agree(hidden[0, :2], hidden[1, :2]):
            raise InputError(f"{type(self.model).__name__} is not causal: its tokens look ahead")

    def _start_packing(self) -> None:
        if other := unpackable_layers(self.config):
            raise _UnsuitedError(f"it has {' and '.join(sorted(other))} layers")
        if self.vision_inputs and not self.vision_inputs.is_causal:
            raise _UnsuitedError("an image's tokens look ahead")
        if self._is_recurrent:
            take_over_gated_delta_layers(self.model)
        expected = self._probe_in_float32()
        self._set_attention(attention.IMPLEMENTATION)
        self.padding_reason = ""
        if not agree(self._probe_in_float32(), expected):
            raise _UnsuitedError("packed sequences give other results")
        if last := LastLayer.of(text_part(self.model)):
            with contextlib.suppress(_UnsuitedError):
                self.trims_last_layer = agree(self._probe_in_float32(), expected)
            if not self.trims_last_layer:
                last.undo()

    def _probe_in_float32(self) -> Tensor:
        """Runs the probe in float32, since 16-bit rounding could hide a difference or feign one."""
        try:
            if self.model.dtype == torch.float32:
                return self.probe()
            with Float32Activations():
                return self.probe()
        except Exception as error:
            if is_device_error(error):
                raise
            log.info("a trial of %s failed: %s", type(self.model).__name__, summary(error))
            raise _UnsuitedError("its layers cannot take packed sequences") from error

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Returns the hidden states of three short sequences, two of which share a prompt."""
        ids = np.random.default_rng(0).integers(self.config.vocab_size, size=16, dtype=np.int32)
        prompts, columns = [ids[:3], ids[:3], ids[11:13]], {}
        if vision_inputs := self.vision_inputs:
            ids[ids == vision_inputs.token] = 1
            prompts = [np.concatenate([vision_inputs.dummy_ids, prompt]) for prompt in prompts]
            columns = image_columns([vision_inputs.dummy_image] * 3)
        pairs = zip(prompts, (ids[3:7], ids[7:11], ids[13:]), strict=True)
        batch = replace(Batch.of(list(pairs)), **columns)
        return self.hidden_states(batch, find_trees(batch, share=self.packs))

    def check(self, batch: Batch) -> None:
        # A last target is never an input, so it needs no position.
        context = context_length(self.config)
        batch.check(self.config.vocab_size, context and context + 1)
        if self.vision_inputs:
            self.vision_inputs.check(batch)
        elif any(batch.packed_images):
            raise InputError("the batch has images, but the model was not loaded as multimodal")

    def plan(
        self, batch: Batch, budget: int, ranks: int = 1, *, together: int = 0
    ) -> list[list[MicroBatch]]:
        """Returns each rank's micro-batches. Each run of `together` responses stays in one."""
        if together:
            starts = np.flatnonzero(np.diff(batch.response_numbers // together)) + 1
            runs = (run.tolist() for run in np.split(np.arange(len(batch.lengths)), starts))
            bundles: list[Bundle] = [find_trees(batch, share=self.packs, among=r) for r in runs]
        else:
            bundles = split_trees(find_trees(batch, share=self.packs), budget, ranks)
        width = self.config.hidden_size
        return plan_micro_batches(bundles, budget, ranks, width, padded=not self.packs)

    def hidden_states(self, batch: Batch, micro: MicroBatch) -> Tensor:
        """Returns [targets, hidden]: for each target, the final state of the token before it."""
        return self._packed(batch, micro) if self.packs else self._padded(batch, micro)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.model.device, torch.long)

    def _images_of(self, batch: Batch, micro: MicroBatch) -> tuple[list[bytes], Ints]:
        """Returns each tree's images, and the tokens of a dummy image if one had to be added."""
        images = [batch.packed_images[tree.sequences[0]] for tree in micro]
        if self.vision_inputs and not any(images):
            # Ranks that shard a vision tower must all run it, so that their collectives match.
            return [*images, self.vision_inputs.dummy_image], self.vision_inputs.dummy_ids
        return images, np.empty(0, np.int32)

    def _packed(self, batch: Batch, micro: MicroBatch) -> Tensor:
        segments, inputs, rows, copies = [], [], [], []
        end = 0
        for tree in micro:
            prompt = range(end, end + tree.shared)
            segments.append(Segment(prompt))
            inputs.append(batch.token_ids[batch.span(tree.sequences[0])][: tree.shared])
            copies.append(len(tree.sequences))
            end = prompt.stop
            for sequence, length in zip(tree.sequences, tree.branches, strict=True):
                span = batch.span(sequence)
                branch = Segment(range(end, end + length), prompt)
                rows.append(branch.keys[np.flatnonzero(batch.mask[span]) - 1])
                if length:
                    segments.append(branch)
                    inputs.append(batch.token_ids[span][tree.shared : tree.shared + length])
                    copies.append(1)
                    end += length
        packed_images, dummy_ids = self._images_of(batch, micro)
        if len(dummy_ids):
            segments.append(Segment(range(end, end + len(dummy_ids))))
            inputs.append(dummy_ids)
            copies.append(0)
        group = self.sequence_group
        if padding := -end % (group.size() if group else 1):
            segments.append(Segment(range(end, end + padding)))
            inputs.append(np.zeros(padding, np.int32))
            copies.append(0)
        layout = SegmentLayout(segments, self.model.device)
        ids, read = self._tensor(np.concatenate(inputs)), self._tensor(np.concatenate(rows))
        split = Ulysses(layout, len(ids), group) if group else None
        local = split.local_slice if split else slice(None)
        if self.on_tokens:
            self.on_tokens(self._tensor(np.repeat(copies, list(map(len, inputs))))[local])
        else:
            layout.read = self._tensor(np.unique(np.concatenate(rows)))
        positions, images = layout.positions[local], {}
        if self.vision_inputs:
            images = self.vision_inputs.inputs(ids[None], packed_images)
            positions = positions + self.vision_inputs.shifts(ids, images, positions)
        recurrence = SegmentRecurrence(segments, self.model.device) if self._is_recurrent else None
        hidden = attention.run_layers(
            self.model, ids[local], positions, split or layout, recurrence, **images
        )
        return split.rows(hidden, read) if split else hidden.index_select(0, read.to(hidden.device))

    def _padded(self, batch: Batch, micro: MicroBatch) -> Tensor:
        # Padding on the right needs no mask: a causal model never looks at it.
        lengths = np.array([tree.tokens for tree in micro], int)
        packed_images, dummy_ids = self._images_of(batch, micro)
        if len(dummy_ids):
            lengths = np.append(lengths, 0)
        ids = np.zeros((len(lengths), max(lengths.max(), len(dummy_ids))), np.int32)
        ids[-1, : len(dummy_ids)] = dummy_ids
        rows = []
        for row, tree in enumerate(micro):
            span = batch.span(tree.sequences[0])
            ids[row, : tree.tokens] = batch.token_ids[span][: tree.tokens]
            rows.append(row * ids.shape[1] + np.flatnonzero(batch.mask[span]) - 1)
        if self.on_tokens:
            self.on_tokens(self._tensor(np.arange(ids.shape[1]) < lengths[:, None]).flatten())
        inputs = self._tensor(ids)
        images = self.vision_inputs.inputs(inputs, packed_images) if self.vision_inputs else {}
        output = self.model.base_model(input_ids=inputs, use_cache=False, **images)
        hidden: Tensor = output.last_hidden_state.flatten(0, 1)
        return hidden.index_select(0, self._tensor(np.concatenate(rows)).to(hidden.device))


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Returns whether each row is the same but for rounding."""
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    error = (actual.float() - expected.float()).norm(dim=-1)
    return bool((error <= tolerance * expected.float().norm(dim=-1)).all())
