"""The much used families of models, in the form in which they are published."""

import json
from importlib.util import find_spec

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from quartet.v1 import trainer_pb2
from quartet_trainer.state_files import Index, StateWriter
from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.families import FAMILIES, save_family
from tests.support.family_check import (
    assert_exported_whole,
    assert_gives,
    check_family,
    documented_rows,
    published,
    train_reward_model,
)
from tests.support.models import TEMPLATE
from tests.support.runs import Run, quartet

QUICK = ("qwen3_5", "gemma4")
PAIRS = oracle.random_pairs()
BATCH = training_batch(PAIRS)
LORA = {"adapter": {"rank": 4, "alpha": 8}}
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=slow) for name in FAMILIES]
)
async def test_a_family_does_what_the_table_says(services, tmp_path, name):
    row = await check_family(services, FAMILIES[name], tmp_path)
    if name == "gemma3n" and find_spec("timm"):
        assert "refused" not in row
    else:
        assert row in documented_rows(), "run python -m tests.support.family_check"


@slow
@pytest.mark.parametrize("name", ["gemma3n_text", "gemma4", "llama4", "mamba2", "nemotron_h"])
async def test_it_trains_in_bfloat16(services, tmp_path, name):
    base = save_family(tmp_path / "base", FAMILIES[name])
    async with services.trainer() as trainer:
        await trainer.load(base, precision="BFLOAT16")
        assert (await trainer.step(BATCH)).applied
        logprobs, out = await trainer.forward(BATCH), await trainer.export(tmp_path / "out")
    expected = oracle.logprobs(published(FAMILIES[name], out), PAIRS).detach().numpy()
    assert abs(logprobs - expected).mean() < 0.05


def test_the_table_has_a_row_for_each_family():
    titles = [row.split(" | ")[0].removeprefix("| ") for row in documented_rows()]
    assert titles == [family.title for family in FAMILIES.values()]


@slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5", ["model.lora_rank=4", "model.save=adapter"]),
        ("gemma4", ["train.kl_coef=0.1"]),
        ("mistral3", ["train.kl_coef=0.1"]),
        ("llama4", ["algorithm=ppo"]),
    ],
)
def test_the_command_trains_and_exports_it(tmp_path, addresses, name, settings):
    family = FAMILIES[name]
    base = save_family(tmp_path / "base", family)
    run = Run(tmp_path, base, addresses).train("train.steps=2", *settings)
    assert run.gap < 1e-3
    quartet("export", run.dir, "--out", tmp_path / "out", "--merged")
    with torch.no_grad():
        new = oracle.logprobs(assert_exported_whole(family, base, tmp_path / "out"), PAIRS)
        assert (new - oracle.logprobs(published(family, base), PAIRS)).abs().max() > 0.02
    if "model.save=adapter" in settings:
        model = peft.PeftModel.from_pretrained(published(family, base), run.dir / "model")
    else:
        model = published(family, run.dir / "model")
    assert_gives(model, PAIRS, new)


@slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma4", {"zero_stage": 3}),
        ("llama4", {"zero_stage": 3, "spec": LORA}),
        ("mistral3", {"tensor_parallel": 2}),
        ("mistral3", {"sequence_parallel": 2}),
        ("gemma3", {"spec": {**LORA, "four_bit": True}}),
        ("qwen3_5", {"spec": {**LORA, "four_bit": True}}),
        ("llama4", {"spec": {**LORA, "four_bit": True}}),
        ("falcon", {"spec": {**LORA, "four_bit": True}}),
    ],
)
async def test_it_is_exported_whole_from_any_layout(services, tmp_path, name, settings):
    family = FAMILIES[name]
    base = save_family(tmp_path / "base", family)
    async with services.trainer(2) as trainer:
        await trainer.load(base, optimizer={"weight_decay": 0.1}, **settings)
        await trainer.step(BATCH, learning_rate=3e-3)
        logprobs = await trainer.forward(BATCH)
        exported = await trainer.export(tmp_path / "out")
    assert_gives(assert_exported_whole(family, base, exported), PAIRS, logprobs)


@slow
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
async def test_a_reward_model_keeps_its_tower_and_its_adapter_works(services, tmp_path, name):
    base, kind = save_family(tmp_path / "base", FAMILIES[name]), "SequenceClassification"
    load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
    async with services.trainer() as trainer:
        ids, score = await train_reward_model(trainer, base)
        merged = load(await trainer.export(tmp_path / "merged"))
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
    adapted = peft.PeftModel.from_pretrained(load(base, num_labels=1), adapter)
    for model in (merged, adapted):
        assert model(input_ids=ids).logits.item() == pytest.approx(score, abs=1e-4)


@slow
async def test_an_older_checkpoint_that_holds_the_towers_resumes(services, tmp_path):
    family = FAMILIES["gemma3"]
    base = save_family(tmp_path / "base", family)
    async with services.trainer() as trainer:
        await trainer.load(base)
        await trainer.step(BATCH)
        state, logprobs = await trainer.save(tmp_path / "new"), await trainer.forward(BATCH)
        parameters = dict(published(family, base).named_parameters())
        assert parameters.keys() - state["weight"].keys()
        writer = StateWriter(old := tmp_path / "old", 0, 0)
        writer.add(
            {
                f"{kind}/model.{name}": tensors.get(name, weight.detach() * (kind == "weight"))
                for kind, tensors in state.items()
                for name, weight in parameters.items()
            }
        )
        Index(updates=1, applied_updates=1, scaler={}, files=writer.finish()).write(old)
        await trainer.load(base)
        await trainer.restore(old)
        np.testing.assert_array_equal(await trainer.forward(BATCH), logprobs)
        paths = {"path": str(tmp_path / "out"), "state_path": str(old)}
        await trainer.call("Export", trainer_pb2.ExportRequest(loaded=trainer.request, **paths))
    assert_gives(assert_exported_whole(family, base, tmp_path / "out"), PAIRS, logprobs)


@slow
async def test_a_checkpoint_that_was_stripped_of_its_tower_is_exported_as_text(services, tmp_path):
    base = save_family(tmp_path / "base", FAMILIES["qwen3_5"])
    weights = load_file(file := f"{base}/model.safetensors")
    text = {name: weight.clone() for name, weight in weights.items() if "visual" not in name}
    save_file(text, file, {"format": "pt"})
    async with services.trainer() as trainer:
        await trainer.load(base)
        await trainer.step(BATCH)
        logprobs = await trainer.forward(BATCH)
        assert_gives(oracle.load(await trainer.export(tmp_path / "out")), PAIRS, logprobs)


@slow
@pytest.mark.parametrize("name", ["mistral3", "qwen3_5"])
async def test_a_template_that_only_the_processor_has_is_kept(services, tmp_path, name):
    base = save_family(tmp_path / "base", FAMILIES[name])
    (tmp_path / "base/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    async with services.trainer() as trainer:
        await trainer.load(base)
        out = await trainer.export(tmp_path / "out")
    assert transformers.ProcessorMixin.get_processor_dict(out)[0]["chat_template"] == TEMPLATE
