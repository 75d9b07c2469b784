import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.services import refused

BATCHES = [training_batch(oracle.random_pairs(seed), seed) for seed in range(4)]


@pytest.mark.parametrize("precision", ["FLOAT32", "BFLOAT16"])
@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 1), (2, 2), (2, 3)])
async def test_a_restored_trainer_goes_on_bit_for_bit(
    services, tiny, tmp_path, ranks, stage, precision
):
    async with services.trainer(ranks) as trainer:
        await trainer.load(tiny("qwen2"), zero_stage=stage, precision=precision)
        for batch in BATCHES[:2]:
            await trainer.step(batch)
        await trainer.save(tmp_path / "half")
        ends = []
        for name in ("uninterrupted", "restored"):
            for batch in BATCHES[2:]:
                await trainer.step(batch)
            ends.append(await trainer.save(tmp_path / name))
            await trainer.load(tiny("qwen2"), zero_stage=stage, precision=precision)
            await trainer.restore(tmp_path / "half")
            assert trainer.updates == 2
    torch.testing.assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize(("before", "after"), [((2, 3), (1, 0)), ((1, 0), (2, 2))])
async def test_a_state_restores_on_other_ranks_and_stages(services, tiny, tmp_path, before, after):
    async with services.trainer(before[0]) as first, services.trainer(after[0]) as second:
        await first.load(tiny("gpt2"), zero_stage=before[1])
        await second.load(tiny("gpt2"), zero_stage=after[1])
        await first.step(BATCHES[0])
        await first.save(tmp_path / "one")
        await second.restore(tmp_path / "one")
        for trainer in (first, second):
            await trainer.step(BATCHES[1])
        states = [await first.save(tmp_path / "a"), await second.save(tmp_path / "b")]
    oracle.assert_same_tensors(states[0]["weight"], states[1]["weight"], 2e-5)


async def test_a_damaged_or_foreign_state_is_refused(services, tiny, tmp_path):
    async with services.trainer(2) as trainer:
        await trainer.load(tiny("gpt2"))
        await trainer.save(tmp_path)
        await trainer.load(tiny())
        with refused("DATA_LOSS", "another model"):
            await trainer.restore(tmp_path)
        file = next(tmp_path.glob("*.safetensors"))
        file.write_bytes(file.read_bytes()[:-100])
        with refused("DATA_LOSS", "cannot read"):
            await trainer.restore(tmp_path)


async def test_paths_outside_the_root_are_refused(services, tiny, tmp_path):
    (tmp_path / "link").symlink_to(services.root.parent)
    async with services.trainer() as trainer:
        await trainer.load(tiny())
        for path in (services.root / ".." / "outside", tmp_path / "link" / "outside", "relative"):
            for method in (trainer.save, trainer.restore, trainer.export):
                with refused("PERMISSION_DENIED", "--root"):
                    await method(path)


async def test_an_export_keeps_the_tokenizer_and_the_models_own_settings(services, tiny, tmp_path):
    model = shutil.copytree(tiny("gpt2", chat=True), tmp_path / "in")
    # transformers loads this, and refuses to save it.
    (model / "generation_config.json").write_text(
        json.dumps({"top_p": 0.9, "eos_token_id": [1, 2]})
    )
    async with services.trainer(2) as trainer:
        await trainer.load(str(model), zero_stage=3)
        await trainer.step(BATCHES[0])
        exported = oracle.load(await trainer.export(tmp_path / "out"))
        logprobs = await trainer.forward(BATCHES[0])
    np.testing.assert_allclose(
        oracle.logprobs(exported, oracle.random_pairs()).detach(), logprobs, atol=1e-4
    )
    assert exported.config.resid_pdrop == 0.1
    assert exported.generation_config.eos_token_id == [1, 2]
    assert "quartet" not in (tmp_path / "out" / "config.json").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


async def test_zero_3_restores_tensors_that_the_ranks_do_not_divide(services, tiny, tmp_path):
    zeros = np.zeros(BATCHES[0].targets)
    batch = training_batch(oracle.random_pairs(), returns=zeros + 1, old_values=zeros)
    async with services.trainer(2) as critic:
        ends = []
        for restores in (False, True):
            await critic.load(tiny(), "HEAD_VALUE", zero_stage=3)
            if restores:
                await critic.restore(tmp_path / "first")
            else:
                await critic.step(batch, value={"clip": 9})
                await critic.save(tmp_path / "first")
            await critic.step(batch, value={"clip": 9})
            ends.append(await critic.save(tmp_path / "second"))
    torch.testing.assert_close(*ends, atol=0, rtol=0)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("change", [0, 0.5], ids=["equal", "different"])
async def test_tied_weights_that_are_stored_twice_train_as_in_transformers(
    services, tiny, tmp_path, stage, change
):
    model = shutil.copytree(tiny("qwen2"), tmp_path / "in")
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (1 + change)
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    backward_policy_gradient(plain := oracle.load(model), oracle.random_pairs(), BATCHES[0])
    async with services.trainer(2) as trainer:
        await trainer.load(str(model), zero_stage=stage)
        gradients = await trainer.gradients(BATCHES[0], tmp_path / "state", learning_rate=1e-2)
        exported = oracle.load(await trainer.export(tmp_path / "out"))
        logprobs = await trainer.forward(BATCHES[0])
    oracle.assert_same_tensors(gradients, oracle.gradients(plain))
    np.testing.assert_allclose(
        oracle.logprobs(exported, oracle.random_pairs()).detach(), logprobs, atol=1e-4
    )
