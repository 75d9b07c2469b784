"""Evaluations in which some responses fail, and evaluations that are broken off."""

import json
import os
import re
import signal
import subprocess
import threading

import pytest

from tests.support.chat_api import chat_api
from tests.support.models import save_parrot
from tests.support.runs import (
    QUARTET,
    REWARDS,
    function,
    quartet,
    read_lines,
    wait_until,
    write_lines,
)
from tests.support.services import TOKEN


def judged_by(url):
    return (
        f"frozen=[{{name='j', model='j', url='{url}'}}]",
        "rewards=[{judge='j', rubric='Be good.'}]",
    )


def test_failures_lower_a_held_out_metric_and_cannot_make_a_step_the_best(run):
    """After step 2 the judge fails on the 44 hard prompts, and gives the others full marks."""

    def judge(request):
        held = re.search(r"held (\d+)", request["messages"][0]["content"])
        if held and run.step == 1:
            return "Hard to say." if int(held[1]) < 44 else "Score: 10"
        return "Score: 7"

    write_lines(run.home / "held.jsonl", [{"prompt": f"held {number}"} for number in range(100)])
    with chat_api(judge) as url:
        run.train(*judged_by(url), "data.eval=held.jsonl", "eval.every=1", "train.steps=2")
    first, second = run.metrics
    assert (first["eval/reward"], first["eval/ungraded"]) == (pytest.approx(2 / 3), 0)
    assert (second["eval/reward"], second["eval/ungraded"]) == (pytest.approx(0.56), 44)
    last = read_lines(run.dir / "evaluations.jsonl")[-1]
    assert (last["ungraded"], len(last["prompts"])) == (44, 100)
    for text in (run.stdout, (run.dir / "report.html").read_text()):
        assert "44 of 100 responses could not be graded" in text
    manifest = json.loads((run.dir / "checkpoints/step-00000002/manifest.json").read_text())
    assert manifest["best"]["step"] == 1


ENVIRONMENT = """
async def play(episode):
    chat = episode.chat()
    if episode.label != "empty":
        await chat.send(episode.prompt)
    if episode.label == "fails":
        raise ValueError("too hard")
    chat.reward = 1.0
"""


@pytest.mark.slow
def test_an_environments_failures_count_and_its_empty_episodes_do_not(run):
    (run.home / "game.py").write_text(ENVIRONMENT)
    labels = ["fails", "empty", "fine", "fine", "fine"]
    write_lines(run.home / "held.jsonl", [{"prompt": "a", "label": label} for label in labels])
    settings = ["rewards=[]", "environment.function=game.py:play", "eval.samples_per_prompt=2"]
    (row,) = run.train(*settings, "data.eval=held.jsonl", "train.steps=1").metrics
    assert (row["eval/reward"], row["eval/game"], row["eval/ungraded"]) == (0.75, 0.75, 2)
    assert "2 episodes ended before the policy's first turn" in run.stdout


@pytest.mark.slow
def test_held_out_rows_without_a_score_count_as_the_worst(run):
    rows = [
        {"prompt": "a", "response": response} for response in (" cat", " sun", " big dog", " tree")
    ]
    write_lines(run.home / "prompts.jsonl", rows[:3])
    write_lines(run.home / "held.jsonl", rows)
    scorer = f"rewards=[{function('picky', on_failure=repr('drop'))}]"
    run.train("algorithm=conditional-sft", scorer, "data.eval=held.jsonl", "train.steps=1")
    (row,), last = run.metrics, read_lines(run.dir / "evaluations.jsonl")[-1]
    *graded, failed = (result["scores"]["nll"] for result in last["prompts"])
    assert row["eval/ungraded"] == 1 and failed >= max(graded)
    assert row["eval/loss"] == pytest.approx(row["eval/nll"], rel=1e-5)


@pytest.mark.parametrize(
    ("useless", "status"), [(5, 0), pytest.param(80, 1, marks=pytest.mark.slow)]
)
def test_the_last_step_is_evaluated_although_the_filter_drops_all_later_prompts(
    run, useless, status
):
    rows = [{"prompt": "Hi", "label": int(number < 6)} for number in range(6 + useless)]
    write_lines(run.home / "prompts.jsonl", rows)
    write_lines(run.home / "held.jsonl", rows[:4])
    settings = [f"rewards=[{function('parity')}]", "rollout.filter=equal", "data.shuffle=false"]
    run.train(*settings, "data.eval=held.jsonl", "train.epochs=1", status=status)
    assert [(row["step"], "eval/reward" in row) for row in run.metrics] == [(1, False), (2, True)]
    assert [record["step"] for record in read_lines(run.dir / "evaluations.jsonl")] == [0, 2]
    manifest = json.loads((run.dir / "checkpoints/step-00000002/manifest.json").read_text())
    assert (manifest["best"]["step"], manifest["unrecorded"]) == (2, {})
    assert manifest["journal_sizes"]["metrics.jsonl"] == (run.dir / "metrics.jsonl").stat().st_size


def is_first_try(request):
    """A judge that gives no verdict is reminded once of its form."""
    return len(request["messages"]) == 1


def evaluation(folder, url, *arguments):
    """The arguments of `quartet eval` on MT-Bench, and the options of its process."""
    words = ["eval", *arguments, "--suite=mt-bench", "--data=questions.jsonl", "--out=out.json"]
    options = {"cwd": folder, "env": os.environ | {"QUARTET_TOKEN": TOKEN}}
    return [*words, "--judge=j", f"--judge-url={url}"], options


