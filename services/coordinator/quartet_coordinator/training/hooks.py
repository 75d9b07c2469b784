"""The bookkeeping around each step: rolling back, evaluating, recording, alerting and saving."""

import contextlib
import logging
import math
from collections.abc import AsyncIterator, Iterator
from dataclasses import asdict, dataclass, field

from quartet.caller.events import Event
from quartet.client.session import Session
from quartet.errors import QuartetError
from quartet.telemetry.spans import note, span
from quartet_coordinator.cluster.status import RunStatus
from quartet_coordinator.metrics.step import Metrics, Stopwatch, oldest_version
from quartet_coordinator.monitoring.progress import ProgressDisplay, say_caveats
from quartet_coordinator.training.batches import BatchSource, StepBatch
from quartet_coordinator.training.callbacks import UserState, is_stopped_by_callback, tell_callbacks
from quartet_coordinator.training.checkpointer import Checkpointer
from quartet_coordinator.training.evaluator import Evaluation, Evaluator
from quartet_coordinator.training.minibatches import SkipCounter
from quartet_coordinator.training.state import LiveState
from quartet_coordinator.training.stop import StopRequest

log = logging.getLogger(__name__)


@dataclass
class Hooks:
    state: LiveState
    session: Session
    checkpointer: Checkpointer
    evaluator: Evaluator
    display: ProgressDisplay
    status: RunStatus
    stop: StopRequest
    user: UserState
    _baseline: Metrics = field(default_factory=dict)  # the evaluation before training
    _clock: Stopwatch = field(default_factory=Stopwatch)
    _skips: SkipCounter = field(default_factory=SkipCounter)

    @property
    def steps(self) -> int:
        return self.state.batches.steps(self.state.step)

    async def begin(self, *, samples: bool) -> None:
        """Brings every service to the starting point, and evaluates a run that is new."""
        start, recorder = self.state.start, self.state.recorder
        await self.checkpointer.restore()
        await self.user.restore(start.user_state, start.step)
        recorder.rewind(start.journal_sizes)
        if samples:
            await self.session.weights.publish(start.step)
        before = Evaluation() if start.step else await self.evaluator.evaluate(0)
        recorder.add_results(0, before.results)
        self.display.held_out(before.metrics, "before training")
        say_caveats(before.results)
        self._baseline = {
            k.replace("eval/", "eval/before/", 1): v for k, v in before.metrics.items()
        }
        if before.metrics:
            await tell_callbacks(Event("evaluation", 0, before.metrics))
            if is_stopped_by_callback():
                raise QuartetError("a callback stopped the run before its first step")

    async def until_the_end(self, batches: BatchSource) -> AsyncIterator[StepBatch]:
        """Yields each step's batch, until the steps or the data end or the user asks to stop."""
        self._clock = Stopwatch()
        self.state.recorder.raise_if_stopped()
        if self.state.unrecorded:
            await self._record()
            if self._is_checkpoint_due():
                await self.checkpointer.save()
        while self.state.step < self.steps:
            if self.stop.asked.is_set() or is_stopped_by_callback():
                return
            await self.checkpointer.drain_trainers()
            log.info("step %d: waiting", self.state.step + 1)
            batch = await self.stop.unless_asked(batches.next(self.state.step + 1))
            if not (batch and batch.items):
                return
            self._clock.lap("wait")
            yield batch

    @contextlib.asynccontextmanager
    async def updating(self, batch: StepBatch) -> AsyncIterator[None]:
        """A failure before the policy's first update leaves the run at the previous step."""
        state, policy = self.state, self.session.trainers["trainer"]
        updates, learner_state = policy.updates, state.learner.state
        state.step, state.in_mid_step = batch.step, True
        try:
            user_state = await self.user.save()
            await self.session.weights.hold()
            log.info("step %d: training", batch.step)
            with span("train", episodes=len(batch.items)):
                yield
        except QuartetError:
            if policy.updates == updates:
                state.step, state.in_mid_step = batch.step - 1, False
                state.learner.state = learner_state
                state.batches.put_back(batch)
            raise
        state.user_state = user_state
        self._clock.lap("train")

    @contextlib.contextmanager
    def syncing(self, batch: StepBatch) -> Iterator[None]:
        """The updates are done, so the step can be saved even if sending its weights fails."""
        try:
            if batch.sampled:
                log.info("step %d: syncing", batch.step)
            yield
            if batch.sampled:
                self._clock.lap("sync")
        finally:
            self._complete(batch)

    def _complete(self, batch: StepBatch) -> None:
        step, phases, journal = batch.step, self._clock.take(), self.state.recorder.journal
        staleness = step - 1 - oldest_version(batch.sampled, step - 1)
        totals = {"staleness/max": staleness, "time/step": sum(phases.values())}
        metrics = batch.metrics | self._baseline | totals | phases | {"tokens": batch.tokens}
        self.state.unrecorded, self._baseline = metrics, {}
        journal.add_samples(step, batch.sampled)
        journal.add_records(batch.records)
        self.state.in_mid_step = False
        note(step=step, tokens=batch.tokens, policy_version=step - 1, staleness=staleness)
        # The loop still refers to the batch while the next one is sampled.
        batch.sampled, batch.items, batch.records = [], [], []

    async def after_step(self) -> None:
        self._skips.check(self.state.unrecorded)
        await self._record()
        if self._is_checkpoint_due():
            await self.checkpointer.save(background=True)
            self._clock.lap("checkpoint")

    def _is_checkpoint_due(self) -> bool:
        """The last step's checkpoint is never due, since it is written when the loop ends."""
        step, best = self.state.step, self.state.recorder.best
        is_best = best is not None and best.step == step
        is_last = step >= self.steps or is_stopped_by_callback()
        return (self.checkpointer.is_due or is_best) and not is_last

    async def _record(self, *, last: bool = False) -> None:
        """If the evaluation is interrupted, the step is recorded when the run resumes."""
        step, recorder, clock = self.state.step, self.state.recorder, self._clock
        metrics, evaluated = dict(self.state.unrecorded), Evaluation()
        if self.evaluator.is_due(step, last=last or step == self.steps):
            log.info("step %d: evaluating", step)
            evaluation = await self.stop.unless_asked(self.evaluator.evaluate(version=step))
            if evaluation is None:
                return
            clock.lap("eval")
            recorder.add_results(step, (evaluated := evaluation).results)
            metrics |= evaluation.metrics | clock.take()
            metrics["time/step"] += metrics["time/eval"]
        metrics["tokens_per_second"] = metrics.pop("tokens") / metrics["time/step"]
        alerts = recorder.record(step, metrics)
        self.state.unrecorded = {}
        self.status.record(step, self.steps, metrics)
        # A last step that is evaluated late has been shown, and told of, before.
        if not last:
            self.display.step(step, self.steps, metrics)
        self.display.held_out(metrics, f"after step {step}")
        say_caveats(evaluated.results)
        log.info("step %d took %.2f s", step, metrics["time/step"])
        for alert in alerts:
            alert.announce()
        events = [] if last else [Event("step", step, metrics)]
        events += [Event("evaluation", step, evaluated.metrics)] if evaluated.metrics else []
        try:
            for event in [*events, *(Event("alert", step, alert=asdict(a)) for a in alerts)]:
                await tell_callbacks(event)
        except QuartetError:
            # The step is recorded, so a resume will not tell of it again.
            with contextlib.suppress(QuartetError):
                self.state.user_state = await self.user.save()
            raise
        self.state.user_state = await self.user.save()
        clock.lap("record")
        recorder.raise_if_stopped()

    async def evaluate_last_step(self) -> None:
        """Evaluates a step that was not known to be the last when it was recorded.

        That happens if the filter drops all the remaining prompts, or a resumed run is shortened.
        """
        if self.stop.asked.is_set() or not self.evaluator.has_work:
            return
        row, sizes = self.state.recorder.last_record(self.state.step)
        if not row or "time/eval" in row:
            return
        metrics = {key: math.nan if value is None else value for key, value in row.items()}
        del metrics["step"]
        metrics["tokens"] = metrics.pop("tokens_per_second") * metrics["time/step"]
        # The checkpoint takes over the step's metrics first, so that a crash cannot lose them.
        self.state.unrecorded = metrics
        await self.checkpointer.save(journal_sizes=sizes)
        self.state.recorder.rewind(sizes)
        self._clock = Stopwatch()
        await self._record(last=True)
