"""Quantized checkpoints, in each role that takes them."""

import json
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.families import FAMILIES, save_family
from tests.support.family_check import assert_gives, published, train_reward_model
from tests.support.models import make_tokenizer
from tests.support.runs import Run, quartet
from tests.support.services import refused

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
PAIRS = oracle.random_pairs()
BATCH = training_batch(PAIRS)
LORA = {"adapter": {"rank": 4, "alpha": 8}}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
slow = pytest.mark.slow


def quantize(source, folder, kind=transformers.AutoModelForCausalLM, dtype="float32", **settings):
    config = transformers.BitsAndBytesConfig(**settings)
    model = kind.from_pretrained(source, quantization_config=config, dtype=dtype, device_map="cpu")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load(kind, folder, **options):
    model = kind.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)
    for module in model.modules():
        # Where a CPU can, bitsandbytes would infer in bfloat16.
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize(
    ("name", "settings", "spec"),
    [
        ("llama", NF4, {}),
        pytest.param("llama", {"load_in_4bit": True}, {"four_bit": True}, marks=slow),
        pytest.param("llama", {**NF4, "bnb_4bit_quant_storage": "bfloat16"}, {}, marks=slow),
        pytest.param("gpt2", NF4, {}, marks=slow),
        pytest.param("qwen3_moe", NF4, {}, marks=slow),
        pytest.param("gemma3", NF4, {}, marks=slow),
        pytest.param(
            "qwen3_5",
            {**NF4, "llm_int8_skip_modules": ["lm_head", "model.language_model.layers.1.mlp"]},
            {},
            marks=slow,
        ),
    ],
)
async def test_an_adapter_trains_beside_stored_four_bit_weights(
    services, tmp_path, name, settings, spec
):
    family = FAMILIES[name]
    kind, plain = family.model_class, save_family(tmp_path / "plain", family)
    base = quantize(plain, tmp_path / "base", kind, **settings)
    async with services.trainer() as trainer:
        await trainer.load(base, spec=LORA | spec)
        before = await trainer.forward(BATCH)
        await trainer.step(BATCH, learning_rate=1e-2)
        after = await trainer.forward(BATCH)
        merged = published(family, await trainer.export(tmp_path / "merged"))
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    assert abs(after - before).max() > 0.05
    adapted = peft.PeftModel.from_pretrained(load(kind, base), adapter)
    for model, expected in ((load(kind, base), before), (merged, after), (adapted, after)):
        np.testing.assert_allclose(oracle.logprobs(model, PAIRS).detach(), expected, atol=1e-4)


@slow
@pytest.mark.parametrize("precision", ["FLOAT32", "BFLOAT16"])
@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
async def test_it_runs_in_the_precision_of_the_run(services, tiny, tmp_path, stored, precision):
    base = quantize(tiny(), tmp_path / "base", dtype=stored, bnb_4bit_compute_dtype=stored, **NF4)
    async with services.trainer() as trainer:
        await trainer.load(base, precision=precision, spec=LORA)
        assert not trainer.loaded.padding_reason
        await trainer.step(BATCH, learning_rate=1e-2)
        logprobs = await trainer.forward(BATCH)
        out = await trainer.export(tmp_path / "out")
    assert json.loads(Path(out, "config.json").read_text())["dtype"] == precision.lower()
    error = abs(oracle.logprobs(oracle.load(out), PAIRS).detach().numpy() - logprobs)
    assert error.mean() < (1e-4 if precision == "FLOAT32" else 0.03)


@slow
@pytest.mark.parametrize("skipped", [None, ["lm_head"]])
async def test_it_takes_a_new_reward_head(services, tiny, tmp_path, skipped):
    base = quantize(tiny(), tmp_path / "base", llm_int8_skip_modules=skipped, **NF4)
    async with services.trainer() as trainer:
        ids, score = await train_reward_model(trainer, base)
        out = await trainer.export(tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    assert model(input_ids=ids).logits.item() == pytest.approx(score, abs=1e-4)


@slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5", "mistral3"])
async def test_float8_weights_are_trained_and_exported_as_plain_ones(services, tmp_path, name):
    family = FAMILIES[name]
    base = save_family(tmp_path / "base", family)
    # As published, with the other weights in bfloat16.
    stored = {
        key: tensor.bfloat16() for key, tensor in load_file(f"{base}/model.safetensors").items()
    }
    for key in [key for key in stored if key.endswith("up_proj.weight") and "vis" not in key]:
        stored[key] = (stored[key] * 4).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = torch.full([n // 32 for n in stored[key].shape], 1 / 4)
    save_file(stored, f"{base}/model.safetensors", {"format": "pt"})
    config, settings = Path(base, "config.json"), {"quant_method": "fp8"}
    settings = {"quantization_config": settings | {"weight_block_size": [32, 32]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    async with services.trainer() as trainer:
        await trainer.load(base, spec=LORA)
        await trainer.step(BATCH, learning_rate=1e-2)
        logprobs, out = await trainer.forward(BATCH), await trainer.export(tmp_path / "out")
    assert "quantization_config" not in Path(out, "config.json").read_text()
    assert_gives(published(family, out), PAIRS, logprobs)


@slow
async def test_a_trainer_refuses_to_train_what_it_could_not_export(services, tiny, tmp_path):
    async with services.trainer() as trainer:
        with refused("INVALID_ARGUMENT", "needs model.lora_rank"):
            await trainer.load(quantize(tiny(), tmp_path / "4", **NF4))
        with refused("INVALID_ARGUMENT", "8-bit, which cannot be trained"):
            await trainer.load(quantize(tiny(), tmp_path / "8", load_in_8bit=True), spec=LORA)


@slow
@pytest.mark.parametrize("frozen", [NF4, {"load_in_8bit": True}], ids=["4-bit", "8-bit"])
def test_ppo_runs_with_every_model_quantized(tiny, tmp_path, addresses, frozen):
    kind = transformers.AutoModelForSequenceClassification
    scorer = tiny(kind=kind, num_labels=1)
    policy = quantize(tiny(), tmp_path / "policy", **NF4)
    run = Run(tmp_path, policy, addresses).train(
        "algorithm=ppo",
        "train.steps=2",
        "train.kl_coef=0.1",
        "model.lora_rank=4",
        f"model.reference={quantize(tiny(), tmp_path / 'reference', **frozen)}",
        f"model.critic={quantize(scorer, tmp_path / 'critic', kind, **NF4)}",
        f"rewards=[{{model='{quantize(scorer, tmp_path / 'reward', kind, **frozen)}'}}]",
    )
    assert run.gap < 1e-3
    quartet("export", run.dir, "--out", tmp_path / "out")
    exported = (
        oracle.load(folder).state_dict() for folder in (tmp_path / "out", run.dir / "model")
    )
    oracle.assert_same_tensors(*exported, 0)
