"""Filling a run folder from its store, when the store is further along."""

import contextlib
import json
import shutil
from functools import partial
from pathlib import Path

from quartet.errors import InputError
from quartet.files import sync_file
from quartet_coordinator.config.run_names import RunName
from quartet_coordinator.console import report, say
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.checkpoints import Checkpoints
from quartet_coordinator.storage.folder import CHECKPOINTED, SHARED_FILES, RunFolder
from quartet_coordinator.storage.object_store import DamagedObject, ObjectStore
from quartet_coordinator.storage.sources import StoredRun, checkpoint_name


class OwnStore:
    """This is the run that `run.store` holds, if it holds any."""

    def __init__(self, url: str, folder: RunFolder, scratch: Path) -> None:
        if f"{url}/".startswith(f"file://{folder.path}/"):
            raise InputError(
                "run.store is within run.dir; choose a place that outlasts that folder"
            )
        self.store, self._folder = ObjectStore(url), folder
        index = self.store.refresh()
        self.store.check_writable()
        is_known = index is not None and index.run == folder.kept_public_id
        if index and not is_known and self._local_step:
            raise InputError(
                f"{url} holds another run than {folder.path}; choose another run.store, or an "
                "empty run.dir to go on with the stored run"
            )
        is_needed = self.is_ahead or (index and not is_known)
        self.run = StoredRun(RunName(url), self.store, scratch) if is_needed else None

    @property
    def _local_step(self) -> int:
        return max(Checkpoints(self._folder.checkpoints, keep=1).steps, default=0)

    @property
    def is_ahead(self) -> bool:
        steps = self.store.index.steps if self.store.index else []
        return max(steps, default=0) > self._local_step

    def check(self, config: Config) -> None:
        """Refuses the store of a run with other settings, before anything large is downloaded."""
        if (
            self.run
            and self.run.has("config.toml")
            and (changes := self.run.records.changes(config))
        ):
            raise InputError(
                f"{self.store.url} holds a run with other settings: {'; '.join(changes[:4])}.\n"
                "To start a new run, give it another run.store."
            )

    def outline(self, destination: RunFolder) -> None:
        """Writes the records and the manifests, which are all that a dry run reads."""
        assert self.run is not None
        run = self.run
        shutil.copytree(run.records.path, destination.path, dirs_exist_ok=True)
        for name in (f"{checkpoint_name(step)}/manifest.json" for step in run.steps):
            with contextlib.suppress(DamagedObject):
                run.copy(name, destination.path / name)
        if run.has("model"):
            destination.model.mkdir()

    def restore(self) -> None:
        """The folder must be locked. If this is cut off, the store is still ahead of it."""
        folder = self._folder
        if self.run and self.is_ahead:
            say(f"Downloading step {self.run.steps[-1]} from {self.store.url}")
            with folder.scratch() as scratch:
                self.run.steadily(partial(self._download, self.run, RunFolder(scratch)))
                if Checkpoints(RunFolder(scratch).checkpoints, keep=1).steps[-1] > self._local_step:
                    self._move_in(RunFolder(scratch))

    def _download(self, run: StoredRun, copy: RunFolder) -> None:
        shutil.rmtree(copy.path)
        self.store.damaged.clear()
        for name in filter(run.has, SHARED_FILES):
            run.copy(name, copy.path / name)
        index, damage = self.store.index, []
        for name in filter(run.has, [*map(checkpoint_name, reversed(run.steps)), "model"]):
            try:
                run.copy(name, copy.path / name)
            except DamagedObject as error:
                shutil.rmtree(copy.path / name, ignore_errors=True)
                damage.append(f"{name} is left out: {error}")
        is_empty = not Checkpoints(copy.checkpoints, keep=1).steps
        if damage and (is_empty or self.store.refresh() != index):
            raise DamagedObject(damage[0])
        for line in damage:
            report(line)
        # An adapter names its base model by a path. If that is not here, the run exports it anew.
        with contextlib.suppress(FileNotFoundError):
            adapter = json.loads((copy.model / "adapter_config.json").read_bytes())
            if (
                base := Path(adapter["base_model_name_or_path"])
            ).is_absolute() and not base.exists():
                shutil.rmtree(copy.model)

    def _move_in(self, copy: RunFolder) -> None:
        folder, index = self._folder, self.store.index
        assert index is not None
        for path in copy.path.rglob("*"):
            sync_file(path)
        # The old checkpoints go first, since they do not belong to the new journals.
        if folder.checkpoints.exists():
            folder.checkpoints.rename(copy.path / "replaced")
        shutil.rmtree(folder.model, ignore_errors=True)
        shutil.rmtree(folder.cache, ignore_errors=True)
        folder.keep_public_id(index.run)
        folder.logs.mkdir(exist_ok=True)
        for name in [*SHARED_FILES, "model", "checkpoints"]:
            if (copy.path / name).exists():
                (copy.path / name).replace(folder.path / name)
            elif name in SHARED_FILES:
                (folder.path / name).unlink(missing_ok=True)
        (folder.path / CHECKPOINTED).touch()
        sync_file(folder.path)
