"""A row's fields, in the shapes that users' data has."""

import difflib
import itertools
import json
import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quartet.caller.references import is_in_caller
from quartet.chat.messages import Messages, from_json, read_messages
from quartet.errors import BadRow
from quartet.graders import ifeval
from quartet.graders.rules import accepted_answers
from quartet_coordinator.data.arrow_values import as_json, with_nulls
from quartet_coordinator.data.formats import read_records
from quartet_coordinator.settings.data import DatasetConfig

Content = str | Messages
EMPTY: tuple[object, ...] = (None, "", [], "[]")

_ABSENT: Any = object()
# TRL's, verl's, OpenAI's, ShareGPT's and Alpaca's layouts have these other names for a field.
_OTHER_NAMES = {
    "prompt_key": ("instruction",),
    "response_key": ("completion", "output"),
    "messages_key": ("conversations", "conversation", "input.messages"),
    "chosen_key": ("preferred_output",),
    "rejected_key": ("non_preferred_output",),
    "steps_key": ("completions",),
    "label_key": ("kto_tag", "reward_model.ground_truth"),
    "tools_key": ("functions", "input.tools"),
}
# A rule needs a label, and maths data sets have one under these names.
_ANSWER_NAMES = ("ground_truth", "answer", "solution")
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTHS |= {"false": False, "no": False, "0": False, "0.0": False}


class Skip(Exception):
    """The row is left out and counted. The message completes "N rows left out: ..."."""


def _child(value: Any, name: str) -> Any:
    value = with_nulls(value)
    if isinstance(value, list):
        return value[int(name)] if name.isdecimal() and int(name) < len(value) else _ABSENT
    if not isinstance(value, dict) or name in value:
        return value[name] if isinstance(value, dict) else _ABSENT
    alike = [key for key in value if key.strip().casefold() == name.casefold()]
    if len(alike) > 1:
        raise BadRow(f"{name!r} could be {alike[0]!r} or {alike[1]!r}; name the field exactly")
    return value[alike[0]] if alike else _ABSENT


def _shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.40}"


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """Holds what the readers need from the settings outside `[data]`."""

    rules: Sequence[str] = ()  # the scorers' rules, each of which needs a valid label
    environment: str = ""
    has_scorers: bool = False  # counts [[eval.rewards]] too
    has_rewards: bool = False
    margin: float = 0.0  # for a pair without a margin field
    keeps_row: bool = True  # whether a scorer or an environment could read the row


