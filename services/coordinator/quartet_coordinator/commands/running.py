"""Running a command's work, with its log, its telemetry and its signals."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine

from quartet.errors import QuartetError, summary
from quartet.telemetry.export import start_exporting, start_logging
from quartet_coordinator.launch.environment import keep_freed_memory
from quartet_coordinator.run.folder import RunFolder

log = logging.getLogger(__name__)


def run_logged(folder: RunFolder, work: Callable[[], Coroutine[None, None, None]]) -> None:
    async def interruptible() -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await work()

    folder.logs.mkdir(exist_ok=True)
    path = folder.logs / "coordinator.log"
    start_logging(path)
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
        raise QuartetError(f"{summary(error)}\nThe traceback is in {path}") from error
