"""`quartet compare`: two evaluations, prompt by prompt."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from quartet.errors import InputError, QuartetError
from quartet_coordinator.console import say, table
from quartet_coordinator.metrics.results import Change, Result
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import read_lines

_HEADINGS = ("before", "after", "change", "95% interval", "prompts up/down", "")
# Beyond this share of missing or ungraded responses, a metric is no evidence.
_MOST_MISSING = 0.05


def _results(path: Path) -> dict[str, Result]:
    """Reads the file of `quartet eval`, or a run's last evaluation."""
    try:
        if path.is_dir():
            records = {line["suite"]: line for line in read_lines(RunFolder(path).evaluations)}
            if not (step := max((line["step"] for line in records.values()), default=0)):
                raise InputError(f"{path} holds no evaluation from after training")
            records = {suite: line for suite, line in records.items() if line["step"] == step}
            say(f"{path} is taken at step {step}")
        else:
            records = {"": json.loads(path.read_bytes())}
        return {result.suite: result for result in map(Result.model_validate, records.values())}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError, RecursionError):
        raise InputError(f"{path} is not from `quartet eval`, or needs a newer Quartet") from None


def _show(suite: str, changes: Mapping[str, Change]) -> None:
    rows = []
    for name, change in changes.items():
        before, by = change.before, change.by
        values = f"{before:.4f}", f"{before + by.value:.4f}", f"{by.value:+.4f}"
        interval, counts = f"{by.low:+.4f} to {by.high:+.4f}", f"{change.rose}/{change.fell}"
        verdict = ("lower", "", "higher")[change.direction + 1]
        rows.append((name, *values, interval, counts, verdict))
    shared = max((change.prompts for change in changes.values()), default=0)
    say("\n".join(table([(f"{suite}, {shared} prompts in common", *_HEADINGS), *rows])))


def _fault(
    old: Result, new: Result | None, name: str, change: Change | None, is_cost: bool, limit: float
) -> str:
    """Returns why the metric fails the gate, or nothing. Too little evidence fails it too."""
    had = sum(name in prompt.scores for prompt in old.prompts)
    if new is None or change is None or change.prompts < max(2, (1 - _MOST_MISSING) * had):
        return f"can be compared on only {change.prompts if change else 0} of {had} prompts"
    # Only the names' last parts are compared, since one folder has many spellings.
    if old.judge and new.judge and Path(old.judge).name != Path(new.judge).name:
        return f"cannot be compared, since its judge was {old.judge} and is now {new.judge}"
    if (share := max(old.ungraded_share, new.ungraded_share)) > _MOST_MISSING:
        return f"cannot be compared, since {share:.0%} of one side's responses are ungraded"
    worst = old.worst_change(new, name, is_cost=is_cost)
    if (worst.low if is_cost else -worst.high) <= limit:
        return ""
    if (change.by.low if is_cost else -change.by.high) > limit:
        return "is worse"
    return f"changes by {worst.value:+.4f} if the ungraded or missing responses count against it"


def compare(before: Path, after: Path, gated: Sequence[str], tolerance: float) -> None:
    old, new = _results(before), _results(after)
    if not old.keys() & new.keys():
        raise InputError(f"{before} has {', '.join(old)}, but {after} has {', '.join(new)}")
    faults, unused = [], set(gated)
    for suite, result in old.items():
        changes = result.changes(new[suite]) if suite in new else {}
        _show(suite, changes)
        for side, evaluation in (("before", result), ("after", new.get(suite))):
            for caveat in evaluation.caveats() if evaluation else ():
                say(f"{side}: {caveat}")
        for given in gated:
            name = result.main if given == "main" else given.removeprefix("-")
            if name in result.intervals:
                unused.discard(given)
                is_cost = given.startswith("-") or name in result.costs
                change = changes.get(name)
                if fault := _fault(result, new.get(suite), name, change, is_cost, tolerance):
                    faults.append(f"{name} of {suite} {fault}")
    if unused:
        raise InputError(f"{before} has no metric {min(unused)}")
    if faults:
        raise QuartetError(f"{after} does not pass: {'; '.join(faults)}")
