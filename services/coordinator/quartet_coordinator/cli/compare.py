"""`quartet compare`: two evaluations prompt by prompt, or a table of several runs."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from quartet.errors import InputError, QuartetError
from quartet_coordinator.console import printable, say, table
from quartet_coordinator.metrics.results import Change, Result
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.journal import read_lines
from quartet_coordinator.storage.provenance import read_entries
from quartet_coordinator.storage.sweep_folder import runs_in

_HEADINGS = ("before", "after", "change", "95% interval", "prompts up/down", "")
_VERDICTS = {-1: "lower", 0: "", 1: "higher"}
_ONLINE_METRICS = {"reward/mean": "reward", "kl": "KL", "teacher_kl": "teacher KL"}
_OFFLINE_METRICS = {"loss": "loss", "accuracy": "accuracy"}
# Beyond this share of missing or ungraded responses, a metric is no evidence.
_MOST_MISSING = 0.05
_OTHER_REWARDS = "other rewards"


def _read(path: Path) -> tuple[dict[str, Result], int]:
    """Reads the file of `quartet eval`, or a run's last evaluation and its step, if it has one."""
    step = 0
    try:
        if path.is_dir():
            records = {line["suite"]: line for line in read_lines(RunFolder(path).evaluations)}
            if not (step := max((line["step"] for line in records.values()), default=0)):
                return {}, 0
            records = {suite: line for suite, line in records.items() if line["step"] == step}
        else:
            records = {"": json.loads(path.read_bytes())}
        results = map(Result.model_validate, records.values())
        return {result.suite: result for result in results}, step
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (KeyError, ValueError, RecursionError):
        raise InputError(f"{path} is not from `quartet eval`, or needs a newer Quartet") from None


def _results(path: Path) -> dict[str, Result]:
    results, step = _read(path)
    if not results:
        raise InputError(f"{path} holds no evaluation from after training")
    if step:
        say(f"{path} is taken at step {step}")
    return results


def _grading(path: Path) -> tuple[object, object] | None:
    """Returns a run's scorers with their weights, and the digests of their code."""
    with contextlib.suppress(InputError, IndexError):
        config, entry = RunFolder(path).stored_config(), read_entries(RunFolder(path))[-1]
        kinds = [(r.function or r.model or "", r.rule, r.label, r.rubric) for r in config.rewards]
        names = [(Path(source).name, *rest) for source, *rest in kinds]
        weights, code = [reward.weight for reward in config.rewards], entry.get("code", {})
        functions = [*(r.function for r in config.rewards), *config.environments]
        digests = [sorted(code[name].values()) for name in functions if name in code]
        return (names, weights, [Path(name).name for name in config.environments]), digests
    return None


def _other_rewards(first: Path, other: Path) -> str:
    """Says how two runs' rewards differ. If they do, their `reward` metrics are not alike."""
    one, two = _grading(first), _grading(other)
    if not (one and two):
        return ""
    if one[0] != two[0]:
        return _OTHER_REWARDS
    return "other code for its rewards" if one[1] and two[1] and one[1] != two[1] else ""


def _show(suite: str, changes: Mapping[str, Change]) -> None:
    rows = []
    for name, change in changes.items():
        before, by = change.before, change.by
        values = f"{before:.4f}", f"{before + by.value:.4f}", f"{by.value:+.4f}"
        interval, counts = f"{by.low:+.4f} to {by.high:+.4f}", f"{change.rose}/{change.fell}"
        rows.append((name, *values, interval, counts, _VERDICTS[change.direction]))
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
    faults, unused, differs = [], set(gated), _other_rewards(before, after)
    for suite, result in old.items():
        changes = result.changes(new[suite]) if suite in new else {}
        _show(suite, changes)
        for side, evaluation in (("before", result), ("after", new.get(suite))):
            for caveat in evaluation.caveats() if evaluation else ():
                say(f"{side}: {caveat}")
        if differs and "reward" in changes:
            say(f"after: it has {differs}, so a change in `reward` need not be the model's")
        for given in gated:
            name = result.main if given == "main" else given.removeprefix("-")
            if name in result.intervals:
                unused.discard(given)
                is_cost = given.startswith("-") or name in result.costs
                change = changes.get(name)
                fault = _fault(result, new.get(suite), name, change, is_cost, tolerance)
                if name == "reward" and differs == _OTHER_REWARDS:
                    fault = "cannot be compared, since the runs have other rewards"
                if fault:
                    faults.append(f"{name} of {suite} {fault}")
    if unused:
        raise InputError(f"{before} has no metric {min(unused)}")
    if faults:
        raise QuartetError(f"{after} does not pass: {'; '.join(faults)}")


