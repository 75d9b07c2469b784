"""Reading a run folder from Python."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Run:
    """This is a run folder. Each list is read anew, so the run may be live."""

    folder: str | os.PathLike[str]

    def _lines(self, name: str) -> list[dict[str, Any]]:
        path = Path(self.folder, f"{name}.jsonl")
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return self._lines("metrics")

    @property
    def samples(self) -> list[dict[str, Any]]:
        return self._lines("samples")

    @property
    def alerts(self) -> list[dict[str, Any]]:
        return self._lines("alerts")

    @property
    def model(self) -> Path:
        """This is the folder to give to `from_pretrained`."""
        return Path(self.folder, "model")
