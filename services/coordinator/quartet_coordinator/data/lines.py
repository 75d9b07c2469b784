"""The lines of a text file, with a bound on each one's length."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from quartet.errors import InputError

MAX_ROW_CHARACTERS = 16 << 20
TOO_LONG = "a row must be under 16 Mi characters"


def decoded(file: IO[bytes], newline: str | None = None) -> io.TextIOWrapper:
    return io.TextIOWrapper(file, "utf-8-sig", newline=newline)


def bounded_lines(text: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {TOO_LONG}")
        yield line
