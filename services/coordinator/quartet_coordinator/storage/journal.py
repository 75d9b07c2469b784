"""The run's JSONL files, which are rewound when the run goes back to a checkpoint."""

import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quartet.errors import InputError
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.types import Dialogue, Rollout

_KEPT_TEXTS = 64
_LONGEST_LABEL = 4096


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields only complete lines, since a run may be writing the last one."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.endswith(b"\n") and line.strip():
                    yield dict(json.loads(line))
            except (TypeError, ValueError, RecursionError):
                raise InputError(f"{path}, line {number}: it is not a JSON object") from None


def _logged_label(label_json: str) -> object:
    """A label may be megabytes of tests, which would be written for each sample of each step."""
    if len(label_json) > _LONGEST_LABEL:
        return f"{label_json[:_LONGEST_LABEL]}..."
    return json.loads(label_json, parse_constant=lambda _: None)


def _dialogue_fields(dialogue: Dialogue | None) -> dict[str, object]:
    names = ("environment", "number", "role", "limit", "turn_rewards", "messages")
    return {name: getattr(dialogue, name) for name in names} if dialogue else {}


class Journal:
    def __init__(self, folder: RunFolder, logged_samples: int) -> None:
        self._folder = folder
        self._files = [folder.metrics, *folder.transcripts]
        self.latest_samples: list[dict[str, object]] = []
        self._logged_samples = logged_samples

    def _append(self, path: Path, records: Iterable[Mapping[str, object]]) -> None:
        if not path.exists():
            path.touch(0o666 & ~self._folder.mask)
        with path.open("a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def rewind(self, sizes: Mapping[str, int]) -> None:
        """Drops what came after a checkpoint, since those steps are about to be taken again."""
        self._folder.metrics.touch()
        for path in filter(Path.exists, self._files):
            os.truncate(path, min(path.stat().st_size, sizes.get(path.name, 0)))

    def sync(self) -> dict[str, int]:
        """Flushes the files to disk, and returns their sizes for a checkpoint."""
        sizes = {}
        for path in filter(Path.exists, self._files):
            with path.open("a") as file:
                os.fsync(file)
            sizes[path.name] = path.stat().st_size
        return sizes

    def add_samples(self, step: int, rollouts: Sequence[Rollout]) -> None:
        self.latest_samples = [
            {
                "step": step,
                "prompt_id": rollout.prompt.id,
                "prompt": rollout.prompt.text,
                "response": rollout.trajectory.text,
                "reward": rollout.score.reward,
                "label": _logged_label(rollout.prompt.label_json),
                "scores": rollout.score.scores,
                **({"notes": rollout.score.notes} if rollout.score.notes else {}),
                **_dialogue_fields(rollout.dialogue),
            }
            for rollout in rollouts[: self._logged_samples]
        ]
        self._append(self._folder.samples, self.latest_samples)
        del self.latest_samples[_KEPT_TEXTS:]

    def add_records(self, records: Sequence[Mapping[str, object]]) -> None:
        if records:
            self._append(self._folder.records, records)

    def add_results(self, step: int, results: Sequence[Result], conditions: str) -> None:
        texts = min(_KEPT_TEXTS, self._logged_samples)
        if results:
            about = {"step": step, "conditions": conditions}
            self._append(self._folder.evaluations, (about | r.record(texts) for r in results))

    def add_alert(self, record: Mapping[str, object]) -> None:
        self._append(self._folder.alerts, [record])

    def add_metrics(self, step: int, metrics: Metrics) -> dict[str, float | None]:
        # JSON has no NaN or infinity.
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._append(self._folder.metrics, [row := {"step": step, **values}])
        return row

    def first_samples(self, count: int) -> list[dict[str, Any]]:
        """Returns one sample for each of the first step's first `count` prompts."""
        rows = read_lines(self._folder.samples)
        first_step = itertools.takewhile(lambda row: row["step"] == 1, rows)
        groups = itertools.groupby(first_step, lambda row: row["prompt_id"])
        return [next(group) for _, group in itertools.islice(groups, count)]
