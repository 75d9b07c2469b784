"""Commands that are given an adapter. The oracle is peft."""

import json
import math
import shutil

import numpy as np
import pytest
import tomli_w
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForSequenceClassification

from tests.e2e.test_stopping import ADAPTER, LORA, assert_stops, sft
from tests.support import oracle
from tests.support.adapters import logprobs, save_peft_adapter
from tests.support.models import END_OF_TURN, EOS, make_tokenizer
from tests.support.runs import Run, quartet, read_lines, timeless, write_lines
from tests.support.untrained import save_base

slow = pytest.mark.slow
PAIRS = oracle.random_pairs()
CHOICES = [{"prompt": f"the {n}", "chosen": " yes", "rejected": " no"} for n in range(4)]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory, tiny):
    folder = str(tmp_path_factory.mktemp("theirs"))
    settings = {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}
    return folder, save_peft_adapter(folder, tiny(), **settings)


@pytest.mark.parametrize("reference", ["trainer", pytest.param("service", marks=slow)])
def test_rl_goes_on_from_an_adapter_which_is_its_reference(
    tmp_path, addresses, tiny, theirs, reference
):
    folder, start = theirs
    run = Run(tmp_path, folder, addresses)
    named = [f"model.reference={folder}"] if reference == "service" else []
    run.train("train.kl_coef=0.1", ADAPTER, *named)
    assert run.metrics[0]["kl"] < 1e-6 < 1e-3 < run.metrics[-1]["kl"]
    assert run.gap < 1e-3
    result = AutoPeftModelForCausalLM.from_pretrained(run.dir / "model")
    assert result.peft_config["default"].base_model_name_or_path == tiny()
    moved = np.abs(logprobs(result, PAIRS) - logprobs(start, PAIRS)).mean()
    assert 0 < moved < np.abs(logprobs(result, PAIRS) - logprobs(oracle.load(tiny()), PAIRS)).mean()


def dpo(home, model, addresses):
    run = Run(home, model, rows=CHOICES)
    settings = {
        "algorithm": "dpo",
        "model": {"name": model},
        "data": {"train": "prompts.jsonl"},
        "train": {"steps": 4, "batch_size": 2, "learning_rate": 1e-3, "schedule": "constant"},
        "services": {"trainer": addresses["trainer"]},
    }
    run.config.write_text(tomli_w.dumps(settings))
    return run


@slow
def test_dpo_with_dropout_resumes_as_if_it_had_not_stopped(tmp_path, addresses, theirs):
    plain, whole, cut = (dpo(tmp_path / name, theirs[0], addresses) for name in "abc")
    assert plain.train().metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    whole.train("model.lora_dropout=0.2")
    cut.train("model.lora_dropout=0.2", "train.steps=2").train("model.lora_dropout=0.2")
    assert timeless(cut.metrics) == timeless(whole.metrics)
    assert cut.weights == whole.weights != plain.weights
    quartet("export", cut.dir, "--adapter", "--out", tmp_path / "out")
    adapter = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    merged = logprobs(oracle.load(cut.dir / "model"), PAIRS)
    np.testing.assert_allclose(logprobs(adapter, PAIRS), merged, atol=1e-3)


@slow
@pytest.mark.parametrize("step", ["", "@4"])
def test_a_run_that_saved_an_adapter_is_a_model(tmp_path, addresses, tiny, step):
    first = dpo(tmp_path / "first", tiny(), addresses).train("model.lora_rank=4", ADAPTER)
    second = dpo(tmp_path / "second", f"{first.dir}{step}", addresses)
    second.train("train.learning_rate=0", "train.steps=1")
    expected = logprobs(AutoPeftModelForCausalLM.from_pretrained(first.dir / "model"), PAIRS)
    assert np.abs(expected - logprobs(oracle.load(tiny()), PAIRS)).max() > 1e-2
    result = logprobs(oracle.load(second.dir / "model"), PAIRS)
    np.testing.assert_allclose(result, expected, atol=1e-3)


