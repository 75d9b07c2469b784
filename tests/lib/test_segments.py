"""Packed attention against its formula, and the memory that it holds."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from quartet.models import attention_blocks, segments
from quartet.models.attention import LayerRules
from quartet.models.segments import Segment, SegmentLayout
from tests.support.memory import PeakMemory

HEADS, KEY_HEADS, SIZE = 4, 2, 8


def row_of(trees):
    """Segments for (prompt, responses) pairs of lengths."""
    row, end = [], 0
    for length, responses in trees:
        prompt = range(end, end := end + length)
        row.append(Segment(prompt))
        row += [Segment(range(end, end := end + length), prompt) for length in responses]
    return row


def random_inputs(row, device, dtype):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(row[-1].span.stop, heads, SIZE, generator=generator)
        .to(device, dtype)
        .requires_grad_()
        for heads in (HEADS, KEY_HEADS, KEY_HEADS)
    ]


def by_formula(row, rules, q, k, v, sinks=None):
    visible = np.zeros((len(q), len(k)), bool)
    for segment in row:
        for count, token in enumerate(segment.span, 1):
            before = [*segment.context, *segment.span[:count]]
            visible[token, before[-(rules.window or len(before)) :]] = True
    k, v = (tensor.repeat_interleave(HEADS // KEY_HEADS, 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * rules.scale
    if rules.softcap:
        scores = (scores / rules.softcap).tanh() * rules.softcap
    weights = scores.masked_fill(~torch.from_numpy(visible), -torch.inf).exp()
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def with_gradients(output, inputs):
    slopes = torch.linspace(-1, 1, output.numel(), device=output.device).view(output.shape)
    results = [output, *torch.autograd.grad((output * slopes).sum(), inputs)]
    return [result.detach().cpu().double() for result in results]


@settings(max_examples=35, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    trees=st.lists(
        st.tuples(st.integers(1, 20), st.lists(st.integers(1, 12), max_size=4)),
        min_size=1,
        max_size=3,
    ),
    window=st.none() | st.integers(1, 16),
    variant=st.sampled_from(["plain", "sinks", "capped"]),
    block_keys=st.sampled_from([1, 30, 1 << 15]),
    kept=st.sampled_from([0, 1000]),
)
def test_values_and_gradients_follow_the_formula(
    device, monkeypatch, trees, window, variant, block_keys, kept
):
    """On a GPU, this is FlashAttention in float16, unless the scores are capped."""
    monkeypatch.setattr(attention_blocks, "PIECE_QUERIES", 5)
    monkeypatch.setattr(attention_blocks, "BLOCK_KEYS", block_keys)
    monkeypatch.setattr(segments, "KEPT_KEYS_PER_TOKEN", kept)
    dtype, tolerance = (torch.float16, 1e-2) if device.type == "cuda" else (torch.float32, 1e-5)
    row, softcap = row_of(trees), 2.0 if variant == "capped" else None
    sinks = (
        [torch.linspace(-2, 3, HEADS, device=device).requires_grad_()] if variant == "sinks" else []
    )
    rules, inputs = (
        LayerRules(0.3, window, softcap, *sinks),
        random_inputs(row, device, dtype) + sinks,
    )
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    actual = with_gradients(SegmentLayout(row, device).attend(None, *inputs[:3], rules), inputs)
    expected = with_gradients(by_formula(row, rules, *exact), exact)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def peak_of_two_layers(trees, device, dtype, rules):
    row = row_of(trees)
    q, k, v = random_inputs(row, device, dtype)
    with PeakMemory() as memory:
        layout = SegmentLayout(row, device)
        layout.attend(None, layout.attend(None, q, k, v, rules), k, v, rules).sum().backward()
    return memory.peak


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_twice_the_length_takes_at_most_twice_the_memory(monkeypatch, softcap):
    monkeypatch.setattr(attention_blocks, "PIECE_QUERIES", 32)
    monkeypatch.setattr(attention_blocks, "BLOCK_SCORES", 1)
    rules, cpu = LayerRules(0.3, None, softcap), torch.device("cpu")
    short, long = (peak_of_two_layers([(n, [])], cpu, torch.float32, rules) for n in (768, 1536))
    assert long <= 2.05 * short


def test_further_samples_of_a_long_prompt_cost_only_their_own_tokens(device, monkeypatch):
    monkeypatch.setattr(attention_blocks, "BLOCK_KEYS", 2048)
    rules = LayerRules(0.3, None, None)
    few, many = (
        peak_of_two_layers([(1000, [2] * samples)], device, torch.bfloat16, rules)
        for samples in (12, 36)
    )
    # Each sample may hold an index of the prompt's tokens, but none of their keys or values.
    assert many - few < 24 * 1000 * KEY_HEADS * SIZE * 2 / 2
