"""`quartet eval` and `compare`, and suites, alerts and trackers during a run."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.chat_api import chat_api
from tests.support.models import make_tokenizer, save_parrot
from tests.support.otlp import Receiver
from tests.support.runs import Run, function, quartet, read_lines, write_lines
from tests.support.services import TOKEN, read_state

needs_data = pytest.mark.skipif("QUARTET_DATA" not in os.environ, reason="needs QUARTET_DATA")
DATA = Path(os.environ.get("QUARTET_DATA", ""))


@pytest.fixture
def evaluate(tmp_path):
    def run(suite, data, *arguments, out="out.json", status=0):
        if isinstance(data, list):
            write_lines(tmp_path / "questions.jsonl", data)
            data = "questions.jsonl"
        options = {"cwd": tmp_path, "env": os.environ | {"QUARTET_TOKEN": TOKEN}, "status": status}
        said = quartet(
            "eval", *arguments, f"--suite={suite}", f"--data={data}", f"--out={out}", **options
        )
        return said if status else json.loads((tmp_path / out).read_text())

    return run


@pytest.fixture
def on(addresses):
    return [f"services.{role}={addresses[role]}" for role in ("rollout", "reward")]


@needs_data
def test_gpt_4s_published_responses_score_as_in_ifevals_paper(evaluate):
    (responses,) = DATA.glob("ifeval/input_response_data_*.jsonl")
    found = evaluate("ifeval", DATA / "ifeval/input_data.jsonl", f"--responses={responses}")
    print(found["metrics"])
    paper = {
        "prompt_strict": 0.7689,
        "instruction_strict": 0.8357,
        "prompt_loose": 0.7930,
        "instruction_loose": 0.8537,
    }
    assert found["metrics"] == pytest.approx(paper, abs=0.01)
    assert len(found["prompts"]) == 541


@needs_data
def test_gsm8ks_own_answers_are_all_right(evaluate):
    data = DATA / "gsm8k/test.jsonl"
    found = evaluate("gsm8k", data, f"--responses={data}", "data.label_key=final_answer")
    assert (found["metrics"], len(found["prompts"])) == ({"accuracy": 1}, 1319)


def test_two_sets_of_answers_are_compared_and_gated(evaluate, tmp_path):
    questions = [{"question": f"{i} + 0?", "answer": f"#### {i}"} for i in range(40)]
    for name, right in (("old", 30), ("new", 20)):
        # In another order, with two samples each.
        rows = [
            {"question": question["question"], "response": f"It is {i + (i >= right or second)}."}
            for i, question in enumerate(questions)
            for second in (0, 1)
        ]
        write_lines(tmp_path / f"{name}.jsonl", rows[::-1])
        found = evaluate("gsm8k", questions, f"--responses={name}.jsonl", out=f"{name}.json")
    assert found["metrics"] == {"accuracy": 0.25, "pass@1": 0.25, "pass@2": 0.5}
    assert found["intervals"]["pass@2"] == pytest.approx([0.352, 0.648], abs=1e-3)
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    said = quartet("compare", old, new, "--gate=main", status=1)
    assert re.search(r"pass@2 +0.7500 +0.5000 +-0.2500 +-0.390\d to -0.109\d +0/10 +lower", said)
    quartet("compare", new, old, "--gate=main")
    quartet("compare", old, new, "--gate=pass@2", "--tolerance=0.2")
    new.write_text(json.dumps(found | {"prompts": found["prompts"][:20]}))
    assert "only 20 of 40" in quartet("compare", old, new, "--gate=main", status=1)
    assert "no metric bleu" in quartet("compare", old, new, "--gate=bleu", status=2)


def test_bad_input_is_refused_and_nothing_is_overwritten(evaluate, tmp_path):
    rows = [{"question": "\xe9", "answer": "1"}, {"question": "b", "answer": "2"}]
    write_lines(tmp_path / "few.jsonl", few := [rows[0] | {"question": "e\u0301"}])
    assert "line 2: no row of" in evaluate("gsm8k", rows, "--responses=few.jsonl", status=2)
    write_lines(tmp_path / "null.jsonl", [row | {"response": None} for row in rows])
    assert evaluate("gsm8k", rows, "--responses=null.jsonl")["metrics"] == {"accuracy": 0}
    write_lines(tmp_path / "other.jsonl", [row | {"generation": "?"} for row in rows])
    assert "data.response_key" in evaluate("gsm8k", rows, "--responses=other.jsonl", status=2)
    assert "no evaluation" in evaluate("gsm8k", rows, "model", out="few.jsonl", status=2)
    assert read_lines(tmp_path / "few.jsonl") == few


def test_a_models_greedy_answers_are_graded(evaluate, tiny, on):
    tokenizer, rows = (
        make_tokenizer(),
        [{"prompt": p, "label": "a b c"} for p in ("the cat", "sun")],
    )
    found = evaluate("rouge", rows, tiny(), *on, "--max-new-tokens=12")
    for result in found["prompts"]:
        ids = torch.tensor([tokenizer.encode(result["prompt"])])
        new = oracle.load(tiny()).generate(
            ids, do_sample=False, repetition_penalty=1, max_new_tokens=12
        )
        text = tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)
        assert result["responses"] == [text]
        assert (
            result["scores"]["rouge1"] == RougeScorer(["rouge1"]).score("a b c", text)["rouge1"][2]
        )


def test_pairs_are_judged_in_both_orders(evaluate, tmp_path):
    def judge(request):
        text = request["messages"][0]["content"]
        a, b = (re.search(f"<{side}>\n(.*)", text)[1] for side in "AB")
        if "mumble" in text:
            return "Hard to say."
        # Unless one is right, it likes whichever comes first.
        return "[[A>>B]]" if a == "right" else "[[B>>A]]" if b == "right" else "[[A>B]]"

    ours = ["right", "right", "wrong", "other", "mumble"]
    theirs = ["wrong", "wrong", "right", "wrong", "wrong"]
    questions = [{"uid": f"q{i}", "prompt": f"question {i}"} for i in range(5)]
    write_lines(
        tmp_path / "own.jsonl", [q | {"response": r} for q, r in zip(questions, ours, strict=True)]
    )
    rivals = [
        {"uid": f"q{i}", "messages": [{"content": "?"}, {"content": {"answer": answer}}]}
        for i, answer in enumerate(theirs)
    ]
    write_lines(tmp_path / "theirs.jsonl", rivals)
    with chat_api(judge) as url:
        options = [
            "--responses=own.jsonl",
            "--against=theirs.jsonl",
            "--judge=j",
            f"--judge-url={url}",
        ]
        plain, arena = (
            evaluate(suite, questions, *options) for suite in ("win-rate", "arena-hard")
        )
    assert (plain["ungraded"], plain["metrics"]["orders_agree"]) == (1, 0.75)
    # The answer without a verdict counts as a clear loss in both orders.
    assert plain["metrics"]["win_rate"] == plain["metrics"]["win_rate_at_equal_length"] == 2.5 / 5
    assert arena["metrics"]["win_rate"] == pytest.approx(13 / 26)


@needs_data
def test_mt_bench_has_two_turns_and_shows_the_judge_its_references(evaluate, tiny, on):
    asked = []

    def judge(request):
        asked.append(text := request["messages"][0]["content"])
        return f"Score: {3 * text.count('<user>')}"

    with chat_api(judge) as url:
        found = evaluate(
            "mt-bench",
            DATA / "mt_bench/question.jsonl",
            tiny(chat=True, max_position_embeddings=4096),
            *on,
            f"--against={DATA}/mt_bench/reference_answer_gpt-4.jsonl",
            *("--judge=j", f"--judge-url={url}", "--max-new-tokens=2"),
        )
    assert found["metrics"] == pytest.approx({"score": 0.45, "turn_1": 0.3, "turn_2": 0.6})
    assert (len(asked), sum("<reference>" in text for text in asked)) == (160, 60)


def test_a_judge_is_loaded_for_given_answers(evaluate, tmp_path, on):
    judge = save_parrot(tmp_path / "judge", "Score:7")
    rows = [{"turns": ["a", "b"], "response": ["c", "d"]}]
    found = evaluate("mt-bench", rows, *on, "--responses=questions.jsonl", f"--judge={judge}")
    assert found["metrics"]["score"] == pytest.approx(0.7)


@pytest.mark.slow
def test_a_run_takes_suites_keeps_its_best_checkpoint_and_logs_elsewhere(run, evaluate, on):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    fields = {"instruction_id_list": ["length_constraints:number_words"]}
    fields["kwargs"] = [{"relation": "at least", "num_words": 2}]
    write_lines(run.home / "words.jsonl", [{"prompt": f"say {i}", **fields} for i in range(8)])
    settings = [
        "eval.suites=[{suite='ifeval', data='words.jsonl', samples=4, max_new_tokens=8}]",
        "eval.every=2",
        "train.keep_checkpoints=1",
        "run.log_to=['tensorboard', 'wandb']",
        # One long word gets the most.
        "train.learning_rate=1e-2",
    ]
    run.environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    run.train(*settings, "train.steps=10").train(*settings, "train.steps=16")
    scores = {row["step"]: row["eval/ifeval/prompt_strict"] for row in run.metrics[1::2]}
    best, last = max(scores, key=scores.get), run.metrics[-1]
    assert best < 16
    assert (
        last["eval/ifeval/pass@4/low"]
        <= last["eval/ifeval/pass@4"]
        <= last["eval/ifeval/pass@4/high"]
    )
    kept = sorted(run.dir.glob("checkpoints/*"))
    assert [int(folder.name[5:]) for folder in kept] == [best, 16]
    options = ["--samples=4", "--max-new-tokens=8"]
    found = evaluate("ifeval", run.home / "words.jsonl", kept[0], *on, *options)
    assert found["metrics"]["prompt_strict"] == scores[best]

    events = EventAccumulator(str(run.dir / "tensorboard"), {"tensors": 0}).Reload()
    logged = {
        event.step: float(make_ndarray(event.tensor_proto)) for event in events.Tensors("entropy")
    }
    assert logged == pytest.approx({row["step"]: row["entropy"] for row in run.metrics})
    stored = b"".join(path.read_bytes() for path in run.dir.glob("wandb/offline-*/*.wandb"))
    assert all(repr(row["entropy"]).encode() in stored for row in run.metrics[::5])
    assert b"abacus" not in stored


@pytest.mark.slow
def test_ifeval_is_a_reward(run):
    kinds = ["punctuation:no_comma", "startend:quotation"]
    write_lines(
        run.home / "prompts.jsonl",
        [{"prompt": "a", "instruction_id_list": kinds, "kwargs": [{}, {}]}],
    )
    run.train("rewards=[{rule='ifeval'}]", "train.steps=1")
    for sample in run.samples:
        assert sample["reward"] == 0.5 * (
            "," not in sample["response"] and bool(sample["response"].strip())
        )


@pytest.mark.slow
def test_a_hacked_run_stops_and_leaves_a_model_from_before(tmp_path, tiny, addresses):
    rows = [{"prompt": f"the {number}"} for number in range(60)]
    run, receiver = Run(tmp_path, tiny(), addresses, rows), Receiver()
    with receiver.serving() as endpoint:
        run.environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = endpoint
        settings = [
            f"rewards=[{function('one_letter')}]",
            f"eval.rewards=[{function('variety')}]",
            *("data.held_out=30", "eval.every=3", "alerts.stop=['reward_hacking']"),
            *("train.kl_coef=0", "rollout.max_new_tokens=16"),
        ]
        run.train(*settings, "train.steps=200", status=1)
    alert = read_lines(run.dir / "alerts.jsonl")[-1]
    assert (alert["kind"], alert["step"]) == ("reward_hacking", run.step)
    assert alert["evidence"]["now"] == run.metrics[-1]["eval/variety"] < alert["evidence"]["best"]
    assert alert["examples"][0] in run.samples and "what to try: raise" in run.stdout
    assert b"reward_hacking" in receiver.bytes and b"the 1" not in receiver.bytes
    step = int(re.search(r"The model of step (\d+), from before", run.stderr)[1])
    assert step < run.step
    saved = read_state(run.dir / f"checkpoints/step-{step:08}/trainer")["weight"]
    exported = load_file(run.dir / "model/model.safetensors")
    assert torch.equal(exported["model.norm.weight"], saved["model.norm.weight"])
    assert "The reward was hacked" in (run.dir / "report.html").read_text()
    assert "0/0" in quartet("compare", run.dir, run.dir, "--gate=variety")
    weights = run.weights
    del run.environment["OTEL_EXPORTER_OTLP_ENDPOINT"]
    assert run.train(*settings, f"train.steps={run.step}", status=1).weights == weights


def test_a_stop_finds_a_checkpoint_among_frequent_ones(run):
    stop = "alerts.stop=['no_signal']", "train.checkpoint_every=2", "train.steps=30"
    run.train(f"rewards=[{function('constant')}]", *stop, status=1)
    assert "at step 10, for no_signal. The model of step 4," in run.stderr


@pytest.mark.slow
def test_runs_that_learn_from_examples_are_compared_row_by_row(tmp_path, tiny, addresses):
    rows = [
        {"prompt": f"the {number}", "response": " cat" * (1 + number % 3)} for number in range(40)
    ]
    settings = ["algorithm=sft", "rewards=[]", "data.held_out=12"]
    short, long = (Run(tmp_path / name, tiny(), addresses, rows) for name in ("short", "long"))
    short.train(*settings, "train.steps=1")
    long.train(*settings, "train.steps=8")
    (last,) = read_lines(long.dir / "evaluations.jsonl")[-1:]
    assert last["metrics"]["nll"] == pytest.approx(long.metrics[-1]["eval/loss"], rel=1e-5)
    assert '"title": "Better"' in (long.dir / "report.html").read_text()
    assert "0/12" in quartet("compare", short.dir, long.dir, "--gate=main")
    assert "is worse" in quartet("compare", long.dir, short.dir, "--gate=main", status=1)


def test_kto_has_a_verdict_until_its_held_out_data_changes(tmp_path, tiny, addresses):
    rows = [{"prompt": f"{n}", "response": "ab"[n % 2], "label": n % 2} for n in range(12)]
    run = Run(tmp_path, tiny(), addresses, rows)
    settings = ["algorithm=kto", "rewards=[]", "train.batch_size=4", "data.eval=held.jsonl"]
    for steps, held_out, title in ((2, rows[:4], "Too little"), (3, rows[4:8], "Not measured")):
        write_lines(tmp_path / "held.jsonl", held_out)
        run.train(*settings, f"train.steps={steps}")
        assert title in (run.dir / "report.html").read_text()
