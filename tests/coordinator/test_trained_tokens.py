"""Which tokens an adapter trains, and what is refused before anything loads."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from quartet.errors import InputError
from quartet.stored_rows import StoredMatrix
from quartet_coordinator.config.load import make_config
from quartet_coordinator.data.tokens import Encoder
from quartet_coordinator.runtime.trained_tokens import describe_tokens, plan_tokens
from tests.support.models import VOCAB
from tests.support.untrained import CALL, CLOSE, OPEN, save_base, template


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def load(tmp_path):
    (tmp_path / "chat.jinja").write_text(template())

    def make(name, data=None, **model):
        data = {"chat_template": str(tmp_path / "chat.jinja")} if data is None else data
        model = {"name": name, "lora_rank": 4, **model}
        settings = {"algorithm": "sft", "model": model, "data": {"train": "rows.jsonl", **data}}
        config = make_config(settings, tmp_path, "test")
        return config, Encoder.of(config)

    return make


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "bloom"])
@pytest.mark.parametrize("untrained", [False, True])
def test_the_templates_untrained_tokens_are_found(load, tmp_path, architecture, untrained):
    folder = save_base(tmp_path / "base", architecture, untrained=untrained)
    plan = plan_tokens(*load(folder), None)
    assert (plan.trained, plan.unchecked) == ([OPEN, CLOSE, CALL] if untrained else [], "")


def test_a_chat_model_needs_none_for_tokens_that_it_never_writes(load, tmp_path):
    folder = save_base(tmp_path / "chat")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.embed_tokens.weight.data[[OPEN, CLOSE]] = 0.03 * torch.randn(2, 64)
    model.lm_head.weight.data[CLOSE] += 0.03 * torch.randn(64)
    model.save_pretrained(folder)
    assert plan_tokens(*load(folder), None).trained == []


def test_plain_text_needs_none(load, base):
    assert plan_tokens(*load(base, data={}), None).trained == []


def test_a_list_or_a_checkpoint_decides(load, base):
    assert plan_tokens(*load(base, lora_tokens=["<|close|>"]), None).trained == [CLOSE]
    assert plan_tokens(*load(base), []).trained == []
    plan = plan_tokens(*load(base, lora_tokens=[], special_tokens=["<|open|>", "<x>"]), None)
    assert plan.new == plan.trained == [VOCAB + 8]
    with pytest.raises(InputError, match="'<y>', which is not a token"):
        plan_tokens(*load(base, lora_tokens=["<y>"]), None)


def test_weights_that_cannot_be_read_are_announced(load, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "other")
    (folder / "model.safetensors").unlink()
    config, policy = load(str(folder))
    (line,) = describe_tokens(policy, plan_tokens(config, policy, None))
    assert "name any in model.lora_tokens" in line


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"special_tokens": ["<x>", "<x>"]}, "should come once"),
        ({"special_tokens": [" <x>"]}, "no space"),
        ({"lora_rank": None, "lora_tokens": []}, "needs model.lora_rank"),
    ],
)
def test_bad_settings_are_refused(load, base, model, message):
    with pytest.raises(InputError, match=message):
        load(base, **model)


def test_a_reference_gets_added_tokens_and_a_teacher_must_have_them(load, base):
    _, policy = load(base, special_tokens=["<x>"])
    policy.check_reads_alike(base)
    with pytest.raises(InputError, match="another vocabulary"):
        policy.check_reads_alike(base, is_teacher=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_are_read_from_shards(base, tmp_path, dtype):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(Path(tmp_path).glob("*.safetensors"))) > 2
    rows = StoredMatrix.find(str(tmp_path), "lm_head", VOCAB + 8).rows(ids := [0, 3, 200, CLOSE])
    np.testing.assert_array_equal(rows, model.lm_head.weight[ids].detach().float())
