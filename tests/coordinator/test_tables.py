"""CSV and TSV files, as spreadsheets, libraries and people write them."""

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import time

import pandas
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.data.formats import read_records

NAMES = ["prompt", "label", "note"]
PIECES = ['"', '"', ",", ";", "|", " ", "a", "Yes", "é", "\\", "'", "#"]


def tables(pieces):
    cell = st.lists(st.sampled_from(pieces), max_size=5).map("".join)
    return st.integers(1, 3).flatmap(
        lambda width: st.lists(
            st.lists(cell, min_size=width, max_size=width).filter(lambda row: "".join(row).strip()),
            min_size=1,
            max_size=4,
        )
    )


def named(rows):
    return [dict(zip(NAMES, row, strict=False)) for row in rows]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(name, content, fields=()):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        ((_, records),) = read_records(str(folder / name), "train", None, fields=fields)
        return [record for _, _, record in records]

    return read


@given(
    tables([*PIECES, "\t", "\n"]),
    st.sampled_from([("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["csv", "pandas", "pandas with an index"]),
)
def test_a_table_with_quoting_comes_back_as_written(read, rows, file, quoting, writer):
    (name, separator), names = file, NAMES[: len(rows[0])]
    text = io.StringIO()
    if writer == "csv":
        text.write(f"\ufeffsep={separator}\r\n")
        csv.writer(text, delimiter=separator, quoting=quoting).writerows([names, *rows])
    else:
        index = writer != "pandas" or separator == ";"
        frame = pandas.DataFrame(rows, columns=names)
        frame.to_csv(text, sep=separator, quoting=quoting, index=index)
    try:
        found = read(name, text.getvalue())
    except InputError as error:
        found = str(error)
    # Only a cell with both a tab and a line break can pass for several unquoted rows.
    is_doubtful = any("\t" in cell and "\n" in cell for row in rows for cell in row)
    assert found == named(rows) or (is_doubtful and "may be text" in found)


@given(tables(PIECES), st.sampled_from(["\n", "\r\n"]), st.integers(0, 4))
def test_a_tsv_without_quoting_keeps_every_quote(read, rows, end, at):
    # Quotes that are doubled are the sign of a file with quoting.
    rows = [[cell.replace('""', '"a"').replace('""', '"a"') for cell in row] for row in rows]
    rows.insert(at, ['"Yes" she said'] * len(rows[0]))
    text = end.join("\t".join(row) for row in [NAMES[: len(rows[0])], *rows])
    try:
        found = read("a.tsv", text)
    except InputError as error:
        found = str(error)
    # In one column, a quote that opens one line and one that closes another may be a single cell.
    is_doubtful = len(rows[0]) == 1 and any(row[0].endswith('"') for row in rows)
    assert found == named(rows) or (is_doubtful and "is read as quoted" in found)


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.tsv", "prompt\nHello, world\na;b|c,\n", [["Hello, world"], ["a;b|c,"]]),
        ("a.tsv", "prompt,label\na,1\n", [["a", "1"]]),
        ("a.tsv", 'prompt\tlabel\n"Hello"\t1\n', [['"Hello"', "1"]]),
        ("a.tsv", 'prompt\tlabel\n"Hello"\t"1"\n', [["Hello", "1"]]),
        ("a.tsv", 'prompt\tlabel\n"Hello, you"\t""\n', [["Hello, you", ""]]),
        ("a.tsv", 'prompt\n"Hello, you"\n5" long\n', [['"Hello, you"'], ['5" long']]),
        ("a.tsv", 'prompt\tlabel\n"Open\t1\nb\t2\n', [['"Open', "1"], ["b", "2"]]),
        ("a.tsv", 'prompt\tlabel\n"Open\tshut"\n', [['"Open', 'shut"']]),
        ("a.tsv", 'prompt\tlabel\n5" long\t1\n"a\nb"\t2\n', [['5" long', "1"], ["a\nb", "2"]]),
        ("a.csv", 'prompt\tlabel\n"Yes" she said\t1\n', [['"Yes" she said', "1"]]),
        ("a.csv", 'prompt,label\n"Yes" she said,"a, b"\n', [['"Yes" she said', "a, b"]]),
        ("a.csv", 'prompt, label\n"a, b", "No" or "yes"?\r\n', [["a, b", '"No" or "yes"?']]),
        ("a.csv", 'prompt,label\na, "No" she said\n', [["a", ' "No" she said']]),
        ("a.tsv", "\n", []),
        ("a.csv", "sep=;\nprompt\nHello, world\n", [["Hello, world"]]),
        ("a.csv", "prompt,label,\na,1,a remark\nb,2,,\n", [["a", "1"], ["b", "2"]]),
    ],
)
def test_a_typed_file_gives_what_was_meant(read, name, text, rows):
    assert read(name, text) == named(rows)


def test_a_name_in_a_tsv_may_hold_commas(read):
    assert read("a.tsv", "Ask, briefly\nHello, world\n") == [{"Ask, briefly": "Hello, world"}]
    assert read("a.tsv", "a,b,c\td\n1,2\t3\n") == [{"a,b,c": "1,2", "d": "3"}]


@pytest.mark.parametrize(
    ("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)]
)
def test_a_compressed_tsv_is_read_alike(read, suffix, codec):
    content = codec.compress('\nprompt\n"Yes" she said\n'.encode("utf-8-sig"))
    assert read(f"a.tsv.{suffix}", content) == [{"prompt": '"Yes" she said'}]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tsv", 'prompt\tlabel\n"Open\t1\nshut"\t2\n', "line 2: its quote may be text"),
        (
            "a.tsv",
            'prompt\n"Yes" she said\n"a ""b"""\n',
            "line 2: .* is read as quoted in this file",
        ),
        ("a.tsv", 'prompt\tlabel\na\t1\n"cut\nshort', "line 3: unexpected end of data"),
        ("a.csv", 'prompt,label\n"He said "hi" to me",1\n', "line 2: ',' expected"),
        ("a.csv", 'prompt,label\n"a" ,1\n', "line 2: ',' expected"),
        ("a.csv", "prompt\nHello, world\n", "line 2: 2 cells under a header of 1"),
        ("a.csv", "prompt\nDear Sir,\n", "line 2: 2 cells under a header of 1"),
        ("a.csv", "prompt,label\na,1\n\ufeffprompt,label\n", "line 3: the header is repeated"),
    ],
)
def test_a_doubtful_file_is_refused_with_the_cause(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)


