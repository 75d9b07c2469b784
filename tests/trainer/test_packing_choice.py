"""A trainer says whether it packs, its ranks never differ in that, and it changes no result."""

import numpy as np
import peft
import pytest
import torch
import transformers

from quartet.batch import Batch
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.services import refused

PAIRS = oracle.random_pairs(groups=[(2, (7, 1, 2)), (11, (3, 20)), (1, (4,))])
BATCH = training_batch(PAIRS)
SHARDED = {"zero_stage": 3, "activation_checkpointing": True, "micro_batch_tokens": 20}

# Python runs it at start-up. It stands for a host with another version of a library.
OTHER_LIBRARY = """
import sys
if "quartet_trainer.follower" in sys.orig_argv:
    from quartet.attention_limits import PACKABLE_LAYERS
    PACKABLE_LAYERS.remove("sliding_attention")
"""


async def test_ranks_that_would_run_a_model_differently_refuse_it(services, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(OTHER_LIBRARY)
    async with services.trainer(2, PYTHONPATH=str(tmp_path)) as trainer:
        with refused("INVALID_ARGUMENT", "but rank 1 runs it padded"):
            await trainer.load(tiny("gemma2"))
        await trainer.load(tiny("llama"))
        assert trainer.loaded.padding_reason == ""
    services.discard(trainer.peer.address)


async def test_a_trainer_says_why_it_pads(services, tiny):
    async with services.trainer() as trainer:
        await trainer.load(tiny("lfm2"))
        assert trainer.loaded.padding_reason == "it has conv layers"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_5_text", SHARDED),
        ("gpt_oss", SHARDED),
        ("qwen3_next", SHARDED),
        ("qwen3_5_moe_text", {"zero_stage": 2}),
        ("qwen3_5_text", {"zero_stage": 3, "activation_checkpointing": False}),
        ("gpt_oss", {**SHARDED, "sequence_parallel": 2}),
    ],
)
async def test_sinks_and_recurrent_layers_get_their_gradients_on_two_ranks(
    services, tiny, tmp_path, architecture, settings
):
    """A single sequence leaves one rank with nothing to do."""
    async with services.trainer(2) as trainer:
        for pairs in PAIRS, PAIRS[:1]:
            batch, plain = training_batch(pairs), oracle.load(tiny(architecture))
            backward_policy_gradient(plain, pairs, batch)
            await trainer.load(tiny(architecture), **settings)
            assert trainer.loaded.padding_reason == ""
            gradients = await trainer.gradients(batch, tmp_path / str(len(pairs)))
            for name, expected in oracle.gradients(plain).items():
                oracle.assert_same_tensors({name: gradients[name]}, {name: expected}, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", ["gpt_oss", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]
)
async def test_a_sharded_adapter_on_such_layers_trains_as_in_peft(
    services, tiny, tmp_path, architecture
):
    spec = {"adapter": {"rank": 4, "alpha": 8}}
    async with services.trainer(2) as trainer:
        await trainer.load(tiny(architecture), spec=spec, **SHARDED)
        assert trainer.loaded.padding_reason == ""
        await trainer.step(BATCH, learning_rate=1e-2)
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        old = (await trainer.save(tmp_path / "old"))["exp_avg"]
        await trainer.step(BATCH)
        new = (await trainer.save(tmp_path / "new"))["exp_avg"]
    plain = peft.PeftModel.from_pretrained(
        oracle.load(tiny(architecture)), adapter, is_trainable=True
    )
    backward_policy_gradient(plain.eval(), PAIRS, BATCH)
    oracle.assert_same_tensors(
        {name: 10 * (new[name] - 0.9 * old[name]) for name in new},
        {name: p.grad for name, p in plain.base_model.model.named_parameters() if p.requires_grad},
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["BFLOAT16", "FLOAT16"])
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text"])
async def test_such_layers_stay_packed_in_shards_of_16_bits(
    services, tiny, tmp_path, architecture, precision
):
    exact, rounded = oracle.load(tiny(architecture)), oracle.load(tiny(architecture)).bfloat16()
    for model in exact, rounded:
        backward_policy_gradient(model, PAIRS, BATCH)
    async with services.trainer(2) as trainer:
        await trainer.load(tiny(architecture), precision=precision, **SHARDED)
        assert trainer.loaded.padding_reason == ""
        gradients = await trainer.gradients(BATCH, tmp_path)

    def error(found):
        expected_gradients = oracle.gradients(exact).items()
        return torch.cat(
            [(found[name] - expected).flatten() for name, expected in expected_gradients]
        ).norm()

    assert error(gradients) < 2 * error(oracle.gradients(rounded))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_5_text", "qwen3_next"])
async def test_a_reward_model_with_such_layers_scores_each_sequence_alone(
    services, tiny, tmp_path, architecture
):
    async with services.trainer() as trainer:
        await trainer.load(tiny(architecture), "HEAD_REWARD", outputs=["reward"])
        assert trainer.loaded.padding_reason == ""
        scores = (await trainer.forward(batch := Batch.of(PAIRS)))[batch.target_offsets[1:] - 1]
        folder = await trainer.export(tmp_path)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    inputs = [torch.tensor([[*prompt, *response[:-1]]]).long() for prompt, response in PAIRS]
    np.testing.assert_allclose(scores, [plain(ids).logits.item() for ids in inputs], atol=1e-4)


async def test_what_cannot_divide_such_layers_is_refused(services, tiny):
    async with services.trainer(2) as trainer:
        with refused("INVALID_ARGUMENT", "has gated-delta layers"):
            await trainer.load(tiny("qwen3_5_text"), sequence_parallel=2)
        for architecture in "qwen3_5_text", "gpt_oss":
            with refused("INVALID_ARGUMENT", "AutoTP cannot divide"):
                await trainer.load(tiny(architecture), tensor_parallel=2)
