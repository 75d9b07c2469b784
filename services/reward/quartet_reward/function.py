"""A user's Python function as a scorer."""

import asyncio
import inspect
import json
import logging
import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, SupportsFloat

from quartet.errors import InputError, summary
from quartet.functions import FunctionFile
from quartet.v1 import reward_pb2
from quartet_reward.scorer import Failure, Score, conversation

log = logging.getLogger(__name__)

_THREADS = 32


def _import(file: FunctionFile) -> types.ModuleType:
    """Run the very bytes that were hashed, once. The file may import its neighbours."""
    name = f"quartet_user_{file.sha256[:16]}"
    if name not in sys.modules:
        sys.path.append(str(file.path.parent))
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(file.path)
        try:
            exec(compile(file.source, file.path, "exec"), module.__dict__)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"importing {file.path} raised {_describe(error, file)}") from error
    return sys.modules[name]


def _describe(error: BaseException, file: FunctionFile) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file.path)]
    return summary(error) + (f" ({file.path.name}, line {lines[-1]})" if lines else "")


class FunctionScorer:
    def __init__(self, file: FunctionFile) -> None:
        self._file = file
        function = getattr(_import(file), file.name, None)
        if not callable(function):
            raise InputError(f"{file.path} has no function {file.name}")
        signature = inspect.signature(function)
        self._takes_messages = "messages" in signature.parameters
        try:
            signature.bind("", "", None, **({"messages": []} if self._takes_messages else {}))
        except TypeError as error:
            raise InputError(
                f"{file.name} in {file.path} must take (prompt, response, label): {error}"
            ) from error
        self._function = function
        self._threads = ThreadPoolExecutor(_THREADS, file.name)

    async def score(self, samples: Sequence[reward_pb2.Sample]) -> list[Score | Failure]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: reward_pb2.Sample) -> Score | Failure:
        label = json.loads(sample.label_json or "null")
        extra = {"messages": conversation(sample)} if self._takes_messages else {}
        call = partial(self._function, sample.prompt, sample.response, label, **extra)
        try:
            value = await asyncio.wrap_future(self._threads.submit(_guarded, call))
            return _as_score(await value if inspect.isawaitable(value) else value)
        except (Exception, SystemExit) as error:
            log.exception("%s failed", self._file.name)
            return Failure(f"it raised {_describe(error.__cause__ or error, self._file)}")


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
