"""One command's flags, and an account of what became of each."""

import contextlib
import difflib
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from quartet_coordinator.data.formats import is_hub_id
from quartet_openrlhf.scripts.names import NAMES, REFUSED, UNNEEDED
from quartet_openrlhf.scripts.shell import Command
from quartet_openrlhf.scripts.words import UNKNOWN

T = TypeVar("T")
TRANSLATED, NOT_NEEDED, REFUSAL = "translated", "not needed", "refused"


class Refusal(Exception):
    """A flag cannot be translated. `Flags` has already recorded why."""


def real(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def whole(text: str) -> int:
    if (value := real(text)) != int(value):
        raise ValueError(text)
    return int(value)


class Flags:
    """Translates flags. Each setting is credited to the flags read since the previous setting."""

    def __init__(self, command: Command) -> None:
        self.program, self.folder = command.program, command.folder
        self.settings: dict[str, Any] = {}
        self.notes: list[str] = []  # They say where the run will differ from OpenRLHF's.
        self._values: dict[str, list[str]] = {}
        self._spellings: dict[str, str] = {}
        self._outcomes: dict[str, tuple[str, str]] = {}
        self._read: list[str] = []
        name = ""
        for word in command.arguments:
            if word.startswith("--") and not re.search(r"\s", word.partition("=")[0]):
                spelling, equals, value = word.partition("=")
                self._values[name := self._recognise(spelling)] = [value] if equals else []
            elif name and not (UNKNOWN in word and self._values[name]):
                self._values[name].append(word)
            else:
                self._spellings[word] = word.replace(UNKNOWN, "")
                why = "it is no flag, or only running the script would tell"
                self._outcomes[word] = REFUSAL, why

    def _recognise(self, spelling: str) -> str:
        key = spelling[2:]
        # Like argparse, this accepts an unambiguous prefix of a name.
        fitting = (
            {NAMES[key]} if key in NAMES else {n for k, n in NAMES.items() if k.startswith(key)}
        )
        name = fitting.pop() if len(fitting) == 1 else spelling
        self._spellings[name] = spelling
        if name == spelling:
            close = difflib.get_close_matches(key[:100], NAMES, n=1)
            hint = f"; did you mean --{close[0]}?" if close else ""
            self._outcomes[name] = REFUSAL, f"OpenRLHF v0.8 to v0.11 has no such flag{hint}"
        return name

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def mention(self, name: str) -> bool:
        """Returns whether the flag is given and not empty, without reading its value."""
        self._read.append(name)
        return name in self and self._values[name] != [""]

    def on(self, name: str) -> bool:
        self._read.append(name)
        if self._values.get(name):
            self.refuse(name, "it takes no value")
        return name in self

    def many(self, name: str, kind: Callable[[str], T], default: Sequence[T]) -> list[T]:
        self._read.append(name)
        if name not in self:
            return list(default)
        if not (values := self._values[name]):
            self.refuse(name, "it has no value; is a variable unset?")
        for value in (value for value in values if UNKNOWN in value):
            what = value.split(UNKNOWN)[1]
            self.refuse(name, f"its value depends on {what}; export that, or write the value in")
        try:
            return list(map(kind, values))
        except ValueError:
            wanted = "a whole number" if kind is whole else "a number"
            self.refuse(name, f"{' '.join(values):.40} is not {wanted}")

    def get(self, name: str, default: T) -> T:
        """Returns the flag's one value, converted to the type of `default`."""
        kind: Any = {int: whole, float: real}.get(type(default), str)
        value, *more = self.many(name, kind, [default])
        if more:
            self.refuse(name, "it takes one value; put text with spaces in quotes")
        return value

    def need(self, name: str) -> str:
        if not (value := self.get(name, "")):
            self.refuse(name, f"{self.program} needs it")
        return value

    def pair(self, name: str, default: Sequence[float]) -> list[float]:
        if len(values := self.many(name, real, default)) != 2:
            self.refuse(name, "it takes two numbers")
        return values

    def choice(self, name: str, meanings: dict[str, T]) -> T:
        """Returns the meaning of the flag's value. The first of `meanings` is the default."""
        if (value := self.get(name, next(iter(meanings)))) not in meanings:
            self.refuse(name, f"Quartet has {', '.join(meanings)}, but not {value:.40}")
        return meanings[value]

    def is_actors(self, name: str) -> bool:
        return self._spellings.get(name, "--actor.").startswith("--actor.")

    @property
    def is_flat(self) -> bool:
        return not any("." in spelling for spelling in self._spellings.values())

    def is_known(self, name: str) -> bool:
        return not any(UNKNOWN in value for value in self._values.get(name, ()))

    def path(self, text: str, *, may_be_id: bool = False) -> str:
        """Resolves a path from the script's working folder. A hub id is returned unchanged."""
        path = Path(os.path.normpath(self.folder / text[:4096]))
        is_id = is_hub_id(text) or (may_be_id and re.fullmatch(r"\w[\w.-]*", text))
        return text if is_id and not os.path.exists(path) else str(path)  # noqa: PTH110

    def set(self, key: str, value: Any) -> None:
        """Sets a config key and credits the flags just read. A value of None leaves the key out."""
        if value is not None:
            *tables, last = key.split(".")
            table = self.settings
            for name in tables:
                table = table.setdefault(name, {})
            table[last] = value
        for name in filter(self.__contains__, dict.fromkeys(self._read)):
            outcome, keys = self._outcomes.get(name, (TRANSLATED, ""))
            if outcome == TRANSLATED and value is not None:
                self._outcomes[name] = outcome, f"{keys}, {key}".removeprefix(", ")
        self._read = []

    def forget(self) -> None:
        """Stops the flags just read from being credited to the next setting."""
        self._read = []

    def excuse(self, name: str, why: str) -> None:
        if name in self:
            self._outcomes[name] = NOT_NEEDED, why

    def refuse(self, name: str, why: str) -> NoReturn:
        self._spellings.setdefault(name, f"--{name}")
        self._outcomes[name], self._read = (REFUSAL, why), []
        raise Refusal

    def translate(self, parts: Sequence[Callable[["Flags"], None]]) -> None:
        for part in parts:
            with contextlib.suppress(Refusal):
                part(self)

    def account(self) -> list[tuple[str, str, str]]:
        """Returns each flag as it was spelled, its outcome, and its config keys or the reason."""
        refused = any(outcome == REFUSAL for outcome, _ in self._outcomes.values())
        other = "not looked at, for a refusal" if refused else "it has no effect beside these flags"
        rows = []
        for name, spelling in self._spellings.items():
            why = UNNEEDED.get(name) or UNNEEDED.get(name.removeprefix("critic."), other)
            default = (REFUSAL, REFUSED[name]) if name in REFUSED else (NOT_NEEDED, why)
            rows.append((spelling, *self._outcomes.get(name, default)))
        return rows
