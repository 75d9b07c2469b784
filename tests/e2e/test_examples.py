"""The examples, on the real models that they name."""

import os
import statistics
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import save_parrot
from tests.support.runs import QUARTET, read_lines, write_lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
EXAMPLES = Path(__file__).parents[2] / "examples"


def train(example, folder, *overrides):
    config = EXAMPLES / example / f"{example}.toml"
    subprocess.run([QUARTET, "train", config, f"run.dir={folder}", *overrides], check=True)
    return read_lines(folder / "metrics.jsonl")


@torch.no_grad()
def mean_nll(samples):
    """Mean nats per token under GPT-2, which took no part in training."""
    name = "openai-community/gpt2"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    texts = [tokenizer(s["prompt"] + s["response"], return_tensors="pt").input_ids for s in samples]
    return statistics.mean(model(input_ids=ids, labels=ids).loss.item() for ids in texts)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["algorithm=ppo"],
        pytest.param(
            ["rollout.engine=vllm", "train.ranks=2", "weights.transport=collective"],
            marks=pytest.mark.vllm,
        ),
    ],
    ids=["grpo", "ppo", "vllm"],
)
def test_reviews_turn_positive_and_stay_english(tmp_path, overrides):
    metrics = train("sentiment", tmp_path, *overrides)
    samples = read_lines(tmp_path / "samples.jsonl")
    before, after = samples[:64], samples[-64:]
    words = [sample["response"].split() for sample in after]
    assert metrics[0]["reward/mean"] < 0.65
    assert statistics.mean(row["reward/mean"] for row in metrics[-3:]) >= 0.9
    assert mean_nll(after) < mean_nll(before) + 0.3
    assert (
        statistics.mean(
            len(set(response_words)) / len(response_words)
            for response_words in words
            if response_words
        )
        > 0.75
    )


def test_held_out_accuracy_rises(tmp_path):
    metrics = train("last_word", tmp_path)
    assert metrics[-1]["eval/reward"] > metrics[0]["eval/before/reward"] + 0.3


def play(name, folder, *overrides):
    config = EXAMPLES / "agents" / f"{name}.toml"
    subprocess.run([QUARTET, "train", config, f"run.dir={folder}", *overrides], check=True)
    return read_lines(folder / "metrics.jsonl")


@pytest.mark.parametrize("name", ["calculator", "nim"])
def test_an_agent_improves_on_held_out_rows(tmp_path, name):
    metrics = play(name, tmp_path)
    assert metrics[-1]["eval/reward"] > metrics[0]["eval/before/reward"] + 0.1
    assert max(row["logprob_gap/max"] for row in metrics) < 1e-3


def test_a_model_tuned_on_tool_calls_makes_well_formed_ones_in_an_environment(tmp_path):
    config, metric = EXAMPLES / "agents/tool_use.toml", "eval/before/play_unaided/well_formed"
    unaided = f"environment.function={EXAMPLES}/agents/calculator.py:play_unaided"
    assert play("calculator", tmp_path / "untuned", unaided, "train.steps=1")[0][metric] < 0.2
    subprocess.run([QUARTET, "train", config, f"run.dir={tmp_path}"], check=True)
    first = read_lines(tmp_path / "practice/metrics.jsonl")[0]
    assert first[metric] >= 0.95 and first["eval/before/reward"] >= 0.8


@pytest.mark.parametrize("name", ["guessing", "debate", "coding", "constitution"])
def test_the_other_agents_take_a_step(tmp_path, name):
    small = ["train.steps=1", "rollout.prompts_per_step=2", "rollout.samples_per_prompt=4"]
    (row,) = play(name, tmp_path / "run", *small)
    assert row["turns/mean"] > 1 and row["grad_norm"] > 0 and row["dropped_episodes"] < 3
    if name == "constitution":
        config = EXAMPLES / "methods/dpo.toml"
        data = f"data={{train='{tmp_path}/run/records.jsonl'}}"
        subprocess.run([QUARTET, "train", config, data, "--dry-run"], check=True)


def train_on_gsm8k(folder, model):
    """Two small steps, with the first four test questions held out."""
    if "QUARTET_DATA" not in os.environ:
        pytest.skip("needs GSM8K under QUARTET_DATA")
    data = Path(os.environ["QUARTET_DATA"], "gsm8k")
    write_lines(folder / "held_out.jsonl", read_lines(data / "test.jsonl")[:4])
    return train(
        "gsm8k",
        folder / "run",
        f"model.name={model}",
        f"data.train={data}/train.jsonl",
        f"data.eval={folder}/held_out.jsonl",
        "train.steps=2",
        "rollout.prompts_per_step=2",
        "rollout.samples_per_prompt=4",
        "rollout.max_new_tokens=64",
    )


def test_the_gsm8k_recipe_grades_every_response_of_a_small_model(tmp_path):
    metrics = train_on_gsm8k(tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert [row["dropped_episodes"] for row in metrics] == [0, 0]
    assert (metrics[0]["eval/before/ungraded"], metrics[-1]["eval/ungraded"]) == (0, 0)


def test_the_gsm8k_recipe_marks_only_the_right_answer_right(tmp_path):
    """The held-out answers are 18, 3, 70000 and 540, and the model always says 540."""
    metrics = train_on_gsm8k(tmp_path, save_parrot(tmp_path / "model", "\\boxed{540}"))
    answered = read_lines(tmp_path / "run/evaluations.jsonl")[-1]["prompts"]
    assert [row["scores"]["math"] for row in answered] == [0, 0, 0, 1]
    assert metrics[-1]["eval/math"] == 0.25
