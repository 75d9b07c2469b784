"""An update's ratio and clipped share, and the guard that withholds an update."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.batch import Batch
from quartet.rpc.streams import batch_requests
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.training.minibatches import summarise
from quartet_trainer.losses.diagnostics import update_diagnostics
from quartet_trainer.losses.reinforcement import clipped_objective, value_loss
from quartet_trainer.losses.targets import Targets
from tests.support import oracle
from tests.support.batches import training_batch
from tests.support.services import refused


def random_batch(seed, *names):
    """A batch with those columns, its targets, and the model's outputs."""
    batch = Batch.of(oracle.random_pairs(seed))
    outputs, *columns = np.random.default_rng(seed).normal(0, 0.4, (3, batch.targets)).astype("f4")
    weights = np.ones(len(batch.lengths), np.float32)
    batch = replace(batch, weights=weights, **dict(zip(names, columns, strict=True)))
    return batch, Targets.select(batch, np.arange(batch.targets), torch.device("cpu")), outputs


@given(st.integers(0, 1000), st.sampled_from([0, 1.5]))
def test_the_clipped_share_is_that_of_the_tokens_without_a_gradient(seed, dual_clip):
    batch, targets, logprobs = random_batch(seed, "old_logprobs", "advantages")
    spec = pb.PolicyLoss(clip_low=0.1, clip_high=0.3, dual_clip=dual_clip)
    variable = torch.tensor(logprobs, requires_grad=True)
    clipped_objective(variable, targets, spec).sum().backward()
    ratios = (variable.detach() - targets.old_logprobs).exp()
    assert update_diagnostics(logprobs, batch, pb.StepSpec(policy=spec)) == pytest.approx(
        {
            "clip_fraction": (variable.grad == 0).double().mean().item(),
            **{f"ratio/{name}": getattr(ratios, name)().item() for name in ("mean", "min", "max")},
        },
        rel=1e-5,
    )


def test_with_a_ratio_per_sequence_whole_sequences_are_clipped():
    batch = Batch.of([(np.array([1]), np.array(ids)) for ids in ([2, 3], [4, 5, 6])])
    batch = replace(batch, old_logprobs=np.zeros(5, "f4"), advantages=np.ones(5, "f4"))
    spec = pb.StepSpec(policy={"clip_low": 0.2, "clip_high": 0.2, "sequence_ratio": True})
    assert update_diagnostics(np.log([4, 1, 2, 0.5, 1], dtype="f4"), batch, spec) == pytest.approx(
        {"clip_fraction": 0.4, "ratio/mean": 1.4, "ratio/min": 1, "ratio/max": 2}
    )


@given(st.integers(0, 1000))
def test_the_critics_clipped_share_is_that_of_the_values_without_a_gradient(seed):
    batch, targets, values = random_batch(seed, "old_values", "returns")
    variable, spec = torch.tensor(values, requires_grad=True), pb.ValueLoss(clip=0.2)
    value_loss(variable, targets, spec).sum().backward()
    found = update_diagnostics(values, batch, pb.StepSpec(value=spec))
    assert found == pytest.approx({"clip_fraction": (variable.grad == 0).double().mean().item()})


def test_a_steps_metrics_cover_all_its_updates():
    names = "loss", "clip_fraction", "ratio/min", "ratio/max"
    responses = [
        pb.StepResponse(applied=applied, metrics=dict(zip(names, values, strict=True)))
        for applied, *values in [
            (True, 1, 0, 1, 1),
            (False, np.nan, 1, 0, 9),
            (True, 2, 0.4, 0.5, 3),
        ]
    ]
    assert summarise(responses, [10, 20, 30]) == pytest.approx(
        {"loss": 1.5, "clip_fraction": 0.3, "ratio/min": 0.5, "ratio/max": 3, "skipped_updates": 1}
    )


@pytest.mark.parametrize(("ranks", "stage"), [(1, 0), (2, 2), (2, 3)])
async def test_too_wide_a_gap_withholds_the_update(services, tiny, tmp_path, ranks, stage):
    pairs = oracle.random_pairs()
    sampler = oracle.logprobs(oracle.load(tiny()), pairs).detach().numpy() + np.float32(0.25)
    batch = replace(training_batch(pairs), sampler_logprobs=sampler)
    async with services.trainer(ranks) as trainer:

        async def step(update, limit):
            spec = {"update": update, "learning_rate": 1e-4, "policy": {"temperature": 1}}
            requests = batch_requests(pb.StepRequest, spec | {"max_logprob_gap": limit}, [batch])
            return await trainer.call("Step", requests)

        await trainer.load(tiny(), zero_stage=stage)
        assert (await step(1, 0.26)).applied
        before = await trainer.save(tmp_path / "before")
        response = await step(2, 0.2)
        assert response.withheld and not response.applied
        torch.testing.assert_close(await trainer.save(tmp_path / "after"), before, atol=0, rtol=0)
        with refused("INVALID_ARGUMENT", "was withheld"):
            await step(2, 0)
