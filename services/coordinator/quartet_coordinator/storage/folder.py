"""Owning a run folder: its lock, its config, and whether a config may continue it."""

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from quartet.errors import EvictedError, InputError, QuartetError
from quartet.files import write_durably
from quartet.url_secrets import HIDDEN, urls_in, without_secrets
from quartet_coordinator.config.load import read_toml
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.moves import Moves
from quartet_coordinator.storage.outputs import local_output
from quartet_coordinator.storage.permissions import data_mask, masked, restrict

# This file is in a run folder from its first checkpoint on.
CHECKPOINTED = ".checkpointed"
INPUT_MODELS = "input-models"
RECORDS = ("config.toml", "provenance.json", "moves.json")
JOURNALS = ("metrics.jsonl", "samples.jsonl", "records.jsonl", "evaluations.jsonl", "alerts.jsonl")
# Apart from models and checkpoints, only these leave the machine. The others may hold secrets.
SHARED_FILES = (*RECORDS, *JOURNALS, "activity.json", "report.html")
# These settings say how long, where or how visibly a run goes on, not what it computes. The
# training file may move, since its content is checked against the checkpoint.
_FREE_TABLES = ("eval", "alerts", "weights", "services", "placement", "gpus", "ray")
_FREE_KEYS = {
    "run": "dir store logged_samples priority log_to",
    "model": "save",
    "data": "train eval eval_rows eval_split",
    "data.blend": "train eval eval_rows eval_split",
    "rewards": "address url ca_file certs plaintext on_failure timeout token_env workers",
    "environment": "timeout max_failure_share workers",
    "frozen": "url token_env ca_file plaintext timeout",
    "rollout": "engine replicas tensor_parallel pipeline_parallel speculate speculative_tokens "
    "engine_args gpu_memory_fraction",
    "train": "steps epochs micro_batch_tokens activation_checkpointing max_logprob_gap ranks "
    "zero_stage offload tensor_parallel sequence_parallel checkpoint_minutes checkpoint_every "
    "keep_checkpoints",
}


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    """Describes each setting that differs, except those that a resumed run may change."""
    table, _, name = key.rpartition(".")
    if key in _FREE_TABLES or name in _FREE_KEYS.get(table, "").split():
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in {**old, **new}:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from differences(*pair, key)
    elif isinstance(old, list) and isinstance(new, list) and isinstance([*old, *new][0], dict):
        yield f"the number of tables in {key} was {len(old)}, and is now {len(new)}"
    elif old != new:
        yield f"{key} was {old!r:.100}, and is now {new!r:.100}"


