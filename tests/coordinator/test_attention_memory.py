"""The planner's figure for attention, beside the tensors that attention really makes."""

from dataclasses import replace

import pytest
import torch
import transformers

from quartet.models.attention import LayerRules
from quartet.models.segments import SegmentLayout
from quartet_coordinator.sizing.attention import attention_memory
from quartet_coordinator.sizing.demand import Work
from quartet_coordinator.sizing.hardware import GIB, GPUS, cpu
from quartet_coordinator.sizing.shape import Shape
from tests.lib.test_segments import row_of
from tests.support.memory import PeakMemory
from tests.support.models import LARGE


def shape_of(kind, **sizes):
    return Shape.of(transformers.AutoConfig.for_model(kind, **sizes))


def planned(shape, prompt, samples, response, size, hardware):
    work = Work(1, samples, prompt, response, prompt + response)
    memory = attention_memory(shape, work, work.tokens, size, hardware)
    return memory.kept + memory.passing


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(
    ("prompt", "samples", "response"), [(0, 1, 16384), (12000, 64, 64), (512, 8, 256)]
)
def test_the_plan_covers_what_the_masked_path_holds(softcap, prompt, samples, response):
    """Meta tensors have sizes but no values, and their kernel holds all scores, as a GPU's may."""
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    shape = shape_of("gemma2", **sizes, attn_logit_softcapping=softcap)
    row = row_of([(prompt, [response] * samples)])
    q, k, v = (
        torch.empty(row[-1].own.stop, heads, 128, device="meta", requires_grad=True)
        for heads in (8, 4, 4)
    )
    with PeakMemory() as memory:
        layout = SegmentLayout(row, torch.device("meta"))
        layout.attend(None, q, k, v, LayerRules(1, None, softcap)).sum().backward()
    # The tokens' own outputs and gradients are counted with the layer's activations.
    own = 4 * (2 * q.numel() + 4 * k.numel())
    plan = planned(shape, prompt, samples, response, 4, GPUS["H100"]) + own
    # The plan adds up the largest of each kind of tensor, though not all of them exist at once.
    assert memory.peak <= plan < 1.5 * memory.peak


def test_a_long_prompt_with_many_samples_takes_under_2_gib_at_8b():
    kind, sizes = LARGE["8B"]
    shape, h100 = shape_of(kind, **sizes), GPUS["H100"]
    few, many = (planned(shape, 12000, samples, 64, 2, h100) for samples in (16, 64))
    assert few == many < 2 * GIB
    # Without FlashAttention, a call holds its scores.
    assert planned(shape, 12000, 64, 64, 2, replace(h100, bfloat16=False)) > many


def test_the_plan_grows_with_the_length_and_no_faster():
    kind, sizes = LARGE["8B"]
    short, long = (planned(shape_of(kind, **sizes), 0, 1, n, 4, cpu(0)) for n in (32768, 65536))
    assert long == 2 * short
