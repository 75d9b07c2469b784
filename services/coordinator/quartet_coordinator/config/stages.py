"""A config with `[stages.NAME]` tables: runs in turn, each able to use the models before it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quartet.errors import InputError
from quartet_coordinator.config import load
from quartet_coordinator.settings.schema import Config

_MARK = "stage:"


@dataclass(frozen=True)
class Stage:
    name: str  # empty in a config without stages
    config: Config
    # For checks before anything has run, each model not yet trained is replaced by its base model.
    preview: Config
    uses: frozenset[str] = frozenset()


def _stage(
    name: str, raw: dict[str, Any], home: Path, before: Mapping[str, Stage], origin: str
) -> Stage:
    uses = set()

    def config(*, preview: bool) -> Config:
        def resolved(text: str, key: str) -> str:
            if key not in load.MODEL_KEYS or not text.startswith(_MARK):
                return text
            if (earlier := before.get(text.removeprefix(_MARK))) is None:
                raise InputError(f"{origin}: {key} is {text}, but no such stage comes before it")
            uses.add(earlier.name)
            model = Path(earlier.config.run.dir, "model")
            return earlier.preview.model.name if preview and not model.exists() else str(model)

        settings = load.map_texts(raw, "", resolved)
        if preview and isinstance(data := settings.get("data"), dict):
            start = before.get(str(raw["model"]["name"]).partition(_MARK)[2])
            if start and not Path(start.config.run.dir, "model").exists():
                if start.preview.data.chat_template:
                    data.setdefault("chat_template", start.preview.data.chat_template)
                if isinstance(tokens := settings["model"].get("special_tokens", []), list):
                    added = start.preview.model.special_tokens
                    further = [token for token in tokens if token not in added]
                    settings["model"]["special_tokens"] = [*added, *further]
        return load.make_config(settings, home / name, origin)

    return Stage(name, config(preview=False), config(preview=True), frozenset(uses))


def load_stages(path: Path, overrides: Sequence[str]) -> list[Stage]:
    return stages_of(load.read_settings(path, overrides), Path("runs", path.stem), path)


def stages_of(raw: dict[str, Any], home: Path, path: Path | str) -> list[Stage]:
    """`home` is the default run.dir, and `path` names the config in messages."""
    tables = raw.pop("stages", None)
    if tables is None:
        config = load.make_config(raw, home, str(path))
        return [Stage("", config, config)]
    values = tables.values() if isinstance(tables, dict) else ()
    if not (values and all(isinstance(table, dict) for table in values)):
        raise InputError(f"{path} should give its stages as [stages.NAME] tables")
    store = None
    if isinstance(raw.get("run"), dict):
        home, store = Path(str(raw["run"].pop("dir", home))), raw["run"].get("store")
    stages: dict[str, Stage] = {}
    for name, table in tables.items():
        if not re.fullmatch(r"[\w-]+", name):
            raise InputError(f"{path}: a stage's name is its folder's, so it cannot be {name!r}")
        if isinstance(store, str):
            raw["run"]["store"] = f"{store}/{name}"
        stages[name] = _stage(name, load.merged(raw, table), home, stages, f"{path}, stage {name}")
    if len({stage.config.model.trust_remote_code for stage in stages.values()}) > 1:
        raise InputError(
            f"{path}: model.trust_remote_code holds for all stages; set it outside [stages]"
        )
    return list(stages.values())


def select_stages(stages: Sequence[Stage], name: str | None) -> Sequence[Stage]:
    """Returns the named stage and those that it builds on, or without a name all stages."""
    if name is None:
        return stages
    if name not in (names := [stage.name for stage in stages if stage.name]):
        raise InputError(f"there is no stage {name!r}; the config has {', '.join(names) or 'none'}")
    wanted = {name}
    for stage in reversed(stages):
        if stage.name in wanted:
            wanted |= stage.uses
    return [stage for stage in stages if stage.name in wanted]
