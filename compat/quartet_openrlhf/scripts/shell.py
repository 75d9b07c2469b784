"""Finding OpenRLHF's commands in a shell script, by reading it."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from quartet.errors import InputError
from quartet_openrlhf.scripts.state import State
from quartet_openrlhf.scripts.syntax import leaves, next_line, read_script
from quartet_openrlhf.scripts.words import UNKNOWN, text_of, unknown

_MOST_STATEMENTS = 20_000
_PROGRAM = re.compile(r"(?:.*/)?openrlhf[./]cli[./](\w+)(?:\.py)?")
_ONLY_TEXT = {"echo", "printf", "pkill", "pgrep", "grep", ":"}
_JUMPS = ("exit", "return", "break", "continue")
# These commands are run for their exit status, which reading cannot tell.
_QUESTIONS = {"grep", "pgrep", "command", "which", "type", "hash"}


@dataclass(frozen=True)
class Command:
    program: str  # such as train_sft
    arguments: Sequence[str]
    folder: Path
    certain: bool  # Reading shows that the command runs exactly once.


class _Jump(Exception):
    """An `exit`, `return`, `break` or `continue` is sure to be reached."""


@contextlib.contextmanager
def _catching_jumps(*kinds: str) -> Iterator[list[str]]:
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
        self._state = State([str(path), *arguments], self._parse)
        self._functions: dict[str, Node] = {}
        self._statements = self._programs = self._loops = 0
        self._path = path
        self.commands: list[Command] = []
        self.stray_flags: list[str] = []  # A comment or a lost backslash has cut these off.
        try:
            with _catching_jumps(*_JUMPS) as self.early_end:
                self._run(self._parse(read_script(path)))
        except RecursionError:
            raise InputError(f"{path} is too deeply nested, or calls itself") from None
        self.taken_as_empty = sorted(self._state.taken_as_empty)

    def _parse(self, text: str) -> Node:
        self._spend(len(text) // 1000)
        return self._parser.parse(text.encode(errors="replace")).root_node

    def _spend(self, statements: int) -> None:
        self._statements += statements
        if self._statements > _MOST_STATEMENTS:
            raise InputError(f"{self._path} takes over {_MOST_STATEMENTS} statements")

    def _run(self, node: Node, here: str | None = None) -> bool | None:
        """Interprets a statement. Returns whether it succeeds, or None if that is unknown."""
        self._spend(1)
        field = node.child_by_field_name
        for child in node.named_children:
            if child.type in ("file_redirect", "ERROR"):
                self._check(child)
        if node.type == "command" and (rest := next_line(node)):
            for child in node.named_children:
                if child.type == "variable_assignment":
                    self._state.assignment(child)
            return self._run(self._parse(rest).named_children[0], here)
        if node.type == "command":
            parts = [field("name"), *node.children_by_field_name("argument")]
            return self._command(self._state.split(list(filter(None, parts))), here)
        if node.type == "variable_assignment":
            self._state.assignment(node)
        elif node.type == "function_definition":
            self._functions[text_of(node.named_children[0])] = node.named_children[-1]
        elif node.type == "test_command":
            return self._state.test([self._state.whole(leaf) for leaf in leaves(node)])
        elif node.type == "ERROR":
            self._unreadable(node)
        elif node.type == "negated_command":
            outcome = self._run(node.named_children[0])
            return None if outcome is None else not outcome
        elif node.type == "compound_statement" and text_of(node).startswith("(("):
            return self._state.arithmetic(text_of(node)[2:-2])
        elif node.type in ("declaration_command", "unset_command"):
            self._state.declaration(node)
        elif node.type == "subshell":
            with self._state.subshell(), _catching_jumps(*_JUMPS):
                self._run_each(node.named_children)
        elif node.type == "redirected_statement" and (body := field("body")):
            documents = [child for child in node.children if child.type == "heredoc_redirect"]
            return self._run(body, self._state.here_document(documents[0]) if documents else None)
        elif node.type == "list":
            return self._list(node)
        elif node.type == "if_statement":
            self._branches(node)
        elif node.type == "for_statement" and (body := field("body")):
            self._loop(node, body)
        else:
            may_skip = node.type in ("while_statement", "case_statement", "c_style_for_statement")
            with self._state.maybe_skipped(may_skip):
                self._run_each(node.named_children)
        return True

    def _run_each(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._run(node)

    def _loop(self, node: Node, body: Node) -> None:
        for value in self._state.split(node.children_by_field_name("value")):
            self._state.assign(text_of(node.named_children[0]), [value])
            self._loops += 1
            with _catching_jumps(*_JUMPS) as jumps:
                self._run(body)
            self._loops -= 1
            if jumps == ["break"]:
                break
            if jumps and jumps != ["continue"]:
                raise _Jump(*jumps)

    def _unreadable(self, node: Node) -> None:
        with self._state.maybe_skipped():
            self._run_each(node.named_children)
        for names in re.findall(r"(\w+)\+?=|\bfor (\w+)", text_of(node)):
            self._state.assign("".join(names), [unknown(f"line {node.start_point.row + 1}")])

    def _check(self, node: Node) -> None:
        if re.search(r"\s--\w", text_of(node)):
            raise InputError(
                f"{self._path}, line {node.start_point.row + 1}: cannot tell which command "
                f"{text_of(node).strip():.60} belongs to; is there a <placeholder> to fill in?"
            )

    def _list(self, node: Node) -> bool | None:
        first, second = node.named_children[0], node.named_children[-1]
        outcome, needed = self._run(first), any(child.type == "&&" for child in node.children)
        if outcome is not None and outcome != needed:
            return outcome
        with self._state.maybe_skipped(outcome is None):
            last = self._run(second)
        return None if outcome is None else last

    def _condition(self, node: Node) -> bool | None:
        """Interprets a condition. Here a program's status is unknown, while elsewhere it is 0."""
        programs = self._programs
        outcome = self._run(node)
        return outcome if programs == self._programs else None

    def _branches(self, node: Node) -> None:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        doubtful = False
        for clause in (node, *clauses):
            parts = [child for child in clause.children if child not in clauses]
            then = next((at for at, child in enumerate(parts) if child.type == "then"), 0)
            outcomes = [self._condition(child) for child in parts[:then] if child.is_named]
            holds = outcomes[-1] if outcomes else True
            with self._state.maybe_skipped(doubtful := doubtful or holds is None):
                if holds is not False:
                    self._run_each(parts[then:])
            if holds:
                return

    def _command(self, words: list[str], here: str | None) -> bool | None:
        name = words[0] if words else ""
        if name.startswith("--"):
            self.stray_flags += [word.partition("=")[0] for word in words if word.startswith("--")]
        elif name in ("true", "false"):
            return name == "true"
        elif name == "test":
            return self._state.test(words[1:])
        elif name in _JUMPS and not self._state.doubts and (self._loops or name in _JUMPS[:2]):
            raise _Jump(name)
        elif name == "let":
            return self._state.arithmetic(" ".join(words[1:]))
        elif name == "shift" or words[:2] == ["set", "--"]:
            self._state.shift(words)
        elif name in ("cd", "pushd", "popd"):
            self._state.move(words)
        elif name == "read" and here is not None:
            self._state.assign(words[-1], [here.strip()])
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

    def _call(self, body: Node, arguments: Sequence[str]) -> None:
        with self._state.calling(arguments), _catching_jumps("return"):
            self._run(body)

    def _source(self, name: str, arguments: Sequence[str]) -> None:
        if UNKNOWN in name or len(name) > 255:
            return
        paths = [folder / name for folder in (self._state.folder, self._path.parent)]
        if path := next(filter(Path.is_file, paths), None):
            self._call(self._parse(read_script(path)), arguments or self._state.arguments[1:])

    def _launcher(self, words: list[str], here: str | None) -> None:
        """Finds an OpenRLHF command behind python, deepspeed, torchrun, ray, srun or a shell."""
        for at, word in enumerate(words):
            if program := _PROGRAM.fullmatch(word[-255:]):
                folder, certain = self._state.folder, not self._state.doubts
                self.commands.append(Command(program[1], words[at + 1 :], folder, certain))
                return
            if word.rpartition("/")[2] in ("bash", "sh"):
                first, *rest = words[at + 1 :] or [""]
                if text := rest[0] if rest and re.fullmatch(r"-\w*c", first) else here:
                    # An unknown value must stay unknown, and remain one word.
                    with self._state.subshell(), _catching_jumps(*_JUMPS):
                        self._run(self._parse(re.sub(f"{UNKNOWN}.*?{UNKNOWN}", "$(unknown)", text)))
                    return
                with self._state.subshell(), _catching_jumps(*_JUMPS):
                    self._source(first, rest)
