"""`quartet train`: it checks all stages, and then runs each in turn."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from quartet.errors import InputError, QuartetError
from quartet_coordinator.cli.prepare import Prepared, prepared
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.cli.report import write_private_report
from quartet_coordinator.config.stages import Stage
from quartet_coordinator.console import say
from quartet_coordinator.monitoring.trackers import open_tracker
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.signatures import check_signatures
from quartet_coordinator.storage import provenance
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.storage.code import code_digests, have_changed
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.uploader import Uploader
from quartet_coordinator.training.callbacks import (
    begin_stage,
    is_stopped_by_callback,
    restore_callers_state,
)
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
    with contextlib.ExitStack() as stack:

        def prepare(stage: Stage) -> tuple[Prepared, bool]:
            """Also returns whether it has the real models. A store may just have brought them."""
            used = (other for other in all_stages if other.name in stage.uses)
            is_real = all(RunFolder(Path(other.config.run.dir)).model.exists() for other in used)
            config = stage.config if is_real else stage.preview
            stand_in = config.model.name != stage.config.model.name
            run = stack.enter_context(
                prepared(config, dry_run=dry_run, is_preview=not is_real, stand_in=stand_in)
            )
            preflight = replace(run.preflight, accept_code_changes=accept_code_changes)
            return replace(run, preflight=preflight), is_real

        runs = list(map(prepare, stages))
        for stage, (run, _) in zip(stages, runs, strict=True):
            _changed_code(run.preflight, start := run.preflight.starting_point())
            if not run.preflight.is_done(start):
                _check_unused(stage, all_stages)
        for stage, (run, is_real) in zip(stages, runs, strict=True):
            if is_stopped_by_callback():
                say(f"A callback has stopped the run before the stage {stage.name}.")
                break
            begin_stage(stage.name)
            if stage.name:
                say(f"\n== stage {stage.name}")
            if dry_run:
                plan = run.preflight.describe(start := run.preflight.starting_point())
                plan += check_signatures(run.preflight.config, run.preflight.scored_data(start))
                say(run.shown("\n".join([*plan, *run.preflight.preview()])))
            else:
                _train(run if is_real else prepare(stage)[0])


def _changed_code(preflight: Preflight, start: RunState) -> list[str]:
    # A branch that has taken no step of its own has nothing that other code would contradict.
    accept, code = (
        preflight.accept_code_changes or start.is_branch_point,
        code_digests(preflight.config),
    )
    folder, moves = preflight.folder, preflight.moves
    return provenance.code_changes(folder, start.step, code, accept=accept, moves=moves)


def _check_unused(stage: Stage, all_stages: Sequence[Stage]) -> None:
    for later in all_stages:
        if stage.name in later.uses and RunFolder(Path(later.config.run.dir)).has_progress():
            raise InputError(
                f"the stage {stage.name} would train on, but {later.name} was built on its model; "
                f"remove {later.config.run.dir}, or choose another run.dir"
            )


def _train(run: Prepared) -> None:
    preflight, folder = run.preflight, run.preflight.folder
    with folder.lock(), contextlib.ExitStack() as uploading:
        start, code = preflight.starting_point(), code_digests(preflight.config)
        changed = _changed_code(preflight, start)
        origin = {
            "models": start.models,
            "data": start.data_fingerprint,
            "rows": len(preflight.dataset.train),
            "template_date": preflight.dataset.encoder.date.isoformat(),
            "code": code,
            "changed_code": changed,
        }
        if preflight.parent and not folder.has_had_checkpoint():
            start = preflight.parent.begin(folder, preflight.config, start, origin)
        if run.store:
            uploader = Uploader(folder, run.store, preflight.config.services.patience)
            uploading.enter_context(uploader.running())
        if changed:
            say(f"{have_changed(changed)}, which {folder.provenance.name} records.")
            # The cache may hold scores that the earlier code gave.
            shutil.rmtree(folder.cache, ignore_errors=True)
        if preflight.is_done(start):
            if changed:
                provenance.record(folder, start.step, origin)
            restore_callers_state(start.user_state)
            say(f"The run has already taken its {start.step} steps. Raise train.steps to go on.")
        else:
            # The trackers and the report are finished after the event loop has ended.
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(_write_final_report, folder)
                stop = StopRequest()
                run_logged(folder, partial(_run, preflight, start, origin, stop, cleanup), stop)
    stored = f", and in {run.store.url}/model" if run.store else ""
    say(f"The model is in {folder.model}{stored}")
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
