"""What a session makes of its arguments, before any service is called."""

import io
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from quartet.client import pipe
from quartet.client.folders import check_replaceable, deliver
from quartet.client.samples import Sample, SampleBatch
from quartet.errors import InputError

NUMBERS = st.floats(-10, 10, width=32)


@given(st.lists(st.tuples(st.lists(NUMBERS, min_size=1, max_size=5), st.booleans()), min_size=1))
def test_a_number_for_a_sample_stands_for_each_of_its_tokens(cases):
    samples = [Sample([1, 2], [3] * len(values)) for values, _ in cases]
    batch = SampleBatch(samples, [[sample.sequence(None)] for sample in samples])
    column = batch.column("advantages", [v[0] if is_one else v for v, is_one in cases])
    assert batch.split(column) == [[v[0]] * len(v) if is_one else v for v, is_one in cases]
    assert batch.batch().targets == batch.tokens == len(column)


def sent(value):
    return pipe.decode(pipe.encode(value)[pipe.HEADER.size :])


def test_tensors_and_data_sets_arrive_as_plain_values():
    rows = datasets.Dataset.from_list([{"prompt": "a"}, {"prompt": "b"}])
    values = [torch.ones(2, requires_grad=True), np.int64(3), rows, rows["prompt"], Path("a/b")]
    expected = [[1.0, 1.0], 3, [{"prompt": "a"}, {"prompt": "b"}], ["a", "b"], "a/b"]
    assert repr(sent(values)) == repr(expected)
    assert sent([torch.bfloat16, pandas.Timestamp("2020")]) == ["bfloat16", "2020-01-01 00:00:00"]
    picture = Image.new("RGB", (3, 2), "red")
    assert Image.open(io.BytesIO(sent(picture))).tobytes() == picture.tobytes()
    with pytest.raises(InputError, match="a DataFrame cannot go here"):
        sent(pandas.DataFrame({"prompt": ["a"]}))


def test_only_an_untouched_folder_of_the_same_kind_is_replaced(tmp_path):
    out = tmp_path / "deep/out"
    for name in ("first", "second"):
        (tmp_path / "new").mkdir()
        (tmp_path / "new" / name).touch()
        check_replaceable(out, "export")
        deliver(tmp_path / "new", out, "export", {})
    assert {path.name for path in out.parent.rglob("*")} == {"out", "second", "quartet.json"}
    with pytest.raises(InputError, match="earlier checkpoint"):
        check_replaceable(out, "checkpoint")
    (out / "README.md").touch()
    with pytest.raises(InputError, match="earlier export"):
        check_replaceable(out, "export")
