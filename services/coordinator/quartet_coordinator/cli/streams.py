"""Standard output and error that survive a closed pipe, or a terminal that is gone."""

import errno
import io
import os
import signal
import stat
import sys
from collections.abc import Callable
from typing import Any, TextIO


def _exit_as_on_sigpipe() -> None:
    raise SystemExit(128 + signal.SIGPIPE)


_on_closed_pipe: Callable[[], object] = _exit_as_on_sigpipe


def on_closed_pipe(callback: Callable[[], object]) -> None:
    """Sets what happens when the reader of standard output leaves. By default the command ends."""
    global _on_closed_pipe
    _on_closed_pipe = callback


class _Output(io.FileIO):
    """Once nobody can read it, all that is written to it is discarded."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # A terminal that has hung up gives EIO.
            if error.errno not in (errno.EPIPE, errno.EIO) or self._is_file():
                raise
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
            if error.errno == errno.EPIPE and self.fileno() == 1:
                _on_closed_pipe()
            return len(data)

    def _is_file(self) -> bool:
        return stat.S_ISREG(os.fstat(self.fileno()).st_mode)


def _guarded(stream: TextIO) -> TextIO:
    stream.flush()
    output = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    # A model may write characters that the terminal's encoding lacks.
    return io.TextIOWrapper(output, stream.encoding, "backslashreplace", line_buffering=True)


def guard_standard_streams() -> None:
    """Leaves alone a stream that the caller has replaced."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        sys.stdout = _guarded(sys.__stdout__)
    if sys.__stderr__ and sys.stderr is sys.__stderr__:
        sys.stderr = _guarded(sys.__stderr__)
