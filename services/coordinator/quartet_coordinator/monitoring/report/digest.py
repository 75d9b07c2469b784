"""As much of a run folder as a page can show quickly, however long the run."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quartet_coordinator.cluster.activity import read_activity
from quartet_coordinator.evaluation.tracked import HELD_OUT, watched_metrics
from quartet_coordinator.metrics.step import waits
from quartet_coordinator.monitoring.report.verdict import Record, verdict
from quartet_coordinator.monitoring.rows import with_interval
from quartet_coordinator.storage.checkpoints import Checkpoints
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import read_lines
from quartet_coordinator.storage.provenance import read_entries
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
    """Returns a metric's points. In a long run, each point is the mean of several steps."""
    points = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None], float)
    if not len(points):
        return None
    means = np.array([part.mean(0) for part in np.array_split(points, min(_POINTS, len(points)))])
    return {"x": means[:, 0].round().tolist(), "y": [float(f"{y:.5g}") for y in means[:, 1]]}


def _held_out(rows: Sequence[Record], name: str) -> dict[str, Any] | None:
    points = [(0, *with_interval(rows[0], f"eval/before/{name}"))]
    points += [(row["step"], *with_interval(row, f"eval/{name}")) for row in rows]
    points = [point for point in points if point[1] is not None]
    columns = zip(*_spread(points, _POINTS), strict=True)
    return dict(zip(("x", "y", "low", "high"), columns, strict=True)) if points else None


def _spread(items: Sequence[Any], count: int) -> list[Any]:
    """Returns evenly spaced items, which include the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[index] for index in indices]


def _time(rows: Sequence[Record]) -> dict[str, Any]:
    parts = []
    for row in rows:
        seconds = {phase: row.get(f"time/{phase}") or 0 for phase in _PHASES}
        if row.get("time/sample"):
            del seconds["wait"]
            seconds = dict(zip(("sample", "score"), waits(row), strict=True)) | seconds
        parts.append({"step": row["step"], **seconds})
    phases = dict.fromkeys(phase for part in parts for phase in part if part[phase])
    return {phase: _curve(parts, phase) for phase in phases if phase != "step"}


def _some_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yields lines from all along a file that may be too large to read whole."""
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


def _transcripts(watched: Iterable[str], evaluations: Sequence[Record]) -> Iterator[Record]:
    steps = set(_spread(sorted({evaluation["step"] for evaluation in evaluations}), _EVALUATIONS))
    for evaluation in (e for e in evaluations if e["step"] in steps):
        shown = [evaluation["main"], *(watched if evaluation["suite"] == HELD_OUT else ())]
        for prompt in (p for p in evaluation["prompts"] if "prompt" in p):
            yield {
                "step": evaluation["step"],
                "source": evaluation["suite"],
                "prompt": _cut(prompt["prompt"]),
                "response": _cut("\n".join(prompt.get("responses", ()))),
                "scores": {key: prompt["scores"][key] for key in shown if key in prompt["scores"]},
            }


def _evaluations(folder: RunFolder) -> list[Record]:
    """Reads the evaluations. All but a suite's first and last keep only prompts that have text."""
    kept: list[Record] = []
    latest: dict[str, dict[str, Any] | None] = {}
    for record in read_lines(folder.evaluations):
        key = f"{record['conditions']} {record['suite']}"
        if before := latest.get(key):
            before["prompts"] = [prompt for prompt in before["prompts"] if "prompt" in prompt]
        latest[key] = record if key in latest else None
        kept.append(record)
    return kept


def _branching(folder: RunFolder) -> str:
    parents = [entry["branched_from"] for entry in read_entries(folder) if "branched_from" in entry]
    return "".join(f", a branch of {Path(p['run']).name} after step {p['step']}" for p in parents)


def digest(folder: RunFolder, name: str) -> dict[str, Any]:
    config, rows = folder.stored_config(), list(read_lines(folder.metrics))
    evaluations, alerts = _evaluations(folder), list(read_lines(folder.alerts))
    watched, samples = watched_metrics(config.eval), _some_lines(folder.samples)
    metrics = [*watched, "reward", "accuracy", "loss"]
    metrics += [f"{suite.title}/reward" for suite in config.eval.suites]
    best = Checkpoints(folder.checkpoints, 1).best()
    return {
        "name": name,
        "about": f"{config.algorithm} on {config.model.name}{_branching(folder)}",
        "steps": len(rows),
        "seconds": sum(row.get("time/step") or 0 for row in rows),
        "best": best and best.step,
        "verdict": verdict(config.eval, config.scorers, rows, evaluations, alerts),
        "alerts": [a | {"examples": list(map(transcript, a["examples"]))} for a in alerts[-50:]],
        "curves": {key: curve for key in _CURVES if (curve := _curve(rows, key))},
        "heldOut": {key: curve for key in metrics if rows and (curve := _held_out(rows, key))},
        "time": _time(rows),
        "idle": {
            role: max(0, 1 - activity["busy"] / activity["seconds"])
            for role, activity in read_activity(folder).items()
            if activity["seconds"] > 0
        },
        "transcripts": [*_transcripts(watched, evaluations), *map(transcript, samples)],
    }
