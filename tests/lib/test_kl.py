"""The KL estimators, against their formulas and the divergence that they estimate."""

import numpy as np
import pytest
import torch

from quartet.kl import LOG_RATIO_LIMIT, kl_estimate

IN_NUMPY = {"k1": lambda d: d, "k2": lambda d: d * d / 2, "k3": lambda d: np.expm1(-d) + d}
IN_TORCH = {"k1": lambda d: d, "k2": lambda d: d.square() / 2, "k3": lambda d: (-d).exp() + d - 1}


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_both_array_kinds_follow_the_formula_to_the_bit(estimator):
    random = np.random.default_rng(0)
    ratios = random.normal(size=4096) * 10 ** random.uniform(-6, 2, 4096)
    ratios = ratios.clip(-LOG_RATIO_LIMIT).astype(np.float32)
    estimates = kl_estimate(ratios, estimator)
    np.testing.assert_array_equal(estimates, IN_NUMPY[estimator](ratios), strict=True)
    tensor = torch.tensor(ratios, requires_grad=True)
    actual, expected = kl_estimate(tensor, estimator), IN_TORCH[estimator](tensor)
    assert actual.equal(expected)
    assert torch.equal(*(torch.autograd.grad(v.sum(), tensor)[0] for v in (actual, expected)))
    np.testing.assert_allclose(actual.detach(), estimates, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("estimator", ["k1", "k3"])
def test_the_unbiased_estimators_average_to_the_divergence(estimator, seed):
    policy, reference = np.random.default_rng(seed).dirichlet(np.ones(50), 2)
    distributions = [torch.distributions.Categorical(torch.tensor(p)) for p in (policy, reference)]
    estimates = kl_estimate(np.log(policy / reference), estimator)
    assert policy @ estimates == pytest.approx(torch.distributions.kl_divergence(*distributions))


@pytest.mark.parametrize("kind", [np.float32, torch.tensor])
def test_k3_stays_finite_and_positive_at_extreme_ratios(kind):
    assert all(0 < value < 1e9 for value in kl_estimate(kind([-1e4, -100, 100, 1e4]), "k3"))
