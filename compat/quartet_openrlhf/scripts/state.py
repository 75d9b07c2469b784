"""What a script changes as it goes: variables, arguments and its folder."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tree_sitter import Node

from quartet.errors import InputError
from quartet_openrlhf.scripts.words import (
    MOST_CHARACTERS,
    UNKNOWN,
    Words,
    text_of,
    unknown,
    without_unset,
)

_COMPARISONS = {"-eq": "eq", "-ne": "ne", "-lt": "lt", "-le": "le", "-gt": "gt", "-ge": "ge"}


class State(Words):
    def __init__(self, arguments: Sequence[str], parse: Callable[[str], Node]) -> None:
        super().__init__(arguments, parse)
        self.doubts = 0  # This counts the enclosing branches that may not be taken.
        self._folders: list[Path] = []
        self._locals: list[dict[str, list[str] | None]] = []  # Each call hides these values.

    @contextlib.contextmanager
    def calling(self, arguments: Sequence[str]) -> Iterator[None]:
        outer, self.arguments = self.arguments, [self.arguments[0], *arguments]
        self._locals.append({})
        try:
            yield
        finally:
            for name, values in self._locals.pop().items():
                self.assign(name, values or [])
            self.arguments = outer

    @contextlib.contextmanager
    def maybe_skipped(self, doubtful: bool = True) -> Iterator[None]:
        variables = self.variables
        before = dict(variables) if doubtful else {}
        self.doubts += doubtful
        yield
        self.doubts -= doubtful
        for name, values in variables.items():
            if doubtful and values != before.get(name):
                variables[name] = [unknown(f"the branch that sets {name}")]

    @contextlib.contextmanager
    def subshell(self) -> Iterator[None]:
        """Restores the variables, the arguments and the folder afterwards, as a subshell does."""
        before = dict(self.variables), list(self.arguments), self.folder
        yield
        self.variables.clear()
        self.variables.update(before[0])
        self.arguments, self.folder = before[1:]

    def assign(self, name: str, values: list[str]) -> None:
        if sum(map(len, values)) + len(values) > MOST_CHARACTERS:
            raise InputError(f"${name} grows past {MOST_CHARACTERS} characters")
        self.variables[name] = values

    def assignment(self, node: Node) -> None:
        name, value = text_of(node.named_children[0]), node.child_by_field_name("value")
        appends = any(child.type == "+=" for child in node.children)
        before = self.variables.get(name, []) if appends else []
        if "[" in name:
            self.assign(name.partition("[")[0], [unknown(f"the assignment to {name}")])
        elif value is not None and value.type == "array":
            items = [child for child in value.named_children if child.type != "comment"]
            self.assign(name, before + self.split(items))
        else:
            self.assign(name, ["".join(before[:1]) + (self.whole(value) if value else "")])

    def declaration(self, node: Node) -> None:
        kind, variables = text_of(node.children[0]), self.variables
        for child in (child for child in node.named_children if not text_of(child).startswith("-")):
            name = re.split(r"\W", text_of(child))[0]
            if self._locals and kind in ("local", "declare"):
                self._locals[-1].setdefault(name, variables.get(name))
            if child.type == "variable_assignment":
                self.assignment(child)
            elif kind in ("unset", "local"):
                self.assign(name, [])

    def arithmetic(self, expression: str) -> bool | None:
        for name in re.findall(r"(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=))|(?:\+\+|--)(\w+)", expression):
            self.assign("".join(name), [unknown(f"(({expression}))")])
        value = self.calculate(expression)
        return value != "0" if value else None

    def shift(self, words: Sequence[str]) -> None:
        name, *given = self.arguments
        count = self.calculate("".join(words[1:2]) or "1")
        rest = words[2:] if words[0] == "set" else given[int(count or 0) :]
        doubtful = self.doubts or not (count or words[0] == "set")
        self.arguments = [name, *([unknown("shift")] * len(given) if doubtful else rest)]

    def move(self, words: Sequence[str]) -> None:
        if words[0] == "pushd":
            self._folders.append(self.folder)
        if words[0] == "popd" and self._folders:
            self.folder = self._folders.pop()
        elif len(words) == 2 and UNKNOWN not in words[1]:
            self.folder /= words[1]

    def test(self, words: Sequence[str]) -> bool | None:
        words = list(map(without_unset, words))
        if any(UNKNOWN in word for word in words):
            return None
        match words:
            case ["!", *rest]:
                return None if (holds := self.test(rest)) is None else not holds
            case ["-z" | "-n" as kind, value]:
                return bool(value) == (kind == "-n")
            case ["-e" | "-f" | "-d", path]:
                return (self.folder / path[:255]).exists()
            case [left, "=" | "==" | "!=" as kind, right] if not re.search(r"[*?[]", right):
                return (left == right) == (kind != "!=")
            case [left, kind, right] if kind in _COMPARISONS and (left + right)[:18].isdecimal():
                compare = getattr(operator, _COMPARISONS[kind])
                return bool(compare(int(left[:18] or 0), int(right[:18] or 0)))
        return None
