"""All the data of a run, checked and tokenised before any model loads."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from quartet.batch import Offsets
from quartet.client.types import Prompt, Tokens
from quartet.errors import InputError
from quartet_coordinator.data import readers
from quartet_coordinator.data.formats import describe_folder
from quartet_coordinator.data.mixing import blended, held_out_of, strangers
from quartet_coordinator.data.reward_templates import RewardTemplates
from quartet_coordinator.data.rows import Row, read_rows
from quartet_coordinator.data.store import Store, View
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.types import Example

_NONE: Offsets = np.zeros(0, np.int64)


class Dataset:
    """Its items are prompts if the algorithm samples, and else examples."""

    def __init__(
        self, config: Config, read: readers.Reader[Any], *, mismatches: bool = False
    ) -> None:
        self._config, data = config, config.data
        self.encoder = Encoder(config)
        self.store = Store[Any](drop_unshown=data.template_errors == "drop")
        self._reward_models = RewardTemplates(config)
        for name in filter(
            None, (config.model.reference, config.model.critic, config.model.teacher)
        ):
            self.encoder.check_reads_alike(name)
        self.heads: list[str] = []
        self.files: list[str] = []  # for each folder, which of its files were read
        self._shows = False  # whether any row has images
        self.max_length = 2  # of any prompt with its longest response
        self.cramped = 0  # prompts that leave less room than rollout.max_new_tokens

        if config.environments:
            self.max_length = min(self.encoder.max_length, config.environment.max_tokens)
        sources = [source for source in data.sources if source.train]
        parts = [self._read(source, "train", read) for source in sources]
        held_out = np.concatenate([self._read(source, "eval", read) for source in data.sources])
        answers = [self._read(s, "reference", readers.reference_answers) for s in data.sources]
        if data.has_images and not self._shows:
            raise InputError("no row has the field that data.images_key names")
        about = self.store.column("about")
        if data.held_out:
            split = held_out_of(np.concatenate(parts), about, data.held_out)
            parts = [part[~np.isin(part, split)] for part in parts]
            held_out = np.concatenate([held_out, split])
        self.distinct = np.concatenate(parts)  # the slots that are trained on, once each
        self._partners = None
        if mismatches:
            self._partners = np.zeros(len(self.store), np.int64)
            for slots in (self.distinct, held_out):
                self._partners[slots] = strangers(slots, about)
        epoch = blended(parts, [source.weight for source in sources], config.run.seed)
        if data.blend_rows:
            epoch = epoch[: data.blend_rows]
            self.distinct = np.unique(epoch)
        self.train, self.held_out = View(self._fetch, epoch), View(self._fetch, held_out)
        self.reference_answers = View(self._fetch, np.concatenate(answers))

    def _note(self, item: Prompt | Example) -> None:
        if isinstance(item, Example) and item.head and item.head not in self.heads:
            self.heads.append(item.head)
        if prompt := item.prompt if isinstance(item, Example) else item:
            self.max_length = max(self.max_length, len(prompt.token_ids) + prompt.max_new_tokens)
        if isinstance(item, Prompt):
            self.cramped += item.max_new_tokens < self._config.rollout.max_new_tokens

    def _read(self, source: DatasetConfig, part: str, read: readers.Reader[Any]) -> Offsets:
        if not (name := getattr(source, part)):
            return _NONE
        split = source.eval_split if part == "eval" else source.split
        most = source.rows if part == "train" else source.eval_rows
        labelled, before = False, self.store.left_out.copy()

        def rows() -> Iterator[Row]:
            nonlocal labelled
            for row in itertools.islice(read_rows(name, split, source, self.store.last_id), most):
                labelled = labelled or row.has(source.label_key)
                self._shows |= bool(source.images_key and row.has(source.images_key))
                yield row

        def checked(row: Row) -> readers.Reading[Any]:
            reading = read(row, self.encoder.of_row(row))
            self._reward_models.check_items(reading.items)
            return reading

        slots = self.store.add(rows(), checked, self._note)
        if not len(slots):
            reasons = "; ".join(
                f"{n} have {why}" for why, n in (self.store.left_out - before).items()
            )
            raise InputError(f"{name} has no rows" + (f" to use: {reasons}" if reasons else ""))
        if not labelled and source.is_set("label_key"):
            raise InputError(f"{name}: no row has the field {source.label_key!r} of data.label_key")
        if files := describe_folder(name, split, source.subset, source.subfolder):
            self.files.append(f"{part}: {files}")
        return slots

    def _fetch(self, slot: int) -> Any:
        item = self.store[slot]
        if not isinstance(item, Example):
            return item
        if self._partners is not None:
            own, other = item.sequences[0], self.store[int(self._partners[slot])].sequences[0]
            end = other.start + self.encoder.max_length - own.start
            ids = np.concatenate([own.ids[: own.start], other.ids[other.start : end]])
            mask = np.concatenate([own.mask[: own.start], other.mask[other.start : end]])
            item = item.of_responses([item.sequences, [Tokens(ids, mask, own.images)]])
        return replace(item, slot=slot)

    def fingerprint(self, *, held_out: bool = False) -> str:
        """Of the training data as the model and the scorers get it."""
        content = self.store.column("content")
        slots = [self.train.slots, self.held_out.slots][: 1 + held_out]
        return hashlib.sha256(b"/".join(content[own].tobytes() for own in slots)).hexdigest()
