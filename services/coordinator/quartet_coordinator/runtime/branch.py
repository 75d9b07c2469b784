"""Beginning a run folder from another run's checkpoint: what may differ, and what carries over."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from quartet.errors import InputError
from quartet.files import seal, sync_file, write_durably
from quartet.pretrained import base_of
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.settings.steps import ObjectiveKeys
from quartet_coordinator.sizing.roles import uses_reference
from quartet_coordinator.storage import provenance
from quartet_coordinator.storage.checkpoints import Checkpoints, RunState
from quartet_coordinator.storage.code import changed_files, code_digests
from quartet_coordinator.storage.first_release import first_release_fingerprint
from quartet_coordinator.storage.folder import CHECKPOINTED, JOURNALS, RunFolder, differences
from quartet_coordinator.storage.journal import read_lines
from quartet_coordinator.storage.moves import Moves
from quartet_coordinator.storage.sources import Source, checkpoint_name

# The other keys of `[model]` decide what the checkpoint's tensors are, or what they are added to.
_FREE_MODEL_KEYS = {"teacher", "raw_scores", "precision", "lora_dropout", "save"}
# With other values of these, the same policy would be evaluated otherwise.
_EVALUATED = (
    *("algorithm", "rewards", "environment", "frozen", "run.seed"),
    *("model.raw_scores", "model.teacher"),
    *(f"rollout.{key}" for key in ("temperature", "top_p", "top_k", "stop", "max_new_tokens")),
    *(f"train.{key}" for key in (*ObjectiveKeys.model_fields, "average")),
)


def _conflicts(parent: Config, config: Config, changes: list[str]) -> Iterator[str]:
    old, new = ALGORITHMS[parent.algorithm], ALGORITHMS[config.algorithm]
    free = set(_FREE_MODEL_KEYS)
    if not new.has_critic:
        free.add("critic")
    if not (uses_reference(parent) and uses_reference(config)):
        free.add("reference")
    fixed = {f"model.{key}" for key in type(config.model).model_fields.keys() - free}
    fixed.add("train.optimizer")
    if old.head != new.head or (new.has_critic and not old.has_critic):
        fixed.add("algorithm")
    if bool(parent.train.ema_decay) != bool(config.train.ema_decay):
        fixed.add("train.ema_decay")
    yield from (change for change in changes if change.partition(" ")[0] in fixed)
    if parent.data.has_images != config.data.has_images:
        yield "only one of the two has data.images_key"


def _files(config: Config) -> list[str]:
    return [Path(source.train).name for source in config.data.sources if source.train]


@dataclass(frozen=True)
class Parent:
    name: str  # This is the run's folder or store.
    config: Config  # Its paths are the branch's, where they have only moved.
    state: RunState
    entries: list[dict[str, Any]]  # This is its provenance up to the checkpoint.
    changes: list[str]  # These are the settings in which the branch differs.
    has_other_code: bool
    moves: Moves
    template_date: datetime | None
    copy: RunFolder  # It holds the checkpoint and the journals, unless this is a dry run.

    @classmethod
    def read(cls, source: Source, config: Config, copy: RunFolder, *, dry_run: bool) -> Self:
        """Takes the files at once, since a live run may prune them while the data is read."""
        state, records = source.steadily(source.state), source.records
        moves = records.moves(config)
        settings = moves.of_settings(records.stored_config().model_dump())
        parent = Config.model_validate(settings)
        changes = list(differences(settings, config.model_dump()))
        changes = [change for change in changes if not change.startswith("run.branch_from ")]
        if conflicts := list(_conflicts(parent, config, changes)):
            raise InputError(
                f"a branch must fit the checkpoint of {source.name.run}, but "
                f"{'; '.join(conflicts)}.\nTo start afresh from its weights, give "
                f"model.name={source.name} in place of run.branch_from."
            )
        if not dry_run:
            state = source.steadily(lambda: _take(source, config, copy))
        entries = [e for e in provenance.read_entries(records) if e["after_step"] < state.step]
        code = moves.of_code(entries[-1].get("code", {})) if entries else {}
        return cls(
            source.name.run,
            parent,
            state.model_copy(update={"models": moves.of_keys(state.models)}),
            entries,
            changes,
            bool(changed_files(code, code_digests(config))),
            moves,
            provenance.template_date(records),
            copy,
        )

    def _differs_in(self, *keys: str) -> bool:
        prefixes = tuple(key + end for key in keys for end in " .")
        return any(change.startswith(prefixes) for change in self.changes)

    def keeps_place(self, config: Config, dataset: Dataset) -> bool:
        """The same files with as many rows are the same data, though they are tokenised anew."""
        last = self.entries[-1] if self.entries else {}
        if last.get("rows") == len(dataset.train) and _files(self.config) == _files(config):
            return True
        fingerprint = self.state.data_fingerprint
        return fingerprint == dataset.fingerprint() or (
            "code" not in last and fingerprint == first_release_fingerprint(dataset)
        )

    def starting_point(self, config: Config, dataset: Dataset) -> RunState:
        state, learner = self.state, LearnerState(kl_coef=config.train.kl_coef)
        if state.heads != dataset.heads:
            raise InputError(
                f"{self.name} has the heads {', '.join(state.heads)}, but the branch's data has "
                f"{', '.join(dataset.heads)}"
            )
        if config.train.kl_target and not self._differs_in("train.kl_coef"):
            learner = learner.model_copy(update={"kl_coef": state.learner.kl_coef})
        if not (self.has_other_code or self._differs_in("rewards", "environment", "shaping")):
            learner = learner.model_copy(update={"rewards": state.learner.rewards})
        is_best = state.best and state.best.step == state.step and not self._differs_in(*_EVALUATED)
        fixed = list(filter(None, (config.model.name, config.model.reference, config.model.critic)))
        fixed += list(map(base_of, fixed))
        fields = {
            "learner": learner,
            "data_fingerprint": dataset.fingerprint(),
            # A scorer or a teacher may be another model now, even in the same folder.
            "models": {
                name: revision
                for name, revision in state.models.items()
                if name in fixed or not Path(name).is_absolute()
            },
            "best": state.best if is_best else None,
            "exported": False,
            "reward_offsets": [],
            "is_branch_point": True,
        }
        if not self.keeps_place(config, dataset):
            fields |= {"position": 0, "untrained": []}
        return state.model_copy(update=fields)

    def begin(
        self, folder: RunFolder, config: Config, start: RunState, origin: Mapping[str, object]
    ) -> RunState:
        """The checkpoint is moved in last, so a branch that is cut off here just begins again."""
        copy = self.copy
        if copy.evaluations.exists() and self._differs_in(*_EVALUATED):
            records = read_lines(copy.evaluations)
            marked = (r | {"conditions": f"parent-{r['conditions']}"} for r in records)
            copy.evaluations.write_text("".join([json.dumps(record) + "\n" for record in marked]))
        journals = [path for name in JOURNALS if (path := copy.path / name).exists()]
        sizes = {path.name: path.stat().st_size for path in journals}
        start = start.model_copy(update={"journal_sizes": sizes})
        staged = Checkpoints(copy.checkpoints, keep=1)
        write_durably(staged.manifest(start.step), seal(start.model_dump()))
        for path in copy.path.rglob("*"):
            sync_file(path)
        folder.protect(config)
        folder.write_config(config, self.moves)
        for path in journals:
            path.replace(folder.path / path.name)
        folder.provenance.unlink(missing_ok=True)
        parent = {"run": self.name, "step": start.step, "changed_settings": self.changes}
        about = {"branched_from": parent | {"provenance": self.entries}}
        provenance.record(folder, start.step, {**origin, **about})
        shutil.rmtree(folder.checkpoints, ignore_errors=True)
        copy.checkpoints.rename(folder.checkpoints)
        (folder.path / CHECKPOINTED).touch()
        sync_file(folder.path)
        return start


def _take(source: Source, config: Config, copy: RunFolder) -> RunState:
    shutil.rmtree(copy.checkpoints, ignore_errors=True)
    state = source.state()
    name = checkpoint_name(state.step)
    for role in ["trainer", "critic"] if ALGORITHMS[config.algorithm].has_critic else ["trainer"]:
        source.copy(f"{name}/{role}", copy.path / name / role)
    for journal in filter(source.has, JOURNALS):
        source.copy(journal, path := copy.path / journal)
        path.chmod(path.stat().st_mode | 0o200)
        os.truncate(path, min(path.stat().st_size, state.journal_sizes.get(journal, 0)))
    return state