def link_tree(source: Path, destination: Path) -> None:
    """Copies a folder whose files are never written again, by hard links where it can."""
    destination.mkdir(parents=True)
    for path in source.iterdir():
        if path.is_dir():
            link_tree(path, destination / path.name)
        elif not path.name.startswith("."):
            try:
                os.link(path, destination / path.name)
            except OSError:
                shutil.copyfile(path, destination / path.name)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs = path / "logs"
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"
        self.cache = path / "cache"
        self.metrics = path / "metrics.jsonl"
        self.samples = path / "samples.jsonl"
        self.records = path / "records.jsonl"
        self.evaluations = path / "evaluations.jsonl"
        self.alerts = path / "alerts.jsonl"
        self.activity = path / "activity.json"
        self.report = path / "report.html"
        self.config = path / "config.toml"
        self.control = path / ".control.json"
        self.provenance = path / "provenance.json"
        self.mask = 0  # These permission bits are withheld from files that quote the data.
        self.owner = secrets.token_hex(16)  # `lock` replaces it with an id that outlasts a resume.
        self._claim = ""
        self._services = path / "services.json"
        self._moves, self._public_id = path / "moves.json", path / ".id"
        self.eviction: EvictedError | None = None  # Another coordinator has taken the run's store.

    @property
    def transcripts(self) -> list[Path]:
        """Returns the JSONL files that hold prompts or responses."""
        return [self.samples, self.records, self.evaluations, self.alerts]

    @property
    def public_id(self) -> str:
        return self.kept_public_id or hashlib.sha256(self.owner.encode()).hexdigest()[:16]

    @property
    def kept_public_id(self) -> str | None:
        """A run with a store has one id on every machine."""
        return self._public_id.read_text() if self._public_id.exists() else None

    def keep_public_id(self, public_id: str) -> None:
        write_durably(self._public_id, public_id.encode())

    def check(self, config: Config) -> None:
        """Refuses a folder that holds anything but this same run."""
        if any(HIDDEN in url for url in urls_in(config.model_dump())):
            raise InputError(
                f"a url has {HIDDEN} in place of its key, which a run folder does not keep; give "
                "the url again, as in rewards.0.url=..."
            )
        self.check_place()
        if self.has_progress():
            if changes := self.changes(config):
                raise InputError(
                    f"{self.path} holds a run with other settings: {'; '.join(changes[:4])}.\n"
                    "To start a new run, give it another folder, as in run.dir=runs/other."
                )
            # A run that was killed before its first checkpoint starts again, but no other may.
            if self.model.exists() or (self.path / CHECKPOINTED).exists():
                self.require_checkpoint()

    def check_place(self) -> None:
        """Refuses a path at which no run may be written."""
        if self.has_progress():
            return
        local_output(self.path, "run.dir", "give the URL as run.store")
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"run.dir is {self.path}, which is not a folder")
        begun = self.config.exists() and self.logs.is_dir() and (self.path / ".lock").exists()
        names = {path.name for path in self.path.iterdir()} - {self.logs.name, INPUT_MODELS}
        if not begun and any(not name.startswith(".") for name in names):
            raise InputError(
                f"{self.path} holds files that are not a run's; choose another run.dir"
            )

    def changes(self, config: Config) -> list[str]:
        """Describes the settings in which `config` is not a resume of this run."""
        stored = self.moves(config).of_settings(self.stored_config().model_dump())
        return list(differences(stored, config.model_dump()))

    def moves(self, config: Config) -> Moves:
        """Returns where the inputs that the run's records name are now, according to `config`."""
        if not self.config.exists():
            return Moves()
        try:
            earlier = dict(json.loads(self._moves.read_bytes())) if self._moves.exists() else {}
        except (TypeError, ValueError) as error:
            raise InputError(f"{self._moves} is damaged; restore it") from error
        return Moves(earlier).then(self.stored_config(), config)

    def require_checkpoint(self) -> None:
        if not any(self.checkpoints.glob("step-*/manifest.json")):
            raise InputError(
                f"{self.path} holds a run's results but no checkpoint to go on from, and starting "
                "again would replace them; restore checkpoints/, or choose another run.dir"
            )

    def stored_config(self) -> Config:
        try:
            return Config.model_validate(read_toml(self.config))
        except ValidationError as error:
            raise InputError(f"{self.config} is damaged, or needs a newer Quartet") from error

    def has_had_checkpoint(self) -> bool:
        return (self.path / CHECKPOINTED).exists() or any(self.checkpoints.glob("step-*"))

    def has_metrics(self) -> bool:
        return self.metrics.exists() and self.metrics.stat().st_size > 0

    def has_progress(self) -> bool:
        has_results = self.has_metrics() or self.checkpoints.exists() or self.model.exists()
        return has_results and self.config.exists()

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / ".lock").touch()
            file = (self.path / ".lock").open("r+")
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise QuartetError(f"another quartet command is running in {self.path}") from None
            secret = file.read(32) or secrets.token_hex(16)
            # The path is included, since a copy of the folder is another run.
            self.owner = hashlib.sha256(f"{secret}{self.path}".encode()).hexdigest()
            self._claim = secret + secrets.token_hex(16)
            try:
                os.pwrite(file.fileno(), self._claim.encode(), 0)
            except OSError as error:
                raise QuartetError(f"cannot write to {self.path}: {error.strerror}") from error
            try:
                yield
            finally:
                with contextlib.suppress(EvictedError, OSError):
                    self.check_claim()
                    self._services.unlink(missing_ok=True)
                    self.control.unlink(missing_ok=True)

    def is_live(self) -> bool:
        """A run that was killed counts as live until it is resumed and ends."""
        return self.control.exists()

    def check_claim(self) -> None:
        """Raises if another coordinator took the folder, since not all locks reach other hosts."""
        if self._claim and (self.path / ".lock").read_text() != self._claim:
            raise EvictedError(f"another coordinator of this run has taken {self.path}")

    def begin(self, config: Config) -> None:
        self.protect(config)
        self.write_config(config, self.moves(config) if self.has_progress() else Moves())

    def write_config(self, config: Config, moves: Moves) -> None:
        if moves.paths:
            write_durably(self._moves, json.dumps(moves.paths, indent=2).encode())
        else:
            self._moves.unlink(missing_ok=True)
        settings = without_secrets(config.model_dump(exclude_none=True))
        # What is left of a query may still be a key.
        with masked(0o077 if any("?" in url for url in urls_in(settings)) else 0):
            write_durably(self.config, tomli_w.dumps(settings).encode())

    def protect(self, config: Config) -> None:
        """Keeps the files that quote the data from those who cannot read the data."""
        self.mask = data_mask(config, self.path)
        self.logs.mkdir(exist_ok=True)
        for path in [*self.transcripts, self.logs, self.report]:
            restrict(path, self.mask)

    def list_services(self, services: Sequence[Mapping[str, object]]) -> None:
        write_durably(self._services, json.dumps(services, indent=2).encode())

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields an empty folder on the run's disk. It removes any that a killed command left."""
        for lock in self.path.glob(".scratch-*/.lock"):
            with contextlib.suppress(OSError), lock.open("r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
        is_new = not self.path.exists()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            home = Path(tempfile.mkdtemp(prefix=".scratch-", dir=self.path))
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
        try:
            with (home / ".lock").open("w") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                (home / "files").mkdir()
                yield home / "files"
        finally:
            shutil.rmtree(home, ignore_errors=True)
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    @contextlib.contextmanager
    def replacing_model(self) -> Iterator[Path]:
        """Yields a folder to export into, which becomes `model/` only once it is complete."""
        new, old = self.path / ".model.new", self.path / ".model.old"
        shutil.rmtree(new, ignore_errors=True)
        yield new
        shutil.rmtree(old, ignore_errors=True)
        if self.model.exists():
            self.model.rename(old)
        new.rename(self.model)
        shutil.rmtree(old, ignore_errors=True)
