"""Prints docs/config.md."""

import json
import typing
from collections.abc import Iterator

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.load import section_of
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.schema import Config

_HEAD = """\
<!-- Generated from the schema by `make generate`. -->
# Configuration

A run is one TOML file. `key=value` arguments override it, with dotted names and TOML values; a bare
word is a string, and entries of a list are numbered from 0:

```sh
quartet train run.toml train.steps=100 rollout.engine=torch rewards.0.weight=0.5
```

A relative path is relative to the file, or in an override to the current folder. An unknown key is
an error. `--dry-run` checks the config and the data, and prints the plan without loading a model.

`extends = "other.toml"` starts from another config: tables merge, and all else is replaced.
`[stages.NAME]` tables make a [pipeline](methods.md#stages).
"""


def _default(path: str, key: str, field: FieldInfo) -> str:
    if any(key in a.defaults.get(path.rstrip("."), {}) for a in ALGORITHMS.values()):
        usual = "" if field.is_required() else f"`{json.dumps(field.default)}`, or "
        return f"{usual}[by algorithm](algorithms.md)"
    if field.is_required():
        return "" if key == "dir" else "required"
    return "" if field.default in (None, [], {}) else f"`{json.dumps(field.default)}`"


def _row(schema: type[BaseModel], path: str, key: str) -> str:
    field, described = schema.model_fields[key], schema.model_json_schema()["properties"][key]
    meaning = " ".join(str(field.description).split())
    choices = ALGORITHMS if key == "algorithm" else described.get("items", described).get("enum")
    if choices:
        how_many = "Any" if field.default == [] else "One"
        meaning += f" {how_many} of {', '.join(f'`{choice}`' for choice in choices)}."
    return f"| `{key}` | {_default(path, key, field)} | {meaning} |"


def _table(schema: type[BaseModel], path: str, shown: dict[type, str]) -> Iterator[str]:
    if len(schema.__bases__) > 1:
        for group in reversed(schema.__bases__):
            assert issubclass(group, BaseModel)
            yield f"### {group.model_config['title']}\n"
            yield "\n".join(_table(group, path, shown)) + "\n"
        return
    yield "| Key | Default | Meaning |\n| --- | --- | --- |"
    nested = []
    for key, field in schema.model_fields.items():
        if section := section_of(field.annotation):
            nested.append((f"{path}{key}", section, typing.get_origin(field.annotation) is list))
        else:
            yield _row(schema, path, key)
    for name, section, repeated in nested:
        heading = f"[[{name}]]" if repeated else f"[{name}]"
        yield f"\n## `{heading}`\n"
        if section.__doc__:
            yield " ".join(section.__doc__.split()) + "\n"
        if section in shown:
            yield f"Its keys are as in `{shown[section]}`."
            continue
        shown[section] = heading
        yield from _table(section, f"{name}.", shown)


if __name__ == "__main__":
    lines = _table(Config, "", {DatasetConfig: "[data]`, from `train` to `score_key"})
    print("\n".join([_HEAD, *lines]).replace("\n\n\n", "\n\n"))
