"""Small changes to 16-bit numbers survive on average."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.models.adapter_plan import new_plan
from quartet.models.adapters import adapter_off, add_adapter
from quartet.models.compilation import compiling
from quartet.models.rounding import round_stochastically, round_weight, rounding_noise
from quartet.v1 import types_pb2
from tests.support import oracle

HALVES = [torch.bfloat16, torch.float16]


@given(st.floats(2**-13, 2**15, width=32), st.sampled_from([-1, 1]), st.sampled_from(HALVES))
def test_over_all_the_noise_a_number_goes_to_its_neighbours_and_keeps_its_mean(size, sign, dtype):
    noise = torch.arange(round(torch.finfo(dtype).eps / torch.finfo().eps), dtype=torch.int32)
    rounded = round_stochastically(torch.full(noise.shape, sign * size), noise, dtype).double()
    assert rounded.mean().item() == pytest.approx(sign * size, rel=1e-12)
    assert len(rounded.unique()) <= 2
    assert rounded.max() - rounded.min() <= torch.finfo(dtype).eps * size


@pytest.mark.parametrize("dtype", HALVES)
def test_every_number_of_the_type_stays_as_it_is(dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    rounded = round_weight(numbers.float(), dtype, "all")
    torch.testing.assert_close(rounded, numbers, rtol=0, atol=0, equal_nan=True)
    nan_of_a_gpu = torch.full((9,), 2**31 - 1, dtype=torch.int32).view(torch.float32)
    assert round_stochastically(nan_of_a_gpu, rounding_noise([9], dtype, ""), dtype).isnan().all()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_small_adapter_has_its_whole_effect_and_its_gradient(tiny, device, dtype):
    model = oracle.load(tiny(intermediate_size=4096)).to(device, dtype)
    add_adapter(model, new_plan(model, types_pb2.Adapter(rank=4, alpha=8)))
    layer = model.model.layers[0].mlp.up_proj
    down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
    torch.manual_seed(0)
    x = torch.randn(1, 200, 64).to(device, dtype)
    with adapter_off(model):
        base = layer(x)
    assert layer(x).equal(base)
    # Its outputs are a twentieth of the last place of the layer's own.
    up.data.normal_(std=torch.finfo(dtype).eps / 60)
    output = layer(x)
    inner = 2 * x[0].float() @ down.float().T
    expected, change = inner @ up.float().T, output.float() - base.float()
    kept = (change * expected).sum() / expected.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.05)
    output.float().mean(1).sum().backward()
    torch.testing.assert_close(up.grad[0].float(), inner.mean(0), rtol=0.02, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_trainers_compiled_sum_is_the_samplers(tiny):
    model = oracle.load(tiny(intermediate_size=4096)).to("cuda", torch.bfloat16)
    add_adapter(model, new_plan(model, types_pb2.Adapter(rank=4, alpha=8)))
    layer = model.model.layers[0].mlp.up_proj
    layer.lora_B.default.weight.data.normal_(std=1e-3)
    x = torch.randn(1, 1000, 64).to("cuda", torch.bfloat16)
    with compiling():
        trained = layer(x)
    assert trained.equal(layer(x))