@pytest.mark.parametrize("title", ["My data", "My data{0}{0}", "Tickets, May\n\n# by Ann", '"A" b'])
@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
@pytest.mark.parametrize("names", [["id", "Prompt", "response"], ["text"], ["Frage", "Antwort"]])
def test_a_title_above_the_header_is_named(read, title, name, mark, names):
    text = "\n".join([title.format(mark), mark.join(names), mark.join("a" for _ in names)])
    line = title.count("\n") + 2
    with pytest.raises(InputError, match=f"line 1: .* title above the header on line {line};"):
        read(name, text, ["frage"])


def test_a_cell_that_is_a_fields_name_makes_no_title(read):
    assert read("a.csv", "word\ntext\n", ["word"]) == [{"word": "text"}]
    assert read("a.csv", "a,b,kind\n1,2,text\n") == [{"a": "1", "b": "2", "kind": "text"}]


@pytest.mark.parametrize("piece", ['"a" ', '"a" b,', " ", '""', '"a"\t'])
def test_a_long_line_of_quotes_is_quick(read, piece):
    start = time.process_time()
    for name in ("a.csv", "a.tsv"):
        with contextlib.suppress(InputError):
            read(name, f'prompt\n"a"{piece * 50_000}"')
    assert time.process_time() - start < 2
