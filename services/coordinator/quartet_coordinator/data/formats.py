"""The records of a file, a folder or a hub data set, one at a time and with their types intact."""

import contextlib
import json
import re
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from quartet.caller.references import is_in_caller
from quartet.errors import InputError, summary
from quartet_coordinator.console import abridged
from quartet_coordinator.data.columnar import arrow_rows, columnar_rows, parquet_rows
from quartet_coordinator.data.folders import (
    ambiguous,
    files_of_part,
    is_named_after_a_part,
    pick_part,
    visible_files,
)
from quartet_coordinator.data.from_caller import caller_rows
from quartet_coordinator.data.json_values import ValueTooLong, json_values, parse_json
from quartet_coordinator.data.lines import MAX_ROW_CHARACTERS, TOO_LONG, bounded_lines, decoded
from quartet_coordinator.data.tables import table_rows
from quartet_coordinator.types import Numbered

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
_SHOWN_FILES = 8
_NOT_DATA_IN_ZIP = re.compile(r"(^|/)(\.|__MACOSX|$)")


def _object(value: Any, where: str, unit: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        kind = type(value).__name__
        raise InputError(f"{where}: each {unit} must be one JSON object, not a {kind}")
    return value


def _json_lines(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    for number, line in enumerate(bounded_lines(decoded(file), path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = parse_json(line)
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where}: not valid JSON ({error.msg}, column {error.colno}); "
                "each line must be one whole object"
            ) from None
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        yield number, "line", _object(record, where, "line")


def _json(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    number = 1
    try:
        for value in json_values(decoded(file), MAX_ROW_CHARACTERS):
            json.dumps(value, ensure_ascii=False).encode()
            yield number, "row", _object(value, f"{path}, row {number}", "row")
            number += 1
    except ValueTooLong:
        raise InputError(f"{path}, row {number}: {TOO_LONG}") from None
    except UnicodeEncodeError:
        raise InputError(f"{path}, row {number}: a string holds half of a surrogate pair") from None
    except RecursionError:
        raise InputError(f"{path}, row {number}: too deeply nested") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, row {number}: not valid JSON ({error.msg})") from None


_READERS: dict[str, Callable[[IO[bytes], Path], Iterator[Numbered]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": parquet_rows,
    ".arrow": arrow_rows,
    ".feather": arrow_rows,
}
_FORMATS = (*_READERS, ".csv", ".tsv")


def _format_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def is_hub_id(text: str) -> bool:
    has_form = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)
    return bool(has_form) and _format_of(Path(text)) not in _FORMATS


def _file(path: Path, fields: Collection[str] = ()) -> Iterator[Numbered]:
    try:
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if _format_of(path) not in _FORMATS:
                raise InputError(
                    f"{path} should be named {', '.join(_FORMATS)}, and may be compressed"
                )
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [n for n in archive.namelist() if not _NOT_DATA_IN_ZIP.search(n)]
                if len(members) != 1:
                    raise InputError(
                        f"{path} holds {len(members)} files; unpack it, and name the folder"
                    )
                file = stack.enter_context(archive.open(members[0]))
            elif compression := _COMPRESSIONS.get(path.suffix.lower()):
                from fsspec.compression import compr

                file = stack.enter_context(compr[compression](file, mode="rb"))
            if read := _READERS.get(_format_of(path)):
                yield from read(file, path)
            else:
                yield from table_rows(file, path, fields, is_tsv=_format_of(path) == ".tsv")
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or summary(error)
        raise InputError(f"cannot read {path}: {cause}") from error


def _name_in(folder: Path, path: Path) -> str:
    name = path.relative_to(folder)
    name = name.with_suffix("") if name.suffix.lower() in _COMPRESSIONS else name
    return str(name.with_suffix(""))


def _first_fields(path: Path) -> set[str]:
    with contextlib.suppress(InputError):
        for _, _, record in _file(path):
            return {field.strip().casefold() for field in record}
    return set()


def _files_in(folder: Path, split: str) -> list[Path]:
    names = {p: _name_in(folder, p) for p in visible_files(folder) if _format_of(p) in _FORMATS}
    taken = files_of_part(names, split, folder)
    # A file named after no split may be notes or statistics, or with the same fields more data.
    unnamed = [path for path, name in names.items() if not is_named_after_a_part(name)]
    if split == "train" and 0 < len(unnamed) < len(names) and (fields := _first_fields(taken[0])):
        for path in unnamed:
            if 2 * len(fields & _first_fields(path)) > len(fields):
                problem = "hold rows of one kind, but only the first is named as training data"
                raise ambiguous(folder, [taken[0], path], problem)
    return taken


def _is_saved_data_set(path: Path) -> bool:
    if (path / "state.json").is_file():
        return (path / "dataset_info.json").is_file()
    return (path / "dataset_dict.json").is_file()


def _is_read_by_datasets(name: str, subset: str | None, subfolder: str | None) -> bool:
    path = Path(name)
    in_parts = bool(subset or subfolder) and path.is_dir()
    return _is_saved_data_set(path) or in_parts or not path.is_absolute()


def local_files(name: str) -> list[Path]:
    """Returns the data file, or a folder's data files. A hub data set has none."""
    if not (path := Path(name)).is_absolute():
        return []
    files = visible_files(path) if path.is_dir() else [path]
    return [file for file in files if _format_of(file) in _FORMATS]


def describe_folder(name: str, split: str, subset: str | None, subfolder: str | None) -> str:
    """Says which files of a folder are read and which are not. Other data gives an empty string."""
    folder = Path(name)
    if not folder.is_dir() or _is_read_by_datasets(name, subset, subfolder):
        return ""

    def listed(files: Iterable[Path]) -> str:
        return abridged([str(file.relative_to(folder)) for file in sorted(files)], _SHOWN_FILES)

    taken = _files_in(folder, split)
    others = listed(set(visible_files(folder)) - set(taken))
    return f"{listed(taken)} in {folder}" + (f" (not {others})" if others else "")


def _data_set(
    name: str, split: str, subset: str | None, subfolder: str | None, *, saved: bool
) -> Iterator[Numbered]:
    import datasets

    datasets.disable_progress_bars()
    try:
        load = partial(datasets.load_dataset, name=subset, data_dir=subfolder)
        loaded = datasets.load_from_disk(name) if saved else load(name)
    except Exception as error:
        raise InputError(
            f"cannot load {name}, as a file, a folder or a hub data set ({summary(error)})"
        ) from error
    rows = pick_part(loaded, split, name) if isinstance(loaded, dict) else loaded
    # Arrow rows give an image as its file's bytes, as Parquet does, instead of as pixels.
    return columnar_rows(rows.with_format("arrow").iter(256), name)


def read_records(
    name: str,
    split: str,
    subset: str | None,
    subfolder: str | None = None,
    fields: Collection[str] = (),
) -> Iterator[tuple[str, Iterator[Numbered]]]:
    """Yields each file's name and records.

    `fields` are names that the caller will look for. They tell a table's header from a title.
    """
    path = Path(name)
    if is_in_caller(name):
        yield name, caller_rows(name)
        return
    if _is_read_by_datasets(name, subset, subfolder):
        yield name, _data_set(name, split, subset, subfolder, saved=_is_saved_data_set(path))
        return
    for file in _files_in(path, split) if path.is_dir() else [path]:
        yield str(file), _file(file, fields)
