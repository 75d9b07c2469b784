"""The packed convolution and delta rule against their formulas, one token at a time."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from transformers.models.qwen3_5 import modeling_qwen3_5

from quartet.models import recurrence_blocks
from quartet.models.gated_delta import Convolution, DeltaInputs, step_in_place
from quartet.models.recurrence import SegmentRecurrence
from tests.lib.test_segments import row_of, with_gradients
from tests.support.memory import PeakMemory

HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE = 4, 2, 6, 5
TREES = st.lists(
    st.tuples(st.integers(1, 9), st.lists(st.integers(0, 9), max_size=4)), min_size=1, max_size=4
)
EXAMPLES = settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])


def rule(inputs, states, chunk):
    return modeling_qwen3_5.torch_chunk_gated_delta_rule(
        *inputs[:3],
        g=inputs.log_decay,
        beta=inputs.rate,
        chunk_size=chunk,
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )


def random_inputs(tokens, device, key_size=KEY_SIZE, value_size=VALUE_SIZE):
    torch.manual_seed(0)
    q, k = torch.randn(2, tokens, KEY_HEADS, key_size)
    v, (decay, rate) = torch.randn(tokens, HEADS, value_size), torch.rand(2, tokens, HEADS)
    return DeltaInputs(*(t.to(device).requires_grad_() for t in (q, k, v, -0.2 * decay, rate)))


def exact(tensors):
    return [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]


def by_formula(row, q, k, v, log_decay, rate):
    q, k = (F.normalize(t, dim=-1).repeat_interleave(HEADS // KEY_HEADS, 1) for t in (q, k))
    ends, outputs = {range(0): v.new_zeros(HEADS, KEY_SIZE, VALUE_SIZE)}, []
    for segment in row:
        state = ends[segment.context]
        for t in segment.span:
            state = state * log_decay[t, :, None, None].exp()
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", rate[t], k[t], error)
            outputs.append(torch.einsum("hkv,hk->hv", state, q[t]) / KEY_SIZE**0.5)
        ends.setdefault(segment.span, state)
    return torch.stack(outputs)


@EXAMPLES
@given(trees=TREES, states=st.sampled_from([2, 128]), kept=st.sampled_from([0, 1000]))
def test_the_delta_rule_follows_its_formula(device, monkeypatch, trees, states, kept):
    monkeypatch.setattr(recurrence_blocks, "SCAN_CHUNKS", (2, 3))
    monkeypatch.setattr(recurrence_blocks, "SCAN_TOKENS", 6)
    monkeypatch.setattr(recurrence_blocks, "BLOCK_STATES", states)
    monkeypatch.setattr(recurrence_blocks, "KEPT_TOKENS_PER_STATE", kept)
    row = row_of(trees)
    copies = exact(inputs := random_inputs(row[-1].span.stop, device))
    actual = with_gradients(SegmentRecurrence(row, device).scan(None, inputs, rule), inputs)
    expected = with_gradients(by_formula(row, *copies), copies)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@EXAMPLES
@given(trees=TREES, taps=st.integers(1, 5))
def test_the_convolution_sees_a_sample_and_its_prompt(device, trees, taps):
    row, module = row_of(trees), torch.nn.Conv1d(3, 3, taps, groups=3, bias=False).to(device)
    inputs = [torch.randn(row[-1].span.stop, 3).to(device).requires_grad_(), module.weight]
    convolution = Convolution(module, lambda x: module(F.pad(x.T, (taps - 1, 0))).T)
    actual = SegmentRecurrence(row, device).convolve(inputs[0], convolution)
    x, weight = copies = exact(inputs)
    expected = [
        sum(x[token] * weight[:, 0, -1 - back] for back, token in enumerate(before[::-1][:taps]))
        for segment in row
        for before in ([*segment.context, *segment.span[: n + 1]] for n in range(len(segment.span)))
    ]
    torch.testing.assert_close(
        with_gradients(actual, inputs),
        with_gradients(torch.stack(expected), copies),
        atol=1e-4,
        rtol=1e-4,
    )


@torch.no_grad()
def test_single_steps_follow_the_formula(device):
    inputs, states = (
        random_inputs(9, device),
        torch.zeros(1, HEADS, KEY_SIZE, VALUE_SIZE).to(device),
    )
    steps = [step_in_place(DeltaInputs(*(t[[i]] for t in inputs)), states) for i in range(9)]
    expected = by_formula(row_of([(9, [])]), *exact(inputs))
    torch.testing.assert_close(torch.cat(steps).cpu().double(), expected, atol=1e-5, rtol=0)


def test_further_short_samples_cost_less_than_a_state_each(monkeypatch):
    monkeypatch.setattr(recurrence_blocks, "BLOCK_STATES", 4)
    cpu, peaks = torch.device("cpu"), []
    for samples in (8, 40):
        row = row_of([(20, [1] * samples)])
        inputs = random_inputs(20 + samples, cpu, 128, 128)
        with PeakMemory() as memory:
            SegmentRecurrence(row, cpu).scan(None, inputs, rule).sum().backward()
        peaks.append(memory.peak)
    assert peaks[1] - peaks[0] < 32 * HEADS * 128 * 128 * 4
