"""Results that are kept on disk as they arrive, so that an interrupted command can go on."""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass
class SavedWork:
    """Each result is filed under a hash of all its inputs, so a changed input finds nothing.

    Without a path, nothing is kept. Inputs and results are JSON values.
    """

    path: Path | None = None
    producer: object = None  # This identifies the model or the scorers, and their settings.
    reused: int = 0
    _results: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.path and self.path.exists():
            for line in self.path.read_bytes().splitlines():
                # A crash can leave a part of a line.
                with contextlib.suppress(TypeError, ValueError):
                    key, result = json.loads(line)
                    self._results[key] = result

    def get(self, inputs: object) -> Any:
        """Returns the result that an earlier command saved, or None."""
        result = self._results.get(_digest([self.producer, inputs])) if self._results else None
        self.reused += result is not None
        return result

    def put(self, inputs: object, result: object) -> None:
        if self.path:
            line = json.dumps([_digest([self.producer, inputs]), result])
            # It quotes the data, so only its owner may read it.
            with open(self.path, "a", opener=partial(os.open, mode=0o600)) as file:
                # The line break comes first, to end whatever a crash has left.
                file.write(f"\n{line}")
