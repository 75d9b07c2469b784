"""Showing a run's lines. In a notebook or a terminal, the steps share one line with a bar."""

import re
from typing import TextIO

_STEP = re.compile(r"step (\d+)/(\d+) ")
_BAR = 20


class Progress:
    def __init__(self, output: TextIO) -> None:
        self._output, self._width = output, 0
        self._redraws = output.isatty() or type(output).__module__.startswith("ipykernel")

    def show(self, line: str) -> None:
        if self._redraws and (match := _STEP.match(line)):
            bar = "#" * (_BAR * int(match[1]) // max(1, int(match[2])))
            text = f"{match[0]}[{bar:.<{_BAR}}]{line[match.end() :].rstrip()}"
            self._output.write(f"\r{text:<{self._width}}")
            self._width = len(text)
        else:
            self._output.write(f"\n{line}" if self._width else line)
            self._width = 0
        self._output.flush()
