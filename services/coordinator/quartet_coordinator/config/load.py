"""From a TOML file and `key=value` overrides to a checked config."""

import difflib
import tomllib
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from quartet.errors import InputError
from quartet_coordinator.algorithms import find_algorithm
from quartet_coordinator.config.checks import check_config
from quartet_coordinator.config.schema import Config, Reward

_PATHS = {
    "run.dir",
    "data.train",
    "data.eval",
    "rewards.function",
    "train.estimator",
    "train.loss",
    "rewards.ca_file",
    "rewards.certs",
}
_FOLDERS_OR_IDS = {"model.name", "model.critic", "model.teacher", "rewards.model"}
_REPLACES = {"train.steps": "epochs", "train.epochs": "steps"}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it in that encoding") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    raw = _anchored(read_toml(path), "", path.parent)
    for override in overrides:
        _apply(raw, override)
    algorithm = find_algorithm(raw.get("algorithm", Config.model_fields["algorithm"].default))
    defaults = {"run": {"dir": str(Path("runs", path.stem).resolve())}, **algorithm.defaults}
    for section, values in defaults.items():
        if isinstance(raw.setdefault(section, {}), dict):
            raw[section] = {**values, **raw[section]}
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{path}: " + "\n".join(_explain(error))) from None
    check_config(config, algorithm)
    return config


def load_reward(table: Mapping[str, object]) -> Reward:
    try:
        return Reward.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        words = [*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")]
        raise InputError(": ".join(words)) from None


def _anchored(value: Any, key: str, base: Path) -> Any:
    """Make paths absolute, since services and later resumes have other working folders."""
    if isinstance(value, dict):
        return {k: _anchored(v, f"{key}.{k}".lstrip("."), base) for k, v in value.items()}
    if isinstance(value, list):
        return [_anchored(item, key, base) for item in value]
    if isinstance(value, str) and value and key in _PATHS | _FOLDERS_OR_IDS:
        if "\0" in value:
            raise InputError(f"{key} holds a NUL character")
        path = base / (Path(value).expanduser() if value.startswith("~/") else value)
        if key in _PATHS or path.is_dir():
            return str(path.resolve())
    return value


def _apply(raw: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise InputError(f"{override!r} should have the form key=value")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        value = text
    parts = key.split(".")
    value = _anchored(value, ".".join(part for part in parts if not part.isdecimal()), Path())
    table: Any = raw
    for depth, part in enumerate(parts, 1):
        index: str | int = part
        if isinstance(table, list) and part.isdecimal() and int(part) < len(table):
            index = int(part)
        elif isinstance(table, dict):
            table.setdefault(part, {})
        else:
            parent = ".".join(parts[: depth - 1])
            hint = (
                f"; number its entries from 0, as in {parent}.0" if isinstance(table, list) else ""
            )
            raise InputError(f"cannot set {key}: {parent} has no {part}{hint}")
        if depth < len(parts):
            table = table[index]
    table[index] = value
    if key in _REPLACES:
        table.pop(_REPLACES[key], None)


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The schema of a field that is a table or a list of tables."""
    for candidate in (annotation, *typing.get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _known_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if section := section_of(field.annotation):
            yield from _known_keys(section, f"{prefix}{name}.")


def _suggestion(unknown: str, known: Sequence[str]) -> str:
    name = unknown.rpartition(".")[2]
    misplaced = [key for key in known if key.rpartition(".")[2] == name.lower()]
    close = misplaced or difflib.get_close_matches(unknown.lower(), known, n=1)
    return f"; did you mean {close[0]}?" if close else "; see docs/config.md"


def _explain(error: ValidationError) -> list[str]:
    known = list(_known_keys(Config))
    problems: dict[str, list[str]] = {}
    given = {}
    for problem in error.errors():
        location = list(problem["loc"])
        names = ".".join(part for part in location if isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            problems[names] = [f"unknown key{_suggestion(names, known)}"]
            continue
        # Past the setting, the location names the branches of its type.
        while ".".join(part for part in location if isinstance(part, str)) not in known:
            location.pop()
        key = ".".join(map(str, location))
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        problems.setdefault(key, []).append("missing" if problem["type"] == "missing" else message)
        if not isinstance(problem["input"], dict):
            given[key] = f", not {problem['input']!r:.60}"
    return [f"{key}: {', or '.join(texts)}{given.get(key, '')}" for key, texts in problems.items()]
