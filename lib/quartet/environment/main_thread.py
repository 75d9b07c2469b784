"""Noticing code that works only on the main thread, and moving such tools there.

A plain tool runs in a thread, so that it may block. But an alarm, which math-verify and many
graders set, works only on the main thread, and all threads share one working folder. A grader
that catches the resulting error would go on to give a wrong answer.
"""

import asyncio
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

_TIMER_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)


class NeedsMainThread(BaseException):
    """This is not an Exception, so that a grader's own handler does not catch it."""


@dataclass
class ThreadFaults:
    """Records what an episode's threads tried to do, since they may swallow any error."""

    moved_a_tool: bool = False  # If so, the episode has to run again from its start.
    error: str = ""  # This is set by a thread that the environment started, which cannot be moved.


faults: ContextVar[ThreadFaults] = ContextVar("faults")
_running_tool: ContextVar[object] = ContextVar("tool", default=None)
_main_thread_tools: set[object] = set()


async def call_plain_tool(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    # A function that each episode defines anew still has the same code.
    identity = getattr(function, "__code__", None) or function.__name__
    if identity in _main_thread_tools:
        return function(**arguments)

    def call() -> Any:
        _running_tool.set(identity)
        try:
            return function(**arguments)
        except StopIteration as error:
            # A future cannot carry this, so the episode would never wake.
            raise RuntimeError("the tool raised StopIteration") from error

    return await asyncio.to_thread(call)


@contextlib.contextmanager
def _guarding(module: Any, name: str, applies: Callable[..., bool]) -> Iterator[None]:
    original = getattr(module, name)

    @functools.wraps(original)
    def guarded(*arguments: Any, **options: Any) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main or (thread_faults := faults.get(None)) is None or not applies(*arguments):
            return original(*arguments, **options)
        if (tool := _running_tool.get()) is None:
            thread_faults.error = (
                f"a thread called signal.{name} for a time limit, which works only on the main "
                "thread; call that code directly from an environment in a file, or make it a "
                "function in [[rewards]]"
            )
        else:
            _main_thread_tools.add(tool)
            thread_faults.moved_a_tool = True
        raise NeedsMainThread

    setattr(module, name, guarded)
    try:
        yield
    finally:
        setattr(module, name, original)


@contextlib.contextmanager
def watching_threads() -> Iterator[None]:
    """Patches the calls that need the main thread. Enter it before importing the user's code."""
    with (
        _guarding(signal, "signal", lambda number=None, *_: number in _TIMER_SIGNALS),
        _guarding(signal, "alarm", lambda *_: True),
        _guarding(signal, "setitimer", lambda *_: True),
        _guarding(os, "chdir", lambda *_: _running_tool.get() is not None),
    ):
        yield
