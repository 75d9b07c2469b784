"""Checkpoints. Each is written to a staging folder, which is renamed once it is complete."""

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
_STEP_FOLDERS = f"step-{'[0-9]' * 8}"


class _Versioned(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION


class BestMetric(BaseModel, frozen=True):
    step: int
    name: str  # This is the metric's key after `eval/`.
    value: float  # Its sign is such that more is better.


class RunState(_Versioned, frozen=True):
    """This is a checkpoint's manifest. The defaults describe the start of a run."""

    step: int = 0
    # All stream indices before `position` have been trained on, except those in `untrained`.
    position: int = 0
    untrained: list[int] = []
    learner: LearnerState
    data_fingerprint: str
    rows_fingerprint: str = ""  # It covers all columns, if a scorer or an environment gets them.
    user_state: dict[str, str] = {}  # This is what callbacks and environments keep, as JSON.
    models: dict[str, str] = {}  # The values are hub commits, or the fingerprints of folders.
    journal_sizes: dict[str, int] = {}
    unrecorded: dict[str, int | float] = {}  # These are metrics of a step still to be evaluated.
    best: BestMetric | None = None  # This is the best evaluation so far.
    exported: bool = False  # If so, model/ holds this step's policy.
    is_branch_point: bool = False  # If so, the checkpoint was taken from another run.
    trained_tokens: list[int] = []  # The adapter holds these tokens' embeddings.
    # These describe a reward model, whose offsets are measured when a run ends.
    heads: list[str] = []
    reward_offsets: list[float] = []


class DamagedCheckpoint(InputError):
    pass


class Checkpoints:
    def __init__(self, root: Path, keep: int) -> None:
        self._root = root
        self._keep = keep
        self._committing: asyncio.Task[None] | None = None
        self._keep_after, self._alert_steps = math.inf, list[int]()

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:08}"

    def manifest(self, step: int) -> Path:
        return self.folder(step) / _MANIFEST

    @property
    def steps(self) -> list[int]:
        manifests = self._root.glob(f"{_STEP_FOLDERS}/{_MANIFEST}")
        return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)

    def latest(self) -> RunState | None:
        """Returns the newest checkpoint whose manifest is intact."""
        for step in self.steps[:0:-1]:
            with contextlib.suppress(DamagedCheckpoint):
                return self.read(step)
        return self.read(steps[0]) if (steps := self.steps) else None

    def best(self) -> BestMetric | None:
        """Returns the best evaluation, if its checkpoint still exists."""
        with contextlib.suppress(DamagedCheckpoint, FileNotFoundError):
            latest = self.latest()
            if latest and latest.best and latest.best.step in self.steps:
                return latest.best
        return None

    def keep_for(self, recent: int, peaks: Sequence[int]) -> None:
        """Keeps the checkpoints that an alert may go back to: from `recent` on, and `peaks`."""
        self._keep_after, self._alert_steps = recent, [recent, *peaks]

    def newest_until(self, step: int) -> int | None:
        return max((saved for saved in self.steps if saved <= step), default=None)

    def read(self, step: int) -> RunState:
        path = self.manifest(step)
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
            write_durably(self.manifest(state.step), seal(state.model_dump()))
            return
        # A trainer that was given up for lost may still be writing to an earlier staging folder.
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
            # This shows that the run had checkpoints, even after they have been deleted.
            with contextlib.suppress(OSError):
                self._root.with_name(CHECKPOINTED).touch()
        finally:
            await asyncio.to_thread(self._prune)

    def _prune(self) -> None:
        steps, best = self.steps, self.best()
        also = [best.step if best else None, *map(self.newest_until, self._alert_steps)]
        also += [step for step in steps if step > self._keep_after]
        kept = list(map(self.folder, [*steps[-self._keep :], *filter(None, also)]))
        for folder in [*self._root.glob(_STEP_FOLDERS), *self._root.glob(".saving-*")]:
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
