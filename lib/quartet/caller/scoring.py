"""Scoring with a callable in the caller's process."""

import asyncio
import contextlib
import signal
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from quartet.caller.references import PREFIX
from quartet.errors import summary
from quartet.rewards.calling import cause_of, reward_function, score
from quartet.rewards.function import Outcome
from quartet.rewards.inputs import Inputs

_QUARTET = Path(__file__).parents[1]


class _TimedOut(BaseException):
    """This is not an Exception, so that a grader's own handler does not catch it."""


def _time_out(*_: object) -> NoReturn:
    raise _TimedOut


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. An alarm that was set before goes on afterwards."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    start, handler = time.monotonic(), signal.signal(signal.SIGALRM, _time_out)
    left, interval = signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if left:
            left = max(left - (time.monotonic() - start), 1e-3)
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def describe(error: BaseException) -> str:
    """Returns the error, with the last line of the user's code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [f for f in frames if not Path(f.filename).is_relative_to(_QUARTET)]
    last = next((f for f in users[::-1] if "site-packages" not in f.filename), None)
    return summary(error) + (f" ({last.name}, line {last.lineno})" if last else "")


class CallableScorer:
    def __init__(
        self, reference: str, function: Callable[..., Any], on_error: Callable[[Any], None]
    ) -> None:
        self.reward = reward_function(function, reference.removeprefix(PREFIX))
        self._on_error = on_error

    def _failed(self, error: BaseException, count: int, timeout: float) -> list[Outcome]:
        if isinstance(error, _TimedOut):
            return [{"error": f"no answer within its timeout of {timeout:g} s"}] * count
        self._on_error(error)
        return [{"error": cause_of(error, describe)}] * count

    def score(
        self, samples: Sequence[Inputs], timeout: float
    ) -> list[Outcome] | Awaitable[list[Outcome]]:
        """Calls the function once. If it is async, the result has yet to be awaited."""
        try:
            with _time_limit(timeout):
                result = score(self.reward, samples)
        except (Exception, SystemExit, _TimedOut) as error:
            return self._failed(error, len(samples), timeout)
        return result if isinstance(result, list) else self._finish(result, len(samples), timeout)

    async def _finish(
        self, result: Awaitable[list[Outcome]], count: int, timeout: float
    ) -> list[Outcome]:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await result
        except (Exception, SystemExit) as error:
            return self._failed(_TimedOut() if limit.expired() else error, count, timeout)
