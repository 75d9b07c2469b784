"""`quartet train`: check, start the services, run the loop; and so for each stage."""

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from quartet.errors import InputError, QuartetError
from quartet.rpc.peer import ServiceError
from quartet.telemetry.spans import span
from quartet_coordinator.cli.process import run_logged
from quartet_coordinator.cli.report import write_private_report
from quartet_coordinator.cluster.activity import noting_activity
from quartet_coordinator.cluster.autoscale import autoscaling
from quartet_coordinator.cluster.cluster import start_cluster
from quartet_coordinator.cluster.status import RunStatus
from quartet_coordinator.config.stages import Stage
from quartet_coordinator.console import report, say
from quartet_coordinator.monitoring.trackers import TRACKERS, Tracker
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.fit import TRAINERS
from quartet_coordinator.storage.checkpoints import Checkpoints, DamagedCheckpoint, RunState
from quartet_coordinator.storage.code import code_digests, have_changed, require_unchanged
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.provenance import (
    code_changes,
    is_of_first_release,
    pin_hub_models,
    record,
    revisions,
    template_date,
)
from quartet_coordinator.training.loop import Loop

log = logging.getLogger(__name__)


def train(
    stages: Sequence[Stage],
    everything: Sequence[Stage],
    *,
    dry_run: bool,
    accept_code_changes: bool = False,
) -> None:
    """`stages` are those to run, of `everything` in the config."""
    make = partial(_make_plan, accept_code_changes=accept_code_changes)
    plans = [make(s.preview, stand_in=s.preview.model.name != s.config.model.name) for s in stages]
    for stage, plan in zip(stages, plans, strict=True):
        start = plan.starting_point()
        code_changes(plan.folder, start.step, code_digests(plan.config), accept=accept_code_changes)
        if not plan.is_done(start):
            _check_unused(stage, everything)
    for stage, plan in zip(stages, plans, strict=True):
        if stage.name:
            say(f"\n== stage {stage.name}")
        if dry_run:
            say("\n".join([*plan.describe(plan.starting_point()), *plan.preview()]))
        else:
            final = plan if stage.config == stage.preview else make(stage.config)
            _train(final)


def _make_plan(config: Config, *, accept_code_changes: bool, stand_in: bool = False) -> Preflight:
    """A run that resumes must tokenise as it began: at its models' commits, and on its date."""
    folder, date = RunFolder(Path(config.run.dir)), None
    folder.check(config)
    if folder.has_progress() and is_of_first_release(folder):
        folder.require_checkpoint()
    if progress := Checkpoints(folder.checkpoints, config.train.keep_checkpoints).latest():
        pin_hub_models(progress.models)
        date = template_date(folder)
    plan = Preflight.make(config.dated(date or datetime.now()), stand_in=stand_in)
    return replace(plan, accept_code_changes=accept_code_changes)


def _starting_point(plan: Preflight) -> RunState:
    """With the models' fingerprints as they are computed today, for the checkpoints to come."""
    start = plan.starting_point()
    return start.model_copy(update={"models": start.models | revisions(plan.config, start.models)})


def _check_unused(stage: Stage, everything: Sequence[Stage]) -> None:
    for later in everything:
        if stage.name in later.uses and RunFolder(Path(later.config.run.dir)).has_progress():
            raise InputError(
                f"the stage {stage.name} would train on, but {later.name} was built on its model; "
                f"remove {later.config.run.dir}, or choose another run.dir"
            )


def _train(plan: Preflight) -> None:
    with plan.folder.lock():
        start, code = _starting_point(plan), code_digests(plan.config)
        changed = code_changes(plan.folder, start.step, code, accept=plan.accept_code_changes)
        origin = {
            "models": start.models,
            "data": start.data_fingerprint,
            "template_date": plan.dataset.encoder.date.isoformat(),
            "code": code,
            "changed_code": changed,
        }
        if changed:
            say(f"{have_changed(changed)}, which {plan.folder.provenance.name} records.")
            # It may hold scores that the earlier code gave.
            shutil.rmtree(plan.folder.notes, ignore_errors=True)
        if plan.is_done(start):
            if changed:
                record(plan.folder, start.step, origin)
            say(f"The run has already taken its {start.step} steps. Raise train.steps to go on.")
        else:
            with contextlib.ExitStack() as stack:
                stack.callback(_leave_report, plan.folder)
                run_logged(plan.folder, lambda: _run(plan, start, origin, stack))
    say(f"The model is in {plan.folder.model}")
    if plan.config.train.ema_decay:
        say("It is the moving average. The run's figures are of the live weights, and not of it.")


def _leave_report(folder: RunFolder) -> None:
    """However the run has ended. A failure here must not hide how."""
    try:
        folder.check_claim()
        if folder.metrics.exists() and folder.metrics.stat().st_size:
            write_private_report([folder], folder.report)
            say(f"\nThe report is {folder.report}")
    except (QuartetError, OSError) as error:
        log.warning("no report was written: %s", error)


async def _run(
    plan: Preflight, start: RunState, origin: Mapping[str, object], stack: contextlib.ExitStack
) -> None:
    code = code_digests(plan.config)
    plan.folder.begin(plan.config)
    opened = (TRACKERS[name](plan.config, plan.folder) for name in set(plan.config.run.log_to))
    trackers = [stack.enter_context(contextlib.closing(tracker)) for tracker in opened]
    _announce(plan.describe(start))
    monitor = RunStatus(start.step, plan.steps(start))
    async with (
        monitor.serving(plan.folder),
        start_cluster(plan.workload, plan.layout.placements, plan.folder) as cluster,
        contextlib.aclosing(Services(plan, cluster)) as team,
    ):
        record(plan.folder, start.step, origin, filter(None, (s.about for s in cluster.services)))
        with span("load"):
            await team.load()
        async with noting_activity(monitor, plan.folder):
            with autoscaling(cluster, monitor):
                while not await _attempt(plan, team, start, monitor, trackers):
                    await plan.checkpoints.settle()
                    start, config = _starting_point(plan), plan.config
                    require_unchanged(code, config.train.estimator, *config.environments)
                    report(f"Going back to {f'step {start.step}' if start.step else 'the start'}.")


async def _attempt(
    plan: Preflight,
    team: Services,
    start: RunState,
    monitor: RunStatus,
    trackers: Sequence[Tracker],
) -> bool:
    """False if the run has to go back to a checkpoint."""
    try:
        await team.regroup(afresh=not start.step)
        if not monitor.cluster:
            _announce(team.describe())
            await monitor.watch(team.cluster)
        with contextlib.ExitStack() as stack:
            for trainer in team.trainers.values():
                stack.enter_context(trainer.peer.borrowed())
            monitor.begin(start.step)
            await Loop(plan, team, start, monitor, trackers).run()
    except DamagedCheckpoint:
        return False
    except ServiceError as error:
        if error.peer.role not in TRAINERS or not await error.is_loss():
            raise
        return False
    return True


def _announce(lines: list[str]) -> None:
    for line in lines:
        log.info("%s", line)
        say(line)