@slow
def test_a_resume_refuses_a_changed_base_model(tmp_path, addresses, tiny):
    base = shutil.copytree(tiny(), tmp_path / "base")
    save_peft_adapter(tmp_path / "theirs", str(base))
    run = dpo(tmp_path / "run", str(tmp_path / "theirs"), addresses).train("train.steps=1")
    shutil.copy(f"{tiny(seed=1)}/model.safetensors", base)
    assert f"{base} has changed" in run.train(status=2).stderr


@slow
@pytest.mark.parametrize(
    "settings",
    [
        ["algorithm=ppo"],
        ["algorithm=on-policy-distill", "model.teacher=ADAPTER", "rewards=[]"],
    ],
    ids=["critic", "teacher"],
)
def test_an_adapter_as_a_critic_or_a_teacher(tmp_path, addresses, theirs, settings):
    run = Run(tmp_path, theirs[0], addresses)
    run.train("train.steps=2", *(setting.replace("ADAPTER", theirs[0]) for setting in settings))
    assert run.gap < 1e-3
    if "rewards=[]" in settings:
        # The teacher is the policy itself, and not its base model.
        assert run.metrics[0]["grad_norm"] < 1e-3


@slow
def test_quartets_own_adapter_goes_on_with_its_rows_and_outlives_its_run(tmp_path, addresses):
    first = sft(tmp_path / "first", save_base(tmp_path / "base"), addresses).train(LORA, ADAPTER)
    second = sft(tmp_path / "second", str(first.dir / "model"), addresses)
    second.config.write_text(second.config.read_text().replace('chat_template = "chat.jinja"', ""))
    second.train(ADAPTER, "train.steps=2", "train.learning_rate=1e-5")
    assert "trains the rows of <|open|> <|close|> <|call|>\n" in second.stdout
    assert second.metrics[0]["loss"] < 0.05
    shutil.rmtree(first.dir)
    assert_stops(second.dir / "model", "<|close|>", AutoPeftModelForCausalLM)


@slow
def test_generate_and_score_take_adapters(tmp_path, run, addresses, tiny, theirs):
    def job(*arguments):
        services = [f"services.{role}={addresses[role]}" for role in ("rollout", "reward")]
        quartet(*arguments, *services, cwd=run.home, env=run.environment)

    (folder, policy), tokenizer = theirs, make_tokenizer()
    write_lines(run.home / "rows.jsonl", [{"prompt": "the cat", "response": " sat"}])
    job("generate", folder, "rows.jsonl", "--out=a.jsonl", "--temperature=0", "--max-new-tokens=6")
    prompt = torch.tensor([tokenizer.encode("the cat")])
    ids = policy.generate(prompt, max_new_tokens=6, do_sample=False, repetition_penalty=1.0)
    text = tokenizer.decode([i for i in ids[0, prompt.shape[1] :] if i not in (EOS, END_OF_TURN)])
    assert read_lines(run.home / "a.jsonl")[0]["response"] == text

    classifier = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    scorer = save_peft_adapter(tmp_path / "scorer", tiny(), classifier, task="SEQ_CLS")
    job("score", tmp_path / "scorer", "rows.jsonl", "--out=b.jsonl")
    expected = scorer(torch.tensor([tokenizer.encode("the cat sat")])).logits.item()
    assert read_lines(run.home / "b.jsonl")[0]["score"] == pytest.approx(expected, abs=1e-4)


@slow
def test_a_reward_models_adapter_scores_as_its_merged_model(tmp_path, addresses, theirs):
    run = dpo(tmp_path, theirs[0], addresses)
    write_lines(tmp_path / "usual.jsonl", [{"prompt": "the cat", "response": " sat"}])
    run.train("algorithm=reward-model", "data.reference=usual.jsonl", ADAPTER)
    quartet("export", run.dir, "--merged", "--out", tmp_path / "merged")
    write_lines(tmp_path / "rows.jsonl", [{"prompt": "the 1", "response": " yes"}])
    scores = []
    for number, model in enumerate([run.dir / "model", tmp_path / "merged"]):
        options = f"--out={number}.jsonl", f"services.reward={addresses['reward']}"
        quartet("score", model, "rows.jsonl", *options, cwd=tmp_path, env=run.environment)
        scores.append(read_lines(tmp_path / f"{number}.jsonl")[0]["score"])
    assert json.loads((run.dir / "model/head_config.json").read_text())["reward_offsets"] != [0]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
