"""`quartet check-reward`: a user's scoring service against the contract."""

import asyncio
import json
import math
import time
from collections.abc import Mapping, Sequence

from quartet.chat.messages import Conversation
from quartet.chat.samples import sample_of
from quartet.errors import QuartetError
from quartet_coordinator.cli.checklist import Checklist, CheckWarning
from quartet_coordinator.scoring.scorers import (
    CALL_SAMPLES,
    CALLS_PER_REPLICA,
    by_id,
    custom_backend,
    fault_of,
)
from quartet_coordinator.settings.rewards import RewardConfig

_RESPONSES = ("42", "It is forty-two.", "I do not know, but it was a wonderful question!")
_AWKWARD = ("", " \n", 'é 漢字 🙂 \ufffd "quoted" \\ <b> {0} %s', "a\0b\x1b[0m\r\n")
_LONG_CHARACTERS = 100_000


class _Checks:
    def __init__(self, reward: RewardConfig, prompt: str, label: object, row: object) -> None:
        self.backend = custom_backend(reward)
        self._prompt, self._label_json = prompt, json.dumps(label)
        self._row_json = json.dumps(row)

    async def _score(self, responses: Sequence[str], call: int = 0) -> list[float]:
        samples = [
            sample_of(
                Conversation(),
                response,
                id=f"7.{call}.{len(responses) - index}",
                prompt=self._prompt,
                label_json=self._label_json,
                row_json=self._row_json,
                # With no policy, the response's bytes stand in for its tokens.
                token_ids=[*response.encode(), 0],
                rendered_prompt=self._prompt,
                rendered_response=response,
            )
            for index, response in enumerate(responses)
        ]
        answers = by_id(await self.backend.score(samples))
        if unknown := answers.keys() - {sample.id for sample in samples}:
            raise QuartetError(f"a result has the id {unknown.pop()!r:.40}; copy each sample's id")
        for sample in samples:
            if fault := fault_of(answers.get(sample.id, [])):
                raise QuartetError(f"on the response {sample.response!r:.40}: {fault}")
        return [answers[sample.id][0].reward for sample in samples]

    async def one_each(self) -> str:
        return ", ".join(f"{reward:.4g}" for reward in await self._score(_RESPONSES))

    async def independent(self) -> None:
        first = await self._score(_RESPONSES)
        if not _are_close(first, await self._score(_RESPONSES)):
            raise CheckWarning("the same call gave other rewards, so this cannot be told")
        backwards = (await self._score(_RESPONSES[::-1]))[::-1]
        alone = [(await self._score([response]))[0] for response in _RESPONSES]
        if not (_are_close(first, backwards) and _are_close(first, alone)):
            raise QuartetError(
                f"{first} together, {backwards} in reverse and {alone} alone; pair each reward "
                "with its own sample's id, and mask any padding"
            )

    async def accepts(self, responses: Sequence[str]) -> None:
        await self._score(responses)

    async def under_load(self) -> str:
        responses = [f"{_RESPONSES[i % len(_RESPONSES)]} {i}" for i in range(CALL_SAMPLES)]
        start = time.perf_counter()
        await asyncio.gather(*(self._score(responses, call) for call in range(CALLS_PER_REPLICA)))
        rate = CALLS_PER_REPLICA * CALL_SAMPLES / (time.perf_counter() - start)
        return f"{rate:,.0f} samples a second"


def _are_close(some: Sequence[float], others: Sequence[float]) -> bool:
    """Allows for the way that bfloat16 rounds in a batch of another shape."""
    pairs = zip(some, others, strict=True)
    return all(math.isclose(a, b, rel_tol=0.02, abs_tol=0.02) for a, b in pairs)


async def check_reward(
    reward: RewardConfig, prompt: str, label: object, row: Mapping[str, object] = {}
) -> None:
    checklist, checks = Checklist(), _Checks(reward, prompt, label, row)
    try:
        check = checklist.check
        is_reachable = await check("it can be reached", checks.backend.connect(10))
        if is_reachable and await check("each sample gets one finite reward", checks.one_each()):
            await check("a reward does not depend on the other samples", checks.independent())
            await check("empty and unusual text", checks.accepts(_AWKWARD))
            long = "word " * (_LONG_CHARACTERS // 5)
            await check(f"a response of {_LONG_CHARACTERS:,} characters", checks.accepts([long]))
            await check(f"{CALLS_PER_REPLICA} calls of {CALL_SAMPLES} at once", checks.under_load())
    finally:
        await checks.backend.close()
    checklist.conclude()
