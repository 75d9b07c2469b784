"""A sweep's arguments, such as `train.learning_rate=1e-5,3e-5`, as a grid of named runs."""

import hashlib
import itertools
import math
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass

from quartet.errors import InputError
from quartet.url_secrets import hide_secrets

_MOST_RUNS = 1000
_LONGEST_VALUE, _LONGEST_NAME = 40, 200


@dataclass(frozen=True)
class Point:
    name: str  # its folder's
    overrides: list[str]


def _is_toml(text: str) -> bool:
    try:
        tomllib.loads(f"value = {text}")
    except (tomllib.TOMLDecodeError, RecursionError):
        return False
    return True


def split_values(key: str, text: str) -> list[str]:
    """Splits at commas, except those inside a quoted text, a list or a table."""
    values, pieces = list[str](), iter(text.split(","))
    for value in pieces:
        if value.lstrip().startswith(tuple("\"'[{")):
            while not _is_toml(value):
                if (piece := next(pieces, None)) is None:
                    raise InputError(f"{key} has an unfinished quote, list or table: {value:.80}")
                value += f",{piece}"
        elif values and value[:1].isspace():
            raise InputError(
                f"{key} has a space after a comma. Leave it out between values, or quote a text "
                f"""that has commas, as in '{key}="one, text"'"""
            )
        values.append(value.strip())
    if len(values) > 1 and not all(values):
        raise InputError(f'{key} has an empty value; remove the comma, or write "" for no text')
    if len(set(values)) < len(values):
        raise InputError(f"{key} has the same value twice")
    return values


def _shortened(text: str, kept: str, longest: int) -> str:
    """Returns `text` if all of it is kept, and otherwise adds what tells it from similar texts."""
    if kept == text and len(text) <= longest:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return f"{kept[len(digest) + 1 - longest :].strip('_')}-{digest}"


def _label(text: str) -> str:
    kept = re.sub(r"[^\w.+-]+", "_", hide_secrets(text), flags=re.ASCII)
    return _shortened(text, kept, _LONGEST_VALUE)


def grid(arguments: Sequence[str]) -> tuple[list[str], list[Point]]:
    """Returns the overrides that all runs share, and each combination of the others' values."""
    values: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, text = (part.strip() for part in argument.partition("="))
        if not key or not equals:
            raise InputError(f"{argument!r} should have the form key=value,value")
        if key in values:
            raise InputError(f"{key} is given twice; put commas between its values")
        values[key] = split_values(key, text)
    # A folder's name must not depend on the order of the arguments.
    swept = sorted(key for key in values if len(values[key]) > 1)
    if not swept:
        raise InputError("give a setting several values, as in train.learning_rate=1e-5,3e-5")
    if places := {"run.dir", "run.store"}.intersection(swept):
        raise InputError(f"{min(places)} holds all of the sweep's runs, so it takes one value")
    if (count := math.prod(map(len, values.values()))) > _MOST_RUNS:
        raise InputError(f"that makes {count} runs, and a sweep has at most {_MOST_RUNS}")
    points = []
    for combination in itertools.product(*values.values()):
        chosen = dict(zip(values, combination, strict=True))
        name = ",".join(f"{_label(key)}={_label(chosen[key])}" for key in swept)
        overrides = [f"{key}={value}" for key, value in chosen.items()]
        points.append(Point(_shortened(name, name, _LONGEST_NAME), overrides))
    return [f"{key}={values[key][0]}" for key in values if key not in swept], points