@dataclass(frozen=True, slots=True)
class Row:
    id: int
    where: str
    record: Mapping[str, Any]
    source: DatasetConfig
    folder: Path = Path()  # the folder of the row's file
    options: ReadOptions = field(default_factory=ReadOptions)
    _read: set[str] = field(default_factory=set)
    _unread: set[str] = field(default_factory=set)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.update([key.casefold(), key.partition(".")[0].casefold()])
        return self.peek(key, default)

    def peek(self, key: str, default: Any = None) -> Any:
        """Returns a field like `get`, but does not count it as used."""
        value = _child(self.record, key)
        if value is _ABSENT and "." in key:
            value = self.record
            for name in key.split("."):
                value = _child(value, name)
        return default if value is _ABSENT else value

    def has(self, key: str) -> bool:
        return self.peek(key) is not None

    def leave_unread(self, names: Iterable[str]) -> None:
        self._unread.update(names)

    @property
    def unused(self) -> set[str]:
        """Returns the fields with a value that nothing has read so far."""
        given = (key for key, value in self.record.items() if value not in EMPTY)
        return {key for key in given if key.strip().casefold() not in self._read} | self._unread

    def key(self, setting: str) -> str:
        """Returns the setting's field name. Unless configured, it may be a known layout's name."""
        key: str = getattr(self.source, setting)
        if setting not in _OTHER_NAMES or self.has(key) or self.source.is_set(setting):
            return key
        answers = _ANSWER_NAMES if setting == "label_key" and self.options.rules else ()
        other = next(filter(self.has, [*_OTHER_NAMES[setting], *answers]), key)
        # Data sets often keep the fields that their conversation was made from.
        may_be_left_over = other != key and setting in ("prompt_key", "response_key")
        return key if may_be_left_over and self._has_answered_conversation() else other

    def _has_answered_conversation(self) -> bool:
        if not isinstance(self.peek(key := self.key("messages_key")), list):
            return False
        turns = read_messages(self.peek(key), key, has_images=True)
        return bool(turns) and turns[-1]["role"] == "assistant"

    def holds(self, setting: str) -> bool:
        return self.has(self.key(setting))

    def need(self, key: str, setting: str) -> Any:
        if (value := self.get(key, _ABSENT)) is not _ABSENT:
            return value
        close = difflib.get_close_matches(key, self.record, n=1)
        hint = repr(close[0]) if close else ", ".join(map(repr, list(self.record)[:8])) or "none"
        raise BadRow(f"there is no field {key!r} (it has {hint}); see data.{setting}")

    def field(self, setting: str) -> tuple[str, Any]:
        key = self.key(setting)
        return key, self.need(key, setting)

    def content(self, setting: str) -> Content:
        """Returns a field as text or messages. A number becomes text, as in a CSV file."""
        key, value = self.field(setting)
        if setting == "messages_key" and isinstance(value, str) and value.lstrip().startswith("["):
            value = from_json(value, repr(key))
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value if isinstance(value, str) else json.dumps(value)
        if isinstance(value, dict | list) and value:
            turns = value if isinstance(value, list) else [value]
            return read_messages(turns, key, has_images=bool(self.source.images_key))
        raise BadRow(f"{key!r} must be text or a list of messages, not {_shown(value)}")

    def number(self, setting: str) -> float:
        key, value = self.field(setting)
        return as_number(value, key)

    def truth(self, setting: str) -> bool:
        key, value = self.field(setting)
        if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
            raise BadRow(f"{key!r} must be true or false, or 1 or 0, not {_shown(value)}")
        return truth

    @property
    def has_prompt(self) -> bool:
        return bool(self.source.prompt_template) or self.holds("prompt_key")

    def prompt(self, replaced: Mapping[str, str] = {}) -> Content:
        if not self.source.prompt_template:
            key, prompt = self.key("prompt_key"), self.content("prompt_key")
            if isinstance(prompt, str) and key != self.source.prompt_key:
                prompt = self._as_in_alpaca(prompt)
            if isinstance(prompt, str) and not prompt.strip():
                raise BadRow(f"{key!r} must be text, and it is empty")
            return prompt
        try:
            parts = list(string.Formatter().parse(self.source.prompt_template))
        except ValueError as error:
            raise BadRow(f"data.prompt_template: {error}; write a brace as two") from None
        return "".join(
            text + ("" if key is None else replaced[key] if key in replaced else self.text(key))
            for text, key, _, _ in parts
        )

    def _as_in_alpaca(self, instruction: str) -> Content:
        """Joins the instruction with its input, after any earlier questions and answers."""
        texts = [instruction, *(self.text(key) for key in ("input", "context") if self.has(key))]
        question = "\n\n".join(text for text in texts if text.strip())
        if not (history := from_json(self.get("history"), "'history'")):
            return question
        pairs = history if isinstance(history, list) else [None]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRow("'history' must be a list of pairs, each a question and its answer")
        said = [*(text for pair in history for text in pair), question]
        roles = itertools.cycle(["user", "assistant"])
        turns = [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]
        return read_messages(turns, "history")

    def text(self, key: str) -> str:
        """Returns a field as data.prompt_template inserts it."""
        value = self.need(key, "prompt_template")
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, ensure_ascii=False, default=str)

    @property
    def label_json(self) -> str:
        label = self.get(self.key("label_key"))
        if label is None and self.has("instruction_id_list"):
            label = {key: self.get(key) for key in ("instruction_id_list", "kwargs")}
        return json.dumps(label, default=str)

    @property
    def row_json(self) -> str:
        """Returns all the columns, for scorers and environments."""
        return json.dumps(as_json(dict(self.record)), default=str) if self.options.keeps_row else ""

    def check_label(self, rule: str) -> None:
        """Raises BadRow unless the rule can check a response against the row's label."""
        if rule == "ifeval":
            ifeval.instructions(json.loads(self.label_json))
        else:
            key, label = self.field("label_key")
            accepted_answers(label, repr(key))


def as_number(value: Any, key: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"{key!r} must be a number, with a point for decimals, not {_shown(value)}")


def read_rows(name: str, split: str, source: DatasetConfig, first_id: int = 0) -> Iterator[Row]:
    """Yields the rows, whose ids count on from `first_id` by line or row number."""
    fields = [key for setting, key in source if setting.endswith("_key") and key]
    fields += [*source.prompt_fields, *itertools.chain(*_OTHER_NAMES.values())]
    for file, records in read_records(name, split, source.subset, source.subfolder, fields):
        number, folder = 0, Path(file).parent if Path(file).is_file() else Path(file)
        folder = Path.cwd() if is_in_caller(file) else folder
        for number, unit, record in records:
            if any(value not in (None, "") for value in record.values()):
                yield Row(first_id + number, f"{file}, {unit} {number}", record, source, folder)
        first_id += number
