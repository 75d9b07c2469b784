"""Which files of a data folder belong to a split, such as `train`."""

import glob
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from quartet.errors import InputError

T = TypeVar("T")

_HELD_OUT_PARTS = ("validation", "valid", "val", "dev", "eval", "test", "heldout", "holdout")
_SPELLINGS = {"training": "train", "testing": "test", "evaluation": "eval", "development": "dev"}
# Two names that differ only in these are versions of one file, and not more data.
_VERSION_WORDS = re.compile(
    r"\(\d+\)|(?<![a-z])(v\d+|copy( \d+)?|old|new|bak|backup|orig(inal)?|raw|clean(ed)?|fixed|final"
    r"|filtered|dedup(ed)?|full|small|mini|tiny|subset)(?![a-z])"
)


def pick_part(parts: Mapping[str, T], split: str, name: str) -> T:
    for candidate in _HELD_OUT_PARTS if split == "auto" else [split]:
        if candidate in parts:
            return parts[candidate]
    setting = "eval_split" if split == "auto" else "split or data.eval_split"
    raise InputError(f"{name} has the parts {', '.join(parts)}; choose one with data.{setting}")


def visible_files(folder: Path) -> list[Path]:
    files: dict[Path, Path] = {}
    # Path.rglob would pass over linked folders, and list hidden files.
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    for path in (folder / name for name in sorted(names, key=len)):
        if path.is_file():
            files.setdefault(path.parent.resolve() / path.name, path)
    return sorted(files.values())


def _words(name: str) -> list[str]:
    """Splits a name into words: `myTrainingSet_2` gives `my`, `train`, `set` and `2`."""
    words = re.findall(r"[^\W\d_]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [re.sub("(?<=.)(dataset|set|data)$", "", word) for word in words]
    return [_SPELLINGS.get(word, word) for word in words]


def _parts_named(name: str, split: str) -> set[str]:
    words = f" {' '.join(_words(name))} "
    candidates = {"train", *_HELD_OUT_PARTS} | ({split} - {"auto"})
    return {part for part in candidates if f" {' '.join(_words(part))} " in words}


def is_named_after_a_part(name: str) -> bool:
    return bool(_parts_named(name, "train"))


def files_of_part(names: Mapping[Path, str], split: str, folder: Path) -> list[Path]:
    """Returns the files that are named after the split, or all if none is named after any.

    `names` gives each file's path within the folder, without the suffixes of its format.
    """
    parts: dict[str, list[Path]] = {}
    for path, name in names.items():
        for part in sorted(_parts_named(name, split)):
            parts.setdefault(part, []).append(path)
    taken = pick_part(parts, split, str(folder)) if parts else list(names)
    # A split such as `train_eval` says which is meant.
    if not _mixes_parts(_parts_named(split, split)):
        for path in taken:
            if _mixes_parts(_parts_named(names[path], split)):
                raise ambiguous(folder, [path], "is named after both training and held-out data")
    if not parts:
        _check_no_parts_within_words(names, folder)
    _check_no_versions({path: names[path] for path in taken}, folder)
    return taken


def _mixes_parts(parts: Collection[str]) -> bool:
    return "train" in parts and any(part in parts for part in _HELD_OUT_PARTS)


def _check_no_parts_within_words(names: Mapping[Path, str], folder: Path) -> None:
    """Refuses `mytrain` beside `mytest`, but not `constraints` beside `contests`."""
    by_name = {name.lower(): path for path, name in names.items()}
    for (name, path), part in itertools.product(by_name.items(), _HELD_OUT_PARTS):
        if "train" in name and (other := by_name.get(name.replace("train", part))):
            raise ambiguous(folder, [path, other], "look like training and held-out data")


def _check_no_versions(names: Mapping[Path, str], folder: Path) -> None:
    seen: dict[tuple[str, ...], Path] = {}
    for path, name in names.items():
        plain = _VERSION_WORDS.sub(" ", name.lower())
        if (first := seen.setdefault(tuple(re.findall(r"[^\W_]+|[+#]", plain)), path)) != path:
            raise ambiguous(folder, [first, path], "look like versions of the same data")


def ambiguous(folder: Path, files: Sequence[Path], problem: str) -> InputError:
    names = " and ".join(str(path.relative_to(folder)) for path in files)
    return InputError(
        f"{folder}: {names} {problem}. Name one file, list several as [[data.blend]], or keep "
        "only the files that you mean in the folder."
    )
