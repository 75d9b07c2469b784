"""A small file that unpacks to a huge row is refused before it fills the memory."""

import gzip
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from quartet.errors import BadRow, InputError
from quartet_coordinator.data.readers import Reading
from quartet_coordinator.data.rows import Row, read_rows
from quartet_coordinator.data.store import Store
from quartet_coordinator.settings.data import DatasetConfig

MIB = 1 << 20


def read(path):
    return [row.record for row in read_rows(str(path), "train", DatasetConfig())]


@pytest.mark.parametrize(
    ("name", "start", "repeated"),
    [
        ("text.jsonl.gz", b'{"prompt": "', b"a" * 1024),
        ("text.json.gz", b'[{"prompt": "a"}, {"prompt": "', b"a" * 1024),
        ("list.json.gz", b'{"prompt": [', b'"' + b"a" * 1021 + b'",'),
        ("cells.csv.gz", b"prompt\n", b'"' + b"a" * 1020 + b'\n",'),
        ("cell.tsv.gz", b'prompt\n"', b"a" * 1023 + b"\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_endless_row_of_text_is_refused(tmp_path, name, start, repeated):
    # A gzip file may have many members, so 1 GiB costs one MiB's compression.
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(repeated * 1024) * 1024)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="a row must be under 16 Mi characters"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 128 * MIB
    finally:
        tracemalloc.stop()


def test_a_json_file_may_be_larger_than_a_row(tmp_path):
    row = b'{"prompt": "' + b"a" * MIB + b'"}'
    (tmp_path / "rows.json").write_bytes(b"[" + b",".join([row] * 18) + b"]")
    assert read(tmp_path / "rows.json") == [{"prompt": "a" * MIB}] * 18


def test_a_huge_row_of_a_columnar_file_is_refused(tmp_path):
    table = pyarrow.table({"prompt": ["short", "a" * 65 * MIB]})
    for rows, message in [(1, "from row 2: 1 rows unpack to 65 MiB"), (2, "row 2: a row must be")]:
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet", rows, compression="zstd")
        with pytest.raises(InputError, match=message):
            read(tmp_path / "a.parquet")
    for new in (pyarrow.ipc.new_stream, pyarrow.ipc.new_file):
        with new(tmp_path / "a.arrow", table.schema) as writer:
            writer.write_table(table)
        with pytest.raises(InputError, match="row 2: a row must be under 64 MiB"):
            read(tmp_path / "a.arrow")


@pytest.mark.parametrize("kind", ["views", "nested views", "dictionary"])
def test_rows_that_share_buffers_are_measured_each_alone(tmp_path, kind):
    """Polars writes text as views, and pandas writes a category as a dictionary."""
    texts = ["a" * 2 * MIB, "b" * 65 * MIB]
    if kind == "dictionary":
        column = pyarrow.array(texts).dictionary_encode()
    elif kind == "views":
        column = pyarrow.array(texts, pyarrow.string_view())
    else:
        turns = pyarrow.large_list(pyarrow.struct({"content": pyarrow.string_view()}))
        column = pyarrow.array([[{"content": text}] for text in texts], turns)
    table = pyarrow.table({"prompt": column})
    with pyarrow.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(InputError, match="row 2: a row must be under 64 MiB"):
        read(tmp_path / "a.arrow")


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_a_compressed_arrow_batch_is_measured_before_it_is_unpacked(tmp_path, compression, new):
    def write(texts):
        table, path = pyarrow.table({"prompt": texts}), tmp_path / "a.arrow"
        options = pyarrow.ipc.IpcWriteOptions(compression=compression)
        with new(path, table.schema, options=options) as writer:
            writer.write_table(table)
        return path

    assert read(write(["a" * MIB, "b"])) == [{"prompt": "a" * MIB}, {"prompt": "b"}]
    with pytest.raises(InputError, match="a batch unpacks to 260 MiB"):
        read(write(["a" * 260 * MIB]))


def test_only_a_few_large_rows_are_read_ahead():
    def refuse(row) -> Reading:
        raise BadRow("too long")

    rows = (Row(n, f"row {n}", {"prompt": "a" * 15 * MIB}, DatasetConfig()) for n in range(1000))
    with pytest.raises(InputError, match="row 0: too long"):
        Store().add(rows, refuse)
    assert next(rows).id < 10
