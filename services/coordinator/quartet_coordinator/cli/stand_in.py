"""Handing a command over to a warm process, for which the command's own process then stands in."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from quartet.warm.process import RELAYED_SIGNALS, NotWarm, find_template, is_fork

PACKAGE = "quartet_coordinator.cli"  # Its `preload` makes the coordinator's template.


def relay_signals(send: Callable[[int], None]) -> None:
    """Passes this process's signals, and Ctrl-Z, on to a process that the terminal cannot reach."""

    def suspend(*_: object) -> None:
        send(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        send(signal.SIGCONT)

    signal.signal(signal.SIGTSTP, suspend)
    for number in RELAYED_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: send(number))


def _inherited_descriptors() -> list[int]:
    """Python opens none that is inheritable, so these came from the caller."""
    inherited = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.get_inheritable(int(path.name)):
                inherited.append(int(path.name))
    return inherited


def hand_over(module: str) -> None:
    """Runs `module` warm, with this command's arguments, and ends as that ends.

    It returns if this is that warm process, or if the command has to run cold.
    """
    if is_fork():
        return
    try:
        template = asyncio.run(find_template(PACKAGE, os.environ))
        if template is None:
            return
        inherited = _inherited_descriptors()
        process = template.fork(module, sys.argv[1:], {n: n for n in inherited})
    except NotWarm:
        # The launcher says why, when it starts the services.
        return
    relay_signals(process.send_signal)
    for number in inherited:
        os.close(number)
    if (status := process.wait()) < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)
