"""The continuous batch: groups join when there is room, and sequences leave as they finish."""

import gc
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quartet.models.device import to_device
from quartet.models.policy import Policy
from quartet_rollout.engine import Response, Truncation
from quartet_rollout.torch_engine.plain_runner import PlainRunner
from quartet_rollout.torch_engine.runner import Runner
from quartet_rollout.torch_engine.sampler import draw, draw_truncated
from quartet_rollout.torch_engine.scheduler import Scheduler
from quartet_rollout.torch_engine.sequences import SampledSequence, SequenceGroup
from quartet_rollout.torch_engine.shared_prompt_runner import SharedPromptRunner


class Batcher:
    def __init__(self, policy: Policy, cache_bytes: int) -> None:
        self._version = 0
        self._head = policy.head
        self._device = policy.model.device
        self._policy, self._cache_bytes = policy, cache_bytes
        self._scheduler = Scheduler(self._device)

    @cached_property
    def _runner(self) -> Runner:
        model, decoder = self._policy.model, self._policy.decoder
        runner = SharedPromptRunner if decoder.packs else PlainRunner
        return runner(model, self._cache_bytes, decoder.vision_inputs)

    def drop_cache(self) -> None:
        """Drops the cache, every unfinished sample, and the CUDA graphs that point into it."""
        self._scheduler = Scheduler(self._device)
        vars(self).pop("_runner", None)
        gc.collect()

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running)

    def add(self, groups: Sequence[SequenceGroup]) -> None:
        self._scheduler.waiting += groups

    def drop(self, requests: Collection[int]) -> None:
        self._release(self._scheduler.drop(requests))

    def restart(self, version: int) -> None:
        """Discards all keys and values after a weight update, so that they are computed again."""
        self._version = version
        self._release(self._scheduler.preempt_all())
        if "_runner" in vars(self):
            self._runner.clear_prefixes()

    @torch.no_grad()
    def step(self) -> list[tuple[int, Response]]:
        """Runs one prefill or decode step. Returns the finished responses, with request ids."""
        self._release(self._scheduler.preempt(self._runner))
        if groups := self._scheduler.admit(self._runner):
            logits = self._prefill(groups)
        else:
            groups = self._scheduler.running
            logits = self._head.logits(self._runner.decode(groups))
        self._sample(groups, logits)
        return self._retire(groups)

    def _prefill(self, groups: Sequence[SequenceGroup]) -> Tensor:
        """Returns each sequence's logits. A new group's are computed once for all its sequences."""
        copies: list[int] = []
        for group in groups:
            copies += [1] * len(group.sequences) if group.generated else [len(group.sequences)]
        logits = self._head.logits(self._runner.prefill(groups))
        return logits.repeat_interleave(torch.tensor(copies, device=self._device), 0)

    def _sample(self, groups: Sequence[SequenceGroup], logits: Tensor) -> None:
        sequences: list[SampledSequence] = []
        rows_by_settings: dict[tuple[float, Truncation | None], list[int]] = {}
        for group in groups:
            settings = group.sampling.temperature, group.sampling.truncation
            rows = rows_by_settings.setdefault(settings, [])
            rows += range(len(sequences), len(sequences) + len(group.sequences))
            sequences += group.sequences
        for (temperature, truncation), rows in rows_by_settings.items():
            uniforms = [sequences[row].random.random() for row in rows]
            selected = logits if len(rows) == len(sequences) else logits[rows]
            points = to_device(np.array(uniforms), self._device)
            if truncation is None:
                tokens, logprobs = draw(selected, temperature, points)
            else:
                tokens, logprobs, kept = draw_truncated(selected, temperature, points, truncation)
                for row, ids in zip(rows, kept, strict=True):
                    sequences[row].kept.append(ids)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                sequences[row].append(token, logprob, self._version)

    def _retire(self, groups: Sequence[SequenceGroup]) -> list[tuple[int, Response]]:
        ended = [(group, sequence) for group in groups for sequence in group.retire()]
        for group, sequence in ended:
            self._runner.finish(group, sequence)
        self._release(self._scheduler.remove_finished())
        return [(group.request, group.response(sequence)) for group, sequence in ended]

    def _release(self, groups: Sequence[SequenceGroup]) -> None:
        for group in groups:
            self._runner.release(group)
