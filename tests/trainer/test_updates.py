"""Updates through the real service and DeepSpeed, against plain transformers and AdamW."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification

from quartet.batch import Batch
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, token_weights, training_batch
from tests.support.models import EOS, MAIN, make_tokenizer
from tests.support.services import refused

LAYOUTS = [(1, 0), (1, 1), (1, 2), (1, 3), (2, 0), (2, 1), (2, 2), (2, 3)]


async def assert_plain_gradients(trainer, model, pairs, folder, batch=None, tolerance=1e-4):
    batch, plain = batch or training_batch(pairs), oracle.load(model)
    backward_policy_gradient(plain, pairs, batch, 0.7)
    gradients = await trainer.gradients(batch, folder, temperature=0.7)
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), tolerance)


@pytest.mark.parametrize(("ranks", "stage"), LAYOUTS)
@pytest.mark.parametrize(
    "architecture", ["gpt2", "llama", pytest.param("gemma2", marks=pytest.mark.slow)]
)
async def test_the_gradient_ignores_micro_batches_ranks_and_stage(
    services, tiny, tmp_path, architecture, ranks, stage
):
    async with services.trainer(ranks) as trainer:
        for budget, recompute in [(1, False), (25, True), (0, False)]:
            await trainer.load(
                tiny(architecture),
                zero_stage=stage,
                micro_batch_tokens=budget,
                activation_checkpointing=recompute,
                kept_layers=1,
            )
            await assert_plain_gradients(
                trainer, tiny(architecture), oracle.random_pairs(), tmp_path
            )


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("architecture", ["mixtral", "phi", "bloom"])
@pytest.mark.parametrize(
    "groups",
    [[(4, [6])], [(4, [6]), (3, [5]), (5, [4])], [(2, [120]), (2, [1])]],
    ids=["one sequence", "three sequences", "very unequal"],
)
async def test_ranks_with_unequal_work_agree(services, tiny, tmp_path, architecture, stage, groups):
    async with services.trainer(2) as trainer:
        await trainer.load(tiny(architecture), zero_stage=stage, micro_batch_tokens=10)
        pairs = oracle.random_pairs(groups=groups)
        expected = oracle.logprobs(oracle.load(tiny(architecture)), pairs).detach()
        np.testing.assert_allclose(await trainer.forward(Batch.of(pairs)), expected, atol=1e-4)
        await assert_plain_gradients(trainer, tiny(architecture), pairs, tmp_path)


@pytest.mark.parametrize(("ranks", "stage"), LAYOUTS)
async def test_clipped_steps_follow_adamw(services, tiny, tmp_path, ranks, stage):
    plain = oracle.load(tiny())
    adam = torch.optim.AdamW(plain.parameters(), lr=1e-3, eps=1e-6, weight_decay=0)
    async with services.trainer(ranks) as trainer:
        await trainer.load(tiny(), zero_stage=stage, max_grad_norm=0.5, micro_batch_tokens=30)
        for seed, scale in enumerate([1, 0.01, 1]):
            pairs = oracle.random_pairs(seed)
            batch = training_batch(pairs, seed)
            batch = replace(batch, weights=batch.weights * np.float32(scale))
            sampler = oracle.logprobs(plain, pairs).detach().numpy() + np.float32(0.25)
            whole = torch.cat([oracle.distributions(plain, *pair) for pair in pairs]).detach()
            adam.zero_grad()
            backward_policy_gradient(plain, pairs, batch)
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            adam.step()

            response = await trainer.step(replace(batch, sampler_logprobs=sampler))

            assert (norm > 0.5) == (scale == 1)
            assert dict(response.metrics) == pytest.approx(
                {
                    "loss": -(token_weights(batch).numpy() @ batch.advantages),
                    "grad_norm": norm.item(),
                    "entropy": -(whole.exp() * whole).sum(1).mean().item(),
                    **{f"logprob_gap/{name}": 0.25 for name in ("mean", "p99", "max")},
                },
                rel=2e-3,
            )
        weights = (await trainer.save(tmp_path))["weight"]
    oracle.assert_same_tensors(weights, dict(plain.named_parameters()), 5e-5)


@pytest.mark.parametrize("architecture", MAIN)
async def test_token_ids_are_trained_as_given(services, tiny, tmp_path, architecture):
    """A split that the tokenizer would never make, PAD within a response, and EOS as PAD."""
    tokenizer = make_tokenizer()
    odd_split = tokenizer.convert_tokens_to_ids(["t", "h", "e"])
    assert tokenizer.encode("the", add_special_tokens=False) != odd_split
    assert tokenizer.pad_token_id == EOS
    prompt = np.array([0, EOS, 50], np.int32)
    pairs = [(prompt, np.array(ids, np.int32)) for ids in (odd_split, [60, EOS, 61], [EOS])]
    async with services.trainer() as trainer:
        await trainer.load(tiny(architecture))
        await assert_plain_gradients(trainer, tiny(architecture), pairs, tmp_path)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
async def test_dropout_is_off(services, tiny, architecture):
    batch = training_batch(oracle.random_pairs())
    async with services.trainer() as trainer:
        await trainer.load(tiny(architecture), activation_checkpointing=True)
        first = await trainer.forward(batch)
        response = await trainer.step(replace(batch, sampler_logprobs=first), learning_rate=0)
        np.testing.assert_array_equal(await trainer.forward(batch), first)
    assert response.metrics["logprob_gap/max"] < 1e-5


async def test_the_kl_term_alone_has_its_gradient(services, tiny, tmp_path):
    pairs, plain = oracle.random_pairs(), oracle.load(tiny())
    logprobs = oracle.logprobs(plain, pairs)
    reference = logprobs.detach() + torch.linspace(-1, 1, len(logprobs))
    batch = training_batch(
        pairs, advantages=np.zeros(len(logprobs)), reference_logprobs=reference.numpy()
    )
    odds = (reference - logprobs).exp()
    (0.3 * token_weights(batch) @ (odds - odds.log() - 1)).backward()
    async with services.trainer() as trainer:
        await trainer.load(tiny())
        oracle.assert_same_tensors(
            await trainer.gradients(batch, tmp_path, kl_coef=0.3), oracle.gradients(plain)
        )


@pytest.mark.parametrize("precision", ["FLOAT32", "BFLOAT16"])
@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 0), (2, 1), (2, 2), (2, 3)])
async def test_a_gradient_that_overflows_is_skipped(
    services, tiny, tmp_path, ranks, stage, precision
):
    good = training_batch(oracle.random_pairs())
    huge = replace(
        good, advantages=np.full(good.targets, 3e38, np.float32), weights=good.weights * 1e9
    )
    async with services.trainer(ranks) as trainer:
        states = []
        for batches in ([good, good], [good, huge, good]):
            await trainer.load(tiny(), precision=precision, zero_stage=stage, max_grad_norm=1)
            for batch in batches:
                assert (await trainer.step(batch)).applied == (batch is good)
            states.append(await trainer.save(tmp_path / str(len(batches))))
        torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("stage", [1, 2, 3])
async def test_bfloat16_keeps_small_updates_and_accumulates_in_float32(
    services, tiny, tmp_path, device, stage
):
    (pair,) = oracle.random_pairs(groups=[(4, [8])])
    gradients = []
    async with services.trainer(gpus="0" if device.type == "cuda" else "") as trainer:
        for copies in (1, 64):
            await trainer.load(tiny(), precision="BFLOAT16", zero_stage=stage, micro_batch_tokens=1)
            before = (await trainer.save(tmp_path))["weight"]
            batch = training_batch(
                [pair] * copies, advantages=np.ones(8 * copies), weights=[1 / copies] * copies
            )
            gradients.append(await trainer.gradients(batch, tmp_path, learning_rate=1e-6))
        after = (await trainer.save(tmp_path))["weight"]
    oracle.assert_same_tensors(*gradients, tolerance=1e-5)
    change = (after["lm_head.weight"] - before["lm_head.weight"]).abs().median()
    assert change == pytest.approx(1e-6, rel=0.1)


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 3)])
async def test_a_critic_values_the_state_before_each_token(services, tiny, tmp_path, ranks, stage):
    pairs = oracle.random_pairs()
    zeros = np.zeros(Batch.of(pairs).targets)
    batch = training_batch(pairs, returns=np.linspace(0, 2, len(zeros)), old_values=zeros)
    backbone, head = oracle.load(tiny()).base_model, torch.nn.Linear(64, 1)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    adam = torch.optim.AdamW(
        [*backbone.parameters(), *head.parameters()], 1e-3, eps=1e-6, weight_decay=0
    )

    def values():
        states = [
            backbone(torch.tensor([[*p, *r]]).long())[0][0, len(p) - 1 : -1] for p, r in pairs
        ]
        return head(torch.cat(states))[:, 0]

    async with services.trainer(ranks) as trainer:
        await trainer.load(tiny(), head="HEAD_VALUE", zero_stage=stage, micro_batch_tokens=20)
        for _ in range(3):
            adam.zero_grad()
            loss = token_weights(batch) @ (values() - torch.tensor(batch.returns)) ** 2 / 2
            loss.backward()
            adam.step()
            response = await trainer.step(batch, value={"clip": 100})
            assert response.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
        np.testing.assert_allclose(await trainer.forward(batch), values().detach(), atol=1e-4)


async def test_bad_steps_are_refused_and_change_nothing(services, tiny):
    batch = training_batch(oracle.random_pairs())
    async with services.trainer(2) as trainer:
        with refused("FAILED_PRECONDITION", "no model"):
            await trainer.forward(batch)
        with refused("INVALID_ARGUMENT", "cannot load the model"):
            await trainer.load(tiny() + "/missing")
        await trainer.load(tiny())
        await trainer.step(batch)
        before = await trainer.forward(batch)
        with refused("FAILED_PRECONDITION", "next update is 2"):
            await trainer.step(batch, update=1)
        with refused("INVALID_ARGUMENT", "not all finite"):
            await trainer.step(replace(batch, advantages=batch.advantages * np.nan))
        with refused("INVALID_ARGUMENT", "reference_logprobs"):
            await trainer.step(batch, kl_coef=0.1)
        with refused("INVALID_ARGUMENT", "no loss for HEAD_POLICY"):
            await trainer.step(batch, value={"clip": 1})
        np.testing.assert_array_equal(await trainer.forward(batch), before)


async def test_a_100_mb_batch_with_128k_token_sequences_crosses_grpc(services, tiny):
    # Only the first tokens are targets, so the model has little to do with the rest.
    count, length = 160, 1 << 17
    ids = np.random.default_rng(0).integers(200, size=(count, length), dtype=np.int32)
    mask = np.zeros(ids.shape, bool)
    mask[:, 2:4] = True
    batch = Batch(np.full(count, length, np.int32), ids.ravel(), mask.ravel())
    model = tiny(max_position_embeddings=length)
    async with services.trainer(2) as trainer:
        await trainer.load(model)
        logprobs = await trainer.forward(batch)
    assert sum(column.nbytes for column in batch.columns().values()) > 100e6
    expected = oracle.logprobs(oracle.load(model), [(row[:2], row[2:4]) for row in ids])
    np.testing.assert_allclose(logprobs, expected.detach(), atol=1e-4)


async def test_the_entropy_bonus_alone_has_its_gradient(services, tiny, tmp_path):
    pairs, plain = oracle.random_pairs(), oracle.load(tiny())
    whole = torch.cat([oracle.distributions(plain, *pair) for pair in pairs])
    batch = training_batch(pairs, advantages=np.zeros(len(whole)))
    (0.3 * token_weights(batch) @ (whole.exp() * whole).sum(1)).backward()
    async with services.trainer() as trainer:
        await trainer.load(tiny())
        oracle.assert_same_tensors(
            await trainer.gradients(batch, tmp_path, entropy_coef=0.3), oracle.gradients(plain)
        )


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 2), (2, 3)])
async def test_muon_and_the_average_follow_torchs_across_a_restore(
    services, tiny, tmp_path, ranks, stage
):
    plain = oracle.load(tiny())
    matrices = [p for p in plain.model.layers.parameters() if p.ndim == 2]
    others = [p for p in plain.parameters() if not any(p is matrix for matrix in matrices)]
    optimizers = [
        torch.optim.Muon(
            matrices, 1e-3, weight_decay=0.1, nesterov=False, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, 1e-3, eps=1e-6, weight_decay=0.1),
    ]
    start = {name: p.detach().clone() for name, p in plain.named_parameters()}
    average = dict(start)
    settings = {
        "zero_stage": stage,
        "optimizer": {"muon_momentum": 0.95, "ema_decay": 0.5, "weight_decay": 0.1},
    }
    async with services.trainer(ranks) as trainer:
        for seed in range(3):
            await trainer.load(tiny(), **settings)
            if seed:
                await trainer.restore(tmp_path)
            pairs = oracle.random_pairs(seed, [(9, (60, 70)), (4, (80,))])
            await trainer.step(training_batch(pairs))
            weights = (await trainer.save(tmp_path))["weight"]
            plain.zero_grad()
            backward_policy_gradient(plain, pairs, training_batch(pairs))
            for optimizer in optimizers:
                optimizer.step()
            average = {
                name: (average[name] + p.detach()) / 2 for name, p in plain.named_parameters()
            }
        exported = oracle.load(await trainer.export(tmp_path / "model")).state_dict()
    for actual, expected in ((weights, plain.state_dict()), (exported, average)):
        for name, first in start.items():
            # torch iterates in bfloat16.
            assert (actual[name] - expected[name]).norm() < 0.05 * (expected[name] - first).norm()


async def test_a_critic_from_a_reward_model_starts_at_its_scores(services, tiny):
    folder, pairs = (
        tiny(kind=AutoModelForSequenceClassification, num_labels=1),
        oracle.random_pairs(),
    )
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    prefixes = [
        [*prompt, *response[:n]] for prompt, response in pairs for n in range(len(response))
    ]
    expected = [model(torch.tensor([ids]).long()).logits.item() for ids in prefixes]
    async with services.trainer() as trainer:
        await trainer.load(folder, head="HEAD_VALUE")
        np.testing.assert_allclose(await trainer.forward(Batch.of(pairs)), expected, atol=1e-4)


async def test_a_critic_starts_at_its_reward_models_score(services, tiny):
    kind = transformers.AutoModelForSequenceClassification
    folder, pairs = tiny(kind=kind, num_labels=1, reward_offsets=(0.75,)), oracle.random_pairs()
    async with services.trainer() as critic:
        await critic.load(folder, "HEAD_VALUE")
        values = await critic.forward(Batch.of(pairs[:1]))
    before_last = torch.tensor([[*pairs[0][0], *pairs[0][1][:-1]]], dtype=torch.long)
    assert values[-1] == pytest.approx(
        kind.from_pretrained(folder)(before_last).logits.item() - 0.75, abs=1e-4
    )