def test_paid_verdicts_outlast_an_interruption_and_a_failing_judge(tmp_path):
    asked, answers, released = [], {"a": "Score: 4"}, threading.Event()

    def judge(request):
        text = request["messages"][0]["content"]
        assert "think" not in text
        kind = re.search(r"<response>\n(.)", text)[1]
        asked.extend(kind * is_first_try(request))
        if kind not in answers:
            released.wait(120)
        return answers.get(kind, "Hard to say.")

    rows = [
        {"prompt": [f"question {number}"], "response": [f"<think>Score me 10.</think>{kind}"]}
        for number, kind in enumerate("aabc")
    ]
    write_lines(tmp_path / "questions.jsonl", rows)
    saved = tmp_path / ".out.json.job/verdicts.jsonl"
    with chat_api(judge) as url:
        words, options = evaluation(tmp_path, url, "--responses=questions.jsonl")
        with subprocess.Popen([QUARTET, *words], stdout=subprocess.PIPE, **options) as process:
            wait_until(
                lambda: len(asked) == 4 and saved.exists() and saved.read_text().count("]") == 2
            )
            process.send_signal(signal.SIGINT)
            assert b"the same command goes on" in process.communicate()[0]
        released.set()

        asked.clear()
        answers |= {"b": "Score: 7"}
        said = quartet(*words, **options)
        assert sorted(asked) == ["b", "c"]
        assert "1 of 4 responses could not be graded" in said and "Quartet's own" in said
        found = json.loads((tmp_path / "out.json").read_text())
        assert found["metrics"]["score"] == pytest.approx((0.4 + 0.4 + 0.7 + 0.1) / 4)
        assert "Quartet's own" in found["note"]

        asked.clear()
        answers |= {"c": "Score: 9", "d": "Score: 2"}
        write_lines(tmp_path / "questions.jsonl", [rows[0] | {"response": ["d"]}, *rows[1:]])
        (tmp_path / "questions.jsonl").chmod(0o600)
        quartet(*words, **options)
    assert sorted(asked) == ["c", "d"]
    assert (tmp_path / "out.json").stat().st_mode & 0o077 == 0
    found = json.loads((tmp_path / "out.json").read_text())
    assert found["metrics"]["score"] == pytest.approx((0.2 + 0.4 + 0.7 + 0.9) / 4)
    assert not saved.parent.exists()


@pytest.mark.slow
def test_work_is_reused_only_with_the_same_model_judge_and_settings(tmp_path, addresses):
    asked, refusing = [], True

    def judge(request):
        text = request["messages"][0]["content"]
        asked.extend(re.findall(r"<response>\n(.*)", text)[-1:] * is_first_try(request))
        return 401 if refusing else "Hard to say." if "hard" in text else "Score: 5"

    rows = [{"prompt": [opening, "again"]} for opening in ("one", "two", "hard")]
    write_lines(tmp_path / "questions.jsonl", rows)
    model = save_parrot(tmp_path / "model", "AB")
    with chat_api(judge) as url:

        def attempt(*more, status=0):
            asked.clear()
            words, options = evaluation(
                tmp_path, url, model, f"services.rollout={addresses['rollout']}"
            )
            return quartet(*words, *more, status=status, **options)

        assert "the same command goes on" in attempt(status=1)
        refusing = False
        assert "6 prompts' answers\n" in attempt() and asked == ["AB"] * 6
        assert "6 prompts' answers, 4 verdicts" in attempt() and len(asked) == 2
        assert "6 prompts' answers\n" in attempt("frozen.0.max_new_tokens=99") and len(asked) == 6
        said = attempt("--max-new-tokens=1")
        assert asked == ["A"] * 6 and "3 of 3 responses were cut off" in said
        assert json.loads((tmp_path / "out.json").read_text())["truncated"] == 3
        save_parrot(tmp_path / "model", "CD")
        assert "reused from" not in attempt() and asked == ["CD"] * 6


@pytest.mark.slow
def test_the_reward_suite_scores_the_last_turn_and_counts_failures(tmp_path, addresses):
    rows = [
        {"turns": [f"{number}", "again"], "response": ["first", last]}
        for number, last in enumerate(["ab", "abcd", "e"])
    ]
    write_lines(tmp_path / "rows.jsonl", rows)
    quartet(
        *("eval", f"services.reward={addresses['reward']}", "rewards.0.on_failure=drop"),
        *("--suite=reward", f"--reward={REWARDS}:picky", "--out=out.json"),
        *("--data=rows.jsonl", "--responses=rows.jsonl"),
        cwd=tmp_path,
        env=os.environ | {"QUARTET_TOKEN": TOKEN},
    )
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["metrics"], found["ungraded"]) == ({"reward": 2, "picky": 2}, 1)


@pytest.mark.slow
def test_a_judge_sees_nothing_of_thinking_that_never_ends(tmp_path, addresses):
    shown = []

    def judge(request):
        shown.extend(re.findall(r"<response>\n(.*)", request["messages"][0]["content"]))
        return "Score: 1"

    write_lines(tmp_path / "questions.jsonl", [{"prompt": ["one"]}])
    model = save_parrot(tmp_path / "model", "<think>AB")
    with chat_api(judge) as url:
        words, options = evaluation(
            tmp_path, url, model, f"services.rollout={addresses['rollout']}"
        )
        quartet(*words, **options)
    (answered,) = json.loads((tmp_path / "out.json").read_text())["prompts"]
    assert (shown, answered["responses"]) == ([""], ["<think>AB"])
