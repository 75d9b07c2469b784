import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.models.head import TokenStats
from quartet.v1.trainer_pb2 import PolicyLoss, ValueLoss
from quartet_trainer.losses import reinforcement as losses
from quartet_trainer.losses.reinforcement import value_loss
from quartet_trainer.losses.targets import Targets

LOGPROBS = st.floats(-12, 0)
NUMBERS = st.floats(-5, 5)


def double(values):
    return torch.as_tensor(values, dtype=torch.float64).reshape(-1)


def targets_of(count, sequences=None, **columns):
    columns = {name: double(value) for name, value in columns.items()}
    return Targets(torch.ones(count), torch.tensor(sequences or [0] * count), **columns)


def policy_loss(logprobs, targets, spec):
    return losses.policy_loss(TokenStats(logprobs, logprobs, -logprobs, None), targets, spec)


def evaluate(loss, x, spec, **columns):
    """The summed loss, and its slope at each token."""
    x = double(x).requires_grad_()
    value = loss(x, targets_of(len(x), **columns), spec).sum()
    return value.item(), *torch.autograd.grad(value, x)[0].tolist()


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.1, 2, -2.2, -2.2),
        (1.5, 2, -2.4, 0),
        (0.5, 2, -1.0, -1.0),
        (0.5, -2, 1.6, 0),
        (1.5, -2, 3.0, 3.0),
    ],
)
def test_the_clip_stops_only_moves_that_have_gone_far_enough(ratio, advantage, loss, slope):
    result = evaluate(
        policy_loss,
        math.log(ratio) - 2,
        PolicyLoss(clip_low=0.2, clip_high=0.2),
        old_logprobs=-2,
        advantages=advantage,
    )
    assert result == pytest.approx((loss, slope))


@given(LOGPROBS, NUMBERS, st.sampled_from([0, 0.2]))
def test_on_policy_the_slope_is_minus_the_advantage(logprob, advantage, clip):
    result = evaluate(
        policy_loss, logprob, PolicyLoss(clip_low=clip, clip_high=clip), advantages=advantage
    )
    assert result == pytest.approx((-advantage, -advantage))


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=2, max_size=6))
def test_the_kl_term_is_never_negative_and_its_mean_is_the_divergence(logits):
    policy, reference = torch.tensor(logits, dtype=torch.float64).log_softmax(0).T
    targets = targets_of(len(policy), advantages=0, reference_logprobs=reference)
    terms = policy_loss(policy, targets, PolicyLoss(kl_coef=1))
    assert terms.min() >= -1e-12
    assert (policy.exp() @ terms).item() == pytest.approx(
        (policy.exp() @ (policy - reference)).item(), abs=1e-9
    )


@pytest.mark.parametrize(
    ("value", "loss", "slope"), [(0.1, 0.405, -0.9), (0.9, 0.32, 0), (-1, 2, -2), (3, 2, 2)]
)
def test_the_value_loss_takes_the_worse_of_clipped_and_plain(value, loss, slope):
    result = evaluate(value_loss, value, ValueLoss(clip=0.2), old_values=0, returns=1)
    assert result == pytest.approx((loss, slope))


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "slope"),
    [
        (1.25, 1, -1.25, -1.25),
        (1.3, 1, -1.28, 0),
        (0.75, -1, 0.8, 0),
        (2.5, -1, 2.5, 2.5),
        (9, -1, 3, 0),
    ],
)
def test_asymmetric_and_dual_clips(ratio, advantage, loss, slope):
    spec = PolicyLoss(clip_low=0.2, clip_high=0.28, dual_clip=3)
    assert evaluate(
        policy_loss, math.log(ratio), spec, old_logprobs=0, advantages=advantage
    ) == pytest.approx((loss, slope))


def test_a_sequence_ratio_is_the_geometric_mean_and_is_clipped_whole():
    spec = PolicyLoss(clip_low=0.2, clip_high=0.2, sequence_ratio=True)
    logs = [math.log(ratio) for ratio in (2.42, 0.5, 4, 1)]
    result = evaluate(
        policy_loss, logs, spec, sequences=[7, 7, 3, 3], old_logprobs=[0] * 4, advantages=[1] * 4
    )
    assert result == pytest.approx((-2 * 1.1 - 2 * 1.2, -1.1, -1.1, 0, 0))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("TRUNCATE", [2, 0.5, 2, 1.5]),
        ("MASK_TOKENS", [0, 0, 0, 1.5]),
        ("MASK_SEQUENCES", [4, 0.25, 0, 0]),
    ],
)
def test_corrections_weigh_the_objective_and_have_no_gradient(kind, expected):
    spec = PolicyLoss(correction=f"CORRECTION_{kind}", correction_low=0.5, correction_high=2)
    sampler = [-math.log(weight) for weight in (4, 0.25, 6, 1.5)]
    _, *slopes = evaluate(
        policy_loss,
        [0] * 4,
        spec,
        sequences=[0, 0, 1, 1],
        sampler_logprobs=sampler,
        advantages=[-1] * 4,
    )
    assert slopes == pytest.approx(expected)


@given(st.lists(st.tuples(NUMBERS, NUMBERS, NUMBERS), min_size=2, max_size=6))
def test_an_unbounded_correction_makes_stale_samples_give_the_on_policy_gradient(rows):
    table = torch.tensor(rows, dtype=torch.float64)
    (policy, sampler), advantages = table[:, :2].log_softmax(0).T, table[:, 2]
    spec = PolicyLoss(correction="CORRECTION_TRUNCATE", correction_high=1e9)
    _, *slopes = evaluate(
        policy_loss, policy.tolist(), spec, sampler_logprobs=sampler, advantages=advantages
    )
    torch.testing.assert_close(sampler.exp() * double(slopes), -policy.exp() * advantages)


@pytest.mark.parametrize(
    ("estimator", "loss", "slope"),
    [("K1", 0.5, 1), ("K2", 0.125, 0.5), ("UNSPECIFIED", math.exp(-0.5) - 0.5, 1 - math.exp(-0.5))],
)
def test_kl_estimators(estimator, loss, slope):
    spec = PolicyLoss(kl_coef=2, kl_estimator=f"KL_ESTIMATOR_{estimator}")
    assert evaluate(policy_loss, -1, spec, reference_logprobs=-1.5, advantages=0) == pytest.approx(
        (2 * loss, 2 * slope)
    )
