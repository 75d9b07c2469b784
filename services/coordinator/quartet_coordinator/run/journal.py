"""metrics.jsonl and samples.jsonl."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quartet_coordinator.metrics import Metrics
from quartet_coordinator.run.folder import RunFolder
from quartet_coordinator.types import Episode


def _append(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


class Journal:
    def __init__(self, folder: RunFolder, logged_samples: int) -> None:
        self._folder = folder
        self._files = [folder.metrics, folder.samples]
        self._logged_samples = logged_samples

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drop what came after a checkpoint, since those steps are about to be taken again."""
        for path in self._files:
            path.touch()
            os.truncate(path, min(path.stat().st_size, sizes.get(path.name, 0)))

    def sync(self) -> dict[str, int]:
        """Put the files on disk, and return their sizes for a checkpoint."""
        for path in self._files:
            with path.open("a") as file:
                os.fsync(file)
        return {path.name: path.stat().st_size for path in self._files}

    def add_samples(self, step: int, episodes: Sequence[Episode]) -> None:
        samples = (
            {
                "step": step,
                "prompt_id": episode.prompt.id,
                "prompt": episode.prompt.text,
                "response": episode.trajectory.text,
                "reward": episode.score.reward,
            }
            for episode in episodes[: self._logged_samples]
        )
        _append(self._folder.samples, samples)

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN or infinity.
        figures = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        _append(self._folder.metrics, [{"step": step, **figures}])

    def first_samples(self, count: int) -> list[dict[str, Any]]:
        """One episode of each of the first step's prompts."""
        first_step = itertools.takewhile(lambda row: row["step"] == 1, _read(self._folder.samples))
        groups = itertools.groupby(first_step, lambda row: row["prompt_id"])
        return [next(group) for _, group in itertools.islice(groups, count)]
