"""As much of a run folder as a page can show quickly, however long the run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quartet_coordinator.cluster.activity import read_activity
from quartet_coordinator.evaluation.tracked import HELD_OUT, watched_metrics
from quartet_coordinator.metrics.step import waits
from quartet_coordinator.monitoring.report.verdict import Record, verdict
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.checkpoints import Checkpoints
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import read_lines
from quartet_coordinator.types import format_message

_POINTS = 400
_SAMPLES = 1500
_EVALUATIONS = 12
_CHARACTERS = 4000
_CURVES = (
    *("reward/mean", "loss", "accuracy", "kl", "teacher_kl", "entropy", "response_length/mean"),
    *("response_length/at_limit", "repetition", "groups_without_signal", "logprob_gap/mean"),
    *("grad_norm", "clip_fraction"),
)
_PHASES = ("wait", "train", "sync", "eval", "checkpoint", "record")


def _curve(rows: Sequence[Record], key: str) -> dict[str, list[float]] | None:
    """Of a long run, the means of runs of steps."""
    points = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None], float)
    if not len(points):
        return None
    means = np.array([part.mean(0) for part in np.array_split(points, min(_POINTS, len(points)))])
    return {"x": means[:, 0].round().tolist(), "y": [float(f"{y:.5g}") for y in means[:, 1]]}


def _held_out(rows: Sequence[Record], name: str) -> dict[str, Any] | None:
    places = [(0, rows[0], "eval/before"), *((row["step"], row, "eval") for row in rows)]
    found = [
        (step, *(row.get(f"{prefix}/{name}{end}") for end in ("", "/low", "/high")))
        for step, row, prefix in places
        if row.get(f"{prefix}/{name}") is not None
    ]
    columns = zip(*_spread(found, _POINTS), strict=True)
    return dict(zip(("x", "y", "low", "high"), columns, strict=True)) if found else None


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    """Evenly, with the first and the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def _time(rows: Sequence[Record]) -> dict[str, Any]:
    parts = []
    for row in rows:
        own = {phase: row.get(f"time/{phase}") or 0 for phase in _PHASES}
        if row.get("time/sample"):
            del own["wait"]
            own = dict(zip(("sample", "score"), waits(row), strict=True)) | own
        parts.append({"step": row["step"], **own})
    phases = dict.fromkeys(phase for part in parts for phase in part if part[phase])
    return {phase: _curve(parts, phase) for phase in phases if phase != "step"}


def _some_lines(path: Path) -> Iterator[dict[str, Any]]:
    """From all along a file that may be too large to read."""
    if (size := path.stat().st_size if path.exists() else 0) == 0:
        return
    with path.open("rb") as file:
        for offset in range(0, size, size // _SAMPLES + 1):
            if offset > file.tell():
                file.seek(offset - 1)
                file.readline()
            elif offset and offset + size // _SAMPLES < file.tell():
                continue
            if (line := file.readline()).endswith(b"\n"):
                yield json.loads(line)


def _cut(text: str) -> str:
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def transcript(sample: Record) -> dict[str, Any]:
    turns = map(format_message, sample.get("messages", [])[1:])
    return {
        "step": sample["step"],
        "source": "training",
        "prompt": _cut(sample["prompt"]),
        "response": _cut("\n".join(turns) or sample["response"]),
        "scores": {"reward": sample["reward"]},
    }


def _transcripts(
    config: Config, folder: RunFolder, evaluations: Sequence[Record]
) -> Iterator[Mapping[str, Any]]:
    steps = set(_spread(sorted({own["step"] for own in evaluations}), _EVALUATIONS))
    for evaluation in (own for own in evaluations if own["step"] in steps):
        shown = [evaluation["main"], *watched_metrics(config.eval)][
            : None if evaluation["suite"] == HELD_OUT else 1
        ]
        for own in (own for own in evaluation["prompts"] if "prompt" in own):
            yield {
                "step": evaluation["step"],
                "source": evaluation["suite"],
                "prompt": _cut(own["prompt"]),
                "response": _cut("\n".join(own.get("responses", ()))),
                "scores": {name: own["scores"][name] for name in shown if name in own["scores"]},
            }
    yield from map(transcript, _some_lines(folder.samples))


def _evaluations(folder: RunFolder) -> list[Record]:
    """Of those between a suite's first and its last, only the prompts that have their text."""
    kept: list[dict[str, Any]] = []
    latest: dict[str, dict[str, Any] | None] = {}
    for record in read_lines(folder.evaluations):
        key = f"{record['conditions']} {record['suite']}"
        if before := latest.get(key):
            before["prompts"] = [own for own in before["prompts"] if "prompt" in own]
        latest[key] = record if key in latest else None
        kept.append(record)
    return list(kept)


def digest(folder: RunFolder, name: str) -> dict[str, Any]:
    config, rows = folder.stored_config(), list(read_lines(folder.metrics))
    evaluations, alerts = _evaluations(folder), list(read_lines(folder.alerts))
    figures = [*watched_metrics(config.eval), "reward", "accuracy", "loss"]
    figures += [f"{suite.title}/reward" for suite in config.eval.suites]
    best = Checkpoints(folder.checkpoints, 1).best()
    return {
        "name": name,
        "about": f"{config.algorithm} on {config.model.name}",
        "steps": len(rows),
        "seconds": sum(row.get("time/step") or 0 for row in rows),
        "best": best and best.step,
        "verdict": verdict(config, rows, evaluations, alerts),
        "alerts": [
            own | {"examples": list(map(transcript, own["examples"]))} for own in alerts[-50:]
        ],
        "curves": {key: own for key in _CURVES if (own := _curve(rows, key))},
        "heldOut": {key: own for key in figures if rows and (own := _held_out(rows, key))},
        "time": _time(rows),
        "idle": {
            role: max(0, 1 - own["busy"] / own["seconds"])
            for role, own in read_activity(folder).items()
            if own["seconds"] > 0
        },
        "transcripts": list(_transcripts(config, folder, evaluations)),
    }
