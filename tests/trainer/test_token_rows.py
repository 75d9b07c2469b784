"""Added tokens, and an adapter that trains tokens' rows. The oracle is peft or transformers."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.models import END_OF_TURN, VOCAB
from tests.support.services import read_state, refused, sampled

slow = pytest.mark.slow
NEW = ["<|a|>", "<|bc|>"]
TOKENS = [END_OF_TURN, VOCAB, VOCAB + 1]
LORA = {"rank": 4, "alpha": 8}
ADDED = {"special_tokens": NEW}
ADAPTED = ADDED | {"adapter": LORA | {"tokens": TOKENS}}
PAIRS = [
    (np.array([*prompt, VOCAB, END_OF_TURN], "<i4"), np.array([*TOKENS[n % 2 :], *response], "<i4"))
    for n, (prompt, response) in enumerate(oracle.random_pairs())
]
BATCH = training_batch(PAIRS)


def logprobs(model, pairs=PAIRS):
    with torch.no_grad():
        return oracle.logprobs(model.eval(), pairs).numpy()


def with_new_tokens(folder):
    model, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    if model.config.vocab_size < VOCAB + len(NEW):
        model.resize_token_embeddings(VOCAB + len(NEW))
    for token, text in enumerate(NEW, VOCAB):
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            pieces = tokenizer.encode(text, add_special_tokens=False)
            layer.weight.data[token] = layer.weight.data[pieces].mean(0)
    return model


def load_adapter(folder, **options):
    return AutoPeftModelForCausalLM.from_pretrained(folder, attn_implementation="eager", **options)


@pytest.mark.parametrize(
    ("architecture", "gpus"),
    [
        ("llama", ""),
        ("gemma2", ""),
        *(pytest.param(name, "", marks=slow) for name in ("gpt2", "gpt_neox", "phi", "bloom")),
        *(pytest.param(name, "0", marks=pytest.mark.gpu) for name in ("llama", "gemma2")),
    ],
)
async def test_the_rows_are_trained_synced_and_exported(
    services, tiny, tmp_path, architecture, gpus
):
    folder = tiny(architecture)
    base = logprobs(with_new_tokens(folder))
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as replica:
        await trainer.load(folder, spec=ADAPTED)
        np.testing.assert_allclose(await trainer.forward(BATCH), base, atol=1e-4)
        start = await trainer.export(tmp_path / "start", adapter_only=True)
        gradients = await trainer.gradients(BATCH, tmp_path / "state", learning_rate=0.03)
        trained = await trainer.forward(BATCH)
        off = await trainer.forward(BATCH, without_adapter=True)
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        merged = await trainer.export(tmp_path / "merged")
        await replica.load(folder, spec=ADAPTED)
        await trainer.connect([replica], "stream")
        await trainer.publish([replica], 1)
        prompts = [PAIRS[0][0]]
        pairs, reported = sampled(prompts, await replica.generate(prompts))

    backward_policy_gradient(model := load_adapter(start, is_trainable=True).eval(), PAIRS, BATCH)
    expected = {
        name.removeprefix("base_model.model.").replace(
            "token_adapter.trainable_tokens_delta.default", "weight_rows"
        ): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    oracle.assert_same_tensors(gradients, expected)
    np.testing.assert_allclose(off, base, atol=1e-4)
    assert np.abs(trained - base).max() > 0.1
    for result in (load_adapter(adapter), oracle.load(merged)):
        np.testing.assert_allclose(logprobs(result), trained, atol=1e-3)
        np.testing.assert_allclose(logprobs(result, pairs), reported, atol=1e-3)
    for result in (adapter, merged):
        tokenizer = AutoTokenizer.from_pretrained(result)
        assert tokenizer.encode("".join(NEW), add_special_tokens=False) == TOKENS[1:]
        assert set(TOKENS) <= set(tokenizer.all_special_ids)


@slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox"])
async def test_spare_rows_are_used_first(services, tiny, tmp_path, architecture):
    folder = tiny(architecture, vocab_size=VOCAB + 10)
    async with services.trainer() as trainer:
        await trainer.load(folder, spec=ADAPTED)
        base = logprobs(with_new_tokens(folder))
        np.testing.assert_allclose(await trainer.forward(BATCH), base, atol=1e-4)
        await trainer.step(BATCH, learning_rate=0.03)
        trained = await trainer.forward(BATCH)
        adapter = await trainer.export(tmp_path / "adapter", adapter_only=True)
        merged = await trainer.export(tmp_path / "merged")
    assert oracle.load(merged).config.vocab_size == VOCAB + 10
    for model in (oracle.load(adapter), load_adapter(adapter), oracle.load(merged)):
        np.testing.assert_allclose(logprobs(model), trained, atol=1e-3)


@slow
@pytest.mark.parametrize("spec", [ADAPTED, ADDED], ids=["adapter", "whole"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "layout",
    [{"zero_stage": 1}, {"zero_stage": 2}, {"zero_stage": 3}, {"tensor_parallel": 2}],
    ids=str,
)
async def test_two_ranks_train_and_resume_as_one_does(services, tiny, tmp_path, spec, tied, layout):
    folder = tiny(num_key_value_heads=2, tie_word_embeddings=tied)
    async with services.trainer() as one:
        await one.load(folder, spec=spec)
        expected = await one.gradients(BATCH, tmp_path / "one")
        await one.step(BATCH)
        later = await one.forward(BATCH)
    async with services.trainer(2) as two:
        await two.load(folder, spec=spec, **layout)
        oracle.assert_same_tensors(await two.gradients(BATCH, tmp_path / "two"), expected)
        if "adapter" in spec:
            off = await two.forward(BATCH, without_adapter=True)
            np.testing.assert_allclose(off, logprobs(with_new_tokens(folder)), atol=1e-4)
        await two.load(folder, spec=spec, **layout)
        await two.restore(tmp_path / "one")
        await two.step(BATCH)
        np.testing.assert_allclose(await two.forward(BATCH), later, atol=1e-3)
        merged = await two.export(tmp_path / "merged")
    np.testing.assert_allclose(logprobs(oracle.load(merged)), later, atol=1e-3)


@slow
@pytest.mark.parametrize("four_bit", [False, True])
@pytest.mark.parametrize("decay", [0, 0.5])
async def test_a_bfloat16_export_has_the_rows_and_leaves_the_others(
    services, tiny, tmp_path, four_bit, decay
):
    async with services.trainer() as trainer:
        spec, optimizer = ADAPTED | {"four_bit": four_bit}, {"ema_decay": decay}
        await trainer.load(tiny("gemma2"), precision="BFLOAT16", spec=spec, optimizer=optimizer)
        before = await trainer.forward(BATCH, without_adapter=True)
        np.testing.assert_allclose(await trainer.forward(BATCH), before, atol=1e-4)
        await trainer.step(BATCH, learning_rate=0.03)
        merged = await trainer.export(tmp_path / "merged")
    state = read_state(tmp_path / "merged-state")["average" if decay else "weight"]
    rows = state["model.embed_tokens.weight_rows"]
    exported, start = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).lm_head.weight.detach()
        for name in (merged, tiny("gemma2"))
    )
    assert (rows[0] - start[END_OF_TURN]).abs().mean() > 0.01
    torch.testing.assert_close(exported[TOKENS].float(), rows, atol=0, rtol=2**-7)
    assert exported[END_OF_TURN + 1 : VOCAB].equal(start[END_OF_TURN + 1 :])


@slow
async def test_a_reward_model_trains_its_input_rows(services, tiny, tmp_path):
    async with services.trainer() as trainer:
        await trainer.load(tiny(), "HEAD_REWARD", spec=ADAPTED, outputs=["reward"])
        exports = [
            await trainer.export(tmp_path / str(only), adapter_only=only) for only in (True, False)
        ]
        (expected,) = await trainer.forward(training_batch([(PAIRS[0][0], np.zeros(1, "<i4"))]))
    adapter = AutoPeftModelForSequenceClassification.from_pretrained(exports[0], num_labels=1)
    for model in (adapter, AutoModelForSequenceClassification.from_pretrained(exports[1])):
        score = model(input_ids=torch.tensor(PAIRS[0][0])[None].long()).logits.item()
        assert score == pytest.approx(expected, abs=1e-4)


@slow
async def test_a_tokenizer_may_be_longer_than_the_embedding(services, tiny, tmp_path):
    assert len(AutoTokenizer.from_pretrained(tiny("qwen2"))) == VOCAB + 1
    async with services.trainer() as trainer:
        await trainer.load(tiny("qwen2"), spec=ADDED)
        merged = await trainer.export(tmp_path / "merged")
    rows = oracle.load(merged).lm_head.weight
    assert len(rows) == len(AutoTokenizer.from_pretrained(merged)) == VOCAB + 3
    assert rows[VOCAB].equal(rows[-1])


async def test_rows_outside_the_vocabulary_are_refused(services, tiny):
    async with services.trainer() as trainer:
        with refused("INVALID_ARGUMENT", "must be in the vocabulary"):
            await trainer.load(tiny(), spec={"adapter": ADAPTED["adapter"]})


@pytest.mark.parametrize(
    ("spec", "reason"),
    [(ADDED, "cannot add"), ({"adapter": LORA | {"tokens": [1]}}, "trains tokens' rows")],
)
async def test_vllm_is_refused_with_the_reason(services, tiny, spec, reason):
    async with services.rollout() as replica:
        with refused("INVALID_ARGUMENT", reason):
            await replica.load(tiny(), engine="vllm", spec=spec)
