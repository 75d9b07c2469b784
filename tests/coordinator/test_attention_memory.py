"""The planner's estimate for attention, beside the tensors that attention really makes."""

from dataclasses import replace

import pytest
import torch
import transformers

from quartet.models.attention import LayerRules
from quartet.models.gated_delta import DeltaInputs
from quartet.models.recurrence import SegmentRecurrence
from quartet.models.segments import SegmentLayout
from quartet_coordinator.sizing.attention import attention_memory, cache_bytes, computed_tokens
from quartet_coordinator.sizing.hardware import GIB, GPUS, cpu
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import StepShape
from quartet_rollout.torch_engine.plain_runner import _tensors_in
from tests.lib.test_recurrence import rule
from tests.lib.test_segments import row_of
from tests.support.memory import PeakMemory
from tests.support.models import LARGE, make_model


def shape_of(kind, **sizes):
    return Shape.of(transformers.AutoConfig.for_model(kind, **sizes))


def planned(shape, prompt, samples, response, size, hardware):
    work = StepShape(1, samples, prompt, response, prompt + response)
    memory = attention_memory(shape, work, work.tokens, size, hardware)
    return memory.kept + memory.transient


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
        torch.empty(row[-1].span.stop, heads, 128, device="meta", requires_grad=True)
        for heads in (8, 4, 4)
    )
    with PeakMemory() as memory:
        layout = SegmentLayout(row, torch.device("meta"))
        layout.attend(None, q, k, v, LayerRules(1, None, softcap)).sum().backward()
    # The tokens' own outputs and gradients are counted with the layer's activations.
    outputs = 4 * (2 * q.numel() + 4 * k.numel())
    plan = planned(shape, prompt, samples, response, 4, GPUS["H100"]) + outputs
    # The plan adds up the largest of each kind of tensor, though not all of them exist at once.
    assert memory.peak <= plan < 1.5 * memory.peak


@pytest.mark.parametrize(("prompt", "samples", "response"), [(0, 1, 1024), (128, 64, 20)])
def test_the_plan_covers_what_the_delta_rule_holds(prompt, samples, response):
    shape, meta = shape_of("qwen3_5_text"), torch.device("meta")
    row = row_of([(prompt, [response] * samples)])
    sizes = [(16, 128), (16, 128), (32, 128), (32,), (32,)]
    inputs = [
        torch.empty(row[-1].span.stop, *dims, device=meta, requires_grad=True) for dims in sizes
    ]
    with PeakMemory() as memory:
        SegmentRecurrence(row, meta).scan(None, DeltaInputs(*inputs), rule).sum().backward()
    plan = planned(shape, prompt, samples, response, 2, GPUS["H100"])
    assert memory.peak <= plan < 1.5 * memory.peak


def test_a_sampler_keeps_keys_only_for_layers_that_attend():
    model = make_model("qwen3_5_text")
    cache = model(torch.ones(3, 10).long()).cache
    held = sum(tensor.nbytes for tensor in _tensors_in(cache) if tensor.is_floating_point())
    # transformers keeps one input more than a convolution needs, in two layers of 96 channels.
    assert cache_bytes(Shape.of(model.config), 30, 3, 4) == held - 3 * 2 * 96 * 4


@pytest.mark.parametrize(
    ("kind", "prompts"), [("gpt_oss", 1), ("qwen3_5", 1), ("qwen3_next", 1), ("minimax", 8)]
)
def test_a_prompt_counts_for_each_sample_only_in_a_padded_model(kind, prompts):
    """MiniMax's `linear_attention` layers are of another kind."""
    assert computed_tokens(shape_of(kind), StepShape(1, 8, 100, 10, 110)) == prompts * 100 + 80


_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
UNUSUAL_HEADS = {
    "phi": {**_SMALL, "hidden_size": 80},
    "minicpm3": {**_SMALL, "num_key_value_heads": 4, "v_head_dim": 64},
    # Its global layer, with heads of 512, needs more than the other on any GPU.
    "gemma4_text": {
        **_SMALL,
        "head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
}


@pytest.mark.parametrize("kind", UNUSUAL_HEADS)
def test_heads_that_flash_attention_refuses_are_planned_with_their_scores(kind):
    shape, seen = shape_of(kind, **UNUSUAL_HEADS[kind]), set()

    def record(module, q, k, v, *_, **__):
        seen.add((q.shape[1], k.shape[1], k.shape[-1], v.shape[-1]))
        return v.new_zeros(1, q.shape[2], q.shape[1], v.shape[-1]), None

    transformers.AttentionInterface.register("recording", record)
    model = transformers.AutoModel.from_config(shape.config, attn_implementation="recording")
    model(torch.tensor([[1, 2, 3]]), use_cache=False)
    assert {(h.queries, h.keys, h.key_size, h.value_size) for h in shape.heads} == seen

    h100 = GPUS["H100"]
    without_flash = planned(shape, 0, 1, 16384, 2, replace(h100, bfloat16=False))
    assert planned(shape, 0, 1, 16384, 2, h100) == without_flash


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
