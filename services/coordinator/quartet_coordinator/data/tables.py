"""The rows of CSV and TSV files: each cell is text, under the name that the header gives it."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from quartet.errors import InputError
from quartet_coordinator.data.delimited import SEPARATORS, Record, Table
from quartet_coordinator.data.lines import decoded
from quartet_coordinator.types import Numbered

_USUAL_FIELDS = frozenset(
    {"prompt", "response", "completion", "messages", "conversations", "text", "label"}
    | {"chosen", "rejected", "instruction", "input", "output", "question", "answer", "problem"}
)
_MAX_TITLE_LINES = 10
_MAX_NAMES, _LONGEST_NAME = 1000, 64


def _without_title(
    header: Record, records: Iterator[Record], fields: Collection[str], path: Path
) -> Iterator[Record]:
    """Refuses a first line that names no known field if a line soon after it does."""
    known = _USUAL_FIELDS | {field.casefold() for field in fields}
    given = [cell.strip().casefold() for cell in header.cells if cell.strip()]
    if known.intersection(given):
        return records
    start = []
    for record in itertools.islice(records, _MAX_TITLE_LINES):
        start.append(record)
        # A title need not have the table's separator.
        cells = re.split(f"[{SEPARATORS}]", record.lines[0].casefold(), maxsplit=_MAX_NAMES)
        names = [name for cell in cells if (name := cell.strip(' "\r\n'))]
        count = len(known.intersection(names))
        is_likely = len(names) > len(given) or 2 * count >= len(names)
        if count and max(map(len, names)) <= _LONGEST_NAME and is_likely:
            raise InputError(
                f"{path}, line {header.number}: {header.lines[0].strip()[:40]!r} looks like a "
                f"title above the header on line {record.number}; the header must be the first "
                "line, so delete what is above it"
            )
    return itertools.chain(start, records)


def table_rows(
    file: IO[bytes], path: Path, fields: Collection[str], *, is_tsv: bool
) -> Iterator[Numbered]:
    table = Table(decoded(file, newline=""), path, is_tsv=is_tsv)
    records, separator = iter(table), table.dialect.separator
    header = next(records)
    names = [name.strip() for name in header.cells]
    records = _without_title(header, records, fields, path)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path}: two columns are named {twice[0]!r}")
    for record in records:
        cells = record.cells
        if not any(map(str.strip, cells)):
            continue
        extra = cells[len(names) :]
        # Under one name, the comma of `Dear Sir,` is more likely text than an empty cell.
        if any(map(str.strip, extra)) or (extra and len(names) == 1 and separator != "\t"):
            raise InputError(
                f"{path}, line {record.number}: {len(cells)} cells under a header of {len(names)}; "
                f"the header must be the first line, and text with {separator!r} in quotes"
            )
        if len(names) > 1 and [cell.lstrip("\ufeff").strip() for cell in cells] == names:
            raise InputError(
                f"{path}, line {record.number}: the header is repeated, as when files are joined; "
                "delete that line"
            )
        row = itertools.zip_longest(names, cells, fillvalue="")
        yield record.number, "line", {k: v.replace("\r\n", "\n") for k, v in row if k}
