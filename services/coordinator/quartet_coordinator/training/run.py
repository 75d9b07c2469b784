"""A training run: it starts the services, builds the loop's parts, and recovers from losses."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from quartet.client.reference import BaseReference
from quartet.errors import QuartetError
from quartet.rpc.peer import ServiceError
from quartet.telemetry.spans import span
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.cluster.activity import noting_activity
from quartet_coordinator.cluster.autoscale import autoscaling
from quartet_coordinator.cluster.requests import export_request
from quartet_coordinator.cluster.status import RunStatus
from quartet_coordinator.console import report, say
from quartet_coordinator.environments.runner import EnvironmentRunner
from quartet_coordinator.environments.workers import WorkerPool
from quartet_coordinator.evaluation.suites.base import Graders
from quartet_coordinator.evaluation.tracked import comparable
from quartet_coordinator.monitoring.alerts.detectors import DetectorSettings
from quartet_coordinator.monitoring.alerts.watchdog import StoppedByAlert, Watchdog
from quartet_coordinator.monitoring.progress import ProgressDisplay
from quartet_coordinator.monitoring.trackers import Tracker
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services, start_services
from quartet_coordinator.sizing.fit import TRAINERS
from quartet_coordinator.sizing.roles import uses_reference
from quartet_coordinator.storage.checkpoints import DamagedCheckpoint, RunState
from quartet_coordinator.storage.code import code_digests, require_unchanged
from quartet_coordinator.storage.journal import Journal, read_lines
from quartet_coordinator.storage.provenance import record
from quartet_coordinator.training import loop
from quartet_coordinator.training.batches import (
    BatchSource,
    NothingToLearn,
    OfflineSource,
    OnlineSource,
)
from quartet_coordinator.training.callbacks import UserState
from quartet_coordinator.training.checkpointer import Checkpointer
from quartet_coordinator.training.collector import RolloutCollector
from quartet_coordinator.training.comparison import show_before_and_after
from quartet_coordinator.training.evaluator import EvalSettings, Evaluator, conditions
from quartet_coordinator.training.hooks import Hooks
from quartet_coordinator.training.minibatches import LearnerSettings
from quartet_coordinator.training.precompute import LogprobCache, Precomputer
from quartet_coordinator.training.recorder import Recorder
from quartet_coordinator.training.rl_learner import RLLearner
from quartet_coordinator.training.state import LiveState
from quartet_coordinator.training.stop import StopRequest
from quartet_coordinator.training.supervised_learner import SupervisedLearner

log = logging.getLogger(__name__)


async def run_training(
    preflight: Preflight,
    start: RunState,
    origin: Mapping[str, object],
    trackers: Sequence[Tracker],
    stop: StopRequest,
) -> None:
    """`origin` describes the models, data and code, for the run's provenance."""
    config, folder, dataset = preflight.config, preflight.folder, preflight.dataset
    code, status = code_digests(config), RunStatus(start.step, preflight.steps(start))
    data = preflight.scored_data(start)
    _announce(preflight.describe(start))
    workload, placements = preflight.workload, preflight.layout.placements
    starting = start_services(
        workload, placements, folder, dataset.encoder, dataset.max_length, dataset.heads
    )
    async with status.serving(folder), starting as services, contextlib.AsyncExitStack() as stack:
        runner = None
        if config.environments:
            runner = EnvironmentRunner(
                config.environment,
                WorkerPool(config.environments, config.environment, folder.logs),
                services.policy,
                services.frozen,
                top_p=config.rollout.top_p,
                needs_rewards=not preflight.algorithm.has_teacher,
                has_eval_rewards=bool(config.eval.rewards),
            )
            stack.push_async_callback(runner.close)
        descriptions = filter(None, (service.about for service in services.cluster.services))
        record(folder, start.step, origin, descriptions)
        with span("load"):
            if runner:
                await runner.workers.start()
            await services.load(data)
        await stack.enter_async_context(noting_activity(status, folder))
        stack.enter_context(autoscaling(services.cluster, status))
        user = UserState(runner.workers if runner else None)
        run = _Run(preflight, services, runner, status, trackers, stop, user)
        while not await run.attempt(start):
            await preflight.checkpoints.settle()
            start = preflight.starting_point()
            require_unchanged(code, config.train.estimator, *config.environments)
            report(f"Going back to {f'step {start.step}' if start.step else 'the start'}.")


def _announce(lines: list[str]) -> None:
    for line in lines:
        log.info("%s", line)
        say(line)


