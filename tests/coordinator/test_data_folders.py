"""Which files of a folder are read."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError
from quartet_coordinator.data.folders import files_of_part
from quartet_coordinator.data.rows import read_rows
from quartet_coordinator.data.summary import findings
from quartet_coordinator.runtime.preflight import read_dataset
from quartet_coordinator.settings.data import DatasetConfig


def fill(folder, names):
    """Each file has one row, whose prompt is the file's name."""
    for name in names.split(", "):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_notes = name in ("stats.json", "state.json")
        (folder / name).write_text(json.dumps({"rows": 3} if is_notes else {"prompt": name}))
    return folder


def taken(folder, split="train"):
    return ", ".join(row.prompt() for row in read_rows(str(folder), split, DatasetConfig()))


@pytest.mark.parametrize(
    ("train", "held_out", "others"),
    [
        ("train.jsonl, train2.jsonl, train3.jsonl", "test1.jsonl, test2.jsonl", "README.md"),
        ("training.jsonl", "testing.jsonl", "stats.json, state.json"),
        ("TrainSet.json", "evaluation.json", ".train.json"),
        ("myTrain.json, traindata.json", "validation.json", "test.json"),
        ("code_train.json, math_train.json", "holdout.json", "train.txt"),
        ("training/a.json, training/b.json", "testing/a.json", "stats.json"),
        ("c++/train.json, c/train.json", "c/dev.json", "c/test.json"),
    ],
)
def test_a_part_is_all_the_files_named_after_it(tmp_path, train, held_out, others):
    fill(tmp_path, f"{train}, {held_out}, {others}")
    assert sorted(taken(tmp_path).split(", ")) == train.split(", ")
    assert taken(tmp_path, "auto") == held_out


def test_a_folder_without_parts_is_read_whole_through_links(tmp_path):
    folder = fill(tmp_path / "data", "constraints.json, contests.json, latest.json")
    (folder / "more").symlink_to(fill(tmp_path / "elsewhere", "value.json"))
    (folder / "loop").symlink_to(folder)
    assert taken(folder) == "constraints.json, contests.json, latest.json, value.json"


def test_a_split_may_have_several_words(tmp_path):
    fill(tmp_path, "train_sft-0.json, train_gen-0.json, test_sft-0.json")
    assert taken(tmp_path, "train_sft") == "train_sft-0.json"


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        ("train.jsonl, train.json", "versions of the same data"),
        ("train.jsonl, train_old.jsonl", "versions of the same data"),
        ("train (1).jsonl, train.jsonl", "versions of the same data"),
        ("rows_v1.jsonl, rows_v2.jsonl", "versions of the same data"),
        ("train.jsonl, extra.jsonl", "only the first is named as training data"),
        ("train_test.jsonl", "both training and held-out"),
        ("train/test.jsonl", "both training and held-out"),
        ("mytrain.jsonl, mytest.jsonl", "training and held-out data"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_the_files_names(tmp_path, names, problem):
    with pytest.raises(InputError, match=problem) as caught:
        taken(fill(tmp_path, names))
    assert all(name in str(caught.value) for name in names.split(", "))


def test_the_run_names_the_files_that_it_took_and_left(tmp_path, configure, tiny):
    fill(tmp_path, "train.jsonl, train2.jsonl, train3.xlsx, test.jsonl")
    settings = [f"model.name={tiny()}", "rewards=[{url='http://localhost:1'}]"]
    lines = list(findings(read_dataset(configure(*settings, f"data.train={tmp_path}"))))
    assert lines[1] == (
        f"train: train.jsonl, train2.jsonl in {tmp_path} (not test.jsonl, train3.xlsx)"
    )


WORDS = st.sampled_from(["train", "Training", "test", "testing", "dev", "math", "2", "old"])


@given(st.sets(st.lists(WORDS, min_size=1, max_size=3).map("_".join), min_size=1, max_size=4))
def test_no_file_named_as_held_out_is_ever_trained_on(tmp_path_factory, names):
    folder = tmp_path_factory.getbasetemp()
    with contextlib.suppress(InputError):
        files = files_of_part({folder / name: name for name in names}, "train", folder)
        assert not any("test" in file.name or "dev" in file.name for file in files)
        assert {name for name in names if "train" in name.lower()} <= {f.name for f in files}
