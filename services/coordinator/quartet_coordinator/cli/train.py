"""`quartet train`: it checks all stages, and then runs each in turn."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from quartet.errors import InputError, QuartetError
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.cli.report import write_private_report
from quartet_coordinator.config.stages import Stage
from quartet_coordinator.console import say
from quartet_coordinator.monitoring.trackers import open_tracker
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage import provenance
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.code import code_digests, have_changed
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.training.run import run_training
from quartet_coordinator.training.stop import StopRequest

log = logging.getLogger(__name__)


def train(
    stages: Sequence[Stage],
    all_stages: Sequence[Stage],
    *,
    dry_run: bool,
    accept_code_changes: bool = False,
) -> None:
    """Runs `stages`, which were selected from `all_stages`."""
    make = partial(_preflight, accept_code_changes=accept_code_changes)
    preflights = [
        make(s.preview, stand_in=s.preview.model.name != s.config.model.name) for s in stages
    ]
    for stage, preflight in zip(stages, preflights, strict=True):
        start, code = preflight.starting_point(), code_digests(preflight.config)
        provenance.code_changes(preflight.folder, start.step, code, accept=accept_code_changes)
        if not preflight.is_done(start):
            _check_unused(stage, all_stages)
    for stage, preflight in zip(stages, preflights, strict=True):
        if stage.name:
            say(f"\n== stage {stage.name}")
        if dry_run:
            say("\n".join([*preflight.describe(preflight.starting_point()), *preflight.preview()]))
        else:
            _train(preflight if stage.config == stage.preview else make(stage.config))


def _preflight(config: Config, *, accept_code_changes: bool, stand_in: bool = False) -> Preflight:
    """A run that resumes must tokenise as it began: at its models' commits, and on its date."""
    folder, date = RunFolder(Path(config.run.dir)), None
    folder.check(config)
    if folder.has_progress() and provenance.is_of_first_release(folder):
        folder.require_checkpoint()
    if state := Checkpoints(folder.checkpoints, config.train.keep_checkpoints).latest():
        provenance.pin_hub_models(state.models)
        date = provenance.template_date(folder)
    preflight = Preflight.make(config.dated(date or datetime.now()), stand_in=stand_in)
    return replace(preflight, accept_code_changes=accept_code_changes)


def _check_unused(stage: Stage, all_stages: Sequence[Stage]) -> None:
    for later in all_stages:
        if stage.name in later.uses and RunFolder(Path(later.config.run.dir)).has_progress():
            raise InputError(
                f"the stage {stage.name} would train on, but {later.name} was built on its model; "
                f"remove {later.config.run.dir}, or choose another run.dir"
            )


def _train(preflight: Preflight) -> None:
    folder = preflight.folder
    with folder.lock():
        start, code = preflight.starting_point(), code_digests(preflight.config)
        accept = preflight.accept_code_changes
        changed = provenance.code_changes(folder, start.step, code, accept=accept)
        origin = {
            "models": start.models,
            "data": start.data_fingerprint,
            "template_date": preflight.dataset.encoder.date.isoformat(),
            "code": code,
            "changed_code": changed,
        }
        if changed:
            say(f"{have_changed(changed)}, which {folder.provenance.name} records.")
            # The cache may hold scores that the earlier code gave.
            shutil.rmtree(folder.cache, ignore_errors=True)
        if preflight.is_done(start):
            if changed:
                provenance.record(folder, start.step, origin)
            say(f"The run has already taken its {start.step} steps. Raise train.steps to go on.")
        else:
            # The trackers and the report are finished after the event loop has ended.
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(_write_final_report, folder)
                stop = StopRequest()
                run_logged(folder, partial(_run, preflight, start, origin, stop, cleanup), stop)
    say(f"The model is in {folder.model}")
    if preflight.config.train.ema_decay:
        say("It is the moving average. The run's metrics are of the live weights, and not of it.")


async def _run(
    preflight: Preflight,
    start: RunState,
    origin: Mapping[str, object],
    stop: StopRequest,
    cleanup: contextlib.ExitStack,
) -> None:
    config, folder = preflight.config, preflight.folder
    folder.begin(config)
    settings = config.model_dump(exclude_none=True)
    opened = (open_tracker(name, folder, settings) for name in set(config.run.log_to))
    trackers = [cleanup.enter_context(contextlib.closing(tracker)) for tracker in opened]
    await run_training(preflight, start, origin, trackers, stop)


def _write_final_report(folder: RunFolder) -> None:
    """This runs however the run has ended, so a failure here must not hide the run's error."""
    try:
        folder.check_claim()
        if folder.has_metrics():
            write_private_report([folder], folder.report)
            say(f"\nThe report is {folder.report}")
    except (QuartetError, OSError) as error:
        log.warning("no report was written: %s", error)
