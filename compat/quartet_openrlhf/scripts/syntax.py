"""Reading a script, and working around the limits of tree-sitter's bash grammar."""

import re
from collections.abc import Iterator
from pathlib import Path

from tree_sitter import Node

from quartet.errors import InputError
from quartet_openrlhf.scripts.words import MOST_CHARACTERS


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


def leaves(node: Node) -> Iterator[Node]:
    if node.type.endswith("_expression") or node.type == "test_command":
        for child in node.children:
            yield from leaves(child)
    elif node.type not in ("[", "]", "[[", "]]"):
        yield node


def next_line(command: Node) -> str:
    """Returns the command that the grammar wrongly joined to a line of assignments, if any."""
    name, source = command.child_by_field_name("name"), command.text or b""
    if name is None or name.prev_sibling is None:
        return ""
    end, start = (at - command.start_byte for at in (name.prev_sibling.end_byte, name.start_byte))
    return source[start:].decode() if re.search(rb"(?<!\\)\n", source[end:start]) else ""
