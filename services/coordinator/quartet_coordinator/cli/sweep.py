"""`quartet sweep`: it checks a run for each combination of values, and then trains each in turn."""

import contextlib
import io
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from quartet.errors import InputError, QuartetError
from quartet.parent_death import signal_on_parent_death
from quartet_coordinator.cli.compare import show_runs
from quartet_coordinator.cli.stand_in import relay_signals
from quartet_coordinator.cli.train import train
from quartet_coordinator.cli.up import keeping_warm
from quartet_coordinator.config.grid import Point, grid
from quartet_coordinator.config.load import read_settings
from quartet_coordinator.config.stages import load_stages
from quartet_coordinator.console import say
from quartet_coordinator.storage.code import ACCEPT_OPTION
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.outputs import local_output
from quartet_coordinator.storage.sweep_folder import list_runs


def _places(config: Path, shared: Sequence[str]) -> dict[str, str]:
    """Returns the sweep's `dir` and any `store`. Unless given, they lie beside the config's own."""
    run, given = read_settings(config, shared).get("run"), {o.partition("=")[0] for o in shared}
    run = {"dir": Path("runs", config.stem).resolve()} | (run if isinstance(run, dict) else {})
    return {
        key: str(run[key]).rstrip("/") + ("" if f"run.{key}" in given else "-sweep")
        for key in ("dir", "store")
        if run.get(key)
    }


def _placed(point: Point, places: Mapping[str, str]) -> Point:
    own = (
        f"run.{key}={json.dumps(f'{place}/{point.name}', ensure_ascii=False)}"
        for key, place in places.items()
    )
    return Point(point.name, [*point.overrides, *own])


def _check(config: Path, point: Point, *, accept_code_changes: bool) -> Path:
    """Returns the folder that will hold the result, which is that of the last stage."""
    try:
        stages = load_stages(config, point.overrides)
        with contextlib.redirect_stdout(io.StringIO()):
            train(stages, stages, dry_run=True, accept_code_changes=accept_code_changes)
    except InputError as error:
        raise InputError(f"{point.name}: {error}\nNo run was started.") from error
    return Path(stages[-1].config.run.dir)


class _Runner:
    """It runs one `quartet train` at a time, which gets this process's signals."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.is_interrupted = False
        relay_signals(self._send)

    def _send(self, number: int) -> None:
        self.is_interrupted |= number not in (signal.SIGSTOP, signal.SIGCONT)
        if self._process:
            # A warm run's stand-in can pass on only what it can catch.
            self._process.send_signal(signal.SIGTSTP if number == signal.SIGSTOP else number)

    def run(self, arguments: Sequence[str]) -> str:
        """Returns why the run failed, or nothing."""
        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "quartet_coordinator", "train", *arguments],
                stdin=subprocess.DEVNULL,
                stderr=errors,
                process_group=0,
                preexec_fn=partial(signal_on_parent_death, signal.SIGKILL),
            )
            status = self._process.wait()
            errors.seek(0)
            lines = errors.read().splitlines()
        for line in lines:
            if not line.startswith("Interrupted."):
                say(line, sys.stderr)
        if self.is_interrupted:
            raise KeyboardInterrupt
        if status <= 0:
            return f"it was killed by {signal.Signals(-status).name}" if status else ""
        causes = [line for line in lines if line.startswith("error: ")]
        return causes[-1].removeprefix("error: ") if causes else f"it ended with status {status}"


def sweep(
    config: Path, arguments: Sequence[str], *, dry_run: bool, accept_code_changes: bool
) -> None:
    shared, points = grid(arguments)
    places = _places(config, shared)
    if "dir" not in places:
        raise InputError("run.dir is empty; name a folder")
    points = [_placed(point, places) for point in points]
    folder = local_output(Path(places["dir"]), "run.dir").resolve()
    if RunFolder(folder).has_progress():
        raise InputError(f"{folder} holds a run; give the sweep another run.dir")
    say(f"A sweep of {len(points)} runs, in {folder}")
    runs = []
    for point in points:
        runs.append(_check(config, point, accept_code_changes=accept_code_changes))
        say(f"checked  {point.name}")
    if dry_run:
        return
    list_runs(folder, runs)
    options, failures = [ACCEPT_OPTION] if accept_code_changes else [], []
    with keeping_warm():
        runner = _Runner()
        for number, point in enumerate(points, 1):
            if runner.is_interrupted:
                raise KeyboardInterrupt
            say(f"\n== run {number} of {len(points)}: {point.name}")
            if cause := runner.run([*options, "--", str(config), *point.overrides]):
                failures.append(f"{point.name}: {cause}")
    say()
    show_runs(runs)
    say(f"\nThe runs are in {folder}, which `quartet compare` and `quartet report` take.")
    if failures:
        raise QuartetError(
            f"{len(failures)} of {len(points)} runs failed, which the same command tries again:\n"
            + "\n".join(failures)
        )
