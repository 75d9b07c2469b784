"""What a run keeps of its models: checkpoints, and the result."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from quartet.errors import EvictedError, QuartetError
from quartet.telemetry.spans import span
from quartet_coordinator.console import report
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.storage.adapter_base import link_base
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.training.stop import StopRequest

log = logging.getLogger(__name__)


class Checkpointer:
    def __init__(
        self, plan: Preflight, team: Services, start: int, progress: Callable[[], RunState]
    ) -> None:
        self._plan, self._trainers, self._progress = plan, team.trainers, progress
        self._start, self._saved_at = start, time.monotonic()
        self.step = start
        self.in_mid_step = False  # the trainer may then hold weights that no step describes

    async def restore(self) -> None:
        self._plan.folder.check_claim()
        checkpoints = self._plan.checkpoints
        for later in (own for own in checkpoints.steps if own > self._start):
            checkpoints.set_aside(later, "its manifest cannot be read")
        if self._start:
            await checkpoints.restore(self._start, self._trainers)

    @property
    def is_due(self) -> bool:
        train, minutes = self._plan.config.train, (time.monotonic() - self._saved_at) / 60
        return self.step % train.checkpoint_every == 0 or minutes >= train.checkpoint_minutes

    async def save(self, *, background: bool = False, **known: object) -> None:
        """`known` are further fields of its `RunState`."""
        if not self.step:
            return
        self._plan.folder.check_claim()
        progress = self._progress().model_copy(update=known)
        log.info("step %d: saving", self.step)
        with span("checkpoint"):
            await self._plan.checkpoints.save(progress, self._trainers, background=background)
        self._saved_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def saving_at_the_end(self, first: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """Whether the steps end, are interrupted, or fail and leave the trainer whole."""
        try:
            try:
                yield
            finally:
                await first()
        except QuartetError as error:
            trainers = [trainer.peer for trainer in self._trainers.values()]
            spoilt = self.in_mid_step or getattr(error, "peer", None) in trainers
            if not (spoilt or isinstance(error, EvictedError)):
                await self._try_to_save()
            await self._plan.checkpoints.settle()
            raise
        await (self._try_to_save() if StopRequest.current.asked.is_set() else self.save())

    async def _try_to_save(self) -> None:
        if self.step > self._start:
            try:
                await self.save()
                report(f"Saved step {self.step}.")
            except (QuartetError, OSError) as error:
                report(f"Step {self.step} could not be saved: {error}")

    async def see_off_leavers(self) -> None:
        """A trainer that is leaving saves first, and is then lost."""
        for trainer in self._trainers.values():
            if trainer.peer.leaving:
                await self.save()
                trainer.peer.fail(f"{trainer.peer} has left")
                raise trainer.peer.loss

    async def export(self, offsets: Sequence[float]) -> None:
        """Of the checkpoint that the steps ended with."""
        log.info("step %d: exporting", self.step)
        await self._write_model(self.step, offsets)
        await self.save(exported=True, reward_offsets=list(offsets))

    async def export_last_sound(self, until: int) -> str:
        if (step := self._plan.checkpoints.newest_until(until)) is None:
            return "No checkpoint is from before the trouble began."
        await self._write_model(step)
        return f"The model of step {step}, from before the trouble, is in {self._plan.folder.model}"

    async def _write_model(self, step: int, offsets: Sequence[float] = ()) -> None:
        state, trainer = self._plan.checkpoints.folder(step), self._trainers["trainer"]
        with self._plan.folder.replacing_model() as folder:
            await trainer.export(state / "trainer", folder, self._plan.dataset.encoder, offsets)
            link_base(folder, self._plan.config.model.name, self._plan.folder.model)
