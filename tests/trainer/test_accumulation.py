"""Updates made of several ForwardBackward calls and an OptimStep, against plain transformers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from quartet.v1 import trainer_pb2
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, token_weights, training_batch
from tests.support.services import BETA1, refused
from tests.trainer.test_layouts import LORA, router_loss

PAIRS = [oracle.random_pairs(seed) for seed in range(3)]
# Each loss is a sum over its tokens, which SCALE turns into a mean.
BATCHES = [training_batch(pairs, weights=np.ones(len(pairs))) for pairs in PAIRS]
SCALE = 1 / sum(batch.targets for batch in BATCHES)
TOLERANCES = {"FLOAT32": 1e-5, "BFLOAT16": 6e-2, "FLOAT16": 2e-2}


def layout(ranks, stage, precision="FLOAT32", marks=pytest.mark.slow, gpus="", **settings):
    name = "-".join(map(str, [ranks, stage, precision, *settings, *(["gpu"] if gpus else [])]))
    settings |= {"zero_stage": stage, "precision": precision}
    return pytest.param({"ranks": ranks, "gpus": gpus}, settings, id=name, marks=marks)


ON_GPUS = pytest.mark.gpu
LAYOUTS = [
    layout(1, 0, marks=()),
    layout(1, 1),
    layout(1, 1, "BFLOAT16"),
    layout(1, 2, "BFLOAT16"),
    layout(1, 1, "FLOAT16"),
    layout(2, 0),
    layout(2, 1),
    layout(2, 2),
    layout(2, 3),
    layout(2, 3, "BFLOAT16"),
    layout(2, 2, "FLOAT16"),
    layout(2, 3, "FLOAT16"),
    layout(2, 2, offload="OFFLOAD_OPTIMIZER"),
    layout(2, 2, "FLOAT16", offload="OFFLOAD_OPTIMIZER"),
    layout(2, 3, offload="OFFLOAD_ALL"),
    layout(2, 1, tensor_parallel=2),
    layout(2, 3, sequence_parallel=2),
    layout(1, 0, marks=ON_GPUS, gpus="0"),
    layout(1, 2, "BFLOAT16", ON_GPUS, "0"),
    layout(1, 2, "FLOAT16", ON_GPUS, "0", offload="OFFLOAD_OPTIMIZER"),
    layout(1, 3, marks=ON_GPUS, gpus="0", offload="OFFLOAD_ALL"),
    layout(2, 3, "BFLOAT16", pytest.mark.gpu(count=2), "0,1"),
]


def backward_whole_update(plain):
    """The second batch has the supervised loss, and the others have the policy gradient."""
    backward_policy_gradient(plain, PAIRS[0], BATCHES[0])
    (-oracle.logprobs(plain, PAIRS[1]) @ token_weights(BATCHES[1])).backward()
    backward_policy_gradient(plain, PAIRS[2], BATCHES[2])
    for parameter in plain.parameters():
        parameter.grad *= SCALE


async def make_update(trainer, *, last=False, interrupt=None, **fields):
    for index, loss in enumerate([{}, {"supervised": {}}, {}]):
        await trainer.forward_backward(BATCHES[index], last=last and index == 2, **loss)
        if interrupt:
            await interrupt()
    return await trainer.optim_step(gradient_scale=SCALE, **fields)


def first_gradients(state):
    return {name: moment / (1 - BETA1) for name, moment in state["exp_avg"].items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize(("service", "settings"), LAYOUTS)
async def test_several_calls_give_the_clipped_gradient_of_the_whole(
    services, tiny, tmp_path, service, settings
):
    tolerance = TOLERANCES[settings["precision"]]
    backward_whole_update(plain := oracle.load(tiny("qwen3")))
    async with services.trainer(**service) as trainer:

        async def interrupt():
            await trainer.sleep()
            await trainer.call("OpenRoutes", trainer_pb2.OpenRoutesRequest())
            await trainer.publish([], version=1)
            await trainer.forward_backward(BATCHES[0], measure_only=True)
            await trainer.save(tmp_path / "open")
            await trainer.forward(BATCHES[1])
            await trainer.sleep(keep_weights=True)

        # Only the second limit is below the scaled gradient's norm. Both are below the sum's.
        for limit, budget, last in [(20, 20, False), (0.1, 0, True)]:
            await trainer.load(
                tiny("qwen3"), max_grad_norm=limit, micro_batch_tokens=budget, **settings
            )
            response = await make_update(trainer, last=last, interrupt=interrupt)
            norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), limit).item()
            assert 0.1 < norm < 20 < norm / SCALE
            assert response.applied
            assert response.metrics["grad_norm"] == pytest.approx(norm, rel=max(tolerance, 1e-4))
            if settings["precision"] == "FLOAT16":
                assert response.metrics["loss_scale"] < 2**16
            gradients = first_gradients(await trainer.save(tmp_path / "state"))
            oracle.assert_same_tensors(gradients, oracle.gradients(plain), tolerance)


@pytest.mark.parametrize(("service", "settings"), LAYOUTS)
async def test_restoring_drops_the_open_update(services, tiny, tmp_path, service, settings):
    async with services.trainer(**service) as trainer:
        await trainer.load(tiny("qwen3"), **settings)
        await trainer.save(tmp_path / "start")
        await make_update(trainer)
        expected = await trainer.save(tmp_path / "state")
        await trainer.load(tiny("qwen3"), **settings)
        overflowing = replace(BATCHES[1], weights=BATCHES[1].weights * np.float32(1e37))
        for batch, last in [(overflowing, False), (BATCHES[1], True)]:
            await trainer.forward_backward(batch, last=last)
            await trainer.restore(tmp_path / "start")
            await make_update(trainer)
            assert_identical(await trainer.save(tmp_path / "state"), expected)


async def test_the_two_halves_make_the_update_that_step_makes(services, tiny, tmp_path):
    async with services.trainer() as trainer:
        await trainer.load(tiny(), max_grad_norm=0.5)
        whole = await trainer.step(BATCHES[0])
        expected = await trainer.save(tmp_path)
        await trainer.load(tiny(), max_grad_norm=0.5)
        halves = [await trainer.forward_backward(BATCHES[0], last=True), await trainer.optim_step()]
        assert_identical(await trainer.save(tmp_path), expected)
    assert {**halves[0].metrics, **halves[1].metrics} == dict(whole.metrics)


async def test_calls_out_of_order_and_bad_batches_change_nothing(services, tiny, tmp_path):
    backward_whole_update(plain := oracle.load(tiny()))
    async with services.trainer() as trainer:

        async def interrupt():
            count = trainer.batches
            for fields in [{"index": count - 1}, {"index": count + 1}, {"update": 2}]:
                with refused("FAILED_PRECONDITION"):
                    await trainer.forward_backward(BATCHES[0], **fields)
            for fields in [{"batches": count - 1}, {"batches": count + 1}, {"update": 2}]:
                with refused("FAILED_PRECONDITION"):
                    await trainer.optim_step(**fields)
            with refused("FAILED_PRECONDITION"):
                await trainer.step(BATCHES[0])
            with refused("INVALID_ARGUMENT", "advantages"):
                await trainer.forward_backward(replace(BATCHES[0], advantages=None))
            for name in ("learning_rate", "gradient_scale"):
                for value in (-1, math.nan, math.inf):
                    with refused("INVALID_ARGUMENT"):
                        await trainer.optim_step(**{name: value})
            if count == 3:
                with refused("FAILED_PRECONDITION", "its last batch"):
                    await trainer.forward_backward(BATCHES[0])

        await trainer.load(tiny())
        with refused("FAILED_PRECONDITION", "no batch"):
            await trainer.optim_step()
        await make_update(trainer, last=True, interrupt=interrupt)
        with refused("FAILED_PRECONDITION", "next update is 2"):
            await trainer.optim_step(update=1, batches=3)
        gradients = first_gradients(await trainer.save(tmp_path))
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), 1e-5)


async def test_a_withheld_update_is_refused_until_a_restore(services, tiny, tmp_path):
    backward_whole_update(plain := oracle.load(tiny()))
    batch = replace(BATCHES[0], sampler_logprobs=np.zeros(BATCHES[0].targets, np.float32))
    async with services.trainer() as trainer:
        await trainer.load(tiny())
        assert (await trainer.forward_backward(batch, max_logprob_gap=0.1)).withheld
        with refused("INVALID_ARGUMENT", "was withheld"):
            await trainer.optim_step()
        await trainer.save(tmp_path)
        await trainer.restore(tmp_path)
        await make_update(trainer)
        gradients = first_gradients(await trainer.save(tmp_path))
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), 1e-5)


@pytest.mark.parametrize(("service", "settings"), [layout(1, 0), layout(2, 2), layout(2, 3)])
@pytest.mark.parametrize("calls", [1, 3])
async def test_the_router_loss_ignores_the_calls_and_the_scale(
    services, tiny, tmp_path, service, settings, calls
):
    plain = oracle.load(tiny("mixtral"))
    balance = router_loss(plain.model, [pair for pairs in PAIRS[:calls] for pair in pairs])
    (0.5 * balance).backward()
    async with services.trainer(**service) as trainer:
        await trainer.load(tiny("mixtral"), router_coef=0.5, micro_batch_tokens=20, **settings)
        for pairs, batch in zip(PAIRS[:calls], BATCHES, strict=False):
            backward_policy_gradient(plain, pairs, replace(batch, weights=batch.weights * SCALE))
            await trainer.forward_backward(batch, last=calls == 1)
        await trainer.forward_backward(BATCHES[2], measure_only=True)
        response = await trainer.optim_step(gradient_scale=SCALE)
        gradients = first_gradients(await trainer.save(tmp_path))
    assert response.metrics["router_loss"] == pytest.approx(balance.item(), rel=1e-5)
    oracle.assert_same_tensors(gradients, oracle.gradients(plain), 1e-5)


@pytest.mark.parametrize(("service", "settings"), [layout(1, 0), layout(2, 2), layout(2, 3)])
@pytest.mark.parametrize("spec", [{}, LORA], ids=["full", "lora"])
async def test_muon_and_the_average_see_several_calls_as_one(
    services, tiny, tmp_path, service, settings, spec
):
    settings = settings | {"spec": spec, "optimizer": {"muon_momentum": 0.9, "ema_decay": 0.5}}
    whole = training_batch(
        PAIRS[0] + PAIRS[1],
        weights=np.full(2 * len(PAIRS[0]), SCALE),
        advantages=np.concatenate([batch.advantages for batch in BATCHES[:2]]),
    )
    async with services.trainer(**service) as trainer:
        await trainer.load(tiny(), **settings)
        await trainer.save(tmp_path / "start")
        await trainer.step(whole)
        expected = await trainer.save(tmp_path / "state")
        await trainer.load(tiny(), **settings)
        await trainer.forward_backward(BATCHES[2])
        await trainer.restore(tmp_path / "start")
        for batch in BATCHES[:2]:
            await trainer.forward_backward(batch)
            await trainer.forward(batch, without_adapter=bool(spec))
        await trainer.optim_step(gradient_scale=SCALE)
        state = await trainer.save(tmp_path / "state")
    for kind, tolerance in [("exp_avg", 1e-5), ("weight", 1e-4), ("average", 1e-4)]:
        oracle.assert_same_tensors(state[kind], expected[kind], tolerance)
