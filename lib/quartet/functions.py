"""Users' Python functions. A request carries a name and a hash, never code."""

import hashlib
import sys
import traceback
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from quartet.dialects import dialects
from quartet.errors import InputError, summary
from quartet.v1 import types_pb2


@dataclass(frozen=True)
class FunctionFile:
    path: Path
    name: str
    source: bytes

    @classmethod
    def read(cls, reference: str) -> Self:
        """Read the file of a `FILE.py:FUNCTION` reference, without running it."""
        file, _, name = reference.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"{reference!r} should have the form FILE.py:FUNCTION")
        try:
            return cls(Path(file).resolve(), name, Path(file).read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()

    @property
    def message(self) -> types_pb2.Function:
        return types_pb2.Function(name=self.name, sha256=self.sha256)

    def load(self) -> Callable[..., Any]:
        """Run the very bytes that were hashed, once. The file may import its neighbours."""
        name = f"quartet_user_{self.sha256[:16]}"
        if name not in sys.modules:
            sys.path.append(str(self.path.parent))
            for dialect in dialects():
                dialect.before_import()
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = str(self.path)
            try:
                exec(compile(self.source, self.path, "exec"), module.__dict__)
            except (Exception, SystemExit) as error:
                del sys.modules[name]
                raise InputError(f"importing {self.path} raised {self.describe(error)}") from error
        function: Callable[..., Any] | None = getattr(sys.modules[name], self.name, None)
        if not callable(function):
            raise InputError(f"{self.path} has no function {self.name}")
        for dialect in dialects():
            function = dialect.function(function, self.name)
        return function

    def describe(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self.path)]
        return summary(error) + (f" ({self.path.name}, line {lines[-1]})" if lines else "")


class Registry:
    """The functions on a service's command line."""

    def __init__(self, references: Iterable[str]) -> None:
        files = map(FunctionFile.read, references)
        self._files = {(file.name, file.sha256): file for file in files}

    @property
    def messages(self) -> list[types_pb2.Function]:
        return [file.message for file in self._files.values()]

    def __getitem__(self, function: types_pb2.Function) -> FunctionFile:
        if file := self._files.get((function.name, function.sha256)):
            return file
        raise InputError(
            f"the function {function.name} is not registered, or its file has changed; "
            f"start the service with --function FILE.py:{function.name}"
        )
