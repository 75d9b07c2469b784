"""The training loop."""

import asyncio
import logging
import math
from collections.abc import Sequence

from quartet.errors import QuartetError
from quartet.telemetry.spans import note, span, within
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.cluster.status import RunStatus
from quartet_coordinator.metrics.step import Metrics, Stopwatch, oldest_version
from quartet_coordinator.monitoring.alerts.watchdog import StoppedByAlert
from quartet_coordinator.monitoring.progress import ProgressDisplay, say_caveats, say_held_out
from quartet_coordinator.monitoring.trackers import Tracker
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.storage.journal import Journal
from quartet_coordinator.training.batches import (
    BatchSource,
    NothingToLearn,
    OfflineSource,
    OnlineSource,
    StepBatch,
)
from quartet_coordinator.training.checkpointer import Checkpointer
from quartet_coordinator.training.collector import RolloutCollector
from quartet_coordinator.training.comparison import show_before_and_after
from quartet_coordinator.training.evaluator import Evaluation, Evaluator
from quartet_coordinator.training.minibatches import SkipCounter
from quartet_coordinator.training.recorder import Recorder
from quartet_coordinator.training.rl_learner import RLLearner
from quartet_coordinator.training.stop import StopRequest
from quartet_coordinator.training.supervised_learner import SupervisedLearner

log = logging.getLogger(__name__)


