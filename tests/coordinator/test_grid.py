"""A sweep's values and names, and the table of its runs."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError, QuartetError
from quartet_coordinator.cli.compare import compare_all
from quartet_coordinator.config.grid import grid
from quartet_coordinator.config.load import overridden
from quartet_coordinator.metrics.results import PromptResult, Result
from tests.support.runs import write_lines

TEXTS = st.text(" ,'\"[]{}=/.#aé", max_size=60)
VALUES = st.recursive(TEXTS | st.integers(-9, 9) | st.booleans(), st.lists, max_leaves=4)


@given(st.lists(VALUES, min_size=2, max_size=4, unique_by=json.dumps))
def test_any_values_arrive_as_written_in_folders_of_their_own(values):
    _, points = grid([f"key={','.join(map(json.dumps, values))}", "shared=[1, 2]"])
    settings = [overridden({}, point.overrides) for point in points]
    assert settings == [{"key": value, "shared": [1, 2]} for value in values]
    names = {point.name for point in points}
    assert len(names) == len(values) and not any("/" in name or len(name) > 200 for name in names)


def test_folders_are_named_for_the_values_in_any_order():
    arguments = ["train.learning_rate=1e-5,3e-5", "train.steps=3", "algorithm=grpo,rloo"]
    shared, points = grid(arguments)
    assert shared == ["train.steps=3"]
    assert [point.name for point in points] == [
        f"algorithm={name},train.learning_rate={rate}"
        for rate in ("1e-5", "3e-5")
        for name in ("grpo", "rloo")
    ]
    assert {p.name for p in grid(arguments[::-1])[1]} == {p.name for p in points}


def test_a_name_holds_no_key():
    _, points = grid(["rewards.0.url=http://a/?key=hush,http://a/?key=hush2"])
    assert len({point.name for point in points if "hush" not in point.name}) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a=1"], "several values"),
        (["a"], "key=value"),
        (["a=1,"], "empty value"),
        (["a=1,1"], "same value twice"),
        (["a=1,2", "a=3"], "given twice"),
        (["a=[1,2"], "unfinished"),
        (["a=Be brief, and kind"], "quote a text"),
        (["run.dir=a,b"], "takes one value"),
        ([f"a{n}=1,2" for n in range(10)], "1024 runs"),
    ],
)
def test_what_is_unclear_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        grid(arguments)


def make_run(folder, score=None):
    folder.mkdir()
    write_lines(folder / "metrics.jsonl", [{"step": n, "loss": n} for n in range(1, 21)])
    if score is not None:
        prompts = [PromptResult(id=str(n), scores={"x": score + n / 100}) for n in range(21)]
        result = Result(suite="quiz", main="x", prompts=prompts)
        write_lines(folder / "evaluations.jsonl", [{"step": 20, **result.record()}])
    return folder


def test_gates_hold_every_run_to_the_first(tmp_path, capsys):
    first, better, worse = map(make_run, (tmp_path / name for name in "abc"), (2, 3, 1))
    compare_all([first, better, worse], [], 0)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [row[:4] for row in rows] == [
        [name, "20", "19.5000", mean]
        for name, mean in zip("abc", ("2.1000", "3.1000", "1.1000"), strict=True)
    ]
    assert [row[-2:] for row in rows[1:]] == [["+1.0000", "higher"], ["-1.0000", "lower"]]
    compare_all([worse, better, first], ["main"], 0)
    with pytest.raises(QuartetError, match=f"^{worse} does not pass: x of quiz is worse$"):
        compare_all([first, worse, better], ["main"], 0)


def test_runs_without_evaluations_are_shown_but_pass_no_gate(tmp_path, capsys):
    runs = [make_run(tmp_path / name) for name in "ab"]
    compare_all(runs, [], 0)
    assert capsys.readouterr().out.count("19.5000") == 2
    for paths, message in ((runs, "no evaluation"), (runs[:1], "two or more")):
        with pytest.raises(InputError, match=message):
            compare_all(paths, ["main"], 0)
