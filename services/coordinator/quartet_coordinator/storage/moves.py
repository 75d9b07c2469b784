"""Following a run's inputs when they have moved, as they have on another machine.

A run's records name its code, templates and models by absolute paths, each with a hash of the
content. A path may change if its last part stays. The content is then checked at the new path.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from quartet_coordinator.config.load import is_path_key, map_texts
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.code import CodeDigests

T = TypeVar("T")


def _paths(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields the two values of each setting that is a path."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old.keys() & new.keys():
            yield from _paths(old[name], new[name], f"{key}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list):
        for pair in zip(old, new, strict=False):
            yield from _paths(*pair, key)
    elif isinstance(old, str) and isinstance(new, str) and is_path_key(key):
        yield old, new


def _may_be_moved(before: Path, now: Path) -> bool:
    return before.is_absolute() and now.is_absolute() and before.name == now.name


@dataclass(frozen=True)
class Moves:
    # This maps each path that the run has used to today's, with the oldest first.
    paths: Mapping[str, str] = field(default_factory=dict)

    def then(self, old: Config, new: Config) -> Self:
        """Adds the moves from one config to the other."""
        pairs = sorted(_paths(old.model_dump(), new.model_dump()))
        moved = {before: now for before, now in pairs if _may_be_moved(Path(before), Path(now))}
        paths = {first: moved.get(now, now) for first, now in self.paths.items()} | moved
        in_use = {path for path, _ in _paths(new.model_dump(), new.model_dump())}
        return type(self)({before: now for before, now in paths.items() if before not in in_use})

    def of_settings(self, settings: Any) -> Any:
        return map_texts(settings, "", lambda text, _: self.paths.get(text, text))

    def of_keys(self, by_path: Mapping[str, T]) -> dict[str, T]:
        return {self.paths.get(path, path): value for path, value in by_path.items()}

    def of_code(self, code: CodeDigests) -> CodeDigests:
        """The files that a function imports are taken to have moved with it, if they are there."""

        def follow(file: str, name: str) -> str:
            if name not in self.paths:
                return file
            relative = os.path.relpath(file, Path(name).parent)
            moved = os.path.normpath(Path(self.paths[name]).parent / relative)
            return moved if Path(moved).exists() else file

        return self.of_keys(
            {name: {follow(f, name): code[name][f] for f in code[name]} for name in code}
        )

    def undone(self, settings: Any) -> Any:
        """Returns the settings with the paths that the run began with."""
        first = {now: before for before, now in reversed(list(self.paths.items()))}
        return Moves(first).of_settings(settings)
