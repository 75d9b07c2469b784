"""Text for a terminal."""

import sys
from typing import TextIO


def printable(text: str, keep: str = "") -> str:
    """Escape control characters, so that a model's or a file's text cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def say(text: str = "", file: TextIO | None = None) -> None:
    print(printable(text, keep="\n"), file=file or sys.stdout, flush=True)
