"""Checks, each shown as it ends."""

from collections.abc import Awaitable

from quartet.errors import QuartetError
from quartet_coordinator.console import say


class CheckWarning(Exception):
    """The thing that was checked works, but probably not as the user wants."""


class Checklist:
    def __init__(self) -> None:
        self._failures = 0

    async def check(self, subject: str, finding: Awaitable[str | None]) -> bool:
        """Awaits `finding`, which returns what it found or raises with a cause and a remedy."""
        try:
            verdict, text = "ok", await finding
        except CheckWarning as warning:
            verdict, text = "note", str(warning)
        except QuartetError as error:
            verdict, text = "FAIL", str(error)
            self._failures += 1
        say(f"{verdict:5} {subject}" + (f": {text}" if text else ""))
        return verdict != "FAIL"

    def conclude(self) -> None:
        if self._failures:
            raise QuartetError(f"{self._failures} of the checks failed")
