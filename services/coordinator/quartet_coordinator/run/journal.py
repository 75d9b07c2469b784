"""The run's JSONL files, which go back with it to a checkpoint."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quartet_coordinator.metrics import Metrics
from quartet_coordinator.run.folder import RunFolder
from quartet_coordinator.types import Dialogue, Episode


def _append(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _dialogue_fields(dialogue: Dialogue | None) -> dict[str, object]:
    names = ("environment", "number", "role", "limit", "turn_rewards", "messages")
    return {name: getattr(dialogue, name) for name in names} if dialogue else {}


class Journal:
    def __init__(self, folder: RunFolder, logged_samples: int) -> None:
        self._folder = folder
        self._files = [folder.metrics, folder.samples, folder.records]
        self._logged_samples = logged_samples

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drop what came after a checkpoint, since those steps are about to be taken again."""
        self._folder.metrics.touch()
        for path in filter(Path.exists, self._files):
            os.truncate(path, min(path.stat().st_size, sizes.get(path.name, 0)))

    def sync(self) -> dict[str, int]:
        """Put the files on disk, and return their sizes for a checkpoint."""
        sizes = {}
        for path in filter(Path.exists, self._files):
            with path.open("a") as file:
                os.fsync(file)
            sizes[path.name] = path.stat().st_size
        return sizes

    def add_samples(self, step: int, episodes: Sequence[Episode]) -> None:
        samples = (
            {
                "step": step,
                "prompt_id": episode.prompt.id,
                "prompt": episode.prompt.text,
                "response": episode.trajectory.text,
                "reward": episode.score.reward,
                **_dialogue_fields(episode.dialogue),
            }
            for episode in episodes[: self._logged_samples]
        )
        _append(self._folder.samples, samples)

    def add_records(self, records: Sequence[Mapping[str, object]]) -> None:
        if records:
            _append(self._folder.records, records)

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        # JSON has no NaN or infinity.
        figures = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        _append(self._folder.metrics, [{"step": step, **figures}])

    def first_samples(self, count: int) -> list[dict[str, Any]]:
        """One episode of each of the first step's prompts."""
        first_step = itertools.takewhile(lambda row: row["step"] == 1, _read(self._folder.samples))
        groups = itertools.groupby(first_step, lambda row: row["prompt_id"])
        return [next(group) for _, group in itertools.islice(groups, count)]
