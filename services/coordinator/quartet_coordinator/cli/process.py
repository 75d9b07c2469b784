"""Running a command's work, with its log, its telemetry and its signals."""

import asyncio
import errno
import logging
import math
import signal
from collections.abc import Callable, Coroutine
from typing import Any

from quartet.errors import QuartetError, summary
from quartet.telemetry.export import start_exporting, start_logging
from quartet.url_secrets import hide_secrets
from quartet_coordinator.cli.streams import on_closed_pipe
from quartet_coordinator.cluster.launchers.env_vars import keep_freed_memory
from quartet_coordinator.console import report
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.training.stop import StopRequest

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 2


class _SecretHidingFormatter(logging.Formatter):
    def __init__(self, inner: logging.Formatter | None) -> None:
        super().__init__()
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        return hide_secrets(self._inner.format(record))


def _handle_signals(task: asyncio.Task[Any], stop: StopRequest) -> None:
    """The first Ctrl-C, SIGTERM, SIGHUP or closed pipe lets a run save. A second ends it."""
    loop, is_stopping, terminated_at = asyncio.get_running_loop(), False, -math.inf

    def on_signal() -> None:
        nonlocal is_stopping
        is_stopping = True
        if stop.is_watched and not stop.asked.is_set():
            stop.asked.set()
            report("Saving, and then stopping. A second signal stops at once.")
        else:
            task.cancel()

    def on_hangup() -> None:
        # One lost terminal brings several of these, so none counts as a second request.
        if not is_stopping:
            on_signal()

    def on_terminate() -> None:
        # Slurm signals each of a job's processes, and a sweep or a warm command passes its own on.
        nonlocal terminated_at
        if loop.time() > terminated_at + _REPEAT_SECONDS:
            terminated_at = loop.time()
            on_signal()

    loop.add_signal_handler(signal.SIGINT, on_signal)
    loop.add_signal_handler(signal.SIGTERM, on_terminate)
    # Under `nohup`, a run goes on.
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        loop.add_signal_handler(signal.SIGHUP, on_hangup)
    # Once the work is over, the command only has its last lines to print.
    on_closed_pipe(lambda: loop.is_closed() or loop.call_soon_threadsafe(on_hangup))


def run_logged(
    folder: RunFolder,
    work: Callable[[], Coroutine[None, None, None]],
    stop: StopRequest | None = None,
) -> None:
    async def interruptible() -> None:
        task = asyncio.current_task()
        assert task is not None
        _handle_signals(task, stop or StopRequest())
        await work()

    folder.logs.mkdir(exist_ok=True)
    path = folder.logs / "coordinator.log"
    start_logging(path)
    for handler in logging.getLogger().handlers:
        handler.setFormatter(_SecretHidingFormatter(handler.formatter))
    # Otherwise a full disk would bring a traceback for each line.
    logging.raiseExceptions = False
    start_exporting("coordinator")
    keep_freed_memory()
    try:
        asyncio.run(interruptible())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except Exception as error:
        log.exception("it failed")
        if isinstance(error, QuartetError):
            raise
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise QuartetError(
                f"the disk of {folder.path} is full; make room, and run the same command again"
            ) from error
        raise QuartetError(f"{summary(error)}\nThe traceback is in {path}") from error
