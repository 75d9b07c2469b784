"""Checkpoints. Each is written under a name of its own, and gets its step's once it is whole."""

import asyncio
import contextlib
import math
import secrets
import shutil
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path

import grpc
from pydantic import BaseModel

from quartet.client.trainer import TrainerClient
from quartet.concurrency import together
from quartet.errors import InputError, QuartetError, summary
from quartet.files import seal, sync_file, unseal, write_durably
from quartet.rpc.peer import ServiceError
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.console import report
from quartet_coordinator.storage.folder import CHECKPOINTED

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class _Versioned(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION


class BestMetric(BaseModel, frozen=True):
    step: int
    name: str  # the figure's key after `eval/`
    value: float  # signed, so that more is better


class RunState(_Versioned, frozen=True):
    """A checkpoint's manifest. By default, the start of a run."""

    step: int = 0
    # Of the schedule's stream, all places before `position` have been used, but for `untrained`.
    position: int = 0
    untrained: list[int] = []
    learner: LearnerState
    data_fingerprint: str
    models: dict[str, str] = {}  # each one's commit or, for a folder, its fingerprint
    journal_sizes: dict[str, int] = {}
    unrecorded: dict[str, int | float] = {}  # the step's metrics, if it is still to be evaluated
    best: BestMetric | None = None  # of the run's evaluations up to here
    exported: bool = False  # model/ holds this step's policy
    trained_tokens: list[int] = []  # those whose rows the adapter holds
    # Of a reward model. Its offsets are measured when a run ends.
    heads: list[str] = []
    reward_offsets: list[float] = []


class DamagedCheckpoint(InputError):
    pass


class Checkpoints:
    def __init__(self, root: Path, keep: int) -> None:
        self._root = root
        self._keep = keep
        self._committing: asyncio.Task[None] | None = None
        self._alert_retention: tuple[float, Sequence[int]] = math.inf, ()

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:08}"

    def _committed(self) -> list[Path]:
        return sorted(
            manifest.parent for manifest in self._root.glob(f"step-{'[0-9]' * 8}/{_MANIFEST}")
        )

    @property
    def steps(self) -> list[int]:
        return [int(folder.name.removeprefix("step-")) for folder in self._committed()]

    def latest(self) -> RunState | None:
        """The newest whose manifest is sound."""
        for step in self.steps[:0:-1]:
            with contextlib.suppress(DamagedCheckpoint):
                return self.read(step)
        return self.read(steps[0]) if (steps := self.steps) else None

    def best(self) -> BestMetric | None:
        """Its checkpoint is kept."""
        with contextlib.suppress(DamagedCheckpoint, FileNotFoundError):
            latest = self.latest()
            return (
                latest.best if latest and latest.best and latest.best.step in self.steps else None
            )
        return None

    def keep_for(self, recent: int, peaks: Sequence[int]) -> None:
        """What an alert may go back to: from the step `recent` on, and any of `peaks`."""
        self._alert_retention = recent, [recent, *peaks]

    def newest_until(self, step: int) -> int | None:
        return max((saved for saved in self.steps if saved <= step), default=None)

    def read(self, step: int) -> RunState:
        path = self.folder(step) / _MANIFEST
        try:
            version = _Versioned.model_validate_json(path.read_bytes()).format_version
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, which needs a newer Quartet")
            return RunState.model_validate(unseal(path.read_bytes()))
        except ValueError as error:
            raise DamagedCheckpoint(
                f"{path} is damaged; restore it, or choose another run.dir"
            ) from error

    def set_aside(self, step: int, cause: str) -> None:
        aside = self._root / f"damaged-{step:08}-{secrets.token_hex(2)}"
        self.folder(step).rename(aside)
        report(f"the checkpoint of step {step} is damaged, and was moved to {aside}: {cause}")

    async def save(
        self, state: RunState, trainers: Mapping[str, TrainerClient], *, background: bool = False
    ) -> None:
        """In the `background`, a failure is only reported: the checkpoint before is still good."""
        await self.settle()
        if state.step in self.steps:
            write_durably(self.folder(state.step) / _MANIFEST, seal(state.model_dump()))
            return
        # A trainer that was given up for lost may still be writing to the last such folder.
        staging = self._root / f".saving-{secrets.token_hex(4)}"
        await asyncio.to_thread(self._prune)
        try:
            await together(
                t.save(staging / role, background=background) for role, t in trainers.items()
            )
        except QuartetError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        commit = self._commit(staging, state, list(trainers.values()))
        if background:
            self._committing = asyncio.create_task(_reporting(commit, state.step))
        else:
            await commit

    async def _commit(self, staging: Path, state: RunState, trainers: list[TrainerClient]) -> None:
        try:
            finishing = (trainer.finish_save() for trainer in trainers)
            for failure in filter(None, await asyncio.gather(*finishing, return_exceptions=True)):
                raise failure
            write_durably(staging / _MANIFEST, seal(state.model_dump()))
            shutil.rmtree(self.folder(state.step), ignore_errors=True)
            staging.rename(self.folder(state.step))
            sync_file(self._root)
            self._mark_run()
        finally:
            await asyncio.to_thread(self._prune)

    def _mark_run(self) -> None:
        """Notes beside the checkpoints that there were some, for when they have been deleted."""
        with contextlib.suppress(OSError):
            self._root.with_name(CHECKPOINTED).touch()

    def _prune(self) -> None:
        also = [
            best.step if (best := self.best()) else None,
            *map(self.newest_until, self._alert_retention[1]),
        ]
        also += [step for step in self.steps if step > self._alert_retention[0]]
        kept = [*self._committed()[-self._keep :], *map(self.folder, filter(None, also))]
        for folder in [*self._root.glob(f"step-{'[0-9]' * 8}"), *self._root.glob(".saving-*")]:
            if folder not in kept:
                (folder / _MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(folder, ignore_errors=True)

    async def settle(self) -> None:
        """Waits for a save in the background."""
        if self._committing:
            await asyncio.shield(self._committing)

    async def restore(self, step: int, trainers: Mapping[str, TrainerClient]) -> None:
        try:
            await together(t.restore(self.folder(step) / role) for role, t in trainers.items())
        except ServiceError as error:
            if error.code is not grpc.StatusCode.DATA_LOSS or step == self.steps[0]:
                raise
            self.set_aside(step, str(error))
            raise DamagedCheckpoint(str(error)) from error


async def _reporting(commit: Awaitable[None], step: int) -> None:
    try:
        await commit
    except (QuartetError, OSError) as error:
        cause = error if isinstance(error, QuartetError) else summary(error)
        report(f"the checkpoint of step {step} was not written, and the run goes on: {cause}")
