"""The torch engine's batching, without a socket."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from quartet.models.policy import Policy
from quartet_rollout.engine import Group
from quartet_rollout.torch_engine.batcher import Batcher
from quartet_rollout.torch_engine.sampler import draw
from quartet_rollout.torch_engine.shared_prompt_runner import _without_advancing
from tests.support import oracle
from tests.support.batcher import assert_true_to, finish, groups, load
from tests.support.models import ARCHITECTURES, GATED_DELTA, PADDED, save_model, slow


@pytest.mark.parametrize("cache_bytes", [400_000, 1 << 30])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_samples_are_true_to_the_model_as_groups_come_and_go(
    tiny, device, architecture, cache_bytes
):
    """With the small cache, groups wait for each other. On CUDA the steps are graphs."""
    batcher, plain = (
        Batcher(load(tiny(architecture), device), cache_bytes),
        oracle.load(tiny(architecture)),
    )
    for work in groups((3, 2), (40, 5), (1, 1), (17, 18), (9, 3), (60, 1)), groups((90, 2)):
        assert_true_to(plain, work, finish(batcher, work))


def test_a_model_that_does_not_read_positions_from_its_cache_is_told_them():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "mamba_n_heads": 2}
    config = transformers.BambaConfig(
        **sizes, **heads, attn_layer_indices=[1], mamba_d_state=8, initializer_range=0.3
    )
    torch.manual_seed(0)
    model, work = transformers.BambaForCausalLM(config).eval(), groups((9, 2), max_new_tokens=6)
    assert_true_to(model, work, finish(Batcher(Policy(model), 1 << 30), work))


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_5_text"])
def test_the_rounded_shapes_and_rehearsals_of_graphs_change_nothing(tiny, architecture):
    batcher = Batcher(load(tiny(architecture)), 1 << 30)
    runner = batcher._runner

    def uncaptured(inputs, shape):
        runner._step(_without_advancing(inputs), shape)
        return runner._step(inputs, shape)

    uncaptured.clear = lambda: None
    runner._captured = uncaptured
    work = groups((3, 2), (40, 5), (1, 1), (17, 18))
    assert_true_to(oracle.load(tiny(architecture)), work, finish(batcher, work))


def test_a_model_in_which_no_layer_attends_is_served(tmp_path):
    folder = save_model(tmp_path, "qwen3_5_text", layer_types=["linear_attention"] * 3)
    policy, work = load(folder), groups((9, 2), (2, 3), max_new_tokens=6)
    (plain := oracle.load(folder)).config.use_cache = False
    assert policy.decoder.packs
    assert_true_to(plain, work, finish(Batcher(policy, 1 << 30), work))


def test_the_model_sees_each_prompt_once_and_no_finished_sample(tiny):
    policy, seen = load(tiny()), []
    batcher = Batcher(policy, 1 << 30)
    # Its first use also runs a token to size the cache.
    finish(batcher, groups((1, 1)))
    policy.model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: seen.append(ids[0].numel())
    )
    responses = finish(batcher, groups((50, 8), (30, 8)))
    assert len({len(response.token_ids) for response in responses}) > 3
    assert sum(seen) == 50 + 30 + sum(len(response.token_ids) - 1 for response in responses)


@given(
    st.integers(1, 1100),
    st.integers(0, 999),
    st.floats(0.05, 3),
    st.floats(1e-12, 1, exclude_max=True),
)
def test_a_draw_inverts_the_distribution_function(vocabulary, seed, temperature, uniform):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, vocabulary).astype(np.float32)
    logits[1:][random.random(vocabulary - 1) < 0.3] = -np.inf
    probabilities = torch.tensor(logits).double().div(temperature).softmax(0)
    (token,), (logprob,) = draw(
        torch.tensor(logits)[None], temperature, torch.tensor([uniform], dtype=torch.float64)
    )
    assert probabilities[token] > 0
    assert probabilities[:token].sum() - 1e-5 <= uniform <= probabilities[: token + 1].sum() + 1e-5
    assert logprob.item() == pytest.approx(probabilities[token].log().item(), abs=1e-3)


@pytest.mark.parametrize("cache_bytes", [400_000, 1 << 30])
@pytest.mark.parametrize(
    "architecture",
    [
        "gpt2",
        "gemma2",
        "mistral",
        "bloom",
        *slow("gpt_oss"),
        *GATED_DELTA,
    ],
)
def test_later_turns_are_true_to_the_model_and_to_new_weights(
    tiny, device, architecture, cache_bytes
):
    """With the small cache, some conversations are forgotten."""
    policy, plain = load(tiny(architecture), device), oracle.load(tiny(architecture))
    batcher = Batcher(policy, cache_bytes)
    work = [replace(group, continues=0) for group in groups((9, 3), (1, 2), (20, 5))]
    for turn in range(3):
        if turn == 2:
            for model in (policy.model, plain):
                model.get_input_embeddings().weight.data *= 1.1
            batcher.restart(1)
        responses = finish(batcher, work)
        assert_true_to(plain, work, responses)
        if turn == 1 and cache_bytes > 400_000 and architecture not in PADDED:
            assert sum(response.prefilled for response in responses) == 4 * len(work)
        texts = [np.concatenate([work[r.group].prompt, r.token_ids]) for r in responses]
        work = [
            Group(np.r_[ids, ids[:3]], [turn, 9], 25, len(ids)) for ids in texts if len(ids) > 2
        ]
