"""Names for users' Python functions. A request carries a name and a hash, never code."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from quartet.errors import InputError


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
