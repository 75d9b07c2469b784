"""What only CUDA has of the means for large models."""

import asyncio
import signal

import numpy as np
import pytest
from transformers import AutoModelForSequenceClassification

from quartet.batch import Batch
from quartet.rpc.streams import batch_requests
from quartet.v1 import reward_pb2, reward_pb2_grpc, trainer_pb2
from tests.gpu.test_nccl import PROMPTS, own_gpu
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch
from tests.support.runs import Run
from tests.support.services import refused, sampled

pytestmark = pytest.mark.gpu
PAIRS = oracle.random_pairs()
BATCH = training_batch(PAIRS)
ENGINES = ["torch", pytest.param("vllm", marks=pytest.mark.vllm)]


def on(count, **settings):
    return pytest.param(count, settings, marks=pytest.mark.gpu, id=str(settings))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("FLOAT32", 1e-4), ("BFLOAT16", 0.1), ("FLOAT16", 0.03)]
)
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        on(1, zero_stage=2, offload="OFFLOAD_OPTIMIZER"),
        on(1, zero_stage=3, offload="OFFLOAD_ALL"),
        on(2, zero_stage=3, offload="OFFLOAD_ALL"),
        on(2, zero_stage=3, tensor_parallel=2),
        on(2, zero_stage=3, sequence_parallel=2),
    ],
)
async def test_each_layout_gives_the_plain_gradient_and_survives_sleep_and_a_restore(
    services, tiny, tmp_path, ranks, settings, precision, tolerance
):
    backward_policy_gradient(plain := oracle.load(tiny("qwen3")), PAIRS, BATCH)
    async with services.trainer(ranks, gpus=",".join(map(str, range(ranks)))) as trainer:
        await trainer.load(tiny("qwen3"), precision=precision, micro_batch_tokens=20, **settings)
        assert not trainer.loaded.padding_reason
        await trainer.sleep()
        gradients = await trainer.gradients(BATCH, tmp_path, learning_rate=1e-2)
        before = await trainer.forward(BATCH)
        await trainer.load(tiny("qwen3"), precision=precision, micro_batch_tokens=20, **settings)
        await trainer.restore(tmp_path)
        np.testing.assert_array_equal(await trainer.forward(BATCH), before)
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), tolerance)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("settings", [[], ["model.lora_rank=8", "train.learning_rate=1e-2"]])
def test_one_gpu_is_shared_in_turns(tmp_path, tiny, engine, settings):
    run = Run(tmp_path, tiny(), gpus="0")
    run.train("placement.sleep=true", f"rollout.engine={engine}", "train.steps=30", *settings)
    assert "in turns" in run.stdout
    assert run.gain > 0.15
    assert max(row["logprob_gap/mean"] for row in run.metrics) < 0.05


async def test_sleep_gives_the_gpus_memory_back(services, tiny):
    async with services.trainer(gpus="0") as trainer:
        await trainer.load(tiny("qwen2", vocab_size=1_000_000), precision="BFLOAT16")
        await trainer.step(BATCH)
        awake = (await trainer.peer.describe()).gpus[0].memory_used
        await trainer.sleep()
        assert awake - (await trainer.peer.describe()).gpus[0].memory_used > 14 * 64e6
    services.discard(trainer.peer.address)


@pytest.mark.gpu(2)
async def test_a_reference_is_spread_over_two_gpus(services, tiny):
    model = tiny(num_hidden_layers=8)
    async with services.peer("reward", "--gpus", "2", gpus="0,1") as peer:
        stub = reward_pb2_grpc.ReferenceServiceStub(peer.channel)
        request = reward_pb2.LoadReferenceRequest(
            model={"name": model, "precision": "PRECISION_FLOAT32"}
        )
        loaded = await stub.LoadReference(request, metadata=peer.metadata)
        spec = {"reference_id": loaded.reference_id, "temperature": 1}
        call = stub.LogProbs(
            batch_requests(reward_pb2.LogProbsRequest, spec, [BATCH]), metadata=peer.metadata
        )
        logprobs = np.frombuffer(b"".join([part.data async for part in call]), "<f4")
    np.testing.assert_allclose(
        logprobs, oracle.logprobs(oracle.load(model), PAIRS).detach(), atol=1e-3
    )


