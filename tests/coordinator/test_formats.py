"""The same rows, however they were saved."""

import bz2
import contextlib
import csv
import gzip
import io
import json
import lzma
import zipfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.data.json_values import json_values
from quartet_coordinator.data.rows import read_rows
from quartet_coordinator.settings.data import DatasetConfig

ROWS = [
    {"prompt": 'Is "007", or 7; right?\n\tSay so.', "label": "007"},
    {"prompt": "N/A", "label": "N/A"},
    {"prompt": "é 漢 🙂", "label": "1e3"},
]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


def read(path, split="train", **settings):
    return [
        {"prompt": row.prompt(), "label": json.loads(row.label_json)}
        for row in read_rows(str(path), split, DatasetConfig(**settings))
    ]


def table(rows, separator=",", header=("prompt", "label")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def zipped(data, names=("rows.jsonl", "__MACOSX/._rows.jsonl")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("b.json", lines(ROWS).encode()),
        ("c.CSV", table(ROWS).encode()),
        (
            "d.csv",
            ("sep=;\r\n" + table(ROWS, ";", (" Prompt", "LABEL ")) + ";\r\n\r\n").encode(
                "utf-8-sig"
            ),
        ),
        ("spaced.csv", table(ROWS).replace(",l", ", l").replace(",0", ", 0").encode()),
        ("e.tsv", table(ROWS, "\t").replace("?\n", "?\r\n").encode()),
        ("f.jsonl.gz", gzip.compress(lines(ROWS).encode())),
        ("g.csv.bz2", bz2.compress(table(ROWS).encode())),
        ("h.json.xz", lzma.compress(json.dumps(ROWS).encode())),
        ("i.jsonl.zst", zstd.compress(lines(ROWS).encode())),
        ("k.tsv.zip", zipped(table(ROWS, "\t"), ["rows.tsv"])),
        ("j.jsonl.zip", zipped(lines(ROWS))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_gives_its_rows_and_text_stays_text(folder, name, content):
    (folder / name).write_bytes(content)
    assert read(folder / name) == ROWS


def test_parquet_saved_data_sets_and_folders_with_parts(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    parts = {
        "train": datasets.Dataset.from_list(ROWS),
        "test": datasets.Dataset.from_list(ROWS[:1]),
    }
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    (tmp_path / "files/data/.saved").mkdir(parents=True)
    (tmp_path / "files/data/.saved/train.jsonl").write_text(lines(ROWS))
    for name, rows in [("train-0", ROWS[:2]), ("train-1", ROWS[2:]), ("test", ROWS[:1])]:
        (tmp_path / f"files/data/{name}.jsonl").write_text(lines(rows))
    for name in ("rows.parquet", "saved", "saved/train", "files"):
        assert read(tmp_path / name) == ROWS
    for name in ("saved", "files"):
        assert read(tmp_path / name, "auto") == ROWS[:1]
        with pytest.raises(InputError, match="has the parts"):
            read(tmp_path / name, "other")
    assert [row.id for row in read_rows(str(tmp_path / "files"), "train", DatasetConfig())] == [
        1,
        2,
        3,
    ]


def test_a_hub_id_is_read_through_the_librarys_cache(tmp_path, monkeypatch):
    """The hub is out of reach in tests, so the cache is filled from a folder of its files."""
    source, cache = tmp_path / "pairs", tmp_path / "cache"
    source.mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), source / "train.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    datasets.load_dataset(str(source))
    (cache / "pairs").rename(cache / "org___pairs")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read("org/pairs") == ROWS
    with pytest.raises(InputError, match="as a file, a folder or a hub data set"):
        read("org/absent")


@given(
    st.lists(st.tuples(st.text().filter(str.strip), JSON), min_size=1, max_size=4), st.booleans()
)
def test_json_labels_of_any_type_come_back_as_written(folder, pairs, windows):
    rows = [{"prompt": prompt, "label": label} for prompt, label in pairs]
    texts = [json.dumps(row, ensure_ascii=False) for row in rows]
    for name, text in [
        ("p.jsonl", "\n\n".join(texts) + "\n \n"),
        ("p.json", f"[{','.join(texts)}]\n"),
    ]:
        (folder / name).write_text(
            text, "utf-8-sig" if windows else "utf-8", newline="\r\n" if windows else "\n"
        )
        assert json.dumps(read(folder / name)) == json.dumps(rows)


@given(
    st.lists(st.tuples(TEXT.filter(str.strip), TEXT), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_any_cells_come_back_as_written(folder, pairs, separator):
    rows = [{"prompt": prompt, "label": label} for prompt, label in pairs]
    (folder / "p.csv").write_text(table(rows, separator), newline="")
    assert read(folder / "p.csv") == rows


class Trickle(io.StringIO):
    def read(self, size):
        return super().read(1)


@given(st.lists(st.dictionaries(st.text(), JSON, max_size=2), max_size=3), st.booleans())
def test_a_json_list_is_read_alike_wherever_its_chunks_end(rows, ascii_only):
    text = json.dumps(rows, ensure_ascii=ascii_only, indent=1)
    assert list(json_values(Trickle(text), 1 << 20)) == json.loads(text)


@given(
    st.binary(max_size=40),
    st.sampled_from(["jsonl", "json", "csv", "tsv", "parquet", "arrow", "jsonl.gz"]),
)
def test_any_bytes_give_rows_or_an_input_error(folder, content, suffix):
    (folder / f"any.{suffix}").write_bytes(content)
    with contextlib.suppress(InputError):
        assert all(
            row.record for row in read_rows(str(folder / f"any.{suffix}"), "train", DatasetConfig())
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,label\nfine,1\none, two,3\n", "line 3: 3 cells under a header of 2"),
        ("a.csv", b'prompt,label\nfine,1\n"open,2\nmore,3\n', "line 3: unexpected end of data"),
        ("a.csv", b"prompt,prompt\n", "two columns are named"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": }]', "row 2: not valid JSON"),
        ("a.jsonl.gz", gzip.compress(lines(ROWS).encode())[:-20], "cannot read"),
        ("a.jsonl.zst", zstd.compress(lines(ROWS).encode())[:-9], "cannot read"),
        ("a.jsonl.zip", zipped(lines(ROWS), "ab"), "holds 2 files"),
        ("a.json", b'[{"prompt": "\\ud83d"}]', "row 1: a string holds half"),
        ("a.json", b'[{"prompt": "a"}, ' + b"[" * 500_000, "row 2: too deeply nested"),
        ("a.json", b'[{"prompt": "a"}, {"prompt": "b"}', "row 3: not valid JSON"),
        ("a.json", b'[{"prompt": "a"}, [{"prompt": "b"}]]', "row 2: each row must be one JSON"),
        ("a.xlsx", b"", "should be named .jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_the_cause(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(folder / name)