@dataclass(frozen=True)
class _Run:
    """It holds what outlasts a lost trainer. The loop's parts are built anew for each attempt."""

    preflight: Preflight
    services: Services
    runner: EnvironmentRunner | None
    status: RunStatus
    trackers: Sequence[Tracker]
    stop: StopRequest
    user: UserState

    async def attempt(self, start: RunState) -> bool:
        """Returns False if the run has to go back to a checkpoint."""
        session = self.services.session
        try:
            await session.reconnect_trainers(reload=not start.step)
            if not self.status.cluster:
                _announce(self.services.describe())
                await self.status.watch(self.services.cluster)
            with contextlib.ExitStack() as stack:
                for trainer in session.trainers.values():
                    stack.enter_context(trainer.peer.borrowed())
                self.status.begin(start.step)
                await self._train(self._build(start))
        except DamagedCheckpoint:
            return False
        except ServiceError as error:
            if error.peer.role not in TRAINERS or not await error.is_loss():
                raise
            return False
        return True

    async def _train(self, hooks: Hooks) -> None:
        state, checkpointer = hooks.state, hooks.checkpointer
        samples = self.preflight.algorithm.samples
        with span("begin"):
            await hooks.begin(samples=samples)
            if state.start.is_branch_point:
                await self._evaluate_branch_point(hooks)
        try:
            with hooks.display.showing(), self.stop.watching():
                async with checkpointer.saving_at_the_end(self.stop):
                    try:
                        await loop.train(state.batches, state.learner, hooks.session, hooks)
                    except NothingToLearn:
                        await hooks.evaluate_last_step()
                        raise
                    await hooks.evaluate_last_step()
        except NothingToLearn:
            if state.step:
                await checkpointer.save()
                await checkpointer.export()
            raise
        except StoppedByAlert as stop:
            saved = await checkpointer.export_last_sound(stop.alert.since)
            raise QuartetError(f"{stop}. {saved}") from None
        # A request to stop takes effect here.
        await asyncio.sleep(0)
        if not state.step:
            raise NothingToLearn(
                "rollout.filter dropped every group, or no reward applied, so nothing was trained"
            )
        with span("finish"):
            await checkpointer.export()
            # A branch's first samples are its parent's, which other rewards may have scored.
            if samples and not self.preflight.config.run.branch_from:
                schedule, journal = self.preflight.schedule, state.recorder.journal
                await show_before_and_after(schedule, journal, hooks.evaluator, state.step)

    @property
    def _conditions(self) -> str:
        preflight = self.preflight
        return conditions(
            preflight.config, preflight.dataset, preflight.benchmarks, preflight.moves
        )

    async def _evaluate_branch_point(self, hooks: Hooks) -> None:
        """A branch that is evaluated otherwise than its parent needs a baseline of its own."""
        step, current = hooks.state.step, self._conditions
        earlier = read_lines(self.preflight.folder.evaluations)
        if not any(comparable(record["conditions"], current) for record in earlier):
            evaluation = await hooks.evaluator.evaluate(step)
            hooks.state.recorder.add_results(step, evaluation.results)
            hooks.display.held_out(evaluation.metrics, "at the branch point")

    def _build(self, start: RunState) -> Hooks:
        preflight, services, session = self.preflight, self.services, self.services.session
        config, folder, dataset = preflight.config, preflight.folder, preflight.dataset
        collector = RolloutCollector(
            session.sampler,
            self.runner,
            services.scorers,
            services.eval_scorers,
            # A method that trains on only some responses calls the frozen models later, for those.
            (session.reference, session.teacher) if preflight.algorithm.estimate else (None, None),
            stop_token_ids=tuple(dataset.encoder.stop_texts),
            stop_strings=tuple(config.rollout.stop),
            max_failure_share=config.environment.max_failure_share,
            queues=self.status.queues,
        )
        learner, measurer = self._learner(start.learner), None
        batches: BatchSource = OnlineSource(preflight.schedule, start, config.rollout, collector)
        if isinstance(learner, SupervisedLearner) and not preflight.algorithm.samples:
            # On a CPU, a frozen model that worked ahead would only take the trainer's cores.
            ahead = 1 if session.trainers["trainer"].loaded.devices[0].gpu else 0
            queues, measurer = self.status.queues, learner
            batches = OfflineSource(preflight.schedule, start, ahead, queues, learner.precomputer)
        settings = EvalSettings.of(config, self._conditions)
        benchmarks = {}
        for benchmark in preflight.benchmarks:
            judge = services.frozen.get(benchmark.suite.judge or "")
            benchmarks[benchmark] = services.policy, Graders(services.scorers, judge)
        evaluator = Evaluator(
            settings, dataset, benchmarks, collector, session.weights, measurer, folder.evaluations
        )
        journal = Journal(folder, config.run.logged_samples)
        recorder = Recorder(
            folder,
            journal,
            preflight.checkpoints,
            self.trackers,
            settings,
            config.alerts,
            partial(Watchdog, DetectorSettings.of(config)),
        )
        state = LiveState(start, batches, learner, recorder)
        checkpointer = Checkpointer(
            state,
            session.trainers,
            folder,
            preflight.checkpoints,
            config.train,
            config.model.name,
            export_request(config, dataset.encoder),
        )
        display = ProgressDisplay(start.step, batches.steps(start.step), config.eval)
        return Hooks(
            state, session, checkpointer, evaluator, display, self.status, self.stop, self.user
        )

    def _learner(self, state: LearnerState) -> RLLearner | SupervisedLearner:
        preflight, session = self.preflight, self.services.session
        config, algorithm, dataset = preflight.config, preflight.algorithm, preflight.dataset
        settings, policy = LearnerSettings.of(config), session.trainers["trainer"]
        base = BaseReference(policy) if uses_reference(config) and not session.reference else None
        if not algorithm.objective:
            critic = session.trainers.get("critic")
            return RLLearner(
                algorithm, settings, state, policy, critic, base_is_reference=bool(base)
            )
        has_checkpoint = bool(preflight.checkpoints.steps)
        precomputer = Precomputer(
            dataset.encoder,
            partial(LogprobCache, preflight.folder.cache, dataset, has_checkpoint),
            self.services.scorers if algorithm.objective.conditions and config.rewards else None,
            session.reference or base,
            session.teacher,
            config.train.distill_top_k,
        )
        return SupervisedLearner(algorithm, settings, state, policy, precomputer, dataset)
