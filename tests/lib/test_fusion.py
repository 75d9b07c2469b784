"""Fused and compiled layers compute what transformers' own do."""

import copy

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP, LlamaRMSNorm

from quartet.models import compilation
from quartet.models.fusion import fuse_layers
from tests.support import oracle
from tests.support.batches import backward_policy_gradient, training_batch


def replaced(model):
    return {type(module).__name__ for module in model.modules() if "forward" in vars(module)}


def with_random_norms(model):
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("llama", {"LlamaRMSNorm", "LlamaMLP"}),
        ("qwen3", {"Qwen3RMSNorm", "Qwen3MLP"}),
        ("gemma2", {"Gemma2RMSNorm", "Gemma2MLP"}),
        ("gpt2", set()),
    ],
)
def test_a_fused_model_has_the_plain_gradient(tiny, architecture, expected):
    plain = with_random_norms(oracle.load(tiny(architecture)))
    fuse_layers(fused := copy.deepcopy(plain))
    assert replaced(fused) == expected
    pairs = oracle.random_pairs()
    for model in (plain, fused):
        backward_policy_gradient(model, pairs, training_batch(pairs))
    oracle.assert_same_tensors(oracle.gradients(fused), oracle.gradients(plain))


class ClampedMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=30)) * self.up_proj(x))


class LateEpsilonRMSNorm(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class GatedRMSNorm(LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x if gate is None else x * gate)


def test_a_variant_of_a_layer_is_left_alone():
    config = LlamaConfig(hidden_size=4, intermediate_size=4, num_attention_heads=1)
    variants = [ClampedMLP(config), LateEpsilonRMSNorm(4), GatedRMSNorm(4)]
    fuse_layers(model := torch.nn.ModuleList([*variants, LlamaMLP(config)]))
    assert replaced(model) == {"LlamaMLP"}


def test_one_graph_serves_every_layer_and_every_length(tiny, monkeypatch):
    counter, compile_function = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **o: compile_function(f, backend=counter, **o))
    monkeypatch.setattr(torch._dynamo.config, "disable", False)
    monkeypatch.setattr(compilation, "_is_worth_compiling", lambda _: True)
    monkeypatch.setattr(compilation, "_can_compile", lambda _: True)
    plain = oracle.load(tiny())
    fuse_layers(fused := copy.deepcopy(plain))
    for length in (11, 23, 37):
        ids = torch.arange(length)[None]
        with compilation.compiling():
            logits = fused(ids).logits
        np.testing.assert_allclose(logits.detach(), plain(ids).logits.detach(), atol=1e-4)
    # One is the gated activation, and the other the rotary embedding.
    assert counter.frame_count == 2
