"""Expanding a shell's words, as far as that is possible without running anything."""

import ast
import codecs
import contextlib
import operator
import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tree_sitter import Node

from quartet.errors import InputError

MOST_CHARACTERS = 1 << 20
# In an expansion, these enclose an unknown value, separate words, and mark a quoted word.
UNKNOWN, _BREAK, _QUOTED = "\0", "\1", "\2"
_UNSET = re.compile(rf"{UNKNOWN}(\$\w+){UNKNOWN}")
_PARAMETER = re.compile(r"\$\{?(\w+|[@*#])(?:\[([^]]*)\])?(:?[-=?+]|##?|%%?|//?)?(.*?)\}?", re.S)
_EXPANSIONS = {"simple_expansion", "expansion", "command_substitution", "arithmetic_expansion"}
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def unknown(what: str) -> str:
    return f"{UNKNOWN}{what.replace(UNKNOWN, ''):.60}{UNKNOWN}"


def without_unset(value: str) -> str:
    return _UNSET.sub("", value)


def _unescaped(text: str, special: str) -> str:
    return re.sub(rf"\\(\n|{special})", lambda matched: matched[1].strip("\n"), text, flags=re.S)


def _gap(before: Node | None, node: Node) -> str:
    """The grammar takes an escaped space or line end after an expansion for the end of the word."""
    if before is None or node.parent is None or node.start_byte - before.end_byte > 16:
        return _BREAK
    start = node.parent.start_byte
    gap = (node.parent.text or b"")[before.end_byte - start : node.start_byte - start]
    pieces = re.findall(r"\\.|.", gap.decode(errors="replace"), re.S)
    return "".join({"\\ ": " ", "\\\n": ""}.get(piece, _BREAK) for piece in pieces)


