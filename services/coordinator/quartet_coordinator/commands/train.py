"""`quartet train`: check, start the services, run the loop."""

import asyncio
import logging
import signal

from quartet.errors import QuartetError, summary
from quartet.telemetry.export import start_exporting, start_logging, stop_exporting
from quartet.telemetry.spans import span
from quartet_coordinator.config.schema import Config
from quartet_coordinator.launch.cluster import start_cluster
from quartet_coordinator.launch.environment import keep_freed_memory
from quartet_coordinator.loop import Loop
from quartet_coordinator.monitor import Monitor
from quartet_coordinator.plan import Plan
from quartet_coordinator.run.checkpoints import Progress
from quartet_coordinator.team import Team
from quartet_coordinator.terminal import say

log = logging.getLogger(__name__)


def train(config: Config, *, dry_run: bool) -> None:
    plan = Plan.make(config)
    folder = plan.folder
    if dry_run:
        say("\n".join(plan.describe(plan.starting_point())))
        return
    with folder.lock():
        start = plan.starting_point()
        if start.exported and start.step == plan.steps(start) and folder.model.exists():
            say(f"The run has already taken its {start.step} steps. Raise train.steps to go on.")
        else:
            folder.begin(config)
            _run_with_log(plan, start)
    say(f"\nThe model is in {folder.model}")


def _run_with_log(plan: Plan, start: Progress) -> None:
    path = plan.folder.logs / "coordinator.log"
    start_logging(path)
    start_exporting("coordinator")
    keep_freed_memory()
    try:
        asyncio.run(_run(plan, start))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except Exception as error:
        log.exception("the run failed")
        if isinstance(error, QuartetError):
            raise
        raise QuartetError(f"{summary(error)}\nThe traceback is in {path}") from error
    finally:
        stop_exporting()


async def _run(plan: Plan, start: Progress) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    _announce(plan.describe(start))
    monitor = Monitor(start.step, plan.steps(start))
    async with (
        monitor.serving(plan.folder),
        start_cluster(plan.config, plan.placements, plan.folder) as cluster,
    ):
        with span("load"):
            team = await Team.load(plan, cluster)
        _announce(team.describe())
        await monitor.watch(list(cluster.described))
        await Loop(plan, team, start, monitor).run()


def _announce(lines: list[str]) -> None:
    for line in lines:
        log.info("%s", line)
        say(line)
