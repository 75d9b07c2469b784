"""Whether the model got better, from the run's first and last evaluations."""

from collections.abc import Mapping, Sequence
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
from quartet_coordinator.settings.schema import Config

Record = Mapping[str, Any]


def _paired(config: Config, first: Record, last: Record) -> list[dict[str, Any]]:
    old, new = Result.model_validate(first), Result.model_validate(last)
    if not {prompt.id for prompt in old.prompts} & {prompt.id for prompt in new.prompts}:
        return []
    signs, rows = watched_metrics(config.eval), []
    for name, change in old.changes(new).items():
        key = name if old.suite in (HELD_OUT, EXAMPLES) else f"{old.suite}/{name}"
        if name == old.main or key in signs:
            values = {"before": change.before, "after": change.before + change.by.value}
            interval = [change.by.low, change.by.high] if change.prompts > 1 else None
            direction = change.direction * (-1 if name in old.costs else 1) if interval else None
            rows.append(values | {"name": key, "interval": interval, "direction": direction})
    return rows


def _unpaired(first: Record, last: Record) -> list[dict[str, Any]]:
    """For a method with no figure for each row. It has moved if its intervals do not meet."""
    rows = []
    for name, sign in (("accuracy", 1), ("loss", -1)):
        old = [first.get(f"eval/before/{name}{end}") for end in ("", "/low", "/high")]
        new = [last.get(f"eval/{name}{end}") for end in ("", "/low", "/high")]
        if old[0] is not None and new[0] is not None:
            bounds = [float(bound) for bound in (*old[1:], *new[1:]) if bound is not None]
            moved = (bounds[2] > bounds[1]) - (bounds[3] < bounds[0]) if len(bounds) == 4 else None
            values = {"before": old[0], "after": new[0], "interval": None}
            rows.append(values | {"name": name, "direction": moved and sign * moved})
    return rows


def verdict(
    config: Config,
    metrics: Sequence[Record],
    evaluations: Sequence[Record],
    alerts: Sequence[Record],
) -> dict[str, Any]:
    evaluated = [
        row for row in metrics if main_metric(ranked_metrics(config.eval, config.scorers), row)
    ]
    evaluations = [
        own for own in evaluations if comparable(own["conditions"], evaluations[-1]["conditions"])
    ]
    firsts = {own["suite"]: own for own in reversed(evaluations)}
    lasts = {own["suite"]: own for own in evaluations if own is not firsts[own["suite"]]}
    rows = []
    for suite, last in lasts.items():
        if (suite, last["main"]) != (EXAMPLES, "loss"):
            rows += _paired(config, firsts[suite], last)
        elif evaluated and firsts[suite]["step"] == 0:
            rows += _unpaired(metrics[0], evaluated[-1])
    better, worse = ([row["name"] for row in rows if row["direction"] == way] for way in (1, -1))
    hacked = any(alert["kind"].endswith("_hacking") for alert in alerts)
    tone, title = "neutral", "No measurable change"
    detail = "No held-out figure has moved by more than chance."
    if not rows:
        title, detail = "Not measured", "The run has no two evaluations of the same prompts."
    elif all(row["direction"] is None for row in rows):
        title, detail = "Too little held-out data", "There is not enough for an interval."
    if better or worse:
        parts = [
            f"{word} in {', '.join(own)}"
            for word, own in (("better", better), ("worse", worse))
            if own
        ]
        detail = f"On held-out prompts it is {', but '.join(parts)}."
        tone, title = ("bad", "Mixed" if better else "Worse") if worse else ("good", "Better")
    if better and not watched_metrics(config.eval) and "reward" in better:
        detail += " Only the reward that it trained on says so; watch another scorer to be sure."
    for suite, last in lasts.items():
        shown = set()
        for record in (firsts[suite], last):
            result = Result.model_validate(record)
            for caveat in (own for own in result.caveats() if own not in shown):
                detail += f" {suite}, step {record['step']}: {caveat}"
            shown.add(result.note)
    if hacked:
        tone, title = "bad", "The reward was hacked"
    elif tone == "good" and alerts:
        tone, title = "warning", "Better, with alerts"
    return {"tone": tone, "title": title, "detail": detail, "figures": rows}