class Words:
    def __init__(self, arguments: Sequence[str], parse: Callable[[str], Node]) -> None:
        """`arguments` start with the script's own name."""
        self.variables = {name: [value] for name, value in os.environ.items()}
        self.variables["BASH_SOURCE"] = [arguments[0]]
        self.arguments, self.folder, self._parse = list(arguments), Path.cwd(), parse
        self.taken_as_empty: set[str] = set()

    def split(self, nodes: Sequence[Node]) -> list[str]:
        words = []
        pieces = [_gap(a, b) + self._expand(b) for a, b in zip([None, *nodes], nodes, strict=False)]
        for word in filter(None, "".join(pieces).split(_BREAK)):
            if unset := _UNSET.fullmatch(word):
                self.taken_as_empty.add(unset[1])
            else:
                words.append(word.replace(_QUOTED, ""))
        return words

    def whole(self, node: Node) -> str:
        return self._expand(node, quoted=True).replace(_BREAK, " ").replace(_QUOTED, "")

    def here_document(self, redirect: Node) -> str:
        parts = {child.type: child for child in redirect.children}
        if "heredoc_body" not in parts:
            return ""
        if re.search("['\"\\\\]", text_of(parts["heredoc_start"])):
            return text_of(parts["heredoc_body"])
        return self._between(parts["heredoc_body"], r"[$`\\]").replace(_BREAK, " ")

    def _between(self, node: Node, special: str, margin: int = 0) -> str:
        source, pieces, at = node.text or b"", [], margin
        for child in (child for child in node.named_children if child.type in _EXPANSIONS):
            # The grammar counts white space before a `$` as part of it.
            expansion = child.text or b""
            start = child.end_byte - node.start_byte - len(expansion.lstrip(b" \t\n\\"))
            pieces += [_unescaped(source[at:start].decode(), special), self._expand(child, True)]
            at = child.end_byte - node.start_byte
        return "".join([*pieces, _unescaped(source[at : len(source) - margin].decode(), special)])

    def _expand(self, node: Node, quoted: bool = False) -> str:
        text = text_of(node)
        if node.type in _EXPANSIONS:
            value = self._value(node, text.lstrip(" \t\n\\"))
            pieces = value.split(UNKNOWN)
            if not quoted:
                pieces[::2] = [re.sub(r"\s+", _BREAK, piece) for piece in pieces[::2]]
            value = UNKNOWN.join(pieces)
        elif node.type == "string":
            value = self._between(node, r'[$`"\\]', margin=1)
            if value or not re.fullmatch(r'"\$\S*@\S*"', text):
                value = _QUOTED + value
        elif node.type == "raw_string":
            value = _QUOTED + text[1:-1]
        elif node.type == "ansi_c_string":
            raw = text[2:-1].encode("latin-1", "backslashreplace")
            value = _QUOTED + codecs.decode(raw, "unicode_escape", "replace")
        elif node.type in ("concatenation", "command_name"):
            value = "".join(self._expand(child, quoted) for child in node.children)
        else:
            value = _unescaped(str(Path.home()) + text[1:] if text[:2] == "~/" else text, ".")
        if len(value) > MOST_CHARACTERS:
            raise InputError(f"a word of the script grows past {MOST_CHARACTERS} characters")
        return value

    def _value(self, node: Node, text: str) -> str:
        if node.type == "command_substitution":
            return self._output(node) or unknown(text)
        if node.type == "arithmetic_expansion":
            return self.calculate(text[3:-2]) or unknown(text)
        matched = _PARAMETER.fullmatch(text)
        return self._parameter(matched) if matched else unknown(text)

    def _lookup(self, name: str, index: str | None) -> str | None:
        if name in ("@", "*", "#"):
            return str(len(self.arguments) - 1) if name == "#" else _BREAK.join(self.arguments[1:])
        if name == "PWD":
            return str(self.folder)
        items = self.arguments[int(name[:9]) :] if name.isdecimal() else self.variables.get(name)
        if index in ("@", "*"):
            return _BREAK.join(items or ())
        position = self.calculate(index or "0")
        if not position.isdecimal():
            return unknown(f"${name}[{index}]")
        return next(iter((items or [])[int(position) :]), None)

    def _parameter(self, matched: re.Match[str]) -> str:
        text, (name, index, operation, rest) = matched[0], matched.groups()
        value = self._lookup(name, index)
        plain = unknown(f"${name}") if value is None else value
        if not operation:
            return unknown(text) if rest else plain
        assigned = self._parse(f'x="{rest.strip(chr(34) + chr(39))}"').named_children[0]
        operand = self.whole(assigned.child_by_field_name("value") or assigned)
        if operation[-1] in "-=?+":
            is_set = value is not None and (operation[0] != ":" or bool(without_unset(value)))
            if operation[-1] == "=" and not is_set:
                self.variables[name] = [operand]
            if operation[-1] == "+":
                return operand if is_set else ""
            return plain if is_set or operation[-1] == "?" else operand
        if UNKNOWN in plain or len(plain) > 4096 or operation[0] == "/":
            return unknown(text)
        cuts = sorted(range(len(plain) + 1), reverse=operation in ("##", "%"))
        if operation[0] == "#":
            return next((plain[at:] for at in cuts if fnmatchcase(plain[:at], operand)), plain)
        return next((plain[:at] for at in cuts if fnmatchcase(plain[at:], operand)), plain)

    def calculate(self, expression: str) -> str:
        """Returns the value of an arithmetic expression, or "" if it cannot be known."""

        def value(node: Any) -> int:
            if isinstance(node, ast.BinOp):
                exact = _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
                return (exact + 2**63) % 2**64 - 2**63
            if isinstance(node, ast.Compare):
                ((kind,), (right,)) = node.ops, node.comparators
                return int(_ARITHMETIC[type(kind)](value(node.left), value(right)))
            if isinstance(node, ast.Name):
                return int(self.variables[node.id][0])
            return operator.index(node.value)

        with contextlib.suppress(Exception):
            return str(value(ast.parse(re.sub(r"[${}]", "", expression).strip(), mode="eval").body))
        return ""

    def _output(self, node: Node) -> str:
        """Returns the output of a substitution that only finds a path or holds text, or else ""."""
        folder, output, pending = self.folder, "", list(node.named_children)
        while pending:
            part = pending.pop(0)
            if part.type in ("list", "redirected_statement"):
                pending[:0] = part.named_children
            elif part.type == "heredoc_redirect" and output == "cat":
                output = self.here_document(part).rstrip("\n")
            elif part.type == "command":
                children = [child for child in part.named_children if "redirect" not in child.type]
                words = self.split(children)
                if any(UNKNOWN in word for word in words):
                    return ""
                match [word for word in words if word not in ("--", "-P", "-f")]:
                    case ["cd", path]:
                        folder = Path(os.path.normpath(folder / path))
                    case ["pwd"]:
                        output = str(folder)
                    case ["realpath" | "readlink", path]:
                        output = os.path.realpath(folder / path)
                    case ["dirname" | "basename" as name, path]:
                        output = str(Path(path).parent) if name == "dirname" else Path(path).name
                    case ["cat"]:
                        output = "cat"
                    case _:
                        return ""
            elif part.type != "file_redirect":
                return ""
        return output
