"""Copying a run folder to its store whenever it has a new checkpoint, while training goes on."""

import contextlib
import re
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import tomli_w

from quartet.errors import EvictedError, QuartetError, summary
from quartet_coordinator.config.load import map_texts, read_toml
from quartet_coordinator.console import report, say
from quartet_coordinator.storage.checkpoints import Checkpoints
from quartet_coordinator.storage.folder import INPUT_MODELS, SHARED_FILES, RunFolder, link_tree
from quartet_coordinator.storage.object_store import ObjectStore, is_stored_name, sha256_of

_POLL_SECONDS, _LONGEST_PAUSE = 0.25, 30


class _Changed(Exception):
    """The run folder changed while it was being copied."""


def _without_query(text: str, key: str) -> str:
    """A resume does not need a URL's query, which may hold a key that was not recognised."""
    return re.sub(r"\?.*", "?REDACTED", text) if key.endswith(".url") else text


class Uploader:
    def __init__(self, folder: RunFolder, store: ObjectStore, patience: float) -> None:
        """When the run has ended, it waits up to `patience` seconds for a store that is down."""
        self._folder, self._store, self._patience = folder, store, patience
        self._checkpoints = Checkpoints(folder.checkpoints, keep=1)
        self._hashes: dict[tuple[str, int, int, int], str] = {}
        self._ending, self._deadline = threading.Event(), 0.0
        self._failure: QuartetError | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Ends once the store has the folder's last state. The folder must be locked."""
        index = self._store.index
        self._folder.keep_public_id(index.run if index else self._folder.public_id)
        self._store.take(self._folder.public_id)
        # As a daemon, it does not hold up the exit when the user will not wait.
        thread = threading.Thread(target=self._follow, name="upload", daemon=True)
        thread.start()
        try:
            yield
        except (QuartetError, KeyboardInterrupt):
            self._finish(thread, 0)
            if self._failure and not self._folder.eviction:
                report(f"The store lacks the run's last state: {self._failure}")
            raise
        self._finish(thread, self._patience)
        if failure := self._folder.eviction:
            raise failure
        if self._failure:
            raise QuartetError(
                f"{self._failure}\nThe result is only in {self._folder.path}. The same command "
                "uploads it."
            )

    def _finish(self, thread: threading.Thread, patience: float) -> None:
        self._deadline = time.monotonic() + patience
        self._ending.set()
        thread.join(1)
        if thread.is_alive():
            say(f"Waiting for the upload to {self._store.url}. Ctrl-C leaves it unfinished.")
            thread.join()

    def _follow(self) -> None:
        uploaded, pause = None, _POLL_SECONDS
        while True:
            is_last = self._ending.is_set()
            try:
                if (version := self._version()) != uploaded or is_last:
                    self._upload(version)
                    if self._failure:
                        report(f"{self._store.url} is up to date again.")
                    uploaded, pause, self._failure = version, _POLL_SECONDS, None
                if is_last:
                    return
            except EvictedError as error:
                self._folder.eviction = error
                return
            except _Changed:
                continue
            except Exception as error:
                failure = error if isinstance(error, QuartetError) else QuartetError(summary(error))
                if is_last and time.monotonic() >= self._deadline:
                    self._failure = failure
                    return
                if not self._failure:
                    report(f"An upload failed, and will be tried again: {failure}")
                self._failure, pause = failure, min(2 * pause, _LONGEST_PAUSE)
            if is_last:
                time.sleep(min(pause, max(0, self._deadline - time.monotonic())))
            else:
                self._ending.wait(pause)

    def _version(self) -> list[object]:
        """This changes with the checkpoints, the model and the config, but not with each step."""
        paths = [*map(self._checkpoints.manifest, self._checkpoints.steps), self._folder.config]
        try:
            statuses = [path.stat() for path in [*paths, self._folder.model] if path.exists()]
        except FileNotFoundError:
            raise _Changed from None
        return [*paths, *((status.st_ino, status.st_mtime_ns) for status in statuses)]

    def _upload(self, version: list[object]) -> None:
        self._folder.check_claim()
        with self._folder.scratch() as copy:
            try:
                self._link_folders(copy)
            except OSError:
                if self._version() == version:
                    raise
            if self._version() != version:
                raise _Changed
            self._copy_files(copy)
            # Journals only grow, unless the run has gone back or has rewritten its last step.
            linked = Checkpoints(RunFolder(copy).checkpoints, keep=1).steps
            if self._version() != version and self._checkpoints.steps[-1:] <= linked[-1:]:
                raise _Changed
            self._store.upload(copy, self._hash_all(copy))

    def _link_folders(self, copy: Path) -> None:
        """Links keep a checkpoint's files for a slow upload, however soon the run prunes them."""
        root, checkpoints = self._folder.path, self._checkpoints
        trees = [self._folder.model, root / INPUT_MODELS]
        for tree in filter(Path.exists, [*trees, *map(checkpoints.folder, checkpoints.steps)]):
            link_tree(tree, copy / tree.relative_to(root))

    def _copy_files(self, copy: Path) -> None:
        for name in SHARED_FILES:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(self._folder.path / name, copy / name)
        if (config := RunFolder(copy).config).exists():
            settings = map_texts(read_toml(config), "", _without_query)
            config.write_bytes(tomli_w.dumps(settings).encode())

    def _hash_all(self, copy: Path) -> dict[str, str]:
        """A linked file keeps its inode, so it is read only once."""
        earlier, self._hashes = self._hashes, {}
        for path in copy.rglob("*"):
            if path.is_file() and is_stored_name(name := str(path.relative_to(copy))):
                status = path.stat()
                key = name, status.st_ino, status.st_size, status.st_mtime_ns
                known = None if name in SHARED_FILES else earlier.get(key)
                self._hashes[key] = known or sha256_of(path)
        return {name: digest for (name, *_), digest in self._hashes.items()}
