"""Weights from a real trainer, into every engine."""

import asyncio

import numpy as np
import pytest

from quartet.batch import Batch
from quartet.v1 import rollout_pb2, trainer_pb2
from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.models import MAIN, PADDED
from tests.support.services import refused, sampled

# The long one fills whole blocks of vLLM's prefix cache.
PROMPTS = [list(range(10, 80)), [0, 40, 41]]


async def assert_samples_from(rollout, trainer, folder):
    completions = await rollout.generate(PROMPTS, temperature=0.7, stop=range(100, 120))
    pairs, logprobs = sampled(PROMPTS, completions)
    plain = oracle.load(await trainer.export(folder)).requires_grad_(False)
    assert {completion.policy_version for completion in completions} == {rollout.version}
    np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs, 0.7), atol=1e-3)
    np.testing.assert_allclose(logprobs, await trainer.forward(Batch.of(pairs), 0.7), atol=1e-3)
    return pairs, logprobs


@pytest.mark.parametrize("architecture", [*MAIN, *PADDED])
async def test_after_each_update_the_sampler_is_the_new_model(
    services, tiny, tmp_path, engine_and_gpus, architecture
):
    engine, gpus = engine_and_gpus
    if engine == "vllm" and architecture in PADDED:
        pytest.skip("these exercise the torch engine's plain path")
    async with services.trainer(gpus=gpus) as trainer, services.rollout(gpus=gpus) as rollout:
        await asyncio.gather(
            trainer.load(tiny(architecture)), rollout.load(tiny(architecture), engine)
        )
        pairs, before = await assert_samples_from(rollout, trainer, tmp_path)
        for transport in ["shared"] if gpus else ["shared", "collective"]:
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


async def test_running_samples_end_on_the_weights_they_began_with(services, tiny):
    async with services.trainer() as trainer, services.rollout() as rollout:
        await asyncio.gather(trainer.load(tiny()), rollout.load(tiny()))
        await trainer.connect([rollout], "shared")
        await trainer.step(training_batch(oracle.random_pairs()), learning_rate=1e-2)
        stream = rollout.stream(PROMPTS[1:], seeds=range(32), tokens=120, stop=[100, 101, 102])
        completions = list((await stream.read()).completions)
        await trainer.publish([rollout], 1)
        while len(completions) < 32:
            completions += (await stream.read()).completions
    pairs, logprobs = sampled(PROMPTS[1:], completions)
    np.testing.assert_allclose(
        logprobs, oracle.logprobs(oracle.load(tiny()), pairs).detach(), atol=1e-3
    )


@pytest.mark.parametrize("transport", ["shared", "collective"])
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
