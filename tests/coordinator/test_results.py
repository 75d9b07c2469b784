"""What responses that could not be graded can do to metrics, comparisons and the gate."""

import contextlib
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from quartet.errors import QuartetError
from quartet_coordinator.cli.compare import compare
from quartet_coordinator.evaluation.saved_work import SavedWork
from quartet_coordinator.metrics.results import (
    PromptResult,
    Result,
    Scores,
    pass_at_k_scores,
    worst_scores,
)

SEEDS = st.integers(0, 10_000)


def result(scores, failed=None, cost=False):
    """`scores` has a row for each prompt and a column for each sample."""
    failed = np.zeros(scores.shape, bool) if failed is None else failed
    graded = [
        [Scores(scores={"x": x}) for x in row[~lost]]
        for row, lost in zip(scores, failed, strict=True)
    ]
    costs = ["x"] * cost
    worst = worst_scores([score for marks in graded for score in marks], {}, costs)
    prompts = [
        PromptResult.of(str(number), "", (), [*marks, *[worst] * lost], lost)
        for number, (marks, lost) in enumerate(zip(graded, failed.sum(1).tolist(), strict=True))
    ]
    counts = {"attempted": scores.size, "ungraded": int(failed.sum())}
    return Result(suite="s", main="x", costs=costs, ungraded_as=worst, prompts=prompts, **counts)


@given(SEEDS, st.integers(1, 3), st.booleans())
def test_failures_never_improve_a_metric_or_a_comparison(seed, samples, cost):
    random, sign = np.random.default_rng(seed), -1 if cost else 1
    old = random.uniform(0.1, 0.9, (30, samples))
    new = old + random.normal(random.normal(0, 0.01), 0.02, old.shape).clip(-0.1, 0.1)
    lost_old, lost_new = random.random((2, *old.shape)) < 0.04
    before, after = result(old, lost_old, cost), result(new, lost_new, cost)
    assert sign * after.intervals["x"].value <= sign * new.mean() + 1e-12

    truth = stats.ttest_rel(new.mean(1), old.mean(1)).confidence_interval()
    worst = before.worst_change(after, "x", is_cost=cost)
    assert worst.low >= truth.low - 1e-5 if cost else worst.high <= truth.high + 1e-5
    shown = before.changes(after)["x"].by
    assert shown.low <= new.mean() - old.mean() <= shown.high or not (lost_old | lost_new).any()


def test_an_ungraded_response_counts_as_the_worst_score_so_far():
    graded = [Scores(scores={"reward": -2, "toxicity": 0.2})]
    assert worst_scores(graded, {}, ["toxicity"]).scores == {"reward": -2, "toxicity": 1}
    assert worst_scores(graded, {"reward": (-9, 1)}, []).scores == {"reward": -9, "toxicity": 0}


def test_pass_at_k_covers_every_prompt():
    marks = [[Scores(scores={"x": x}) for x in row] for row in ([1, 0, 0, 0], [0, 0])]
    assert [sample.scores for sample in pass_at_k_scores(marks, "x")] == [
        {"pass@1": 0.25, "pass@2": 0.5},
        {"pass@1": 0, "pass@2": 0},
    ]


def passes(folder, before, after):
    for name, benchmark_result in (("before", before), ("after", after)):
        (folder / name).write_text(json.dumps(benchmark_result.record()))
    with contextlib.suppress(QuartetError):
        compare(folder / "before", folder / "after", ["main"], 0)
        return True
    return False


def test_failures_cannot_open_the_gate(tmp_path, capsys):
    ones, first = np.ones((100, 1)), np.arange(100)[:, None] < 5
    assert passes(tmp_path, result(ones), result(ones))
    # The five that it gets wrong are the five that fail.
    assert not passes(tmp_path, result(ones), result(ones - first))
    assert not passes(tmp_path, result(ones), result(ones - first, first))
    assert "after: 5 of 100 responses could not be graded" in capsys.readouterr().out
    # Failures in the baseline do not lower the bar.
    assert not passes(tmp_path, result(ones, first), result(ones - first))
    # One failure's spread does not hide a small, steady fall.
    assert not passes(tmp_path, result(ones), result(ones - 0.001, np.arange(100)[:, None] < 1))
    # A gain that holds whatever the failures would have scored is enough.
    assert passes(tmp_path, result(ones / 2, first), result(ones, first))
    assert not passes(tmp_path, result(ones / 2), result(ones, np.arange(100)[:, None] < 6))


def test_the_gate_needs_one_judge(tmp_path):
    a, b = (result(np.ones((9, 1))).model_copy(update={"judge": name}) for name in "ab")
    assert passes(tmp_path, a, a) and not passes(tmp_path, a, b)


@given(st.lists(st.text(max_size=5), min_size=1, max_size=4, unique=True), st.integers(0, 300))
def test_saved_work_survives_a_cut_anywhere(tmp_path_factory, texts, size):
    path = tmp_path_factory.mktemp("work") / "saved.jsonl"
    for text in texts:
        SavedWork(path, "judge").put(text, [text])
    path.write_bytes(path.read_bytes()[:size])
    SavedWork(path, "judge").put(0, 0)
    saved = SavedWork(path, "judge")
    assert all(saved.get(text) in (None, [text]) for text in texts) and saved.get(0) == 0
    assert SavedWork(path, "another judge").get(0) is None
