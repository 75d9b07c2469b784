"""Finding OpenRLHF's commands in a shell script, by reading it."""

import contextlib
import operator
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from quartet.errors import InputError
from quartet_openrlhf.scripts.words import (
    MOST_CHARACTERS,
    UNKNOWN,
    Words,
    text_of,
    unknown,
    without_unset,
)

_MOST_STATEMENTS = 20_000
_PROGRAM = re.compile(r"(?:.*/)?openrlhf[./]cli[./](\w+)(?:\.py)?")
_ONLY_TEXT = {"echo", "printf", "pkill", "pgrep", "grep", ":"}
_JUMPS = ("exit", "return", "break", "continue")
# Commands that are run for their status, which is not known.
_QUESTIONS = {"grep", "pgrep", "command", "which", "type", "hash"}
_COMPARISONS = {"-eq": "eq", "-ne": "ne", "-lt": "lt", "-le": "le", "-gt": "gt", "-ge": "ge"}


@dataclass(frozen=True)
class Command:
    program: str  # such as train_sft
    arguments: Sequence[str]
    folder: Path
    certain: bool  # that it runs, and just once


def read_script(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it in that encoding") from error
    if len(text) > MOST_CHARACTERS or re.search("[\0-\2]", text):
        raise InputError(f"{path} is not a shell script of up to {MOST_CHARACTERS} characters")
    # In a pasted command, white space after a backslash is never meant.
    return re.sub(r"(?<!\\)\\[ \t]+$", r"\\", text, flags=re.M) + "\n"


def _leaves(node: Node) -> Iterator[Node]:
    if node.type.endswith("_expression") or node.type == "test_command":
        for child in node.children:
            yield from _leaves(child)
    elif node.type not in ("[", "]", "[[", "]]"):
        yield node


def _next_line(command: Node) -> str:
    """The grammar takes a line of several assignments for the start of the next line's command."""
    name, source = command.child_by_field_name("name"), command.text or b""
    if name is None or name.prev_sibling is None:
        return ""
    end, start = (at - command.start_byte for at in (name.prev_sibling.end_byte, name.start_byte))
    return source[start:].decode() if re.search(rb"(?<!\\)\n", source[end:start]) else ""


class _Jump(Exception):
    """An `exit`, `return`, `break` or `continue` that is sure to be reached."""


@contextlib.contextmanager
def _landing(*kinds: str) -> Iterator[list[str]]:
    taken: list[str] = []
    try:
        yield taken
    except _Jump as jump:
        if str(jump) not in kinds:
            raise
        taken.append(str(jump))


class Script:
    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        self._parser = Parser(Language(tree_sitter_bash.language()))
        self._words = Words([str(path), *arguments], self._parse)
        self._functions: dict[str, Node] = {}
        self._doubts = self._statements = self._programs = 0
        self._path, self._folders = path, list[Path]()
        self._locals: list[dict[str, list[str] | None]] = []  # what each call has hidden
        self.commands: list[Command] = []
        self.stray_flags: list[str] = []  # that a comment or a lost backslash has cut off
        try:
            with _landing(*_JUMPS) as self.early_end:
                self._run(self._parse(read_script(path)))
        except RecursionError:
            raise InputError(f"{path} is too deeply nested, or calls itself") from None
        self.taken_as_empty = sorted(self._words.taken_as_empty)

    def _parse(self, text: str) -> Node:
        self._spend(len(text) // 1000)
        return self._parser.parse(text.encode(errors="replace")).root_node

    def _spend(self, statements: int) -> None:
        self._statements += statements
        if self._statements > _MOST_STATEMENTS:
            raise InputError(f"{self._path} takes over {_MOST_STATEMENTS} statements")

    @contextlib.contextmanager
    def _perhaps(self, doubtful: bool = True) -> Iterator[None]:
        variables = self._words.variables
        before = dict(variables) if doubtful else {}
        self._doubts += doubtful
        yield
        self._doubts -= doubtful
        for name in [own for own in variables if doubtful and variables[own] != before.get(own)]:
            variables[name] = [unknown(f"the branch that sets {name}")]

    def _assign(self, name: str, values: list[str]) -> None:
        if sum(map(len, values)) + len(values) > MOST_CHARACTERS:
            raise InputError(f"${name} grows past {MOST_CHARACTERS} characters")
        self._words.variables[name] = values

    def _run(self, node: Node, here: str | None = None) -> bool | None:
        """Whether it succeeds, if that is known."""
        self._spend(1)
        field = node.child_by_field_name
        for child in node.named_children:
            if child.type in ("file_redirect", "ERROR"):
                self._check(child)
        if node.type == "command" and (rest := _next_line(node)):
            for child in node.named_children:
                if child.type == "variable_assignment":
                    self._assignment(child)
            return self._run(self._parse(rest).named_children[0], here)
        if node.type == "command":
            parts = [field("name"), *node.children_by_field_name("argument")]
            return self._command(self._words.split(list(filter(None, parts))), here)
        if node.type == "variable_assignment":
            self._assignment(node)
        elif node.type == "function_definition":
            self._functions[text_of(node.named_children[0])] = node.named_children[-1]
        elif node.type == "test_command":
            return self._test([self._words.whole(leaf) for leaf in _leaves(node)])
        elif node.type == "negated_command":
            outcome = self._run(node.named_children[0])
            return None if outcome is None else not outcome
        elif node.type == "compound_statement" and text_of(node).startswith("(("):
            return self._arithmetic(text_of(node)[2:-2])
        elif node.type in ("declaration_command", "unset_command"):
            self._declaration(node)
        elif node.type == "subshell":
            with self._apart():
                for child in node.named_children:
                    self._run(child)
        elif node.type == "redirected_statement" and (body := field("body")):
            documents = [own for own in node.children if own.type == "heredoc_redirect"]
            return self._run(body, self._words.here_document(documents[0]) if documents else None)
        elif node.type == "list":
            return self._list(node)
        elif node.type == "if_statement":
            self._branches(node)
        elif node.type == "for_statement" and (body := field("body")):
            for value in self._words.split(node.children_by_field_name("value")):
                self._assign(text_of(node.named_children[0]), [value])
                with _landing("break", "continue") as jumps:
                    self._run(body)
                if "break" in jumps:
                    break
        else:
            with self._perhaps(
                node.type in ("while_statement", "case_statement", "c_style_for_statement")
            ):
                for child in node.named_children:
                    self._run(child)
        return True

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """As in a subshell."""
        words = self._words
        before = dict(words.variables), list(words.arguments), words.folder
        with _landing(*_JUMPS):
            yield
        words.variables.clear()
        words.variables.update(before[0])
        words.arguments, words.folder = before[1:]

    def _arithmetic(self, expression: str) -> bool | None:
        for name in re.findall(r"(\w+)\s*(?:\+\+|--|[-+*/]?=(?!=))|(?:\+\+|--)(\w+)", expression):
            self._assign("".join(name), [unknown(f"(({expression}))")])
        value = self._words.calculate(expression)
        return value != "0" if value else None

    def _declaration(self, node: Node) -> None:
        kind, variables = text_of(node.children[0]), self._words.variables
        for child in (own for own in node.named_children if not text_of(own).startswith("-")):
            name = re.split(r"\W", text_of(child))[0]
            if self._locals and kind in ("local", "declare"):
                self._locals[-1].setdefault(name, variables.get(name))
            if child.type == "variable_assignment":
                self._assignment(child)
            elif kind in ("unset", "local"):
                self._assign(name, [])

    def _check(self, node: Node) -> None:
        if re.search(r"\s--\w", text_of(node)):
            raise InputError(
                f"{self._path}, line {node.start_point.row + 1}: cannot tell which command "
                f"{text_of(node).strip():.60} belongs to; is there a <placeholder> to fill in?"
            )

    def _assignment(self, node: Node) -> None:
        name, value = text_of(node.named_children[0]), node.child_by_field_name("value")
        appends = any(child.type == "+=" for child in node.children)
        before = self._words.variables.get(name, []) if appends else []
        if "[" in name:
            self._assign(name.partition("[")[0], [unknown(f"the assignment to {name}")])
        elif value is not None and value.type == "array":
            items = [child for child in value.named_children if child.type != "comment"]
            self._assign(name, before + self._words.split(items))
        else:
            self._assign(name, ["".join(before[:1]) + (self._words.whole(value) if value else "")])

    def _list(self, node: Node) -> bool | None:
        first, second = node.named_children[0], node.named_children[-1]
        outcome, needed = self._run(first), any(child.type == "&&" for child in node.children)
        if outcome is not None and outcome != needed:
            return outcome
        with self._perhaps(outcome is None):
            last = self._run(second)
        return None if outcome is None else last

    def _ask(self, node: Node) -> bool | None:
        """Elsewhere a program is taken to succeed. As a condition, it may not."""
        programs = self._programs
        outcome = self._run(node)
        return outcome if programs == self._programs else None

    def _branches(self, node: Node) -> None:
        clauses = [own for own in node.children if own.type in ("elif_clause", "else_clause")]
        doubtful = False
        for clause in (node, *clauses):
            parts = [own for own in clause.children if own not in clauses]
            then = next((at for at, own in enumerate(parts) if own.type == "then"), 0)
            outcomes = [self._ask(own) for own in parts[:then] if own.is_named]
            holds = outcomes[-1] if outcomes else True
            with self._perhaps(doubtful := doubtful or holds is None):
                for own in parts[then:] if holds is not False else ():
                    self._run(own)
            if holds:
                return

    def _test(self, words: Sequence[str]) -> bool | None:
        words = list(map(without_unset, words))
        if any(UNKNOWN in word for word in words):
            return None
        match words:
            case ["!", *rest]:
                return None if (holds := self._test(rest)) is None else not holds
            case ["-z" | "-n" as kind, value]:
                return bool(value) == (kind == "-n")
            case ["-e" | "-f" | "-d", path]:
                return (self._words.folder / path[:255]).exists()
            case [left, "=" | "==" | "!=" as kind, right] if not re.search(r"[*?[]", right):
                return (left == right) == (kind != "!=")
            case [left, kind, right] if kind in _COMPARISONS and (left + right)[:18].isdecimal():
                compare = getattr(operator, _COMPARISONS[kind])
                return bool(compare(int(left[:18] or 0), int(right[:18] or 0)))
        return None

    def _command(self, words: list[str], here: str | None) -> bool | None:
        name = words[0] if words else ""
        if name.startswith("--"):
            self.stray_flags += [word.partition("=")[0] for word in words if word.startswith("--")]
        elif name in ("true", "false"):
            return name == "true"
        elif name == "test":
            return self._test(words[1:])
        elif name in _JUMPS and not self._doubts:
            raise _Jump(name)
        elif name == "let":
            return self._arithmetic(" ".join(words[1:]))
        elif name == "shift" or words[:2] == ["set", "--"]:
            self._shift(words)
        elif name in ("cd", "pushd", "popd"):
            self._move(words)
        elif name == "read" and here is not None:
            self._assign(words[-1], [here.strip()])
        elif name in ("source", ".") and len(words) > 1:
            self._source(words[1], words[2:])
        elif name in self._functions:
            self._call(self._functions[name], words[1:])
        elif name == "eval":
            self._run(self._parse(" ".join(words[1:])))
        else:
            self._programs += 1
            if name not in _ONLY_TEXT:
                self._launcher(words, here)
        return None if name in _QUESTIONS else True

    def _shift(self, words: Sequence[str]) -> None:
        name, *given = self._words.arguments
        count = self._words.calculate("".join(words[1:2]) or "1")
        rest = words[2:] if words[0] == "set" else given[int(count or 0) :]
        doubtful = self._doubts or not (count or words[0] == "set")
        self._words.arguments = [name, *([unknown("shift")] * len(given) if doubtful else rest)]

    def _move(self, words: Sequence[str]) -> None:
        self._folders += [self._words.folder] * (words[0] == "pushd")
        if words[0] == "popd" and self._folders:
            self._words.folder = self._folders.pop()
        elif len(words) == 2 and UNKNOWN not in words[1]:
            self._words.folder /= words[1]

    def _call(self, body: Node, arguments: Sequence[str]) -> None:
        outer = self._words.arguments
        self._words.arguments = [outer[0], *arguments]
        self._locals.append({})
        with _landing("return"):
            self._run(body)
        for name, values in self._locals.pop().items():
            self._assign(name, values or [])
        self._words.arguments = outer

    def _source(self, name: str, arguments: Sequence[str]) -> None:
        if UNKNOWN in name or len(name) > 255:
            return
        paths = [folder / name for folder in (self._words.folder, self._path.parent)]
        if path := next(filter(Path.is_file, paths), None):
            self._call(self._parse(read_script(path)), arguments or self._words.arguments[1:])

    def _launcher(self, words: list[str], here: str | None) -> None:
        """Whatever starts it: python, deepspeed, torchrun, ray, srun, or a further shell."""
        for at, word in enumerate(words):
            if found := _PROGRAM.fullmatch(word[-255:]):
                folder = self._words.folder
                self.commands.append(Command(found[1], words[at + 1 :], folder, not self._doubts))
                return
            if word.rpartition("/")[2] in ("bash", "sh"):
                first, *rest = words[at + 1 :] or [""]
                if text := rest[0] if rest and re.fullmatch(r"-\w*c", first) else here:
                    # What is unknown must stay so, and be one word.
                    with self._apart():
                        self._run(self._parse(re.sub(f"{UNKNOWN}.*?{UNKNOWN}", "$(unknown)", text)))
                    return
                with self._apart():
                    self._source(first, rest)
