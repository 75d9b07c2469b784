"""Checkpoints. One exists once its manifest does, and the manifest is written last."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from quartet.errors import InputError
from quartet.files import write_durably
from quartet_coordinator.clients.trainer import TrainerClient
from quartet_coordinator.concurrency import together
from quartet_coordinator.learner import LearnerState

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class _Versioned(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION


class Progress(_Versioned, frozen=True):
    """A checkpoint's manifest. By default, the start of a run."""

    step: int = 0
    # Of the schedule's stream, all places before `position` have been used, but for `untrained`.
    position: int = 0
    untrained: list[int] = []
    learner: LearnerState
    data_fingerprint: str
    journal_sizes: dict[str, int] = {}
    exported: bool = False  # model/ holds this step's policy
    # Of a reward model. Its offsets are measured when a run ends.
    heads: list[str] = []
    reward_offsets: list[float] = []


class Checkpoints:
    def __init__(self, root: Path, keep: int) -> None:
        self._root = root
        self._keep = keep

    def folder(self, step: int) -> Path:
        return self._root / f"step-{step:08}"

    def _committed(self) -> list[Path]:
        return sorted(
            manifest.parent for manifest in self._root.glob(f"step-{'[0-9]' * 8}/{_MANIFEST}")
        )

    @property
    def steps(self) -> list[int]:
        return [int(folder.name.removeprefix("step-")) for folder in self._committed()]

    def latest(self) -> Progress | None:
        return self.read(steps[-1]) if (steps := self.steps) else None

    def read(self, step: int) -> Progress:
        path = self.folder(step) / _MANIFEST
        try:
            version = _Versioned.model_validate_json(path.read_bytes()).format_version
            if version > FORMAT_VERSION:
                raise InputError(f"{path} has format {version}, which needs a newer Quartet")
            return Progress.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{path} is damaged; remove {path.parent} to resume from the checkpoint before it"
            ) from error

    async def save(self, progress: Progress, trainers: Mapping[str, TrainerClient]) -> None:
        folder = self.folder(progress.step)
        if folder not in self._committed():
            shutil.rmtree(folder, ignore_errors=True)
            await together(trainer.save(folder / role) for role, trainer in trainers.items())
        write_durably(folder / _MANIFEST, progress.model_dump_json(indent=2).encode())
        kept = self._committed()[-self._keep :]
        for other in self._root.glob(f"step-{'[0-9]' * 8}"):
            if other not in kept:
                (other / _MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(other)

    async def restore(self, step: int, trainers: Mapping[str, TrainerClient]) -> None:
        await together(t.restore(self.folder(step) / role) for role, t in trainers.items())
