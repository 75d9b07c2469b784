"""From a TOML file and `key=value` overrides to a checked config."""

import contextlib
import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from quartet.caller.references import is_in_caller
from quartet.errors import InputError
from quartet.remote_code import trust_code
from quartet_coordinator.algorithms import find_algorithm
from quartet_coordinator.config.checks import check_config
from quartet_coordinator.config.hints import hint, leaves, other_meanings
from quartet_coordinator.config.run_names import RunName, is_url, store_url
from quartet_coordinator.config.unused import refused_settings, value_of
from quartet_coordinator.data.formats import is_hub_id
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.rewards import RewardConfig
from quartet_coordinator.settings.schema import Config

_SCORER_PATHS = ("function", "ca_file", "certs")
_PATHS = {
    "extends",
    "run.dir",
    "run.store",
    "run.branch_from",
    "train.estimator",
    "train.loss",
    "environment.function",
    "environment.response_template",
    "data.images_folder",
    "data.blend.images_folder",
    "data.environment",
    "data.blend.environment",
    "frozen.ca_file",
    *(f"{table}.{key}" for table in ("rewards", "eval.rewards") for key in _SCORER_PATHS),
}
MODEL_KEYS = {
    *(f"model.{key}" for key in ("name", "reference", "critic", "teacher")),
    "rollout.speculate",
    "frozen.model",
    "rewards.model",
    "eval.rewards.model",
}
_RUN_KEYS = ("run.store", "run.branch_from")
_FILES = ("train", "eval", "reference")
_DATA_KEYS = {f"{table}.{key}" for table in ("data", "data.blend") for key in _FILES}
_DATA_KEYS |= {"eval.suites.data", "eval.suites.against"}
_REPLACES = {"steps": "epochs", "epochs": "steps"}
_LONGEST_PATH = 4096


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it in that encoding") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def read_settings(path: Path, overrides: Sequence[str]) -> dict[str, Any]:
    return overridden(_read_extended(path, []), overrides)


def _read_extended(path: Path, within: list[Path]) -> dict[str, Any]:
    raw: dict[str, Any] = _anchored(read_toml(path), "", path.parent)
    if (base := raw.pop("extends", None)) is None:
        return raw
    if not isinstance(base, str) or Path(base) in within:
        raise InputError(
            f"{path}: `extends` should name another config, which does not extend this"
        )
    return merged(_read_extended(Path(base), [*within, Path(base)]), raw)


def merged(shared: Mapping[str, Any], specific: Mapping[str, Any]) -> dict[str, Any]:
    """Merges tables recursively. Any other value, even a list of tables, is replaced."""
    replaced = {_REPLACES[key] for key in specific if key in _REPLACES}
    result = {key: value for key, value in shared.items() if key not in replaced}
    for key, value in specific.items():
        both = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both else value
    return result


def dotted(raw: dict[str, Any], settings: Mapping[str, object]) -> dict[str, Any]:
    """Adds settings from Python. Keys may be dotted, and a table merges with the one in `raw`."""
    for key, value in settings.items():
        if not isinstance(value, Mapping):
            set_key(raw, key, value)
        elif value:
            dotted(raw, {f"{key}.{name}": item for name, item in value.items()})
        else:
            # An empty table counts, as a stage with only the shared settings does.
            _place(raw, key)
    return raw


