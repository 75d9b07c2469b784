"""Users' Python functions. A request carries a name and a hash, never code."""

import hashlib
import os
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

from quartet.dialects import adapted, dialects
from quartet.errors import InputError, summary
from quartet.local_imports import local_sources
from quartet.v1 import types_pb2

_PACKAGE_ADVICE = (
    "for a function in a package, write `from PACKAGE.MODULE import NAME` in a file that can "
    "import the package, and name that file"
)
# This process has imported users' files from these folders.
_user_folders: list[Path] = []


def _modules_from(folder: Path) -> dict[str, Path]:
    """Returns the files of the modules that were imported through `folder` on the import path."""
    files = {}
    for name, module in list(sys.modules.items()):
        # Reading the attribute would make a lazy module import itself.
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        top_level = f"{folder / name.partition('.')[0]}"
        if isinstance(file, str) and file.startswith((f"{top_level}.", f"{top_level}/")):
            files[name] = Path(file)
    return {name: path for name, path in files.items() if path.is_file()}


def _prefer_folder(folder: Path) -> None:
    """Puts the folder on the import path, after installed packages and before other users' ones.

    If two folders each have a `helpers.py`, the file that is imported next must get its own.
    """
    others = [other for other in _user_folders if other != folder]
    for other in others:
        for name in _modules_from(other):
            if PathFinder.find_spec(name.partition(".")[0], [str(folder)]):
                del sys.modules[name]
    _user_folders[:] = [folder, *others]
    ours = list(map(str, _user_folders))
    sys.path[:] = [entry for entry in sys.path if entry not in ours] + ours


@dataclass(frozen=True)
class FunctionFile:
    path: Path
    name: str
    source: bytes

    @classmethod
    def read(cls, reference: str) -> Self:
        """Reads the file of a `FILE.py:FUNCTION` reference, without running it."""
        file, _, name = reference.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"{reference!r} should have the form FILE.py:FUNCTION")
        try:
            return cls(Path(file).resolve(), name, Path(file).read_bytes())
        except OSError as error:
            advice = f"; {_PACKAGE_ADVICE}" if not file.endswith(".py") and "/" not in file else ""
            raise InputError(f"cannot read {file}: {error.strerror}{advice}") from error

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    @property
    def message(self) -> types_pb2.Function:
        imports = {
            os.path.relpath(path, self.path.parent): hashlib.sha256(source).hexdigest()
            for path, source in local_sources(self.path).items()
            if path != self.path
        }
        return types_pb2.Function(name=self.name, sha256=self.sha256, imports=imports)

    def import_module(self) -> types.ModuleType:
        """Runs the very bytes that were hashed, once. The file may import its neighbours."""
        identity = hashlib.sha256(bytes(self.path) + self.source).hexdigest()
        name = f"quartet_user_{identity[:16]}"
        if name not in sys.modules:
            _prefer_folder(self.path.parent)
            for dialect in dialects():
                dialect.before_import()
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = str(self.path)
            try:
                exec(compile(self.source, self.path, "exec"), module.__dict__)
            except (Exception, SystemExit) as error:
                del sys.modules[name]
                advice = f"; {_PACKAGE_ADVICE}" if "no known parent package" in str(error) else ""
                cause = self.describe(error) + advice
                raise InputError(f"importing {self.path} raised {cause}") from error
        return sys.modules[name]

    def imported_neighbours(self) -> dict[str, str]:
        """Returns, by path, the SHA-256 of each file that was imported from beside this one."""
        paths = _modules_from(self.path.parent).values()
        return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}

    def find(self) -> Callable[..., Any]:
        function: Callable[..., Any] | None = getattr(self.import_module(), self.name, None)
        if not callable(function):
            raise InputError(f"{self.path} has no function {self.name}")
        return function

    def load(self) -> Callable[..., Any]:
        """Returns the function in Quartet's form, even if it was written for another system."""
        return adapted(self.find(), self.name)

    def describe(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
        return summary(error) + (f" ({self.path.name}, line {lines[-1]})" if lines else "")


def differing_imports(ours: types_pb2.Function, theirs: types_pb2.Function) -> list[str]:
    """Returns the files that differ. One that only one side has, such as a service, is ignored."""
    return sorted(
        path for path, sha256 in ours.imports.items() if theirs.imports.get(path, sha256) != sha256
    )


class Registry:
    """Holds the functions on a service's command line, as their files were when it started."""

    def __init__(self, references: Iterable[str]) -> None:
        files = map(FunctionFile.read, references)
        self._files = [(file, file.message) for file in dict.fromkeys(files)]

    @property
    def messages(self) -> list[types_pb2.Function]:
        return [message for _, message in self._files]

    def names_in(self, file: FunctionFile) -> list[str]:
        return [other.name for other, _ in self._files if other.path == file.path]

    def __getitem__(self, function: types_pb2.Function) -> FunctionFile:
        # Equal files in two folders may differ in what they import.
        alike = [
            (differing_imports(ours, function), file)
            for file, ours in self._files
            if (ours.name, ours.sha256) == (function.name, function.sha256)
        ]
        if not alike:
            raise InputError(
                f"the function {function.name} is not registered, or its file has changed; "
                f"start the service with --function FILE.py:{function.name}"
            )
        paths, file = min(alike, key=lambda pair: len(pair[0]))
        if paths:
            raise InputError(
                f"the function {function.name} imports {', '.join(paths)}, and the service was "
                "started with another version; restart it with the current files"
            )
        return file