@pytest.mark.gpu(2)
def test_a_reward_model_is_spread_over_two_gpus(tmp_path, tiny):
    judge = tiny(kind=AutoModelForSequenceClassification, num_labels=1, num_hidden_layers=8)
    settings = [f"rewards=[{{model='{judge}'}}]", "model.precision=float32", "train.steps=1"]
    one, two = (
        Run(tmp_path / str(n), tiny(), gpus="0,1").train(*settings, f"placement.reward_gpus={n}")
        for n in (1, 2)
    )
    assert two.metrics[0]["reward/mean"] == pytest.approx(one.metrics[0]["reward/mean"], abs=1e-3)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
async def test_the_trainer_outlives_a_replica_that_is_lost_in_an_nccl_broadcast(
    services, tiny, how
):
    model = tiny("qwen2", vocab_size=4_000_000)  # more buckets than slots
    async with (
        services.trainer(**own_gpu(0)) as trainer,
        services.rollout(name="doomed", **own_gpu(1)) as doomed,
        services.rollout(**own_gpu(1)) as rollout,
    ):
        await asyncio.gather(trainer.load(model), doomed.load(model), rollout.load(model))
        await trainer.connect([doomed], "collective")
        await trainer.step(BATCH, learning_rate=1e-2)
        # The broadcast has begun, and waits for its receiver.
        publishing = trainer.call("Publish", trainer_pb2.PublishRequest(policy_version=1))
        await asyncio.sleep(1)
        victim = services.process(doomed.peer.address)
        victim.send_signal(how)
        await trainer.connect([rollout], "collective")
        victim.kill()
        with refused("DATA_LOSS", "route"):
            await publishing
        assert (await trainer.step(BATCH)).applied
        await trainer.publish([rollout], 1)
        pairs, logprobs = sampled(PROMPTS, await rollout.generate(PROMPTS))
        np.testing.assert_allclose(logprobs, await trainer.forward(Batch.of(pairs)), atol=1e-3)
    for service in (trainer, rollout):
        services.discard(service.peer.address)


def test_four_bit_weights_learn_and_merge(tmp_path, tiny):
    pytest.importorskip("bitsandbytes")
    run = Run(tmp_path, tiny(), gpus="0")
    run.train(
        "model.lora_rank=8", "model.four_bit=true", "train.learning_rate=1e-2", "train.steps=30"
    )
    assert "bfloat16, packed" in run.stdout
    assert run.gain > 0.15
    assert max(row["logprob_gap/mean"] for row in run.metrics) < 0.05
    assert oracle.logprobs(oracle.load(run.dir / "model"), PAIRS).isfinite().all()


@pytest.mark.gpu(2)
@pytest.mark.vllm
def test_each_rank_feeds_the_worker_on_its_own_gpu(tmp_path, tiny):
    run = Run(tmp_path, tiny("qwen3"), gpus="0,1")
    run.train(
        "placement={colocate=true, sleep=true}",
        "rollout.engine=vllm",
        "rollout.tensor_parallel=2",
        "train.checkpoint_every=2",
    )
    assert "weights  shared" in run.stdout
    assert max(row["logprob_gap/mean"] for row in run.metrics) < 0.05


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("qwen3", {"kept_layers": 1}), ("gemma2", {"zero_stage": 3})],
    ids=["qwen3", "gemma2"],
)
async def test_compiled_kernels_give_the_plain_gradient(
    services, tiny, tmp_path, architecture, settings
):
    """The tensors are large enough to be compiled, in micro-batches of different lengths."""
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "vocab_size": 2000, "head_dim": 64}
    model = tiny(
        architecture,
        **sizes,
        num_attention_heads=16,
        num_key_value_heads=16,
        initializer_range=0.02,
    )
    random = np.random.default_rng(0)
    prompts = [random.integers(1, 2000, random.integers(5, 30), np.int32) for _ in range(80)]
    pairs = [(p, random.integers(1, 2000, 30, np.int32)) for p in prompts for _ in range(3)]
    batch = training_batch(pairs)
    backward_policy_gradient(plain := oracle.load(model), pairs, batch, temperature=0.7)
    cache = tmp_path / "compiled"
    # An earlier test that compiled has left Triton's variable in this process's environment.
    folders = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], str(cache))
    async with services.trainer(gpus="0", **folders) as trainer:
        await trainer.load(model, precision="BFLOAT16", micro_batch_tokens=4096, **settings)
        gradients = await trainer.gradients(batch, tmp_path / "state", temperature=0.7)
    services.discard(trainer.peer.address)
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), 0.05)
    kernels = " ".join(path.name for path in cache.rglob("*.cubin"))
    assert all(operation in kernels for operation in ("exp", "neg", "mul"))
