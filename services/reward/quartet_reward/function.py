"""A user's Python function as a scorer."""

import asyncio
import inspect
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, SupportsFloat

from quartet.errors import InputError
from quartet.functions import FunctionFile
from quartet.v1 import reward_pb2
from quartet_reward.fairness import FairQueue
from quartet_reward.scorer import Failure, Score, conversation

log = logging.getLogger(__name__)

_THREADS = 32
# What a function also gets, if it has a parameter of that name.
_EXTRAS: dict[str, Callable[[reward_pb2.Sample], object]] = {
    "messages": conversation,
    "rendered_prompt": lambda sample: sample.rendered_prompt or sample.prompt,
    "rendered_response": lambda sample: sample.rendered_response or sample.response,
}


class FunctionScorer:
    def __init__(self, file: FunctionFile) -> None:
        self._file = file
        function = file.load()
        signature = inspect.signature(function)
        self._extras = _EXTRAS.keys() & signature.parameters.keys()
        try:
            signature.bind("", "", None, **dict.fromkeys(self._extras))
        except TypeError as error:
            raise InputError(
                f"{file.name} in {file.path} must take (prompt, response, label): {error}"
            ) from error
        self._function = function
        self._threads = ThreadPoolExecutor(_THREADS, file.name)
        self._queue = FairQueue(_THREADS)

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        label = json.loads(sample.label_json or "null")
        extra = {name: _EXTRAS[name](sample) for name in self._extras}
        call = partial(self._function, sample.prompt, sample.response, label, **extra)
        try:
            async with self._queue.turn():
                value = await asyncio.wrap_future(self._threads.submit(_guarded, call))
            return _as_score(await value if inspect.isawaitable(value) else value)
        except (Exception, SystemExit) as error:
            log.exception("%s failed", self._file.name)
            return Failure(f"it raised {self._file.describe(error.__cause__ or error)}")


def _guarded(call: partial[Any]) -> Any:
    # A future cannot carry StopIteration, which a bare next() raises; its caller would never wake.
    try:
        return call()
    except StopIteration as error:
        raise RuntimeError from error


def _as_score(value: object) -> Score | Failure:
    details = dict(value) if isinstance(value, Mapping) else {"reward": value}
    reward = details.pop("reward", None)
    if not isinstance(reward, SupportsFloat):
        return Failure(f'it returned {value!r:.80}, not a number or a dict with a "reward"')
    numbers = {str(k): float(v) for k, v in details.items() if isinstance(v, SupportsFloat)}
    return Score(float(reward), numbers)
