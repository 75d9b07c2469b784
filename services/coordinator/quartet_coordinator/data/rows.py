"""A row's fields, in the shapes that users' data has."""

import difflib
import json
import math
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quartet import ifeval
from quartet_coordinator.config.data import Source
from quartet_coordinator.data.formats import read_records
from quartet_coordinator.types import Messages

Content = str | Messages
# Where an image goes, in a source that has images.
IMAGE = "<image>"

_ABSENT: Any = object()
_ROLES = {"human": "user", "gpt": "assistant"}
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True}
_TRUTHS |= {"false": False, "no": False, "0": False, "0.0": False}


class BadRow(ValueError):
    """The message lacks the row's place, which the reader adds."""


class Skip(Exception):
    """The row is left out and counted. The message completes "N rows left out: ..."."""


def _child(value: Any, name: str) -> Any:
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


def _joined(parts: list[Any], has_images: bool) -> str | None:
    """A message's content that is a list of typed parts."""
    kinds = [part.get("type") if isinstance(part, dict) else None for part in parts]
    shown = [kind in ("image", "image_url") for kind in kinds]
    if any(shown) and not has_images:
        raise BadRow("a message has an image; name the field that holds it in data.images_key")
    if not all(image or kind == "text" for kind, image in zip(kinds, shown, strict=True)):
        return None
    texts = [IMAGE if image else part.get("text") for part, image in zip(parts, shown, strict=True)]
    return "".join(texts) if all(isinstance(text, str) for text in texts) else None


def as_messages(value: list[Any], key: str, *, has_images: bool = False) -> Messages:
    messages = []
    for number, given in enumerate(value, 1):
        fields = (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
        )
        if "from" in fields and "role" not in fields:
            fields = {"role": fields["from"], "content": fields.get("value")}
        if isinstance(fields.get("content"), list):
            fields["content"] = _joined(fields["content"], has_images)
        if "tool_calls" in fields:
            fields.setdefault("content", "")
        if not all(isinstance(fields.get(name), str) for name in ("role", "content")):
            raise BadRow(f"message {number} of {key!r} needs a 'role' and a 'content', as text")
        role = fields["role"].strip().lower()
        messages.append(fields | {"role": _ROLES.get(role, role)})
    return messages


@dataclass(frozen=True, slots=True)
class Row:
    id: int
    where: str
    record: Mapping[str, Any]
    source: Source
    folder: Path = Path()  # of its file

    def get(self, key: str, default: Any = None) -> Any:
        value = _child(self.record, key)
        if value is _ABSENT and "." in key:
            value = self.record
            for name in key.split("."):
                value = _child(value, name)
        return default if value is _ABSENT else value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def need(self, key: str, setting: str) -> Any:
        if (value := self.get(key, _ABSENT)) is not _ABSENT:
            return value
        close = difflib.get_close_matches(key, self.record, n=1)
        found = repr(close[0]) if close else ", ".join(map(repr, list(self.record)[:8])) or "none"
        raise BadRow(f"there is no field {key!r} (it has {found}); see data.{setting}")

    def field(self, setting: str) -> tuple[str, Any]:
        key = getattr(self.source, setting)
        return key, self.need(key, setting)

    def content(self, setting: str) -> Content:
        """Text or messages. A number is text, as it would be in a CSV file."""
        key, value = self.field(setting)
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
            return value if isinstance(value, str) else json.dumps(value)
        if isinstance(value, dict | list) and value:
            turns = value if isinstance(value, list) else [value]
            return as_messages(turns, key, has_images=bool(self.source.images_key))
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
        return bool(self.source.prompt_template) or self.has(self.source.prompt_key)

    def prompt(self, replaced: Mapping[str, str] = {}) -> Content:
        if not self.source.prompt_template:
            prompt = self.content("prompt_key")
            if isinstance(prompt, str) and not prompt.strip():
                raise BadRow(f"{self.source.prompt_key!r} must be text, and it is empty")
            return prompt
        try:
            parts = list(string.Formatter().parse(self.source.prompt_template))
        except ValueError as error:
            raise BadRow(f"data.prompt_template: {error}; write a brace as two") from None
        return "".join(
            text + ("" if key is None else replaced[key] if key in replaced else self.text(key))
            for text, key, _, _ in parts
        )

    def text(self, key: str) -> str:
        """As a template shows it."""
        value = self.need(key, "prompt_template")
        if value is None or isinstance(value, str):
            return value or ""
        return json.dumps(value, ensure_ascii=False, default=str)

    @property
    def label_json(self) -> str:
        label = self.get(self.source.label_key)
        if label is None and self.has("instruction_id_list"):
            label = {key: self.get(key) for key in ("instruction_id_list", "kwargs")}
        return json.dumps(label, default=str)

    def check_label(self, rule: str) -> None:
        """It must be something that the rule can hold a response to."""
        if rule == "ifeval":
            try:
                ifeval.instructions(json.loads(self.label_json))
            except ValueError as error:
                raise BadRow(str(error)) from None
            return
        key, label = self.field("label_key")
        answers = label if isinstance(label, list) else [label]
        if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
            raise BadRow(f"{key!r} must be text, a number or a list of those, for a rule to check")


def as_number(value: Any, key: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"{key!r} must be a number, with a point for decimals, not {_shown(value)}")


def read_rows(name: str, split: str, source: Source, first_id: int = 0) -> Iterator[Row]:
    """Ids count on from `first_id` by lines or rows."""
    for file, records in read_records(name, split, source.subset, source.subfolder):
        number, folder = 0, Path(file).parent if Path(file).is_file() else Path(file)
        for number, unit, record in records:
            if any(value not in (None, "") for value in record.values()):
                yield Row(first_id + number, f"{file}, {unit} {number}", record, source, folder)
        first_id += number