def overridden(raw: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not key or not equals:
            raise InputError(f"{override!r} should have the form key=value")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            value = text
        set_key(raw, key, value)
    return raw


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return make_config(read_settings(path, overrides), Path("runs", path.stem), str(path))


def make_config(raw: dict[str, Any], folder: Path, origin: str, job: str = "train") -> Config:
    if isinstance(raw.get("algorithm"), dict):
        raise InputError(f"{origin}: " + "\n".join(_unknown("algorithm", raw["algorithm"])))
    algorithm = find_algorithm(raw.get("algorithm", Config.model_fields["algorithm"].default))
    defaults = {"run": {"dir": str(folder.resolve())}, **algorithm.defaults}
    for section, values in defaults.items():
        if isinstance(raw.setdefault(section, {}), dict):
            raw[section] = {**values, **raw[section]}
    if isinstance(data := raw.get("data"), dict) and isinstance(data.get("blend"), list):
        keys = DatasetConfig.model_fields.keys() - {*_FILES, "weight"}
        shared = {key: value for key, value in data.items() if key in keys}
        data["blend"] = [shared | s if isinstance(s, dict) else s for s in data["blend"]]
    try:
        config = Config.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{origin}: " + "\n".join(_explain(error))) from None
    trust_code(config.model.trust_remote_code)
    check_config(config, algorithm, job)
    if job != "train" and (config.run.store or config.run.branch_from):
        raise InputError("run.store and run.branch_from apply only to training")
    if refused := refused_settings(config, job):
        begun_with = _unused_at_start(config)
        for key, reason in refused.items():
            if (key, value_of(config, key)) not in begun_with:
                raise InputError("; ".join(filter(None, [reason, other_meanings(key)])))
    return config


def _unused_at_start(config: Config) -> list[tuple[str, object]]:
    """Returns the unused settings that the run was started with, which a resume must keep."""
    with contextlib.suppress(InputError, ValidationError):
        stored = Config.model_validate(read_toml(Path(config.run.dir, "config.toml")))
        if stored.algorithm == config.algorithm:
            return [(key, value_of(stored, key)) for key in refused_settings(stored)]
    return []


def is_path_key(key: str) -> bool:
    return key == "data.chat_template" or key in _PATHS | MODEL_KEYS | _DATA_KEYS


def anchored(text: str, key: str, base: Path = Path()) -> str:
    """Makes a path absolute, since services and later resumes have other working folders."""
    key = re.sub(r"^stages\.[^.]+\.", "", key)
    if not text or not is_path_key(key) or (key, text) == ("data.chat_template", "plain"):
        return text
    if is_in_caller(text):
        return text
    if "\0" in text or len(text) > _LONGEST_PATH:
        raise InputError(f"{key} is too long for a path, or holds a NUL character")
    if (key in MODEL_KEYS and is_url(text)) or (key in _RUN_KEYS and "://" in text):
        return str(RunName.parse(store_url(text, key)))
    path = base / (Path(text).expanduser() if text.startswith("~/") else text)
    if key == "run.store":
        return f"file://{os.path.realpath(path)}"
    if key == "run.branch_from" or (key in MODEL_KEYS and not os.path.isdir(path)):  # noqa: PTH112
        name = RunName.parse(str(path))
        is_id = key in MODEL_KEYS and not os.path.isdir(name.run)  # noqa: PTH112
        return text if is_id else str(RunName(os.path.realpath(name.run), name.step))
    may_be_id = key in _DATA_KEYS and is_hub_id(text)
    return text if may_be_id and not os.path.isdir(path) else os.path.realpath(path)  # noqa: PTH112


def load_reward(table: Mapping[str, object]) -> RewardConfig:
    try:
        return RewardConfig.model_validate(table)
    except ValidationError as error:
        problem = error.errors()[0]
        words = [*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")]
        raise InputError(": ".join(words)) from None


def _anchored(value: Any, key: str, base: Path) -> Any:
    return map_texts(value, key, partial(anchored, base=base))


def map_texts(value: Any, key: str, change: Callable[[str, str], str]) -> Any:
    """Calls `change` with each string and its dotted key, which has no list indices."""
    if isinstance(value, dict):
        return {k: map_texts(v, f"{key}.{k}".lstrip("."), change) for k, v in value.items()}
    if isinstance(value, list):
        return [map_texts(item, key, change) for item in value]
    return change(value, key) if isinstance(value, str) else value


def _place(raw: dict[str, Any], key: str) -> tuple[Any, str | int]:
    """Returns the table or list that holds `key`, and its index. Missing keys become tables."""
    parts = key.split(".")
    table: Any = raw
    for depth, part in enumerate(parts, 1):
        index: str | int = part
        if isinstance(table, list) and part.isdecimal() and int(part) < len(table):
            index = int(part)
        elif isinstance(table, dict):
            table.setdefault(part, {})
        else:
            parent = ".".join(parts[: depth - 1])
            advice = f"number its entries from 0, as in {parent}.0"
            if not isinstance(table, list):
                advice = hint(key, list(known_keys(Config)))
            raise InputError(f"cannot set {key}: {parent} has no {part}; {advice}")
        if depth < len(parts):
            table = table[index]
    return table, index


def set_key(raw: dict[str, Any], key: str, value: object) -> None:
    parts = key.split(".")
    value = _anchored(value, ".".join(part for part in parts if not part.isdecimal()), Path())
    table, index = _place(raw, key)
    table[index] = value
    if parts[-2:-1] == ["train"] and parts[-1] in _REPLACES:
        table.pop(_REPLACES[parts[-1]], None)


def section_of(annotation: Any) -> type[BaseModel] | None:
    """Returns the schema of a field that is a table or a list of tables."""
    for candidate in (annotation, *typing.get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def known_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if section := section_of(field.annotation):
            yield from known_keys(section, f"{prefix}{name}.")


def _unknown(key: str, value: object) -> list[str]:
    known = list(known_keys(Config))
    return [f"{leaf}: unknown key; {hint(leaf, known)}" for leaf in leaves(key, value)]


def _explain(error: ValidationError) -> list[str]:
    known = list(known_keys(Config))
    problems: dict[str, list[str]] = {}
    given, unknown = {}, []
    for problem in error.errors():
        location = list(problem["loc"])
        names = ".".join(part for part in location if isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            unknown += _unknown(names, problem["input"])
            continue
        # After the setting's name, pydantic's location goes on to name members of a union.
        while ".".join(part for part in location if isinstance(part, str)) not in known:
            location.pop()
        key = ".".join(map(str, location))
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        problems.setdefault(key, []).append("missing" if problem["type"] == "missing" else message)
        if not isinstance(problem["input"], dict):
            given[key] = f", not {problem['input']!r:.60}"
            if meanings := other_meanings(key):
                given[key] += f"; {meanings}"
    wrong = [f"{key}: {', or '.join(texts)}{given.get(key, '')}" for key, texts in problems.items()]
    return [*dict.fromkeys(unknown), *wrong]
