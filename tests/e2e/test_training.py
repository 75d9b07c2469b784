"""`quartet train` through real services that outlive each run."""

import json
import os
import pty
import statistics
import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import oracle
from tests.support.rewards import letters
from tests.support.runs import PROMPTS, Run, function, write_lines

KEYS = {
    "step",
    "loss",
    "grad_norm",
    "reward/mean",
    "kl",
    "entropy",
    "response_length/mean",
    "logprob_gap/mean",
    "logprob_gap/p99",
    "logprob_gap/max",
    "staleness/max",
    "time/step",
}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("gpt2", ["algorithm=grpo"]), ("gpt2", ["algorithm=ppo", "train.passes=2"])],
)
def test_the_reward_rises_and_the_sampler_stays_with_the_trainer(run, tiny, architecture, settings):
    run.train(
        f"model.name={tiny(architecture)}", "train.steps=30", "rollout.temperature=0.7", *settings
    )
    assert run.gain > 0.15
    assert run.gap < 1e-3
    assert run.metrics[0]["kl"] < 1e-6 < run.metrics[-1]["kl"]
    # Only a step's later updates have a ratio other than 1, and can be clipped.
    first, has_later_updates = run.metrics[0], "train.passes=2" in settings
    assert (first["ratio/min"] < 1 < first["ratio/max"]) == has_later_updates
    assert (0 < first["clip_fraction"] <= 0.5) == has_later_updates


def test_the_run_folder(run, tiny):
    run.train("data.eval=prompts.jsonl", "eval.every=3", "train.checkpoint_every=1")

    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    for row in run.metrics:
        samples = [sample for sample in run.samples if sample["step"] == row["step"]]
        assert row.keys() >= KEYS
        assert ("eval/reward" in row) == (row["step"] >= 3)
        assert ("eval/before/reward" in row) == (row["step"] == 1)
        assert len(samples) == 24
        assert row["reward/mean"] == pytest.approx(statistics.mean(s["reward"] for s in samples))
    for sample in run.samples:
        assert sample["prompt"] == PROMPTS[sample["prompt_id"] - 1]["prompt"]
        assert sample["reward"] == letters("", sample["response"], None)
    assert sorted(p.name for p in (run.dir / "checkpoints").iterdir()) == [
        "step-00000003",
        "step-00000004",
    ]
    assert (
        json.loads((run.dir / "checkpoints/step-00000004/manifest.json").read_text())[
            "format_version"
        ]
        == 1
    )
    assert not (run.dir / "services.json").exists()
    assert not torch.equal(
        oracle.load(run.dir / "model").lm_head.weight, oracle.load(tiny()).lm_head.weight
    )
    assert AutoTokenizer.from_pretrained(run.dir / "model").eos_token == "</s>"
    assert "engine   torch" in run.stdout
    assert "step 4/4  reward" in run.stdout
    assert str(run.dir / "model") in run.stdout
    assert run.stdout.replace("\n", "").isprintable()

    weights, run.config = run.weights, run.dir / "config.toml"
    assert "already taken its 4 steps" in run.train().stdout
    run.train("run.dir=again")
    assert (run.home / "again/model/model.safetensors").read_bytes() == weights


def test_a_terminal_gets_a_progress_bar(run):
    master, terminal = pty.openpty()
    run.environment |= {"TERM": "xterm", "COLUMNS": "120"}
    process = run.start(stdout=terminal)
    os.close(terminal)
    shown = b""
    with (
        os.fdopen(master, "rb", buffering=0) as screen,
        pytest.raises(OSError, match="Input/output"),
    ):
        while part := screen.read(4096):
            shown += part
    assert process.wait() == 0
    assert all(word in shown.decode() for word in ("━", "4/4", "reward", "KL", "left"))


def test_labels_and_messages_reach_a_function_as_written(run, tiny):
    labels = ["007", 7, [7], {"a": None}, 1.5]
    write_lines(run.home / "prompts.jsonl", [{"prompt": "Hi", "label": label} for label in labels])
    run.train(f"model.name={tiny(chat=True)}", f"rewards=[{function('echo')}]", "train.epochs=1")
    echoed = [
        key.removeprefix("reward/echo/") for row in run.metrics for key in row if "echo/" in key
    ]
    turns = [{"role": "user", "content": "Hi"}]
    assert sorted(echoed) == sorted(json.dumps(["Hi", label, turns]) for label in labels)
    assert len(run.samples) == 5 * 8


