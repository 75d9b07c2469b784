"""Reading from another run, in a folder or in a store. It may be live, and is never changed."""

import abc
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from quartet.errors import InputError
from quartet_coordinator.config.run_names import RunName, is_url
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.folder import RECORDS, RunFolder, link_tree
from quartet_coordinator.storage.object_store import DamagedObject, ObjectStore

T = TypeVar("T")
_ATTEMPTS = 10


def checkpoint_name(step: int) -> str:
    return f"checkpoints/step-{step:08}"


def is_run(text: str) -> bool:
    """Tells a run, a checkpoint or a run's store from a model's folder or a hub id.

    It refuses the folder of a sweep, or of a run with stages, which holds several runs.
    """
    if is_url(text):
        return True
    # Unlike pathlib, os.path takes a name that is too long for one that does not exist.
    if any(map(os.path.exists, (f"{text}/config.json", f"{text}/adapter_config.json"))):
        return False
    folder = RunFolder(Path(RunName.parse(text).run))
    if any(map(os.path.exists, (folder.checkpoints, folder.model, folder.provenance))):
        return True
    if os.path.isdir(folder.path):  # noqa: PTH112
        inner = sorted(str(file.parent) for file in folder.path.glob(f"*/{folder.provenance.name}"))
        if inner:
            listed = ", ".join(inner[:5])
            raise InputError(f"{folder.path} is a folder of runs; name one of them: {listed}")
    return False


class Source(abc.ABC):
    def __init__(self, name: RunName, records: RunFolder) -> None:
        """`records` holds at least the run's config and provenance."""
        self.name, self.records = name, records

    @abc.abstractmethod
    def has(self, name: str) -> bool: ...

    @abc.abstractmethod
    def copy(self, name: str, destination: Path) -> None:
        """Copies one of the run's files or folders."""

    @property
    @abc.abstractmethod
    def steps(self) -> list[int]: ...

    @abc.abstractmethod
    def _state(self, step: int) -> RunState: ...

    @abc.abstractmethod
    def _refresh(self) -> None: ...

    def state(self) -> RunState:
        """Returns the manifest of the checkpoint that is named, or else of the newest."""
        step, steps = self.name.step, self.steps
        if not steps:
            raise InputError(
                f"{self.name.run} has no checkpoint; if it has stages, name one's folder"
            )
        if step is not None and step not in steps:
            listed = ", ".join(map(str, steps))
            raise InputError(f"{self.name.run} has checkpoints of the steps {listed} only")
        return self._state(steps[-1] if step is None else step)

    def steadily(self, read: Callable[[], T]) -> T:
        """Calls `read` again if a live run took away what it was reading."""
        for _ in range(_ATTEMPTS):
            version = self._version()
            try:
                return read()
            except (OSError, DamagedObject) as error:
                self._refresh()
                if self._version() == version:
                    raise InputError(f"cannot copy from {self.name.run}: {error}") from error
        raise InputError(f"{self.name.run} replaces its checkpoints faster than they can be copied")

    def _version(self) -> object:
        return self.steps


class _Folder(Source):
    def __init__(self, name: RunName) -> None:
        super().__init__(name, RunFolder(Path(name.run)))
        self._checkpoints = Checkpoints(self.records.checkpoints, keep=1)

    def has(self, name: str) -> bool:
        return (self.records.path / name).exists()

    def copy(self, name: str, destination: Path) -> None:
        source = self.records.path / name
        if source.is_file():
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, destination)
            return
        link_tree(source, destination)
        if name.startswith("checkpoints/"):
            # A checkpoint that is pruned loses its manifest first.
            self.records.path.joinpath(*Path(name).parts[:2], "manifest.json").stat()

    @property
    def steps(self) -> list[int]:
        return self._checkpoints.steps

    def _state(self, step: int) -> RunState:
        return self._checkpoints.read(step)

    def _refresh(self) -> None:
        """A folder is read anew each time."""


class StoredRun(Source):
    def __init__(self, name: RunName, store: ObjectStore, scratch: Path) -> None:
        """The store's index must have been read."""
        super().__init__(name, RunFolder(scratch))
        self._store = store
        self.steadily(self._fetch_records)

    def _fetch_records(self) -> None:
        for name in filter(self.has, RECORDS):
            self.copy(name, self.records.path / name)

    def has(self, name: str) -> bool:
        return bool(self._store.index and self._store.index.names(name))

    def copy(self, name: str, destination: Path) -> None:
        for file in self._store.index.names(name) if self._store.index else ():
            self._store.download(file, destination / Path(file).relative_to(name))

    @property
    def steps(self) -> list[int]:
        return self._store.index.steps if self._store.index else []

    def _state(self, step: int) -> RunState:
        checkpoints = Checkpoints(self.records.checkpoints, keep=1)
        self.copy(f"{checkpoint_name(step)}/manifest.json", checkpoints.manifest(step))
        return checkpoints.read(step)

    def _refresh(self) -> None:
        self._store.refresh()

    def _version(self) -> object:
        return self._store.index


@contextlib.contextmanager
def open_run(text: str) -> Iterator[Source]:
    name = RunName.parse(text)
    if not is_url(name.run):
        if not Path(name.run).is_dir():
            raise InputError(f"there is no run folder {name.run}")
        yield _Folder(name)
        return
    store = ObjectStore(name.run)
    if store.refresh() is None:
        raise InputError(f"{store.url} holds no run; name the run.store of one, or of one's stage")
    with tempfile.TemporaryDirectory(prefix="quartet-") as scratch:
        yield StoredRun(name, store, Path(scratch))
