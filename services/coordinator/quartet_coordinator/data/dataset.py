"""All the data of a run, checked and tokenised before any model loads."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from quartet.batch import Offsets
from quartet.client.types import Prompt, Tokens
from quartet.errors import InputError
from quartet_coordinator.data import readers
from quartet_coordinator.data.formats import describe_folder
from quartet_coordinator.data.mixing import blended, held_out_of, mismatch_partners
from quartet_coordinator.data.reward_templates import RewardTemplates
from quartet_coordinator.data.rows import ReadOptions, Row, read_rows
from quartet_coordinator.data.store import Store, View, prompt_of
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.types import Example


class Dataset:
    """Holds prompts if the algorithm samples, and otherwise examples."""

    def __init__(
        self, config: Config, read: readers.Reader[Any], *, mismatches: bool = False
    ) -> None:
        self._config, data, model = config, config.data, config.model
        self.encoder = Encoder.of(config)
        self.store = Store[Any](drop_unshown=data.template_errors == "drop")
        self._reward_models = RewardTemplates(config.scorers, config.services)
        for name in filter(None, (model.reference, model.critic, model.teacher)):
            self.encoder.check_reads_alike(name, is_teacher=name == model.teacher)
        self.heads: list[str] = []
        self.files: list[str] = []  # for each folder, which of its files were read
        self.columns: Counter[str] = Counter()  # for each, how many rows have it
        self.columns_in: dict[str, set[str]] = {}  # by setting, such as `train` or `eval`
        self.is_labelled, self._rows = False, 0
        self._has_images = False  # whether any row has images
        self.max_length = 2  # of any prompt with its longest response
        self.short_of_room = 0  # prompts that leave less room than rollout.max_new_tokens

        if config.environments:
            self.max_length = min(self.encoder.max_length, config.environment.max_tokens)
        sources = [source for source in data.sources if source.train]
        parts = [self._read(source, "train", read) for source in sources]
        held_out = np.concatenate([self._read(source, "eval", read) for source in data.sources])
        answers = [self._read(s, "reference", readers.reference_answers) for s in data.sources]
        if data.has_images and not self._has_images:
            raise InputError("no row has the field that data.images_key names")
        prompt_hashes = self.store.column("prompt")
        if data.held_out:
            split = held_out_of(np.concatenate(parts), prompt_hashes, data.held_out)
            parts = [part[~np.isin(part, split)] for part in parts]
            held_out = np.concatenate([held_out, split])
        self.distinct = np.concatenate(parts)  # the store's training rows, once each
        self._partners = None
        if mismatches:
            self._partners = np.zeros(len(self.store), np.int64)
            for row_indices in (self.distinct, held_out):
                self._partners[row_indices] = mismatch_partners(row_indices, prompt_hashes)
        epoch = blended(parts, [source.weight for source in sources], config.run.seed)
        if data.blend_rows:
            epoch = epoch[: data.blend_rows]
            self.distinct = np.unique(epoch)
        self.train, self.held_out = View(self._fetch, epoch), View(self._fetch, held_out)
        self.reference_answers = View(self._fetch, np.concatenate(answers))

    @property
    def keeps_rows(self) -> bool:
        config = self._config
        return bool(config.environments) or any(r.function or r.is_custom for r in config.scorers)

    def _track_item(self, item: Prompt | Example) -> None:
        if isinstance(item, Example) and item.head and item.head not in self.heads:
            self.heads.append(item.head)
        if prompt := prompt_of(item):
            self.is_labelled |= prompt.label_json != "null"
            self.max_length = max(self.max_length, len(prompt.token_ids) + prompt.max_new_tokens)
        if isinstance(item, Prompt) and item.max_new_tokens < self.encoder.max_new_tokens:
            self.short_of_room += 1

    def _read(self, source: DatasetConfig, part: str, read: readers.Reader[Any]) -> Offsets:
        if not (name := getattr(source, part)):
            return np.zeros(0, np.int64)
        split = source.eval_split if part == "eval" else source.split
        limit = source.rows if part == "train" else source.eval_rows
        labelled, before = False, self.store.left_out.copy()
        options = ReadOptions(
            rules=[scorer.rule for scorer in self._config.scorers if scorer.rule],
            environment=self._config.environment_of(source),
            has_scorers=bool(self._config.scorers),
            has_rewards=bool(self._config.rewards),
            margin=self._config.train.margin,
            keeps_row=self.keeps_rows,
        )

        def rows() -> Iterator[Row]:
            nonlocal labelled
            for row in itertools.islice(read_rows(name, split, source, self.store.last_id), limit):
                labelled = labelled or row.has(source.label_key)
                self._rows += 1
                self.columns.update(row.record.keys())
                self.columns_in.setdefault(part, set()).update(row.record)
                self._has_images |= bool(source.images_key and row.has(source.images_key))
                yield replace(row, options=options)

        def checked(row: Row) -> readers.Reading[Any]:
            reading = read(row, self.encoder.of_row(row))
            self._reward_models.check_items(reading.items)
            return reading

        row_indices = self.store.add(rows(), checked, self._track_item)
        if not len(row_indices):
            left_out = self.store.left_out - before
            reasons = "; ".join(f"{count} have {why}" for why, count in left_out.items())
            raise InputError(f"{name} has no rows" + (f" to use: {reasons}" if reasons else ""))
        if not labelled and source.is_set("label_key"):
            raise InputError(f"{name}: no row has the field {source.label_key!r} of data.label_key")
        if files := describe_folder(name, split, source.subset, source.subfolder):
            self.files.append(f"{part}: {files}")
        return row_indices

    def _with_all_columns(self, prompt: Prompt) -> Prompt:
        """Adds a null for each column that only other rows have, as in a `datasets.Dataset`."""
        if not prompt.row_json or min(self.columns.values()) == self._rows:
            return prompt
        row = dict.fromkeys(self.columns) | json.loads(prompt.row_json)
        return replace(prompt, row_json=json.dumps(row))

    def _fetch(self, row_index: int) -> Any:
        item = self.store[row_index]
        if not isinstance(item, Example):
            return self._with_all_columns(item) if isinstance(item, Prompt) else item
        if self._partners is not None:
            first, other = item.sequences[0], self.store[self._partners[row_index]].sequences[0]
            end = other.start + self.encoder.max_length - first.start
            ids = np.concatenate([first.ids[: first.start], other.ids[other.start : end]])
            mask = np.concatenate([first.mask[: first.start], other.mask[other.start : end]])
            item = item.of_responses([item.sequences, [Tokens(ids, mask, first.images)]])
        prompt = item.prompt and self._with_all_columns(item.prompt)
        return replace(item, row_index=row_index, prompt=prompt)

    def rows_fingerprint(self, *, held_out: bool = False) -> str:
        """Returns a hash of the training or held-out rows' columns, if anything reads them."""
        hashes = self.store.column("row")[(self.held_out if held_out else self.train).row_indices]
        return hashlib.sha256(hashes.tobytes()).hexdigest() if self.keeps_rows else ""

    def fingerprint(self, *, held_out: bool = False) -> str:
        """Returns a hash of the training data as the model and the scorers get it."""
        content = self.store.column("content")
        views = [self.train, self.held_out] if held_out else [self.train]
        hashes = b"/".join(content[view.row_indices].tobytes() for view in views)
        return hashlib.sha256(hashes).hexdigest()
