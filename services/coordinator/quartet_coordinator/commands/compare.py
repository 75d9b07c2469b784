"""`quartet compare`: two evaluations, prompt by prompt."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from quartet.errors import InputError, QuartetError
from quartet_coordinator.results import Result
from quartet_coordinator.run.folder import RunFolder
from quartet_coordinator.run.journal import read_lines
from quartet_coordinator.terminal import say, table

_HEADINGS = ("before", "after", "change", "95% interval", "prompts up/down", "")


def _results(path: Path) -> dict[str, Result]:
    """Of a run, each suite's last."""
    try:
        if path.is_dir():
            records = {own["suite"]: own for own in read_lines(RunFolder(path).evaluations)}
        else:
            records = {"": json.loads(path.read_bytes())}
        results = [Result.model_validate(record) for record in records.values()]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError, RecursionError):
        raise InputError(f"{path} is not from `quartet eval`, or needs a newer Quartet") from None
    if not results:
        raise InputError(f"{path} holds no evaluation of what a policy sampled")
    return {result.suite: result for result in results}


def _regressions(
    old: Result, new: Result, gated: Sequence[str], tolerance: float
) -> Iterator[tuple[str, bool]]:
    """Prints the comparison, and gives each figure of the gate with whether it fails."""
    changes, rows = old.changes(new), []
    for name, own in changes.items():
        numbers = f"{own.before:.4f}", f"{own.before + own.by.value:.4f}", f"{own.by.value:+.4f}"
        interval = f"{own.by.low:+.4f} to {own.by.high:+.4f}"
        verdict = ("lower", "", "higher")[own.direction + 1]
        rows.append((name, *numbers, interval, f"{own.rose}/{own.fell}", verdict))
        for given in gated:
            if given.lstrip("-") == name or (given == "main" and name == old.main):
                worse_by = own.by.low if given.startswith("-") else -own.by.high
                yield given, worse_by > tolerance
    shared = max((own.prompts for own in changes.values()), default=0)
    say("\n".join(table([(f"{old.suite}, {shared} prompts", *_HEADINGS), *rows])))
    if only := len(old.prompts) + len(new.prompts) - 2 * shared:
        say(f"{only} prompts are in only one of the two, and are left out")


def compare(before: Path, after: Path, gated: Sequence[str], tolerance: float) -> None:
    old, new = _results(before), _results(after)
    if not (suites := [suite for suite in old if suite in new]):
        raise InputError(f"{before} has {', '.join(old)}, but {after} has {', '.join(new)}")
    checked = [
        (suite, *own)
        for suite in suites
        for own in _regressions(old[suite], new[suite], gated, tolerance)
    ]
    if missing := set(gated) - {name for _, name, _ in checked}:
        raise InputError(f"the two have no figure {min(missing)} in common")
    if failed := [f"{name} of {suite}" for suite, name, fails in checked if fails]:
        raise QuartetError(f"{after} is worse than {before} in {', '.join(failed)}")
