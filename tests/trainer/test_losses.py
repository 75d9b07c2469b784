import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.v1.trainer_pb2 import PolicyLoss, ValueLoss
from quartet_trainer.losses import Targets, policy_loss, value_loss

LOGPROBS = st.floats(-12, 0)
NUMBERS = st.floats(-5, 5)


def evaluate(loss, x, spec, **columns):
    x = torch.tensor([x], dtype=torch.float64, requires_grad=True)
    columns = {name: torch.tensor([value], dtype=torch.float64) for name, value in columns.items()}
    value = loss(x, Targets(weights=torch.ones(1), **columns), spec)
    return value.item(), torch.autograd.grad(value, x)[0].item()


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
        PolicyLoss(clip=0.2),
        old_logprobs=-2,
        advantages=advantage,
    )
    assert result == pytest.approx((loss, slope))


@given(LOGPROBS, NUMBERS, st.sampled_from([0, 0.2]))
def test_on_policy_the_slope_is_minus_the_advantage(logprob, advantage, clip):
    result = evaluate(policy_loss, logprob, PolicyLoss(clip=clip), advantages=advantage)
    assert result == pytest.approx((-advantage, -advantage))


@given(st.lists(st.tuples(NUMBERS, NUMBERS), min_size=2, max_size=6))
def test_the_kl_term_is_never_negative_and_its_mean_is_the_divergence(logits):
    policy, reference = torch.tensor(logits, dtype=torch.float64).log_softmax(0).T
    targets = Targets(torch.ones(1), advantages=torch.zeros(1), reference_logprobs=reference)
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