def _training_cells(run: Path) -> dict[str, str]:
    """A single step is noisy, so each metric is a mean over the last tenth of the steps."""
    if not (rows := list(read_lines(RunFolder(run).metrics))):
        return {"steps": "0"}
    last, cells = rows[-max(1, len(rows) // 10) :], {"steps": str(rows[-1].get("step", ""))}
    is_online = any("response_length/mean" in row for row in rows)
    for key, heading in (_ONLINE_METRICS if is_online else _OFFLINE_METRICS).items():
        if values := [row[key] for row in last if isinstance(row.get(key), int | float)]:
            cells[heading] = f"{fmean(values):.4f}"
    return cells


def _evaluation_cells(result: Result, first: Result | None) -> dict[str, str]:
    name, heading = result.main, f"{result.suite} {result.main}"
    if (mean := result.intervals.get(name)) is None:
        return {}
    cells = {heading: f"{mean.value:.4f} ({mean.low:.4f} to {mean.high:.4f})"}
    # Evaluations with no prompt in common are shown, but not paired.
    with contextlib.suppress(InputError):
        if first and (change := first.changes(result).get(name)):
            verdict = _VERDICTS[change.direction]
            cells[f"{result.suite} change"] = f"{change.by.value:+.4f} {verdict}"
    return cells


def show_runs(paths: Sequence[Path]) -> None:
    """Prints a line for each run or evaluation. A change is against the first that has a suite."""
    absolute = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100
    common = os.path.commonpath([path.parent for path in absolute])
    rows, notes, firsts = [], [], dict[str, Result]()
    for path in absolute:
        row = {"run": printable(name := str(path.relative_to(common)))}
        results, step = _read(path) if path.exists() else ({}, 0)
        row |= {} if path.is_file() else _training_cells(path)
        if step and str(step) != row["steps"]:
            notes.append(f"{name}: its last evaluation is from step {step}.")
        if differs := _other_rewards(absolute[0], path):
            notes.append(f"{name}: it has {differs} than the first, so its reward is not compared.")
        for suite, result in results.items():
            is_paired = not (differs and result.main == "reward")
            row |= _evaluation_cells(result, firsts.get(suite) if is_paired else None)
            firsts.setdefault(suite, result)
            notes += [f"{name}: {caveat}" for caveat in result.caveats()]
        rows.append(row)
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [[row.get(heading, "") for heading in headings] for row in rows]
    say("\n".join([*table([headings, *cells]), *notes]))


def compare_all(given: Sequence[Path], gated: Sequence[str], tolerance: float) -> None:
    """Each of `given` is an evaluation, a run or a sweep. Gates hold all to the first."""
    paths = [run for path in given for run in runs_in(path)]
    if len(paths) < 2:
        raise InputError("give two or more runs or evaluations, or the folder of a sweep")
    for path in given:
        is_run = RunFolder(path).metrics.exists() or RunFolder(path).logs.is_dir()
        if path in paths and not (_read(path)[0] or is_run):
            raise InputError(f"{path} is not a run's folder; if it has stages, name one's folder")
    first, *others = paths
    is_pair = paths == list(given) and len(paths) == 2
    if is_pair and (gated or any(_read(path)[0] for path in paths)):
        compare(first, others[0], gated, tolerance)
        return
    show_runs(paths)
    failures = []
    for path in others if gated else ():
        say()
        try:
            compare(first, path, gated, tolerance)
        except InputError:
            raise
        except QuartetError as failure:
            failures.append(str(failure))
    if failures:
        raise QuartetError("\n".join(failures))
