"""Whether the model got better, from the run's first and last evaluations."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from quartet_coordinator.evaluation.tracked import (
    EXAMPLES,
    HELD_OUT,
    comparable,
    main_metric,
    ranked_metrics,
    watched_metrics,
)
from quartet_coordinator.metrics.results import Result
from quartet_coordinator.monitoring.rows import with_interval
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import EvalConfig

Record = Mapping[str, Any]


def _paired(watched: Collection[str], first: Record, last: Record) -> list[dict[str, Any]]:
    old, new = Result.model_validate(first), Result.model_validate(last)
    if not {prompt.id for prompt in old.prompts} & {prompt.id for prompt in new.prompts}:
        return []
    rows = []
    for name, change in old.changes(new).items():
        key = name if old.suite in (HELD_OUT, EXAMPLES) else f"{old.suite}/{name}"
        if name == old.main or key in watched:
            values = {"before": change.before, "after": change.before + change.by.value}
            interval = [change.by.low, change.by.high] if change.prompts > 1 else None
            direction = change.direction * (-1 if name in old.costs else 1) if interval else None
            rows.append(values | {"name": key, "interval": interval, "direction": direction})
    return rows


def _unpaired(first: Record, last: Record) -> list[dict[str, Any]]:
    """Compares metrics that have no value per row. One has moved if its intervals do not meet."""
    rows = []
    for name, sign in (("accuracy", 1), ("loss", -1)):
        old = with_interval(first, f"eval/before/{name}")
        new = with_interval(last, f"eval/{name}")
        if old[0] is not None and new[0] is not None:
            bounds = [float(bound) for bound in (*old[1:], *new[1:]) if bound is not None]
            moved = (bounds[2] > bounds[1]) - (bounds[3] < bounds[0]) if len(bounds) == 4 else None
            values = {"before": old[0], "after": new[0], "interval": None}
            rows.append(values | {"name": name, "direction": moved and sign * moved})
    return rows


def verdict(
    settings: EvalConfig,
    scorers: Sequence[RewardConfig],
    metrics: Sequence[Record],
    evaluations: Sequence[Record],
    alerts: Sequence[Record],
) -> dict[str, Any]:
    ranked, watched = ranked_metrics(settings, scorers), watched_metrics(settings)
    evaluated = [row for row in metrics if main_metric(ranked, row)]
    current = [e for e in evaluations if comparable(e["conditions"], evaluations[-1]["conditions"])]
    firsts = {record["suite"]: record for record in reversed(current)}
    lasts = {record["suite"]: record for record in current if record is not firsts[record["suite"]]}
    rows = []
    for suite, last in lasts.items():
        if (suite, last["main"]) != (EXAMPLES, "loss"):
            rows += _paired(watched, firsts[suite], last)
        elif evaluated and firsts[suite]["step"] == 0:
            rows += _unpaired(metrics[0], evaluated[-1])
    better, worse = ([row["name"] for row in rows if row["direction"] == way] for way in (1, -1))
    hacked = any(alert["kind"].endswith("_hacking") for alert in alerts)
    tone, title = "neutral", "No measurable change"
    detail = "No held-out metric has moved by more than chance."
    if not rows:
        title, detail = "Not measured", "The run has no two evaluations of the same prompts."
    elif all(row["direction"] is None for row in rows):
        title, detail = "Too little held-out data", "There is not enough for an interval."
    if better or worse:
        changes = {"better": better, "worse": worse}
        parts = [f"{word} in {', '.join(names)}" for word, names in changes.items() if names]
        detail = f"On held-out prompts it is {', but '.join(parts)}."
        tone, title = ("bad", "Mixed" if better else "Worse") if worse else ("good", "Better")
    if "reward" in better and not watched:
        detail += " Only the reward that it trained on says so; watch another scorer to be sure."
    for suite, last in lasts.items():
        shown = set()
        for record in (firsts[suite], last):
            result = Result.model_validate(record)
            for caveat in (text for text in result.caveats() if text not in shown):
                detail += f" {suite}, step {record['step']}: {caveat}"
            shown.add(result.note)
    if hacked:
        tone, title = "bad", "The reward was hacked"
    elif tone == "good" and alerts:
        tone, title = "warning", "Better, with alerts"
    return {"tone": tone, "title": title, "detail": detail, "figures": rows}
