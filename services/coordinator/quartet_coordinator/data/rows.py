"""Rows of a JSONL file, checked before any model loads."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from quartet.errors import InputError
from quartet_coordinator.config.schema import Data
from quartet_coordinator.types import Messages

MOST_LINE_CHARACTERS = 16 << 20


@dataclass(frozen=True)
class Row:
    line: int
    prompt: str | Messages
    label_json: str


def read_rows(path: Path, data: Data, *, needs_answer: bool) -> list[Row]:
    """With `needs_answer`, each label must be something that a response can equal."""
    rows = []
    labelled = False
    for line, record in _records(path):
        try:
            prompt = _prompt(_field(record, data.prompt_key, "prompt_key"), data.prompt_key)
            if needs_answer:
                _check_answer(_field(record, data.label_key, "label_key"), data.label_key)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        labelled |= data.label_key in record
        rows.append(Row(line, prompt, json.dumps(record.get(data.label_key))))
    if not rows:
        raise InputError(f"{path} has no rows")
    if not labelled and data.label_key != Data.model_fields["label_key"].default:
        raise InputError(f"{path}: no row has the field {data.label_key!r} of data.label_key")
    return rows


def _records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line, text in enumerate(iter(partial(file.readline, MOST_LINE_CHARACTERS), ""), 1):
                if len(text) == MOST_LINE_CHARACTERS:
                    raise InputError(f"{path}, line {line}: a row must be under 16 Mi characters")
                if text.strip():
                    yield line, _parse(text, f"{path}, line {line}")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding") from error


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"{where}: not valid JSON ({error.msg}, column {error.colno}); "
            "each line must be one whole object"
        ) from None
    except UnicodeEncodeError:
        raise InputError(f"{where}: a string holds half of a surrogate pair") from None
    except (RecursionError, ValueError):
        raise InputError(f"{where}: too deeply nested, or a number with too many digits") from None
    if not isinstance(record, dict):
        raise InputError(
            f"{where}: each line must be one JSON object, not a {type(record).__name__}"
        )
    return record


def _field(record: dict[str, Any], key: str, setting: str) -> Any:
    if key in record:
        return record[key]
    close = difflib.get_close_matches(key, record, n=1)
    found = repr(close[0]) if close else ", ".join(map(repr, list(record)[:8])) or "none"
    raise ValueError(f"there is no field {key!r} (it has {found}); see data.{setting}")


def _prompt(value: Any, key: str) -> str | Messages:
    if isinstance(value, str) and value.strip():
        return value
    if not isinstance(value, list) or not value:
        raise ValueError(f"{key!r} must be text or a list of messages, not {json.dumps(value):.40}")
    for number, message in enumerate(value, 1):
        if not isinstance(message, dict) or not all(
            isinstance(message.get(name), str) for name in ("role", "content")
        ):
            raise ValueError(f"message {number} of {key!r} needs a 'role' and a 'content', as text")
    return value


def _check_answer(label: Any, key: str) -> None:
    answers = label if isinstance(label, list) else [label]
    if not answers or not all(isinstance(answer, str | int | float) for answer in answers):
        raise ValueError(f"{key!r} must be text, a number or a list of those, for a rule to check")
