"""Finding the files that a user's Python file imports from its own folder, without running it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def local_sources(file: Path) -> dict[Path, bytes]:
    """The content of `file`, and of all that it imports from its folder, directly or not.

    Imports inside functions count, and so does `import_module` with a literal name.
    """
    sources: dict[Path, bytes] = {}
    pending = [file]
    while pending:
        if (path := pending.pop()) not in sources:
            sources[path] = path.read_bytes()
            package = path.parent.relative_to(file.parent).parts
            for module in _imported_modules(sources[path], package):
                pending += _files_of(module, file.parent)
    return sources


def _imported_modules(source: bytes, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Each as the parts of its absolute name. The last part may be an attribute, not a module."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # Python cannot run this file either, and will say so if it is ever imported.
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name.split(".") for alias in names)
            case ast.ImportFrom(module, names, level) if level <= len(package):
                base = list(package[: len(package) + 1 - level]) if level else []
                base += module.split(".") if module else []
                yield from ([*base, alias.name] for alias in names)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(name)), *_],
            ):
                yield name.split(".")


def _files_of(module: list[str], folder: Path) -> Iterator[Path]:
    """The files that importing the module runs: its packages' `__init__.py`, and its own."""
    # The user's folder comes last on the import path, so it cannot hide the standard library.
    if module[0] in sys.stdlib_module_names:
        return
    for part in module:
        if part == "*":
            # `__all__` may name any of the package's modules.
            yield from filter(Path.is_file, folder.glob("*.py"))
        if not part.isidentifier():
            return
        if (initializer := folder / part / "__init__.py").is_file():
            yield initializer
        elif (file := folder / f"{part}.py").is_file():
            yield file
            return
        folder /= part
