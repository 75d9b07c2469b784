import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from quartet.models import onednn
from quartet_coordinator.cluster.launchers.env_vars import service_environment

pytestmark = pytest.mark.skipif(not onednn.SUITS_THIS_CPU, reason="needs AVX-512")
LAYOUTS = {
    "rows": lambda m, n: torch.randn(m, n),
    "columns": lambda m, n: torch.randn(n, m).T,
    "sliced": lambda m, n: torch.randn(m + 1, n + 3)[1:, 2:-1],
    "offset": lambda m, n: torch.randn(m * n + 1)[1:].view(m, n),
    "repeated": lambda m, n: torch.randn(n).expand(m, n),
}
sizes, layouts = st.sampled_from([0, 1, 7, 263, 400]), st.sampled_from(list(LAYOUTS.values()))


@pytest.fixture(autouse=True, scope="module")
def taken_over():
    onednn.take_over_products()
    torch.manual_seed(0)


def check(result, expected):
    torch.testing.assert_close(result, expected.float(), atol=2e-3, rtol=1e-4)


@given(sizes, sizes, sizes, layouts, layouts, st.sampled_from([0, 1, 0.5]))
def test_products_are_those_of_float64(m, k, n, left, right, beta):
    a, b, bias, total = left(m, k), right(k, n), torch.randn(n), torch.randn(m, n)
    expected = a.double() @ b.double()
    check(a @ b, expected)
    check(torch.addmm(bias, a, b, beta=beta), expected + beta * bias)
    check(torch.addmm(total, a, b), expected + total)
    start = total.clone() if beta else torch.full_like(total, torch.nan)
    check(start.addmm_(a, b, beta=beta), expected + beta * total)


def test_a_product_that_is_taken_in_blocks_is_whole():
    logits, weight = torch.randn(20011, 300).T, torch.randn(20011, 250)
    hidden = logits @ weight
    check(hidden, logits.double() @ weight.double())
    expected = weight + logits.T.double() @ hidden.double() / 100
    check(weight.addmm_(logits.T, hidden / 100), expected)


def test_a_layer_runs_there_forward_and_backward():
    layer, x = torch.nn.Linear(300, 400), torch.randn(500, 300, requires_grad=True)
    with profile() as seen:
        layer(x).square().sum().backward()
    slope = 2 * (x.double() @ layer.weight.double().T + layer.bias).detach()
    check(x.grad, slope @ layer.weight.detach().double())
    check(layer.weight.grad, slope.T @ x.detach().double())
    assert [event.name for event in seen.events()].count("mkldnn::_linear_pointwise") == 3


MANY_SHAPES = """
import psutil, torch
from quartet.models.onednn import take_over_products
take_over_products()
start = psutil.Process().memory_info().rss
for rows in range(1200, 0, -1):
    torch.ones(rows, 256) @ torch.ones(256, 256)
print(psutil.Process().memory_info().rss - start)
"""


def test_a_service_does_not_grow_with_the_shapes_that_it_sees():
    grown = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=service_environment())
    assert int(grown) < 150e6


def test_shapes_that_do_not_match_are_still_an_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        torch.randn(300, 400) @ torch.randn(300, 400)
