"""A run's copy in an object store, through fsspec.

The objects have the names of the run folder's files. `index.json` lists them with their hashes, and
writing it is the commit: a reader sees only what it lists. An object that the index lists is never
overwritten. Its replacement goes to `.staged/` first, and gets its name after the commit.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated

import fsspec
from pydantic import AfterValidator, BaseModel, Field

from quartet.errors import EvictedError, InputError, QuartetError, summary
from quartet.files import seal, unseal, write_durably
from quartet.url_secrets import hide_secrets
from quartet_coordinator.config.run_names import store_url
from quartet_coordinator.storage.folder import INPUT_MODELS, SHARED_FILES

_FORMAT_VERSION = 1
_INDEX, _STAGED, _PROBE = "index.json", ".staged/", ".probe-"
_PART = r"[^/.\\\x00-\x1f][^/\\\x00-\x1f]*"
_IN_A_FOLDER = re.compile(rf"(checkpoints/step-[0-9]{{8}}|model|{INPUT_MODELS})(/{_PART})+")
# A program that reads a folder's objects directly takes these as the sign that it is whole.
_LAST_OF_A_FOLDER = ("manifest.json", "config.json", "adapter_config.json")


class StoreError(InputError):
    """The store cannot be reached, or refuses."""


class DamagedObject(InputError):
    pass


def is_stored_name(name: str) -> bool:
    """No other file is uploaded or downloaded, so a name cannot leave the run folder."""
    return name in SHARED_FILES or bool(_IN_A_FOLDER.fullmatch(name))


def _checked_name(name: str) -> str:
    if not is_stored_name(name):
        raise ValueError("it is not a file of a run")
    return name


def _is_last(name: str) -> bool:
    return name.endswith(_LAST_OF_A_FOLDER)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Entry(BaseModel, frozen=True):
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    staged: bool = False

    def key(self, name: str) -> str:
        return _STAGED + self.sha256 if self.staged else name


class Index(BaseModel, frozen=True):
    format_version: Annotated[int, Field(le=_FORMAT_VERSION)] = _FORMAT_VERSION
    run: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]  # the run's public id
    writer: str  # This is new for each command that takes the store.
    files: dict[Annotated[str, AfterValidator(_checked_name)], Entry] = {}

    @property
    def steps(self) -> list[int]:
        found = (re.fullmatch(r"checkpoints/step-(\d+)/manifest\.json", n) for n in self.files)
        return sorted(int(match[1]) for match in found if match)

    def names(self, within: str) -> list[str]:
        """Returns the files of a folder, or the one file of that name."""
        return [name for name in self.files if f"{name}/".startswith(f"{within}/")]


class ObjectStore:
    def __init__(self, url: str) -> None:
        self.url = store_url(url, "a stored run")
        self._is_local = url.startswith(("file://", "local://"))
        options = {"auto_mkdir": True} if self._is_local else {"use_listings_cache": False}
        try:
            self._fs, self._root = fsspec.core.url_to_fs(self.url, **options)
        except Exception as error:
            advice = "; install Quartet's `s3` extra" if url.startswith("s3") else ""
            raise InputError(f"cannot open {url}: {summary(error)}{advice}") from error
        self.index: Index | None = None
        # These were found damaged, so a command that takes the store uploads them anew.
        self.damaged: set[str] = set()

    @contextlib.contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except QuartetError:
            raise
        except Exception as error:
            # Each of fsspec's back ends has exceptions of its own.
            raise StoreError(
                hide_secrets(f"cannot {action} {self.url}: {summary(error)}")
            ) from error

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _keys(self) -> set[str]:
        found = self._fs.find(self._root)
        return {path.removeprefix(self._path("")) for path in found if not path.endswith("/")}

    def _read_index(self) -> Index | None:
        with self._errors("read"):
            try:
                data = self._fs.cat_file(self._path(_INDEX))
            except FileNotFoundError:
                return None
        try:
            return Index.model_validate(unseal(data))
        except (ValueError, RecursionError):
            raise InputError(
                f"{self.url}/{_INDEX} is damaged, is not a run's, or needs a newer Quartet"
            ) from None

    def refresh(self) -> Index | None:
        self.index = self._read_index()
        return self.index

    def check_writable(self) -> None:
        """Refuses a missing bucket, files that are not a run's, and credentials that only read."""
        with self._errors("write to"):
            if self.index is None:
                self._check_bucket()
                if any(not key.startswith((_PROBE, f".{_INDEX}")) for key in self._keys()):
                    raise InputError(
                        f"{self.url} holds files that are not a run's; choose another run.store"
                    )
            self._fs.pipe_file(probe := self._path(_PROBE + secrets.token_hex(4)), b"probe")
            self._fs.rm_file(probe)

    def _check_bucket(self) -> None:
        """Some servers would create a mistyped bucket at the first write."""
        bucket = self._root.partition("/")[0]
        try:
            # Credentials may be limited to the run's own prefix.
            with contextlib.suppress(PermissionError):
                self._fs.ls(bucket or "/")
        except FileNotFoundError:
            raise InputError(
                f"the bucket {bucket} of run.store does not exist; create it first"
            ) from None

    def download(self, name: str, path: Path) -> None:
        assert self.index is not None
        entry = self.index.files[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        # The damage may have happened on the way.
        for _ in range(2):
            with self._errors("read"), contextlib.suppress(FileNotFoundError):
                self._fs.get_file(self._path(entry.key(name)), str(path))
                if sha256_of(path) == entry.sha256:
                    return
        path.unlink(missing_ok=True)
        self.damaged.add(name)
        raise DamagedObject(f"{self.url}/{name} is missing, or is not what was uploaded")

    def take(self, run: str) -> None:
        """Makes this command the store's writer. Any other stops at its next write."""
        if (known := self.index) != self.refresh():
            raise InputError(f"another coordinator is writing to {self.url}; stop it first")
        lost = {match[1] for match in map(_IN_A_FOLDER.match, self.damaged) if match}
        files = known.files if known else {}
        intact = {name: entry for name, entry in files.items() if not name.startswith((*lost,))}
        self._write_index(Index(run=run, writer=secrets.token_hex(8), files=intact))

    def _write_index(self, index: Index) -> None:
        with self._errors("write to"):
            if self._is_local:
                Path(self._root).mkdir(parents=True, exist_ok=True)
                write_durably(Path(self._path(_INDEX)), seal(index.model_dump()))
            else:
                self._fs.pipe_file(self._path(_INDEX), seal(index.model_dump()))
        self.index = index

    def _own_index(self) -> Index:
        """Reads the index anew, since a write that seemed to fail may have arrived."""
        assert self.index is not None
        stored = self._read_index() or self.index.model_copy(update={"files": {}})
        if stored.writer != self.index.writer:
            raise EvictedError(f"another coordinator has taken {self.url}")
        return stored

    def _commit(self, files: Mapping[str, Entry]) -> None:
        self._write_index(self._own_index().model_copy(update={"files": dict(files)}))

    def upload(self, source: Path, hashes: Mapping[str, str]) -> None:
        """Makes the store hold just these files of `source`. It may be cut off at any point."""
        stored, files = self._own_index().files, dict[str, Entry]()
        names = sorted(hashes, key=_is_last)
        with self._errors("write to"):
            for name in names:
                if name in stored and stored[name].sha256 == hashes[name]:
                    files[name] = stored[name]
                    continue
                files[name] = Entry(sha256=hashes[name], staged=name in stored)
                self._own_index()
                self._fs.put_file(str(source / name), self._path(files[name].key(name)))
            self._commit(files)
            if staged := [name for name in names if files[name].staged]:
                for name in staged:
                    self._fs.cp_file(self._path(files[name].key(name)), self._path(name))
                self._commit({name: Entry(sha256=hashes[name]) for name in names})
            self._prune(hashes)

    def _prune(self, kept: Collection[str]) -> None:
        """Removes old checkpoints and the remains of cut-off uploads, but nobody else's objects."""
        keys = {key for key in self._keys() if is_stored_name(key) or key.startswith(_STAGED)}
        for key in sorted(keys.difference(kept), key=_is_last, reverse=True):
            self._own_index()
            self._fs.rm_file(self._path(key))
