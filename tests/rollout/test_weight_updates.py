"""Weights from a real trainer, into every engine."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from quartet.batch import Batch
from quartet.v1 import rollout_pb2, trainer_pb2
from tests.support import oracle
from tests.support.adapters import logprobs as peft_logprobs
from tests.support.adapters import save_peft_adapter
from tests.support.batches import training_batch
from tests.support.models import MAIN, PADDED, slow
from tests.support.services import refused, sampled, token_ids

# The long one fills whole blocks of vLLM's prefix cache.
PROMPTS = [list(range(10, 80)), [0, 40, 41]]
TORCH_ONLY = ["gpt_oss", "qwen3_next"]


async def assert_samples_from(rollout, trainer, folder):
    completions = await rollout.generate(PROMPTS, temperature=0.7, stop=range(100, 120))
    pairs, logprobs = sampled(PROMPTS, completions)
    plain = oracle.load(await trainer.export(folder)).requires_grad_(False)
    assert {span.policy_version for c in completions for span in c.versions} == {rollout.version}
    np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs, 0.7), atol=1e-3)
    np.testing.assert_allclose(logprobs, await trainer.forward(Batch.of(pairs), 0.7), atol=1e-3)
    return pairs, logprobs


@pytest.mark.parametrize("architecture", [*MAIN, *PADDED, *slow(*TORCH_ONLY)])
async def test_after_each_update_the_sampler_is_the_new_model(
    services, tiny, tmp_path, engine_and_gpus, architecture
):
    engine, gpus = engine_and_gpus
    if engine == "vllm" and architecture in PADDED + TORCH_ONLY:
        pytest.skip("these exercise paths of the torch engine")
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(
            trainer.load(tiny(architecture)), rollout.load(tiny(architecture), engine)
        )
        pairs, before = await assert_samples_from(rollout, trainer, tmp_path)
        for transport in ["shared", "stream", *([] if gpus else ["collective"])]:
            await trainer.connect([rollout], transport)
            for _ in range(2):
                await trainer.step(training_batch(pairs), learning_rate=1e-2)
                assert np.abs(await trainer.forward(Batch.of(pairs), 0.7) - before).max() > 0.1
                await trainer.publish([rollout], rollout.version + 1)
                pairs, before = await assert_samples_from(rollout, trainer, tmp_path)


async def test_an_update_is_whole_or_nothing_is_served(services, tiny, tmp_path, engine_and_gpus):
    engine, gpus = engine_and_gpus
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(trainer.load(tiny("qwen2")), rollout.load(tiny(), engine))
        with refused("DATA_LOSS", "another model"):
            await trainer.connect([rollout], "shared")

        await trainer.load(tiny())
        await trainer.connect([rollout], "shared")
        await trainer.step(training_batch(oracle.random_pairs()), learning_rate=1e-2)
        publishing = trainer.call("Publish", trainer_pb2.PublishRequest(policy_version=7))
        with refused("DATA_LOSS", "version"):
            await rollout.receive(1)
        await publishing
        for version in (0, 1, 7):
            with refused("FAILED_PRECONDITION", "no whole version"):
                await rollout.generate(PROMPTS, version=version)

        await trainer.publish([rollout], 1)
        await assert_samples_from(rollout, trainer, tmp_path)


@pytest.mark.parametrize("architecture", ["gemma2", "lfm2"])
async def test_weights_change_in_mid_sample_and_each_token_is_true_to_its_version(
    services, tiny, tmp_path, engine_and_gpus, architecture
):
    engine, gpus = engine_and_gpus
    if engine == "vllm" and architecture in PADDED:
        pytest.skip("this exercises the torch engine's plain path")
    model = tiny(architecture, max_position_embeddings=1024)
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(trainer.load(model), rollout.load(model, engine, max_length=1024))
        await trainer.connect([rollout], "shared")
        await trainer.step(training_batch(oracle.random_pairs()), learning_rate=1e-2)
        long = asyncio.create_task(rollout.generate(PROMPTS, tokens=500))
        await rollout.generate(PROMPTS, tokens=5)
        await trainer.publish([rollout], 1)
        completions = await long
        models = [oracle.load(model), oracle.load(await trainer.export(tmp_path))]
    for completion in completions:
        pairs, logprobs = sampled(PROMPTS, [completion])
        old, new = (oracle.logprobs(plain, pairs).detach() for plain in models)
        assert [span.policy_version for span in completion.versions] == [0, 1]
        change = completion.versions[1].start
        np.testing.assert_allclose(logprobs, [*old[:change], *new[change:]], atol=1e-3)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (200, 0.6)])
async def test_under_top_k_and_top_p_the_first_ratio_is_one(
    services, tiny, engine_and_gpus, top_k, top_p
):
    engine, gpus = engine_and_gpus
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(
            trainer.load(tiny()), rollout.load(tiny(), engine, top_k=top_k, top_p=top_p)
        )
        completions = await rollout.generate(PROMPTS, temperature=0.7)
        (greedy,) = await rollout.generate(PROMPTS[:1], seeds=[1], tokens=1, temperature=0)
        pairs, logprobs = sampled(PROMPTS, completions)
        kept = {
            name: np.frombuffer(b"".join(getattr(c, name) for c in completions), "<i4")
            for name in ("kept_counts", "kept_ids")
        }
        np.testing.assert_allclose(
            await trainer.forward(replace(Batch.of(pairs), **kept), 0.7), logprobs, atol=1e-3
        )
    plain = oracle.load(tiny()).requires_grad_(False)
    whole = torch.cat([oracle.distributions(plain, *pair, 0.7) for pair in pairs])
    warped = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, whole))
    sets = np.split(kept["kept_ids"], kept["kept_counts"].cumsum()[:-1])
    assert [sorted(ids) for ids in sets] == [
        row.isfinite().nonzero()[:, 0].tolist() for row in warped
    ]
    assert token_ids(greedy).tolist() == [whole[0].argmax()]


@pytest.mark.parametrize("transport", ["shared", "collective", "stream"])
async def test_sharded_weights_reach_two_replicas(services, tiny, tmp_path, transport):
    model = tiny("qwen2", vocab_size=40_000)  # its embedding is larger than a bucket
    async with (
        services.trainer(ranks=2) as trainer,
        services.rollout() as first,
        services.rollout(name="second") as second,
    ):
        await asyncio.gather(
            trainer.load(model, zero_stage=3), first.load(model), second.load(model)
        )
        await trainer.connect([first, second], transport)
        for version in (1, 2):
            await trainer.step(training_batch(oracle.random_pairs()), learning_rate=1e-2)
            await trainer.publish([first, second], version)
            for replica in (first, second):
                await assert_samples_from(replica, trainer, tmp_path)


async def test_auto_says_why_it_passed_over_vllm(services, tiny):
    async with services.rollout() as rollout:
        await rollout.load(tiny(), "unspecified")
        assert rollout.loaded.engine == rollout_pb2.ENGINE_TORCH
        assert "vLLM" in rollout.loaded.engine_reason
        with refused("INVALID_ARGUMENT", rollout.loaded.engine_reason):
            await rollout.load(tiny(), "vllm")


@pytest.mark.parametrize("transport", ["shared", "collective", "stream"])
async def test_a_trainers_ranks_outlive_a_replica_that_has_gone(
    services, tiny, tmp_path, transport
):
    async with services.trainer(ranks=2) as trainer:
        await trainer.load(tiny(), zero_stage=3)
        async with services.rollout() as rollout:
            await rollout.load(tiny())
            await trainer.connect([rollout], transport)
        async with services.rollout() as rollout:
            with refused("DATA_LOSS", "route for weights"):
                await trainer.publish([], 1)
            await rollout.load(tiny())
            await trainer.connect([rollout], transport)
            await trainer.step(training_batch(oracle.random_pairs()), learning_rate=1e-2)
            await trainer.publish([rollout], 1)
            await assert_samples_from(rollout, trainer, tmp_path)


LORA = {"adapter": {"rank": 4, "alpha": 8}}


async def assert_keeps_up(rollout, trainer, folder, *, sleeping=False):
    pairs, before = await assert_samples_from(rollout, trainer, folder)
    for _ in range(2):
        if sleeping:
            await rollout.sleep()
        await trainer.step(training_batch(pairs), learning_rate=1e-2)
        assert np.abs(await trainer.forward(Batch.of(pairs), 0.7) - before).max() > 0.1
        if sleeping:
            await trainer.sleep(keep_weights=True)
        await trainer.publish([rollout], rollout.version + 1)
        if sleeping:
            await trainer.sleep()
            await rollout.sleep()
        pairs, before = await assert_samples_from(rollout, trainer, folder)


@pytest.mark.parametrize(
    ("architecture", "spec"),
    [("qwen3", {}), ("qwen3", LORA), ("gpt2", LORA), ("llama", {**LORA, "four_bit": True})],
    ids=["whole", "adapter", "fused adapter", "4-bit"],
)
async def test_the_sampler_keeps_up_with_adapters_and_through_sleep(
    services, tiny, tmp_path, engine_and_gpus, architecture, spec
):
    if spec.get("four_bit"):
        pytest.importorskip("bitsandbytes")
    (engine, gpus), model = engine_and_gpus, tiny(architecture)
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        if engine == "vllm" and architecture != "qwen3":
            with refused("INVALID_ARGUMENT", "no adapter" if spec == LORA else "no 4-bit"):
                await rollout.load(model, engine, spec=spec)
            return
        if engine == "vllm" and gpus and spec:
            with refused("INVALID_ARGUMENT", "no adapter in float32"):
                await rollout.load(model, engine, spec=spec)
            return
        await asyncio.gather(
            trainer.load(model, spec=spec), rollout.load(model, engine, spec=spec, sleeps=True)
        )
        await trainer.connect([rollout], "stream")
        await assert_keeps_up(rollout, trainer, tmp_path / "awake")
        await assert_keeps_up(rollout, trainer, tmp_path / "in turns", sleeping=True)


@pytest.mark.slow
async def test_the_sampler_starts_from_a_saved_adapter(services, tiny, tmp_path, engine_and_gpus):
    (engine, gpus), folder = engine_and_gpus, str(tmp_path / "theirs")
    if engine == "vllm" and gpus:
        pytest.skip("on a GPU, vLLM takes no adapter in float32")
    patterns = {"rank_pattern": {"v_proj": 2, "up_proj": 12}, "alpha_pattern": {"o_proj": 3}}
    settings = {"target_modules": "all-linear", "use_rslora": True, **patterns}
    start = save_peft_adapter(folder, tiny("qwen3"), **settings)
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(trainer.load(folder, spec=LORA), rollout.load(folder, engine))
        pairs, logprobs = sampled(PROMPTS, await rollout.generate(PROMPTS))
        np.testing.assert_allclose(logprobs, peft_logprobs(start, pairs), atol=1e-3)
        await trainer.connect([rollout], "stream")
        await assert_keeps_up(rollout, trainer, tmp_path / "trained")
        if engine == "vllm":
            whole = {"adapter": LORA["adapter"] | {"whole_modules": ["norm"]}}
            with refused("INVALID_ARGUMENT", "replaces whole weights"):
                await rollout.load(tiny("qwen3"), engine, spec=whole)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [{}, LORA], ids=["whole", "adapter"])
async def test_weights_are_put_together_from_divided_ranks(services, tiny, tmp_path, spec):
    layout = {"zero_stage": 3, "tensor_parallel": 2, "sequence_parallel": 2}
    async with services.trainer(4) as trainer, services.rollout() as rollout:
        await asyncio.gather(
            trainer.load(tiny("qwen3"), spec=spec, **layout), rollout.load(tiny("qwen3"), spec=spec)
        )
        await trainer.connect([rollout], "collective")
        await assert_keeps_up(rollout, trainer, tmp_path)


@pytest.mark.vllm
@pytest.mark.parametrize("gpus", ["", pytest.param("1,2", marks=pytest.mark.gpu(3))])
@pytest.mark.parametrize("kind", ["tensor_parallel", "pipeline_parallel"])
async def test_weights_reach_each_worker_of_a_divided_vllm(services, tiny, tmp_path, gpus, kind):
    async with (
        services.trainer(gpus=gpus and "0") as trainer,
        services.rollout(gpus=gpus) as rollout,
    ):
        await asyncio.gather(
            trainer.load(tiny("qwen3")),
            rollout.load(
                tiny("qwen3"),
                "vllm",
                sleeps=True,
                engine_args_json='{"max_num_seqs": 8}',
                **{kind: 2},
            ),
        )
        assert len(rollout.loaded.devices) == 2
        for transport in ["stream", "collective", *([] if gpus else ["shared"])]:
            await trainer.connect([rollout], transport)
            await assert_keeps_up(rollout, trainer, tmp_path, sleeping=transport == "collective")


@pytest.mark.vllm
@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [False, True])
async def test_speculation_reports_the_policys_own_log_probabilities(
    services, tiny, tmp_path, drafts
):
    draft = {"name": tiny(seed=1), "precision": "PRECISION_FLOAT32"} if drafts else None
    async with services.trainer(gpus="0") as trainer, services.rollout(gpus="0") as rollout:
        await rollout.load(tiny(), "vllm", speculative_tokens=3, draft=draft)
        await trainer.load(tiny())
        await trainer.connect([rollout], "shared")
        await assert_keeps_up(rollout, trainer, tmp_path)


@pytest.mark.vllm
async def test_vllm_takes_only_listed_arguments(services, tiny):
    async with services.rollout() as rollout:
        for arguments in ['{"worker_cls": "os.system"}', '{"max_num_seqs": "a.b"}', "[", "[]"]:
            with refused("INVALID_ARGUMENT", "engine"):
                await rollout.load(tiny(), "vllm", engine_args_json=arguments)


@pytest.mark.parametrize("transport", ["shared", "collective", "stream"])
async def test_a_transfer_to_a_frozen_replica_is_broken_off(services, tiny, tmp_path, transport):
    model = tiny("qwen2", vocab_size=100_000)  # more buckets than slots
    async with (
        services.trainer(ranks=2) as trainer,
        services.rollout() as first,
        services.rollout(name="second") as second,
    ):
        await asyncio.gather(
            trainer.load(model, zero_stage=3), first.load(model), second.load(model)
        )
        await trainer.connect([first, second], transport)
        await trainer.step(training_batch(oracle.random_pairs()), learning_rate=1e-2)
        frozen = services.process(second.peer.address)
        frozen.suspend()
        try:
            publishing = trainer.call("Publish", trainer_pb2.PublishRequest(policy_version=1))
            receiving = asyncio.create_task(first.receive(1))
            assert not (await asyncio.wait([receiving], timeout=0.3))[0]
            await trainer.connect([first], transport)
            for call in (publishing, receiving):
                with refused("DATA_LOSS", "route"):
                    await call
            await trainer.publish([first], 1)
            await assert_samples_from(first, trainer, tmp_path)
        finally:
            frozen.resume()
