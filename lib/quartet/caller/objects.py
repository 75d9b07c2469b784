"""Taking the callables and data sets out of a config. Only references to them go to the run."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np

from quartet.caller.references import PREFIX
from quartet.dialects import dialects
from quartet.errors import InputError

_FUNCTION_KEYS = re.compile(
    r"(^|\.)(rewards\.function|environment\.function|data(\.blend)?\.environment|train\.estimator)$"
)
_DATA_KEYS = re.compile(
    r"(^|\.)(data(\.blend)?\.(train|eval|reference)|eval\.suites\.(data|against))$"
)


def _foreign_meaning(kind: str) -> str:
    """Returns what another system means by a key's name, as the end of an error's message."""
    name = kind.rpartition(".")[2]
    found = ((dialect.name, dialect.settings().get(name)) for dialect in dialects())
    return "".join(f"; {system}'s {name} is {meaning}" for system, meaning in found if meaning)


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return re.sub(r"\W", "", str(getattr(function, "__name__", type(function).__name__))) or "_"


def _file_reference(loss: Any) -> str:
    """A loss runs in the trainer's processes, which load it from its file."""
    module = sys.modules.get(getattr(loss, "__module__", ""))
    if module and module.__name__ != "__main__" and vars(module).get(name_of(loss)) is loss:
        return f"{inspect.getfile(module)}:{name_of(loss)}"
    raise InputError(
        "train.loss runs on the trainer, so it must be a function at the top of a file that you "
        "import, or FILE.py:NAME. For a loss in this process, see `quartet.connect`."
    )


def without_none(table: Any) -> Any:
    """In a whole config, None is a key that is not set. Free-form tables cannot hold it either."""
    if type(table) is not dict:
        return table
    return {key: without_none(value) for key, value in table.items() if value is not None}


def _data_set(value: Any, key: str) -> Iterable[Any]:
    if hasattr(value, "columns") and hasattr(value, "notna"):
        # pandas has NaN for a missing value of any type.
        return list(value.astype(object).where(value.notna(), None).to_dict("records"))
    if isinstance(value, Mapping):
        raise InputError(
            f"{key} is a {type(value).__name__} of {', '.join(map(str, list(value)[:4]))}; give "
            "one split of it, or a list of rows"
        )
    if not isinstance(value, Iterable):
        raise InputError(f"{key} must be a Dataset, a list of dicts or a path, not {value!r:.60}")
    return list(value) if isinstance(value, Iterator) else value


@dataclass
class Objects:
    """Each object is kept under the reference that stands for it.

    A data set's reference is its key, so the first that is given for a key is the one that is used.
    """

    functions: dict[str, Callable[..., Any]] = field(default_factory=dict)
    data_sets: dict[str, Iterable[Any]] = field(default_factory=dict)
    environments: set[str] = field(default_factory=set)

    def plain(self, value: Any, key: str = "") -> Any:
        """Returns what TOML could hold. `key` is the value's dotted key, with list indices."""
        kind = re.sub(r"\.\d+(?=\.|$)", "", key)
        if isinstance(value, str | os.PathLike) and re.search(r"(^|\.)rewards\.\d+$", key):
            return {"function" if ".py:" in str(value) else "model": os.fspath(value)}
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
        if value is None:
            raise InputError(f"{key} cannot be None; leave it out, and take it out of the config")
        if _DATA_KEYS.search(kind):
            if PREFIX + key not in self.data_sets:
                self.data_sets[PREFIX + key] = _data_set(value, key)
            return PREFIX + key
        if isinstance(value, Mapping):
            return {str(k): self.plain(v, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(item, f"{key}.{index}") for index, item in enumerate(value)]
        if callable(value):
            return self._reference(value, key, kind)
        if is_dataclass(value):
            problem = f"{key} cannot be a {type(value).__name__}"
            raise InputError(problem + _foreign_meaning(kind))
        return value.item() if isinstance(value, np.generic) else value

    def _reference(self, function: Callable[..., Any], key: str, kind: str) -> object:
        if hasattr(function, "save_pretrained"):
            raise InputError(
                f"{key} is a loaded {type(function).__name__}, but the services load their own; "
                "give its hub id, or a folder from its save_pretrained"
            )
        if kind.endswith("train.loss"):
            return _file_reference(function)
        if kind.rpartition(".")[2] == "rewards":
            table = {"function": self._reference(function, key, f"{kind}.function")}
            return [table] if key.endswith("rewards") else table
        if not _FUNCTION_KEYS.search(kind):
            problem = f"{key} cannot be a callable, such as {name_of(function)}"
            raise InputError(problem + _foreign_meaning(kind))
        names = (name_of(function) + (f"_{n}" if n > 1 else "") for n in range(1, 1 << 16))
        free = (PREFIX + n for n in names if self.functions.get(PREFIX + n, function) == function)
        self.functions[reference := next(free)] = function
        if "environment" in kind.split("."):
            self.environments.add(reference)
        return reference
