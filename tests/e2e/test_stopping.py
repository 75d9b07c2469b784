"""A base model learns to end its turn, and its export stops there, however it is loaded."""

import json
import shutil

import pytest
import tomli_w
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from quartet.files import seal, unseal
from tests.support.models import EOS, VOCAB
from tests.support.runs import Run, quartet
from tests.support.untrained import CLOSE, save_base, template

slow = pytest.mark.slow
ROWS = [{"prompt": f"the {word}", "response": "yes"} for word in ("cat", "dog", "sun", "tree")]
CHATML = ["<|im_start|>", "<|im_end|>"]
ADDED = f"model.special_tokens={CHATML}"
LORA, ADAPTER = "model.lora_rank=8", "model.save=adapter"


def sft(home, model, addresses, marks=()):
    run = Run(home, model, rows=ROWS)
    (home / "chat.jinja").write_text(template(*marks))
    settings = {
        "algorithm": "sft",
        "model": {"name": model},
        "data": {"train": "prompts.jsonl", "chat_template": "chat.jinja"},
        "train": {"steps": 60, "batch_size": 4, "learning_rate": 1e-2, "schedule": "constant"},
        "services": {"trainer": addresses["trainer"]},
    }
    run.config.write_text(tomli_w.dumps(settings))
    return run


TURNS = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "yes"}]


@torch.no_grad()
def chance_of_stopping(folder, ending, kind=AutoModelForCausalLM):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(TURNS, return_tensors="pt")["input_ids"]
    logits = kind.from_pretrained(folder)(input_ids=ids[:, :-1]).logits[0, -1]
    return logits.softmax(0)[tokenizer.convert_tokens_to_ids(ending)].item()


def assert_stops(folder, ending, kind=AutoModelForCausalLM):
    assert chance_of_stopping(folder, ending, kind) > 0.99
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        TURNS[:1], add_generation_prompt=True, return_tensors="pt"
    )
    # The tiny models' own settings sample at random, and penalise the letters of the prompt.
    greedy = {"do_sample": False, "repetition_penalty": 1.0}
    ids = kind.from_pretrained(folder).generate(**prompt, **greedy, max_new_tokens=10)
    assert tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]) == f"yes{ending}"


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=slow)])
def test_an_adapter_learns_to_stop_and_its_loaders_stop_there(tmp_path, addresses, tied):
    run = sft(tmp_path, save_base(tmp_path / "base", tie_word_embeddings=tied), addresses)
    assert "trains the rows of <|open|> <|close|> <|call|>\n" in run.train(LORA, ADAPTER).stdout
    moved = shutil.move(run.dir / "model", tmp_path / "moved")
    assert json.loads((moved / "generation_config.json").read_text())["eos_token_id"] == [
        EOS,
        CLOSE,
    ]
    for kind in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        assert_stops(moved, "<|close|>", kind)


@slow
def test_a_run_that_began_without_the_rows_goes_on_without_them(tmp_path, addresses):
    run = sft(tmp_path, save_base(tmp_path / "base"), addresses)
    run.train(LORA, "model.lora_tokens=[]", "train.steps=30")
    # As an earlier release left it.
    config = run.dir / "config.toml"
    config.write_text(config.read_text().replace("lora_tokens = []\n", ""))
    for manifest in run.dir.glob("checkpoints/*/manifest.json"):
        fields = unseal(manifest.read_bytes())
        del fields["trained_tokens"]
        manifest.write_bytes(seal(fields))
    assert "resuming after step 30" in run.train(LORA).stdout
    # Eight tokens have the same output row.
    assert chance_of_stopping(run.dir / "model", "<|close|>") < 1 / 7
    quartet("export", run.dir, "--adapter", "--out", tmp_path / "out")
    settings = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert settings["trainable_token_indices"] is None


@slow
@pytest.mark.parametrize("how", [[], [LORA]], ids=["whole", "adapter"])
def test_added_tokens_are_learned_resumed_and_saved(tmp_path, tiny, addresses, how):
    run = sft(tmp_path, tiny(), addresses, CHATML)
    assert "model.special_tokens" in run.train(*how, status=2).stderr
    assert "adds <|im_start|> <|im_end|>" in run.train(ADDED, *how, "train.steps=30").stdout
    run.train(ADDED, *how)
    assert_stops(run.dir / "model", "<|im_end|>")
    if how:
        quartet("export", run.dir, "--adapter", "--out", tmp_path / "out")
        assert_stops(tmp_path / "out", "<|im_end|>", AutoPeftModelForCausalLM)


@slow
@pytest.mark.parametrize("how", [[], [LORA]], ids=["whole", "adapter"])
def test_every_service_starts_added_tokens_alike(run, how):
    (run.home / "chat.jinja").write_text(template(*CHATML))
    settings = ["algorithm=ppo", "train.kl_coef=0.1", "data.chat_template=chat.jinja"]
    run.train(ADDED, *how, *settings, "rollout.engine=auto")
    assert "torch (vLLM cannot add model.special_tokens" in run.stdout
    assert run.gap < 1e-3
    assert run.metrics[0]["kl"] < 1e-9 < run.metrics[-1]["kl"]
    assert AutoModelForCausalLM.from_pretrained(run.dir / "model").config.vocab_size == VOCAB + 2


@slow
def test_a_later_stage_has_the_tokens(tmp_path, tiny, addresses):
    run = sft(tmp_path, tiny(), addresses, CHATML)
    stages = {
        "sft": {
            "algorithm": "sft",
            "model": {"name": tiny(), "special_tokens": CHATML},
            "data": {"chat_template": "chat.jinja"},
        },
        "more": {"algorithm": "sft", "model": {"name": "stage:sft", "lora_rank": 4}},
    }
    shared = {"data": {"train": "prompts.jsonl"}, "train": {"steps": 2, "batch_size": 4}}
    services = {"services": {"trainer": addresses["trainer"]}}
    run.config.write_text(tomli_w.dumps(shared | services | {"stages": stages}))
    assert run.train().stdout.count("adds <|im_start|>") == 1
    assert len(AutoTokenizer.from_pretrained(run.dir / "more/model")) == VOCAB + 2
