"""Text for a terminal."""

import logging
import sys
from collections.abc import Sequence
from typing import TextIO

from quartet.url_secrets import hide_secrets


def printable(text: str, keep: str = "") -> str:
    """Escapes control characters, so that a model's or a file's text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def excerpt(text: str) -> str:
    return printable(text if len(text) <= 200 else f"{text[:200]}...")


def say(text: str = "", file: TextIO | None = None) -> None:
    print(printable(text, keep="\n"), file=file or sys.stdout, flush=True)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Aligns rows under the headings in the first row. Empty columns are left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]


def report(event: str) -> None:
    """Writes something that happened to the run to the terminal and to the log."""
    logging.getLogger("quartet_coordinator").warning("%s", event)
    say(hide_secrets(event))


def abridged(names: Sequence[str], limit: int, separator: str = ", ") -> str:
    """Joins the first `limit` names, and says how many more there are."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + more
