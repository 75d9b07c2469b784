"""In bfloat16, `model/` keeps what a LoRA run gained. `-s` shows the metrics."""

import os
from pathlib import Path

import pytest
import tomli_w
import torch
import transformers

from tests.support.runs import quartet, read_lines, write_lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def short_chats(split, count):
    rows = read_lines(Path(os.environ["QUARTET_DATA"], "dolly", f"{split}.jsonl"))
    rows = [r for r in rows if not r["context"] and len(r["instruction"] + r["response"]) < 200]
    turns = [(("user", row["instruction"]), ("assistant", row["response"])) for row in rows[:count]]
    return [{"messages": [{"role": r, "content": text} for r, text in chat]} for chat in turns]


@torch.no_grad()
def plain_loss(name, chats):
    """The mean over the answers' tokens, with the model loaded as its config says."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert model.dtype == torch.bfloat16
    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(name), []
    for question, answer in (chat["messages"] for chat in chats):
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template([question, answer])["input_ids"])
        # The template's line break after the stop token is never sampled.
        ids = ids[: ids.tolist().index(tokenizer.eos_token_id, len(prompt)) + 1]
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1].float()
        losses.append(
            torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none")
        )
    return torch.cat(losses).mean().item()


def test_the_merged_model_keeps_the_runs_gain(tmp_path):
    if "QUARTET_DATA" not in os.environ:
        pytest.skip("needs QUARTET_DATA")
    write_lines(tmp_path / "train.jsonl", short_chats("train", 200))
    write_lines(tmp_path / "test.jsonl", held_out := short_chats("test", 48))
    settings = {
        "algorithm": "sft",
        "model": {"name": MODEL, "precision": "bfloat16", "lora_rank": 16},
        "data": {"train": "train.jsonl", "eval": "test.jsonl", "messages_key": "messages"},
        "train": {"steps": 100, "batch_size": 2},
    }
    (tmp_path / "sft.toml").write_text(tomli_w.dumps(settings))
    quartet("train", "sft.toml", cwd=tmp_path)
    first, *_, last = read_lines(tmp_path / "runs/sft/metrics.jsonl")
    reported = first["eval/before/loss"], last["eval/loss"]
    saved = [plain_loss(name, held_out) for name in (MODEL, tmp_path / "runs/sft/model")]
    print(f"held-out loss: {reported} in the run, and {saved} in plain transformers")
    assert saved[0] == pytest.approx(reported[0], abs=0.02)
    assert reported[0] - reported[1] > 0.1
    assert saved[0] - saved[1] >= 0.95 * (reported[0] - reported[1])