class Loop:
    _recorder: Recorder  # made once the journal has been rewound

    def __init__(
        self,
        plan: Preflight,
        team: Services,
        start: RunState,
        monitor: RunStatus,
        trackers: Sequence[Tracker],
    ) -> None:
        config = self._config = plan.config
        self._plan, self._team, self._start = plan, team, start
        self._keeper = Checkpointer(plan, team, start.step, self._progress)
        self._monitor, self._trackers = monitor, trackers
        self._unrecorded = start.unrecorded
        algorithm, trainers = ALGORITHMS[config.algorithm], team.trainers
        self._samples = algorithm.samples
        player = RolloutCollector(plan, team, monitor.queues)
        self._student = (
            SupervisedLearner(plan, team, start.learner) if algorithm.objective else None
        )
        self._learner = self._student or RLLearner(
            config, trainers["trainer"], trainers.get("critic"), start.learner
        )
        self._source: BatchSource = OnlineSource(plan, start, player)
        if self._student and not self._samples:
            # On a CPU, a frozen model that worked ahead would only take the trainer's cores.
            ahead = int(bool(trainers["trainer"].loaded.devices[0].gpu))
            self._source = OfflineSource(plan, start, ahead, monitor.queues, self._student.preparer)
        self._evaluator = Evaluator(plan, player, team, self._student)
        self._journal = Journal(plan.folder, config.run.logged_samples)
        self._skips = SkipCounter()

    @property
    def _step(self) -> int:
        return self._keeper.step

    @property
    def _steps(self) -> int:
        """The run's length. Counted in epochs, it shrinks as filtering uses up prompts."""
        used = self._source.position - len(self._source.untrained)
        return self._plan.schedule.steps(self._step, used)

    async def run(self) -> None:
        with span("begin"):
            baseline = await self._begin()
        display = ProgressDisplay(self._step, self._steps, self._config)
        try:
            with display.showing(), StopRequest.current.heeding():
                async with self._keeper.saving_at_the_end(self._source.close):
                    try:
                        await self._take_steps(display, baseline)
                    except NothingToLearn:
                        await self._evaluate_last_step(display)
                        raise
                    await self._evaluate_last_step(display)
        except NothingToLearn:
            if self._step:
                await self._keeper.save()
                await self._export()
            raise
        except StoppedByAlert as stop:
            raise QuartetError(
                f"{stop}. {await self._keeper.export_last_sound(stop.alert.since)}"
            ) from None
        # An interruption takes effect here.
        await asyncio.sleep(0)
        if not self._step:
            raise NothingToLearn("rollout.filter dropped every group, so nothing was trained")
        with span("finish"):
            await self._export()
            if self._samples:
                await show_before_and_after(self._plan, self._journal, self._evaluator, self._step)

    async def _take_steps(self, display: ProgressDisplay, baseline: Metrics) -> None:
        clock = Stopwatch()
        self._recorder.heed_alerts()
        if self._unrecorded:
            await self._record(display, clock)
            if self._is_checkpoint_due():
                await self._keeper.save()
        while played := await self._next_round():
            clock.lap("wait")
            step = self._step + 1
            with within(played.span):
                await self._train(played, clock, baseline if step == 1 else {})
                del played
                self._skips.check(self._unrecorded)
                await self._record(display, clock)
                if self._is_checkpoint_due():
                    await self._keeper.save(background=True)
                    clock.lap("checkpoint")

    async def _train(self, played: StepBatch, clock: Stopwatch, baseline: Metrics) -> None:
        """Makes the next step's updates, and gives the new weights to the samplers.

        A failure before the policy's first update leaves the run at the previous step, and one
        after its last update leaves it at this step. Either can be saved.
        """
        policy = self._team.trainers["trainer"]
        updates, state = policy.updates, self._learner.state
        step = self._keeper.step = self._step + 1
        self._keeper.in_mid_step = True
        try:
            await self._team.weights.hold()
            log.info("step %d: training", step)
            with span("train", episodes=len(played.kept)):
                metrics = await self._learner.update(played.kept, step, self._steps)
        except QuartetError:
            if policy.updates == updates:
                self._keeper.step, self._keeper.in_mid_step = step - 1, False
                self._learner.state = state
                self._source.put_back(played)
            raise
        clock.lap("train")
        try:
            if self._samples:
                log.info("step %d: syncing", step)
                await self._team.weights.publish(version=step)
                clock.lap("sync")
        finally:
            self._note(played, metrics | baseline, clock)

    async def _evaluate_last_step(self, display: ProgressDisplay) -> None:
        """Evaluates a step that was not known to be the last when it was recorded.

        That happens if the filter drops all the remaining prompts, or a resumed run is shortened.
        """
        if StopRequest.current.asked.is_set() or not self._evaluator.has_work:
            return
        row, sizes = self._recorder.last_record(self._step)
        if not row or "time/eval" in row:
            return
        self._unrecorded = {key: math.nan if own is None else own for key, own in row.items()}
        del self._unrecorded["step"]
        self._unrecorded["tokens"] = (
            self._unrecorded.pop("tokens_per_second") * self._unrecorded["time/step"]
        )
        # The checkpoint takes over the step's metrics first, so that a crash cannot lose them.
        await self._keeper.save(journal_sizes=sizes)
        self._journal.rewind(sizes)
        self._recorder = self._new_recorder()
        await self._record(display, Stopwatch(), last=True)

    async def _next_round(self) -> StepBatch | None:
        """None at the end of the run, or when it is interrupted."""
        interruption = StopRequest.current
        if self._step >= self._steps or interruption.asked.is_set():
            return None
        await self._keeper.see_off_leavers()
        log.info("step %d: waiting", self._step + 1)
        played = await interruption.unless_asked(self._source.next(self._step + 1))
        return played if played and played.kept else None

    def _is_checkpoint_due(self) -> bool:
        """The last step's is written when the steps end."""
        is_best = self._recorder.best is not None and self._recorder.best.step == self._step
        return (self._keeper.is_due or is_best) and self._step < self._steps

    def _note(self, played: StepBatch, learned: Metrics, clock: Stopwatch) -> None:
        """From here on the step can be saved, with what is known of it."""
        step, phases = self._step, clock.take()
        staleness = step - 1 - oldest_version(played.sampled, step - 1)
        totals = {"staleness/max": staleness, "time/step": sum(phases.values())}
        self._unrecorded = played.metrics | learned | totals | phases | {"tokens": played.tokens}
        self._journal.add_samples(step, played.sampled)
        self._journal.add_records(played.records)
        self._keeper.in_mid_step = False
        note(step=step, tokens=played.tokens, policy_version=step - 1, staleness=staleness)

    async def _record(
        self, display: ProgressDisplay, clock: Stopwatch, *, last: bool = False
    ) -> None:
        """An evaluation that is interrupted is made on resuming."""
        step, metrics, results = self._step, dict(self._unrecorded), []
        if self._evaluator.is_due(step, last=last or step == self._steps):
            log.info("step %d: evaluating", step)
            found = await StopRequest.current.unless_asked(self._evaluator.evaluate(version=step))
            if found is None:
                return
            clock.lap("eval")
            self._recorder.add_results(step, results := found.results)
            metrics |= found.metrics | clock.take()
            metrics["time/step"] += metrics["time/eval"]
        metrics["tokens_per_second"] = metrics.pop("tokens") / metrics["time/step"]
        alerts = self._recorder.record(step, metrics)
        self._unrecorded = {}
        self._monitor.record(step, self._steps, metrics)
        display.step(step, self._steps, metrics)
        say_caveats(results)
        log.info("step %d took %.2f s", step, metrics["time/step"])
        clock.lap("record")
        for alert in alerts:
            alert.announce()
        self._recorder.heed_alerts()

    async def _begin(self) -> Metrics:
        """Bring every service to the starting point. Returns the evaluation before training."""
        step = self._start.step
        await self._keeper.restore()
        self._journal.rewind(self._start.journal_sizes)
        self._recorder = self._new_recorder()
        if self._samples:
            await self._team.weights.publish(step)
        found = Evaluation() if step else await self._evaluator.evaluate(0)
        self._recorder.add_results(0, found.results)
        say_held_out(found.metrics, "before training", self._config)
        say_caveats(found.results)
        return {key.replace("eval/", "eval/before/", 1): own for key, own in found.metrics.items()}

    def _new_recorder(self) -> Recorder:
        return Recorder(self._plan, self._journal, self._trackers, self._evaluator.conditions)

    def _progress(self) -> RunState:
        return RunState(
            step=self._step,
            position=self._source.position,
            untrained=self._source.untrained,
            learner=self._learner.state,
            data_fingerprint=self._start.data_fingerprint,
            models=self._start.models,
            journal_sizes=self._journal.sync(),
            unrecorded=self._unrecorded,
            best=self._recorder.best,
            trained_tokens=self._plan.config.tokens.trained,
            heads=self._plan.dataset.heads,
        )

    async def _export(self) -> None:
        await self._keeper.export(await self._student.reward_offsets() if self._student else [])
