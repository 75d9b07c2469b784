"""The records of a file, a folder or a hub data set, one at a time and with their types intact."""

import contextlib
import csv
import io
import itertools
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from quartet.errors import InputError, summary

T = TypeVar("T")
# Its line or row, from 1, what that is called, and the record.
Numbered = tuple[int, str, dict[str, Any]]

MOST_ROW_CHARACTERS = 16 << 20
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
_HELD_OUT_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
_BATCH_ROWS = 256


def _lines(file: IO[bytes], path: Path, newline: str | None = None) -> Iterator[str]:
    text = io.TextIOWrapper(file, "utf-8-sig", newline=newline)
    for number, line in enumerate(iter(partial(text.readline, MOST_ROW_CHARACTERS), ""), 1):
        if len(line) == MOST_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: a row must be under 16 Mi characters")
        yield line


def _object(value: Any, where: str, unit: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(
            f"{where}: each {unit} must be one JSON object, not a {type(value).__name__}"
        )
    return value


def _json_lines(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    for number, line in enumerate(_lines(file, path), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            record = json.loads(line)
            if "\\ud" in line.lower():
                json.dumps(record, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            raise InputError(
                f"{where}: not valid JSON ({error.msg}, column {error.colno}); "
                "each line must be one whole object"
            ) from None
        except UnicodeEncodeError:
            raise InputError(f"{where}: a string holds half of a surrogate pair") from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{where}: too deeply nested, or a number with too many digits"
            ) from None
        yield number, "line", _object(record, where, "line")


def _json(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    """A list of objects, or objects one after another."""
    import ijson

    text = io.TextIOWrapper(file, "utf-8-sig")
    start = text.read(1 << 16)
    chunks = (
        chunk.encode() for chunk in itertools.chain([start], iter(partial(text.read, 1 << 16), ""))
    )
    prefix, number = "item" if start.lstrip().startswith("[") else "", 0
    # Only this backend reads integers of any size.
    parser = ijson.get_backend("python")
    try:
        values = parser.items(ijson.from_iter(chunks), prefix, use_float=True, multiple_values=True)
        for number, value in enumerate(values if start.strip() else (), 1):
            json.dumps(value, ensure_ascii=False).encode()
            yield number, "row", _object(value, f"{path}, row {number}", "row")
    except UnicodeEncodeError:
        raise InputError(f"{path}, row {number}: a string holds half of a surrogate pair") from None
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise InputError(f"{path}, row {number + 1}: not valid JSON ({error!s:.100})") from None


def _table(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    """Every cell stays text. The header shows which separator is in use."""
    csv.field_size_limit(MOST_ROW_CHARACTERS)
    lines, skipped = _lines(file, path, newline=""), 0
    while (first := next(lines, "")) and re.fullmatch(r'(sep=.)?[\s,;"]*', first):
        skipped += 1
    separator = max(",;\t|", key=lambda mark: len(next(csv.reader([first], delimiter=mark), [])))
    spaced = first.count(f"{separator} ") == first.count(separator) > 0
    reader = csv.reader(
        itertools.chain([first], lines), delimiter=separator, strict=True, skipinitialspace=spaced
    )
    number = skipped + 1
    try:
        names = [name.strip() for name in next(reader, [])]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise InputError(f"{path}: two columns are named {twice[0]!r}")
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(names) :])):
                raise InputError(
                    f"{path}, line {number}: {len(cells)} cells under a header of {len(names)}; "
                    f"the header must be the first line, and text with {separator!r} in quotes"
                )
            if any(map(str.strip, cells)):
                row = itertools.zip_longest(names, cells, fillvalue="")
                yield number, "line", {k: v.replace("\r\n", "\n") for k, v in row if k}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {number}: {error}; end a quoted cell with a quote, and write one as ""'
        ) from None


def _numbered(records: Iterable[dict[str, Any]]) -> Iterator[Numbered]:
    return ((number, "row", record) for number, record in enumerate(records, 1))


def _parquet(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    from pyarrow.parquet import ParquetFile

    batches = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(_BATCH_ROWS)
    return _numbered(record for batch in batches for record in batch.to_pylist())


def _arrow(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    from pyarrow.ipc import open_stream

    return _numbered(record for batch in open_stream(file) for record in batch.to_pylist())


_READERS: dict[str, Callable[[IO[bytes], Path], Iterator[Numbered]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".arrow": _arrow,
}


def _format_of(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def is_hub_id(text: str) -> bool:
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and _format_of(Path(text)) not in _READERS
    )


def _file(path: Path) -> Iterator[Numbered]:
    try:
        with contextlib.ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if _format_of(path) not in _READERS:
                raise InputError(
                    f"{path} should be named {', '.join(_READERS)}, and may be compressed"
                )
            if path.suffix.lower() == ".zip":
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [
                    n for n in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX|$)", n)
                ]
                if len(members) != 1:
                    raise InputError(
                        f"{path} holds {len(members)} files; unpack it, and name the folder"
                    )
                file = stack.enter_context(archive.open(members[0]))
            elif compression := _COMPRESSIONS.get(path.suffix.lower()):
                from fsspec.compression import compr

                file = stack.enter_context(compr[compression](file, mode="rb"))
            yield from _READERS[_format_of(path)](file, path)
    except InputError:
        raise
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it in that encoding") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or summary(error)
        raise InputError(f"cannot read {path}: {cause}") from error


def _pick(parts: dict[str, T], split: str, name: str) -> T:
    for candidate in _HELD_OUT_SPLITS if split == "auto" else [split]:
        if candidate in parts:
            return parts[candidate]
    setting = "eval_split" if split == "auto" else "split or data.eval_split"
    raise InputError(f"{name} has the parts {', '.join(parts)}; choose one with data.{setting}")


def _files_in(folder: Path, split: str) -> list[Path]:
    """If names of files or folders within it say which part they are, only those of one part."""
    parts: dict[str, list[Path]] = {}
    shown = (p for p in folder.rglob("*") if "/." not in f"/{p.relative_to(folder)}")
    files = sorted(path for path in shown if _format_of(path) in _READERS and path.is_file())
    for path in files:
        words = re.split(r"[\W_]+", str(path.relative_to(folder)).lower())
        for name in {"train", split, *_HELD_OUT_SPLITS}.intersection(words):
            parts.setdefault(name, []).append(path)
    return _pick(parts, split, str(folder)) if parts else files


def _data_set(
    name: str, split: str, subset: str | None, subfolder: str | None, *, saved: bool
) -> Iterator[Numbered]:
    import datasets

    datasets.disable_progress_bars()
    try:
        load = partial(datasets.load_dataset, name=subset, data_dir=subfolder)
        found = datasets.load_from_disk(name) if saved else load(name)
    except Exception as error:
        raise InputError(
            f"cannot load {name}, as a file, a folder or a hub data set ({summary(error)})"
        ) from error
    rows = _pick(found, split, name) if isinstance(found, dict) else found
    # As in Parquet, so that an image is its file and not its pixels.
    batches = rows.with_format("arrow").iter(_BATCH_ROWS)
    return _numbered(record for batch in batches for record in batch.to_pylist())


def read_records(
    name: str, split: str, subset: str | None, subfolder: str | None = None
) -> Iterator[tuple[str, Iterator[Numbered]]]:
    """For each file, its name and its records."""
    path = Path(name)
    saved = any((path / mark).is_file() for mark in ("state.json", "dataset_dict.json"))
    if saved or ((subset or subfolder) and path.is_dir()) or not path.is_absolute():
        yield name, _data_set(name, split, subset, subfolder, saved=saved)
        return
    for file in _files_in(path, split) if path.is_dir() else [path]:
        yield str(file), _file(file)