def test_the_reward_is_the_weighted_sum_and_a_passing_failure_is_retried(run):
    write_lines(run.home / "prompts.jsonl", [{"prompt": "Hi", "label": str(run.home / "failed")}])
    run.train(
        f"rewards=[{function('letters', weight=3)}, {function('flaky', weight=-1)}]",
        "train.steps=1",
    )
    (row,) = run.metrics
    assert (run.home / "failed").exists()
    assert row["reward/flaky"] == 1
    assert row["reward/mean"] == pytest.approx(3 * row["reward/letters"] - 1)


def test_equal_rewards_without_kl_leave_the_weights_alone(run, tiny):
    run.train(f"rewards=[{function('constant')}]", "train.kl_coef=0")
    assert all(row["grad_norm"] == 0 and "kl" not in row for row in run.metrics)
    torch.testing.assert_close(
        oracle.load(run.dir / "model").state_dict(),
        oracle.load(tiny()).state_dict(),
        atol=0,
        rtol=0,
    )


def test_leaving_out_groups_without_advantage_leaves_the_gradient_as_it_was(run):
    """At the first step the KL term has no gradient, but it keeps every group in the batch."""
    settings = [
        "rollout.max_new_tokens=1",
        "rollout.samples_per_prompt=3",
        "rollout.prompts_per_step=20",
        "train.steps=1",
    ]
    whole = run.train(*settings).metrics[0]
    run.dir = run.home / "pruned"
    pruned = run.train(*settings, "train.kl_coef=0", "run.dir=pruned").metrics[0]
    assert pruned["entropy"] != whole["entropy"]
    assert pruned["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (function("raises"), "KeyError: 'no such answer' (rewards.py, line"),
        pytest.param(function("not_a_number"), "returned nan", marks=pytest.mark.slow),
        (function("hangs", timeout=0.1), "no answer within its timeout of 0.1 s"),
    ],
    ids=["raises", "nan", "hangs"],
)
def test_a_scorer_that_keeps_failing_stops_the_run_before_any_update(run, reward, message):
    run.train(f"rewards=[{reward}]", "rollout.prompts_per_step=1", status=1)
    assert message in run.stderr
    assert len(run.stderr.splitlines()) == 2
    assert not run.metrics


def test_a_sampler_that_strays_from_the_trainer_stops_the_run(run):
    run.train("model.precision=bfloat16", "train.max_logprob_gap=1e-7", status=1)
    assert "more than train.max_logprob_gap" in run.stderr
    assert not run.metrics


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=1", "did you mean train.steps?"),
        ("data.train=gone.jsonl", "gone.jsonl: No such file"),
        ("data.eval=bad.jsonl", "bad.jsonl, line 2"),
        ("data.train=long.jsonl", "line 1: the prompt has 201 tokens"),
        ("model.name=./gone", "cannot load the model ./gone"),
        ("rewards=[{model='./gone'}]", "cannot load the model ./gone"),
        ("rewards=[{function='broken.py:f'}]", "broken.py, line 1"),
        ("run.dir=.", "not a run's"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, tiny, override, message):
    run = Run(tmp_path, tiny())
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    (tmp_path / "broken.py").write_text("def f(:")
    write_lines(tmp_path / "long.jsonl", [{"prompt": "x" * 200}])
    run.train(override, status=2)
    assert message in run.stderr
    assert len(run.stderr.splitlines()) == 1
    assert not run.dir.exists()


def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, tiny):
    run = Run(tmp_path, tiny()).train("--dry-run", "rollout.max_new_tokens=122")
    assert "4 steps of 3 prompts x 8 samples" in run.stdout
    assert "3 of them leave room for fewer than 122 new tokens" in run.stdout
    assert not run.dir.exists()


def test_help_imports_nothing_heavy():
    code = "import sys, quartet_coordinator.cli.app; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "transformers", "grpc", "numpy", "pydantic"} & set(imported)


@pytest.mark.slow
def test_a_step_of_many_groups_scores_each_episode_once(run):
    run.train(
        "rollout.prompts_per_step=401",
        "rollout.samples_per_prompt=2",
        "train.steps=1",
        "rollout.max_new_tokens=40",
    )
    assert len(run.samples) == 802
    assert all(sample["reward"] == letters("", sample["response"], None) for sample in run.samples)
    assert run.metrics[0]["kl"] < 1e-6
    assert run.gap < 1e-3
