"""Making a model of each run or checkpoint that a command's settings name in place of one."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from quartet.errors import InputError, QuartetError
from quartet.model_files import fingerprint
from quartet.remote_code import is_trusted, untrusted_code_error
from quartet_coordinator.config.load import MODEL_KEYS
from quartet_coordinator.config.run_names import RunName, is_url
from quartet_coordinator.console import say
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.folder import INPUT_MODELS, RunFolder
from quartet_coordinator.storage.sources import Source, checkpoint_name, is_run, open_run

S = TypeVar("S", bound=BaseModel)
# This file says which run a copy was made from.
_ORIGIN = "exported-from"


@dataclass
class InputModels:
    """A finished run's `model/` is used in place. Any other is exported to `input-models/`."""

    folder: Path  # This is the command's own folder.
    # If the command goes on with earlier work, it keeps the copies that it began with.
    resumes: bool = False
    # This is the run that the command continues, whose copies it takes over.
    earlier: Source | None = None
    # With this, `folder` is left as it is, and new copies go here.
    scratch: Path | None = None
    _paths: dict[str, str] = field(default_factory=dict)

    def resolve(self, section: S, prefix: str = "") -> S:
        """Returns the config, or one of its tables, with a model's folder in place of each run."""
        changes: dict[str, object] = {}
        for name, value in section:
            if isinstance(value, BaseModel):
                changes[name] = self.resolve(value, f"{prefix}{name}.")
            elif isinstance(value, list) and all(isinstance(item, BaseModel) for item in value):
                changes[name] = [self.resolve(item, f"{prefix}{name}.") for item in value]
            # A frozen model with a URL is named as its server knows it.
            elif value and prefix + name in MODEL_KEYS and not getattr(section, "url", None):
                if value not in self._paths:
                    self._paths[value] = self._path_of(value)
                changes[name] = self._paths[value]
                if isinstance(section, RewardConfig) and self._paths[value] != value:
                    changes["name"] = section.title
        changes = {
            name: value for name, value in changes.items() if value != getattr(section, name)
        }
        return section.model_copy(update=changes) if changes else section

    def _path_of(self, text: str) -> str:
        name, exists = RunName.parse(text), is_run(text)
        if not exists and os.path.isdir(text):  # noqa: PTH112
            return text
        label = Path(name.run).name.lstrip(".")[:100] + (
            "" if name.step is None else f"-step-{name.step}"
        )
        while any(Path(p).parts[-2:] == (INPUT_MODELS, label) for p in self._paths.values()):
            label += "+"
        relative = f"{INPUT_MODELS}/{label}"
        own, target = self.folder / relative, (self.scratch or self.folder) / relative
        kept = own if self.resumes and (own / _ORIGIN).exists() else None
        if not kept and self.earlier and self.earlier.has(f"{relative}/{_ORIGIN}"):
            with _becoming(kept := target) as copy:
                self.earlier.steadily(partial(self.earlier.copy, relative, copy))
        if kept and _is_copy_of(kept, name, exists=exists):
            return str(kept)
        if not exists:
            return text
        with open_run(text) as source:
            is_saved = _takes_saved_model(source)
            if is_saved and not is_url(text):
                return str(source.records.model)
            with _becoming(target) as copy:
                if is_saved:
                    say(f"Downloading the model of {name}", sys.stderr)
                    source.steadily(partial(source.copy, "model", copy))
                else:
                    _export(source, copy)
                if self.resumes and kept and fingerprint(kept) != fingerprint(copy):
                    raise InputError(
                        f"{self.folder} was begun with {(kept / _ORIGIN).read_text()}, and "
                        f"{name} is another model; name that one, or choose another folder"
                    )
                (copy / _ORIGIN).write_text(str(name))
        return str(kept if self.resumes and kept else target)


def _is_copy_of(copy: Path, name: RunName, *, exists: bool) -> bool:
    """A run that is gone, or was on another machine, is known by the end of its path."""
    origin = Path((copy / _ORIGIN).read_text()).parts
    given = Path(os.path.normpath(str(name))).parts
    ending = tuple(part for part in given[-2:] if part != os.pardir)
    return origin == given if exists else origin[-len(ending) :] == ending


@contextlib.contextmanager
def _becoming(target: Path) -> Iterator[Path]:
    """Yields a path to write a folder at, which replaces `target` once it is complete."""
    with RunFolder(target.parents[1]).scratch() as scratch:
        yield scratch / "model"
        target.parent.mkdir(exist_ok=True)
        shutil.rmtree(target, ignore_errors=True)
        (scratch / "model").rename(target)


def _takes_saved_model(source: Source) -> bool:
    if source.name.step is not None or not source.has("model"):
        return False
    if source.steps and not (state := source.steadily(source.state)).exported:
        newest = f"{source.name}@{state.step}"
        say(
            f"{source.name} has gone on since it wrote its model; its newest is {newest}",
            sys.stderr,
        )
    return True


def _export(source: Source, out: Path) -> None:
    copy = RunFolder(out.with_name("run"))

    def take() -> int:
        shutil.rmtree(copy.path, ignore_errors=True)
        name = checkpoint_name(step := source.state().step)
        for part in (f"{name}/manifest.json", f"{name}/trainer"):
            source.copy(part, copy.path / part)
        return step

    source.steadily(source.state)
    config = source.records.stored_config()
    # Someone else's run must not opt in for the user.
    if config.model.trust_remote_code and not is_trusted():
        raise untrusted_code_error(str(source.name))
    step = source.steadily(take)
    say(f"Exporting step {step} of {source.name.run}", sys.stderr)
    # The run's own starting model may be one of its copies, and its folder may have moved.
    if (base := Path(config.model.name)).parent == Path(config.run.dir, INPUT_MODELS):
        relative = f"{INPUT_MODELS}/{base.name}"
        source.steadily(partial(source.copy, relative, copy.path / relative))
        config = config.changed(model={"name": str(copy.path / relative)})
    copy.write_config(config, source.records.moves(config))
    command = [sys.executable, "-P", "-m", "quartet_coordinator", "export", str(copy.path)]
    done = subprocess.run([*command, "--merged", f"--out={out}"], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.removeprefix("error: ").strip()
        kind = InputError if done.returncode == 2 else QuartetError
        raise kind(f"cannot export {source.name}: {cause}")


@contextlib.contextmanager
def with_temporary_models(config: Config) -> Iterator[Config]:
    """This is for a command that keeps nothing. A run that has begun lends it its copies."""
    with tempfile.TemporaryDirectory(prefix="quartet-") as scratch:
        yield InputModels(Path(config.run.dir), resumes=True, scratch=Path(scratch)).resolve(config)
