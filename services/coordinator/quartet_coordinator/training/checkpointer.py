"""Saving and restoring a run's checkpoints, and exporting its final model."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field

from quartet.caller.events import Event
from quartet.client.trainer import TrainerClient
from quartet.errors import EvictedError, QuartetError
from quartet.telemetry.spans import span
from quartet.v1.trainer_pb2 import ExportRequest
from quartet_coordinator.console import report
from quartet_coordinator.settings.steps import TrainConfig
from quartet_coordinator.storage.adapter_base import link_base
from quartet_coordinator.storage.checkpoints import Checkpoints
from quartet_coordinator.storage.folder import RunFolder
from quartet_coordinator.storage.model_card import write_card
from quartet_coordinator.training.callbacks import has_callbacks, tell_callbacks
from quartet_coordinator.training.state import LiveState
from quartet_coordinator.training.stop import StopRequest
from quartet_coordinator.training.supervised_learner import SupervisedLearner

log = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class Checkpointer:
    _state: LiveState
    _trainers: Mapping[str, TrainerClient]
    _folder: RunFolder
    _checkpoints: Checkpoints
    _train: TrainConfig
    _model_name: str
    _export: ExportRequest
    _saved_at: float = field(default_factory=time.monotonic)

    async def restore(self) -> None:
        self._folder.check_claim()
        checkpoints, start = self._checkpoints, self._state.start.step
        for later in (step for step in checkpoints.steps if step > start):
            checkpoints.set_aside(later, "its manifest cannot be read")
        if start:
            await checkpoints.restore(start, self._trainers)

    @property
    def is_due(self) -> bool:
        train, minutes = self._train, (time.monotonic() - self._saved_at) / 60
        return self._state.step % train.checkpoint_every == 0 or minutes >= train.checkpoint_minutes

    async def save(self, *, background: bool = False, **known: object) -> None:
        """`known` are further fields of its `RunState`."""
        if not self._state.step:
            return
        self._folder.check_claim()
        if self._folder.eviction:
            raise self._folder.eviction
        state = self._state.snapshot().model_copy(update=known)
        log.info("step %d: saving", self._state.step)
        is_new = state.step not in self._checkpoints.steps
        with span("checkpoint"):
            await self._checkpoints.save(state, self._trainers, background=background)
        self._saved_at = time.monotonic()
        if is_new and has_callbacks():
            # A callback may read the checkpoint, so the run waits until that is complete.
            await self._checkpoints.settle()
            if (folder := self._checkpoints.folder(state.step)).exists():
                await tell_callbacks(Event("checkpoint", state.step, checkpoint=folder))

    @contextlib.asynccontextmanager
    async def saving_at_the_end(self, stop: StopRequest) -> AsyncIterator[None]:
        """Saves when the block ends, is interrupted, or fails with the trainers still sound."""
        try:
            try:
                yield
            finally:
                await self._state.batches.close()
        except QuartetError as error:
            trainers = [trainer.peer for trainer in self._trainers.values()]
            is_unsound = self._state.in_mid_step or getattr(error, "peer", None) in trainers
            if not (is_unsound or isinstance(error, EvictedError)):
                await self._try_to_save()
            await self._checkpoints.settle()
            raise
        await (self._try_to_save() if stop.asked.is_set() else self.save())

    async def _try_to_save(self) -> None:
        if self._state.step > self._state.start.step:
            try:
                await self.save()
                report(f"Saved step {self._state.step}.")
            except (QuartetError, OSError) as error:
                report(f"Step {self._state.step} could not be saved: {error}")

    async def drain_trainers(self) -> None:
        """A trainer that is leaving saves first, and is then lost."""
        for trainer in self._trainers.values():
            if trainer.peer.leaving:
                await self.save()
                trainer.peer.fail(f"{trainer.peer} has left")
                raise trainer.peer.loss

    async def export(self) -> None:
        """Writes `model/` from the checkpoint of the last step."""
        learner = self._state.learner
        offsets = await learner.reward_offsets() if isinstance(learner, SupervisedLearner) else []
        log.info("step %d: exporting", self._state.step)
        await self._write_model(self._state.step, offsets)
        await self.save(exported=True, reward_offsets=offsets)

    async def export_last_sound(self, until: int) -> str:
        if (step := self._checkpoints.newest_until(until)) is None:
            return "No checkpoint is from before the trouble began."
        await self._write_model(step)
        return f"The model of step {step}, from before the trouble, is in {self._folder.model}"

    async def _write_model(self, step: int, offsets: Sequence[float] = ()) -> None:
        state, trainer = self._checkpoints.folder(step), self._trainers["trainer"]
        options = ExportRequest(reward_offsets=offsets)
        options.MergeFrom(self._export)
        with self._folder.replacing_model() as folder:
            await trainer.export(state / "trainer", folder, options)
            write_card(folder, self._folder, self._checkpoints.read(step))
            link_base(folder, self._model_name, self._folder.model)
