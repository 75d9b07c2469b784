"""Parquet and Arrow give back the objects that were put in, each with its own keys."""

import gzip
import json
import pickle

import datasets
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.data.arrow_values import with_nulls
from quartet_coordinator.data.rows import read_rows
from quartet_coordinator.settings.data import DatasetConfig

# A key has one type in all rows, as a struct needs.
OBJECTS = st.recursive(
    st.fixed_dictionaries(
        {"name": st.text(max_size=3)},
        optional={"n": st.integers(-9, 9), "on": st.booleans(), "tags": st.just(["", None])},
    ),
    lambda inner: st.fixed_dictionaries(
        {"name": st.just("")}, optional={"child": inner, "items": st.lists(inner, max_size=2)}
    ),
    max_leaves=4,
)


def tool_row(name, arguments):
    properties = {key: {"type": "string"} for key in arguments}
    schema = {"name": name, "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": schema}],
    }


TOOL_ROWS = [
    tool_row("high_tide", {"port": "Brest"}),
    tool_row("ferry", {"island": "Sark"}),
    tool_row("now", {}),
]


def rows_of(path):
    return list(read_rows(str(path), "train", DatasetConfig()))


def read(path):
    return [row.record for row in rows_of(path)]


def written(table, folder):
    pyarrow.parquet.write_table(table, folder / "a.parquet")
    pyarrow.feather.write_feather(table, folder / "a.feather", chunksize=2)
    with pyarrow.ipc.new_stream(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    return [folder / name for name in ("a.parquet", "a.feather", "a.arrow")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("columnar")


@settings(max_examples=30)
@given(st.lists(OBJECTS, min_size=1, max_size=4))
def test_nested_objects_reach_the_scorers_as_written(folder, labels):
    for path in written(pyarrow.table({"label": labels}), folder):
        assert [json.loads(row.label_json) for row in rows_of(path)] == labels


@pytest.mark.parametrize("on_mixed_types", [None, "use_json"])
def test_each_call_and_tool_has_its_own_keys(tmp_path, monkeypatch, on_mixed_types):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    rows = datasets.Dataset.from_list(TOOL_ROWS, on_mixed_types=on_mixed_types)
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "hub/part/train.parquet")
    for name in ("saved", "saved/data-00000-of-00001.arrow", "hub/part/train.parquet"):
        assert read(tmp_path / name) == TOOL_ROWS
    # With a subfolder it is read by `load_dataset`, as a hub data set is.
    loaded = read_rows(str(tmp_path / "hub"), "train", DatasetConfig(subfolder="part"))
    assert [row.record for row in loaded] == TOOL_ROWS


def test_maps_and_json_become_objects_and_keep_their_nulls(tmp_path):
    maps, values = [{"a": 1, "b": None}, {}, None], [{"a": None, "b": [1, 2.0]}, "text", 7]
    table = pyarrow.table(
        {
            "map": pyarrow.array(maps, pyarrow.map_(pyarrow.string(), pyarrow.int64())),
            "json": pyarrow.array(map(json.dumps, values), pyarrow.json_()),
        }
    )
    expected = [{"map": one, "json": other} for one, other in zip(maps, values, strict=True)]
    for path in written(table, tmp_path):
        assert json.dumps(read(path)) == json.dumps(expected)


def test_text_in_a_json_column_of_datasets_stays_text(tmp_path):
    rows = [{"label": label} for label in ("007", "Paris", ["a"])]
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize(
    ("value", "kind", "message"),
    [
        ([("a", 1), ("a", 2)], pyarrow.map_(pyarrow.string(), pyarrow.int8()), "same key twice"),
        ('"\\ud83d"', pyarrow.json_(), "half of a surrogate pair"),
        ("[" * 100_000, pyarrow.json_(), "too deeply nested"),
    ],
    ids=["map", "surrogate", "depth"],
)
def test_a_bad_value_is_refused_with_its_row(tmp_path, value, kind, message):
    for path in written(pyarrow.table({"a": pyarrow.array([None, value], kind)}), tmp_path):
        with pytest.raises(InputError, match=f"row 2: .*{message}"):
            read(path)


def test_a_null_field_can_still_be_named(tmp_path):
    infos = [{"ask": "a", "hint": None}, {"ask": "b", "hint": "c"}]
    row = rows_of(written(pyarrow.table({"info": infos, "label": [None, 1]}), tmp_path)[0])[0]
    assert pickle.loads(pickle.dumps(row.record)) == {"info": {"ask": "a"}, "label": None}
    assert with_nulls(row.record["info"]) == infos[0]


def test_arrows_file_format_is_read_under_either_name(tmp_path):
    rows = [{"prompt": "a", "label": "007"}, {"prompt": "b", "label": "N/A"}]
    pandas.DataFrame(rows).astype({"label": "category"}).to_feather(tmp_path / "a.feather")
    content = (tmp_path / "a.feather").read_bytes()
    (tmp_path / "a.arrow").write_bytes(content)
    (tmp_path / "a.arrow.gz").write_bytes(gzip.compress(content))
    for name in ("a.feather", "a.arrow", "a.arrow.gz"):
        assert read(tmp_path / name) == rows
    (tmp_path / "cut.feather").write_bytes(content[:-20])
    with pytest.raises(InputError, match="cannot read"):
        read(tmp_path / "cut.feather")
