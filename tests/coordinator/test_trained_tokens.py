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
def encoder(tmp_path):
    (tmp_path / "chat.jinja").write_text(template())

    def make(name, data=None, **model):
        data = {"chat_template": str(tmp_path / "chat.jinja")} if data is None else data
        model = {"name": name, "lora_rank": 4, **model}
        settings = {"algorithm": "sft", "model": model, "data": {"train": "rows.jsonl", **data}}
        return Encoder(make_config(settings, tmp_path, "test"))

    return make


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "bloom"])
@pytest.mark.parametrize("untrained", [False, True])
def test_the_templates_untrained_tokens_are_found(encoder, tmp_path, architecture, untrained):
    folder = save_base(tmp_path / "base", architecture, untrained=untrained)
    plan = plan_tokens(encoder(folder), None)
    assert (plan.trained, plan.unchecked) == ([OPEN, CLOSE, CALL] * untrained, "")


def test_a_chat_model_needs_none_for_tokens_that_it_never_writes(encoder, tmp_path):
    folder = save_base(tmp_path / "chat")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.model.embed_tokens.weight.data[[OPEN, CLOSE]] = 0.03 * torch.randn(2, 64)
    model.lm_head.weight.data[CLOSE] += 0.03 * torch.randn(64)
    model.save_pretrained(folder)
    assert plan_tokens(encoder(folder), None).trained == []


def test_plain_text_needs_none(encoder, base):
    assert plan_tokens(encoder(base, data={}), None).trained == []


def test_a_list_or_a_checkpoint_decides(encoder, base):
    assert plan_tokens(encoder(base, lora_tokens=["<|close|>"]), None).trained == [CLOSE]
    assert plan_tokens(encoder(base), []).trained == []
    plan = plan_tokens(encoder(base, lora_tokens=[], special_tokens=["<|open|>", "<x>"]), None)
    assert plan.new == plan.trained == [VOCAB + 8]
    with pytest.raises(InputError, match="'<y>', which is not a token"):
        plan_tokens(encoder(base, lora_tokens=["<y>"]), None)


def test_weights_that_cannot_be_read_are_announced(encoder, base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "other")
    (folder / "model.safetensors").unlink()
    own = encoder(str(folder))
    assert "name any in model.lora_tokens" in describe_tokens(own, plan_tokens(own, None))[0]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"special_tokens": ["<x>", "<x>"]}, "should come once"),
        ({"special_tokens": [" <x>"]}, "no space"),
        ({"lora_rank": None, "lora_tokens": []}, "needs model.lora_rank"),
    ],
)
def test_bad_settings_are_refused(encoder, base, model, message):
    with pytest.raises(InputError, match=message):
        encoder(base, **model)


def test_a_reference_gets_added_tokens_and_a_teacher_must_have_them(encoder, base):
    own = encoder(base, special_tokens=["<x>"])
    own.check_reads_alike(base)
    model = own.config.model.model_copy(update={"teacher": base})
    with pytest.raises(InputError, match="another vocabulary"):
        Encoder(own.config.model_copy(update={"model": model})).check_reads_alike(base)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rows_are_read_from_shards(base, tmp_path, dtype):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(Path(tmp_path).glob("*.safetensors"))) > 2
    rows = StoredMatrix.find(str(tmp_path), "lm_head", VOCAB + 8).rows(ids := [0, 3, 200, CLOSE])
    np.testing.assert_array_equal(rows, model.lm_head.weight[ids].detach().float())
