"""Finding the user's own files that a Python file imports, without running it."""

import ast
import functools
import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

# A file that changes `sys.path` may add a folder so far above its own.
_PARENT_FOLDERS = 3
_LOADERS = {"spec_from_file_location", "SourceFileLoader", "run_path"}
_INSTALLED = {"site-packages", "dist-packages"}


@dataclass
class _Imports:
    # An entry has a count of leading dots and a name's parts. The last may be an attribute or `*`.
    modules: set[tuple[int, tuple[str, ...]]] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)  # These constants could be paths.
    changes_path: bool = False
    loads_by_path: bool = False


def local_sources(file: Path) -> dict[Path, bytes]:
    """Returns the content of `file` and of all the user's files that it imports, directly or not.

    Where the source leaves open which file is meant, every candidate counts.
    """
    sources: dict[Path, bytes] = {}
    roots, modules, files = {file.parent}, set[tuple[str, ...]](), {file}
    while pending := files - sources.keys():
        for path in pending:
            sources[path] = path.read_bytes()
            imports = _read_imports(sources[path])
            if imports.changes_path:
                roots |= _possible_roots(path, imports.strings)
            for dots, module in imports.modules:
                if 0 < dots <= len(path.parents):
                    files.update(_files_of(module, path.parents[dots - 1]))
                # The user's folder comes last on the path, so it cannot hide the standard library.
                elif module[0] not in sys.stdlib_module_names:
                    modules.add(module)
            if imports.loads_by_path:
                names = [text for text in imports.strings if text.endswith(".py")]
                folders = _possible_roots(path, imports.strings)
                files.update(filter(_is_readable, (_join(f, n) for f in folders for n in names)))
        for root, module in itertools.product(roots, modules):
            # A name that could be anything would take in every script in the folders above.
            if module != ("*",) or root not in file.parent.parents:
                files.update(_files_of(module, root))
    return sources


@functools.lru_cache(1024)
def _read_imports(source: bytes) -> _Imports:
    """Finds a source's imports, including those inside functions."""
    imports = _Imports()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # Python cannot run this file either, and will say so if it is ever imported.
        return imports
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                imports.modules.update((0, tuple(alias.name.split("."))) for alias in names)
            case ast.ImportFrom(module, names, dots):
                package = module.split(".") if module else []
                imports.modules.update((dots, (*package, alias.name)) for alias in names)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [argument, *_],
            ):
                relative = (pattern := _name_pattern(argument)).lstrip(".")
                imports.modules.add((len(pattern) - len(relative), tuple(relative.split("."))))
            case ast.Attribute(ast.Name("sys"), "path") | ast.Attribute(attr="addsitedir"):
                imports.changes_path = True
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _LOADERS:
                imports.loads_by_path = True
            case ast.Constant(str(text)) if len(text) < 256 and text.isprintable():
                imports.strings.add(text)
    return imports


def _name_pattern(name: ast.expr) -> str:
    """Returns a pattern for a computed module name, such as `graders.*` for `f"graders.{task}"`."""
    match name:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start))):
            return f"{start[: start.rfind('.') + 1]}*"
    return "*"


def _join(folder: Path, name: str) -> Path:
    return Path(os.path.normpath(folder / name))


def _is_readable(path: Path) -> bool:
    return os.access(path, os.R_OK) and path.is_file()


def _possible_roots(file: Path, strings: set[str]) -> set[Path]:
    """Returns the folders above a file, and those that up to two of its strings name from there."""
    roots = set(file.parents[: _PARENT_FOLDERS + 1])
    for _ in range(2):
        named = {_join(root, text) for root in roots for text in strings}
        roots |= {p for p in filter(os.path.isdir, named) if _INSTALLED.isdisjoint(p.parts)}
    return roots


def _files_of(module: tuple[str, ...], folder: Path) -> Iterator[Path]:
    """Yields the files that importing the module runs: its packages' `__init__.py`, and its own."""
    for part in module:
        if part == "*":
            yield from filter(_is_readable, folder.glob("*.py"))
        if not part.isidentifier():
            return
        if _is_readable(initializer := folder / part / "__init__.py"):
            yield initializer
        elif _is_readable(file := folder / f"{part}.py"):
            yield file
            return
        folder /= part
