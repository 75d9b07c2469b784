"""Standard streams that each episode, task and tool can replace without affecting the others.

`contextlib.redirect_stdout` assigns to `sys.stdout`, which the whole process shares. Episodes that
captured a program's output at the same time would get each other's.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

_NAMES = ("stdin", "stdout", "stderr")
_originals: dict[str, Any] = {}
_current: ContextVar[Mapping[str, Any]] = ContextVar("streams")


def _streams() -> Mapping[str, Any]:
    """Returns this context's streams. A new thread inherits those of the code that started it."""
    return _current.get(None) or getattr(threading.current_thread(), "_streams", _originals)


class _Forwarder:
    """Forwards to the context's stream, since `print` and `input` read `vars(sys)` directly."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        stream = _streams()[self._name]
        # Python discards what is printed while the stream is None.
        if stream is None and attribute in ("write", "flush"):
            return lambda *_: None
        return getattr(stream, attribute)

    def __iter__(self) -> Any:
        return iter(_streams()[self._name])


def _stream_property(name: str) -> property:
    def replace(_: object, stream: Any) -> None:
        stream = _originals[name] if isinstance(stream, _Forwarder) else stream
        _current.set({**_streams(), name: stream})

    return property(lambda _: _streams()[name], replace)


@contextlib.contextmanager
def context_local_streams() -> Iterator[None]:
    """Within the block, an assignment to a standard stream holds only in its own context."""
    for name in _NAMES:
        _originals[name] = getattr(sys, name)
        setattr(sys, name, _Forwarder(name))
    _current.set(_originals)
    properties = {name: _stream_property(name) for name in _NAMES}
    sys.__class__ = type("module", (types.ModuleType,), properties)
    start = threading.Thread.start

    def start_with_streams(thread: threading.Thread) -> None:
        vars(thread)["_streams"] = _streams()
        start(thread)

    threading.Thread.start = start_with_streams  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        threading.Thread.start = start  # type: ignore[method-assign]
        sys.__class__ = types.ModuleType
        vars(sys).update(_originals)
