"""The continuous batch: families join when there is room, and samples leave as they end."""

import gc
from collections import deque
from collections.abc import Collection, Sequence
from functools import cached_property

import torch
from torch import Tensor

from quartet.models.decoder import default_token_budget
from quartet.models.policy import Policy
from quartet_rollout.engine import Response, Truncation
from quartet_rollout.torch_engine.family import Family
from quartet_rollout.torch_engine.runners import PlainRunner, Runner, SharedPromptRunner
from quartet_rollout.torch_engine.sampler import draw, draw_truncated

_MOST_SAMPLES = {"cpu": 256, "cuda": 1024}


class Batcher:
    def __init__(
        self, policy: Policy, cache_bytes: int, truncation: Truncation | None = None
    ) -> None:
        self._truncation = truncation
        self._version = 0
        self._head = policy.head
        self._device = policy.model.device
        self._policy, self._cache_bytes = policy, cache_bytes
        self._waiting: deque[Family] = deque()
        self._running: list[Family] = []

    @cached_property
    def _runner(self) -> Runner:
        model, decoder = self._policy.model, self._policy.decoder
        if decoder.packs:
            return SharedPromptRunner(model, self._cache_bytes, decoder.sight)
        return PlainRunner(model, decoder.sight)

    def drop_cache(self) -> None:
        """With any graphs, which hold addresses, and any samples."""
        self._waiting.clear()
        self._running.clear()
        vars(self).pop("_runner", None)
        gc.collect()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, families: Sequence[Family]) -> None:
        self._waiting += families

    def drop(self, requests: Collection[int]) -> None:
        self._waiting = deque(f for f in self._waiting if f.request not in requests)
        self._release([family for family in self._running if family.request in requests])

    @torch.no_grad()
    def restart(self, version: int) -> None:
        """The weights have changed: compute the running samples' keys and values again."""
        self._version = version
        if "_runner" in vars(self):
            self._runner.forget()
        for family in self._running[::-1]:
            self._runner.release(family)
        for family in self._running:
            self._runner.prefill([family])

    @torch.no_grad()
    def step(self) -> list[tuple[int, Response]]:
        """Give some samples one more token. Returns those that ended, each with its request."""
        if families := self._admit():
            sizes = torch.tensor([family.size for family in families], device=self._device)
            logits = self._head.logits(self._runner.prefill(families)).repeat_interleave(sizes, 0)
        else:
            families = self._running
            logits = self._head.logits(self._runner.decode(families))
        self._sample(families, logits)
        ended = [(family, member) for family in families for member in family.retire()]
        for family, member in ended:
            if family.continues is not None and not self._policy.decoder.sight:
                self._runner.remember(family, member)
        self._release([family for family in families if not family.members])
        return [(family.request, family.response(member)) for family, member in ended]

    def _admit(self) -> list[Family]:
        admitted: list[Family] = []
        samples = sum(len(family.members) for family in self._running)
        tokens = 0
        while self._waiting and tokens < default_token_budget(self._device):
            family = self._waiting[0]
            samples += family.size
            if self._running and not (
                samples <= _MOST_SAMPLES[self._device.type]
                and self._runner.fits([*self._running, family])
            ):
                break
            tokens += len(family.prompt) - self._runner.known(family)
            admitted.append(self._waiting.popleft())
            self._running.append(family)
        return admitted

    def _sample(self, families: Sequence[Family], logits: Tensor) -> None:
        members = [member for family in families for member in family.members]
        temperatures = [family.sampling.temperature for family in families for _ in family.members]
        for temperature in set(temperatures):
            rows = [row for row, own in enumerate(temperatures) if own == temperature]
            uniforms = [members[row].random.random() for row in rows]
            own = logits if len(rows) == len(members) else logits[rows]
            points = torch.tensor(uniforms, dtype=torch.float64, device=self._device)
            if self._truncation is None:
                tokens, logprobs = draw(own, temperature, points)
            else:
                tokens, logprobs, kept = draw_truncated(own, temperature, points, self._truncation)
                for row, ids in zip(rows, kept, strict=True):
                    members[row].kept.append(ids)
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                members[row].append(token, logprob, self._version)

    def _release(self, families: Sequence[Family]) -> None:
        for family in families:
            self._running.remove(family)
            self._runner.release(family)
