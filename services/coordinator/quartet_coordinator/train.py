"""`quartet train`: check, start the services, run the loop."""

import asyncio
import logging
import signal

from quartet.errors import QuartetError, summary
from quartet_coordinator.config.schema import Config
from quartet_coordinator.launch.cluster import start_cluster
from quartet_coordinator.launch.environment import keep_freed_memory
from quartet_coordinator.loop import Loop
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
    logging.basicConfig(
        filename=path, level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s"
    )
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


async def _run(plan: Plan, start: Progress) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    _announce(plan.describe(start))
    async with start_cluster(plan.config, plan.placements, plan.folder) as cluster:
        team = await Team.load(plan, cluster)
        _announce(team.describe())
        await Loop(plan, team, start).run()


def _announce(lines: list[str]) -> None:
    for line in lines:
        log.info("%s", line)
        say(line)
