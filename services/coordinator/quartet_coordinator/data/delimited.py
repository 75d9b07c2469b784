"""Splitting CSV and TSV text into cells: which separator it uses, and what its quotes mean."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from quartet.errors import InputError
from quartet_coordinator.data.lines import MAX_ROW_CHARACTERS, TOO_LONG, bounded_lines

SEPARATORS = ",;\t|"

_QUOTED = r'"(?:[^"]++|"")*+"'
_QUOTED_IN_TSV = re.compile(rf"(?<![^\t]){_QUOTED}")


@dataclass(frozen=True)
class Dialect:
    separator: str
    spaced: bool  # a space follows each separator
    quoting: bool = True  # otherwise every quote is text


@dataclass(frozen=True, slots=True)
class Record:
    number: int  # of its first line
    lines: list[str]
    cells: list[str]
    error: str = ""  # why its quotes cannot be read; it has no cells then


def _dialect_of(header: str, declared: str | None, *, is_tsv: bool) -> Dialect:
    def width(delimiter: str) -> int:
        return len(next(csv.reader([header], delimiter=delimiter), []))

    def is_spaced(delimiter: str) -> bool:
        return header.count(f"{delimiter} ") == header.count(delimiter) > 0

    separator = max(SEPARATORS, key=width)
    # A .tsv file may be a CSV under the wrong name, but `Question, in English` is one column.
    if is_tsv and ("\t" in header or width(separator) < 2 or is_spaced(separator)):
        separator = "\t"
    separator = declared or separator
    return Dialect(separator, is_spaced(separator))


def _quote_quotations(line: str, dialect: Dialect) -> str:
    """Quotes each cell like `"Yes" she said`, which csv would take for a broken quoted cell."""
    sep, space = re.escape(dialect.separator), " *+" if dialect.spaced else ""
    quotation = rf'"[^"{sep}]*[^"\s{sep}]"(?!")[^{sep}]*[^"\s{sep}][^\S\r\n{sep}]*'

    def quoted(cell: re.Match[str]) -> str:
        if not cell["text"] or cell["text"].count('"') % 2:
            return cell[0]
        return '{}"{}"'.format(cell["space"], cell["text"].replace('"', '""'))

    text = rf"(?P<text>{quotation})(?={sep}|[\r\n]|$)"
    return re.sub(rf'(?<![^{sep}])(?P<space>{space})(?:{text}|{_QUOTED}|".*)', quoted, line)


class Table:
    """Yields a file's records from its header on. It can be iterated only once."""

    def __init__(self, text: IO[str], path: Path, *, is_tsv: bool) -> None:
        csv.field_size_limit(MAX_ROW_CHARACTERS)
        self._path = path
        self._skipped, declared = 0, None
        lines = bounded_lines(text, path)
        while (header := next(lines, "")) and (
            blank := re.fullmatch(r'"?(?:sep=(.))?[\s,;|"]*', header)
        ):
            self._skipped, declared = self._skipped + 1, blank[1] or declared
        self.dialect = _dialect_of(header, declared, is_tsv=is_tsv)
        self._lines: Iterator[str] = itertools.chain([header], lines)
        if header and self.dialect.separator == "\t":
            self.dialect = replace(self.dialect, quoting=self._is_quoted_tsv())
            text.seek(0)
            self._lines = itertools.islice(bounded_lines(text, path), self._skipped, None)

    def _records(self) -> Iterator[Record]:
        """Yields all records, and resumes at the next line after one with unreadable quotes."""
        dialect, number, taken = self.dialect, self._skipped + 1, list[str]()

        def bounded() -> Iterator[str]:
            """Limits a row's size, since quoted cells let it span any number of lines."""
            size = 0
            for line in self._lines:
                size = len(line) + (size if taken else 0)
                if size >= MAX_ROW_CHARACTERS:
                    raise InputError(f"{self._path}, line {number}: {TOO_LONG}; is a quote open?")
                taken.append(line)
                may_quote = dialect.separator != "\t" and len(taken) == 1 and '"' in line
                yield _quote_quotations(line, dialect) if may_quote else line

        reader = csv.reader(
            bounded(),
            delimiter=dialect.separator,
            strict=True,
            skipinitialspace=dialect.spaced,
            quoting=csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE,
        )
        while True:
            try:
                if (cells := next(reader, None)) is None:
                    return
                yield Record(number, taken, cells)
            except csv.Error as error:
                yield Record(number, taken, [], str(error))
            number, taken = number + len(taken), []

    def _is_quoted_tsv(self) -> bool:
        """Scans the file to tell whether its quotes delimit cells, as from Excel and pandas, or are
        text, as from Google Sheets, `paste` and people.
        """
        records = self._records()
        header = next(records)
        if self.dialect.spaced or (header.cells and _QUOTED_IN_TSV.search(header.lines[0])):
            return True
        width, has_text_quotes, doubtful = len(header.cells), bool(header.error), 0
        for record in records:
            if '"' not in (raw := "".join(record.lines)):
                continue
            each_line_fits = all(
                line.count("\t") == width - 1 for line in record.lines if line.strip("\r\n")
            )
            insides = [cell[1:-1] for cell in _QUOTED_IN_TSV.findall(raw)]
            if record.error:
                if len(record.lines) > 1 and not each_line_fits:
                    return True
                has_text_quotes = True
            elif any('"' in inside for inside in insides):
                return True
            elif each_line_fits and any("\t" in inside for inside in insides):
                # One cell's opening quote may have met another's closing quote.
                if len(record.cells) == width:
                    doubtful = doubtful or record.number
                else:
                    has_text_quotes = True
            elif any(re.search("[\t\r\n]", inside) for inside in insides):
                return True
            elif not len(insides) == len(record.cells) > 1:
                # Excel also quotes a cell for its commas, and polars an empty one.
                needless = any(re.fullmatch("[^,;]+", inside) for inside in insides)
                has_text_quotes |= needless or raw.count('"') > 2 * len(insides)
        if doubtful and not has_text_quotes:
            raise InputError(
                f"{self._path}, line {doubtful}: its quote may be text, or may open a cell of "
                "several lines; save the file as .csv or .jsonl, which leave no doubt"
            )
        return not has_text_quotes

    def __iter__(self) -> Iterator[Record]:
        for record in self._records():
            if record.error:
                cause = record.error.replace("\t", "\\t")
                raise InputError(
                    f"{self._path}, line {record.number}: {cause}; a cell that starts with a quote "
                    'is read as quoted in this file, so end it with one, and write any in it as ""'
                )
            yield record
