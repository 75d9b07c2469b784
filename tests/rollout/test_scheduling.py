"""The torch engine admits samples by the memory that they use, and pre-empts when it runs out."""

import copy
import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from quartet.models.policy import Policy
from quartet.v1.types_pb2 import ModelSpec
from quartet_rollout.engine import Group, Sampling
from quartet_rollout.torch_engine import plain_runner, scheduler, shared_prompt_runner
from quartet_rollout.torch_engine.batcher import Batcher
from tests.support import oracle, vision
from tests.support.batcher import add, assert_true_to, finish, groups, load
from tests.support.models import VOCAB, make_tokenizer, slow

ROOMY = 1 << 30
# The tiny Llama's keys and values: two layers, with one head of 32 float32 numbers.
TOKEN_BYTES = 2 * 2 * 32 * 4
SELDOM_STOPS = Sampling(0.8, frozenset(range(100, 106)))
NEVER_STOPS = Sampling(0.8, frozenset())
TOKEN_BUDGET = 64


@pytest.fixture
def scaled_down(monkeypatch):
    """Short responses outgrow their room, and need several passes to be computed again."""
    monkeypatch.setattr(scheduler, "_HEADROOM_STEPS", 2)
    for module in scheduler, plain_runner, shared_prompt_runner:
        monkeypatch.setattr(module, "default_token_budget", lambda _: TOKEN_BUDGET)


@pytest.fixture(scope="module")
def folder_of(tiny, tmp_path_factory):
    """Mamba has a state of fixed size, and cannot go on from it by several tokens at once."""
    mamba = tmp_path_factory.mktemp("mamba")
    config = transformers.MambaConfig(vocab_size=VOCAB, hidden_size=32, num_hidden_layers=1)
    torch.manual_seed(0)
    transformers.MambaForCausalLM(config).save_pretrained(mamba)
    make_tokenizer().save_pretrained(mamba)
    return lambda architecture: str(mamba) if architecture == "mamba" else tiny(architecture)


def bytes_held(batcher):
    runner = batcher._runner
    if isinstance(runner, plain_runner.PlainRunner):
        tensors = [plain_runner._tensors_in(cache) for cache, _ in runner._caches.values()]
    else:
        layers = [runner._cache.layers, *(p.states for p in runner._prefixes._kept.values())]
        tensors = [pair for states in layers for pair in states.values()]
        tensors.append(runner._recurrent.layers.values())
    return sum(tensor.nbytes for part in tensors for tensor in part)


def finish_within(cache_bytes, batcher, work, sampling):
    def check():
        assert bytes_held(batcher) <= cache_bytes

    return finish(batcher, work, sampling, check)


def input_sizes(policy):
    """A list that comes to hold the number of tokens in each pass through the model."""
    sizes = []
    embeddings = policy.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    return sizes


def assert_same(responses, expected):
    assert [r.token_ids.tolist() for r in responses] == [r.token_ids.tolist() for r in expected]
    for response, other in zip(responses, expected, strict=True):
        np.testing.assert_allclose(response.logprobs, other.logprobs, atol=2e-4)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_high_limit_on_new_tokens_keeps_no_sample_waiting(tiny, device, architecture):
    """The cache has as many slots as an 8B model's on 80 GiB: room for 24 to 32 of the longest."""
    batcher = Batcher(load(tiny(architecture), device), 325_000 * TOKEN_BYTES)
    add(batcher, groups(*[(8, 8)] * 43, max_new_tokens=8256), NEVER_STOPS)
    for _ in range(2):
        batcher.step()
    lengths = [len(s.token_ids) for group in batcher._scheduler.running for s in group.sequences]
    # A CPU gains nothing from more than 256 at once.
    assert lengths == [2] * (344 if device.type == "cuda" else 256)


@pytest.mark.parametrize(
    ("architecture", "cache_bytes"),
    [
        ("llama", 140_000),
        ("gemma2", 140_000),
        ("bloom", 200_000),
        ("lfm2", 70_000),
        ("qwen3_5_text", 120_000),
        pytest.param("gpt_oss", 280_000, marks=pytest.mark.slow),
    ],
)
def test_a_preempted_sample_is_what_it_would_have_been(
    tiny, device, scaled_down, architecture, cache_bytes
):
    """The group of 16 outgrows the whole cache."""
    policy = load(tiny(architecture), device)
    work = groups((3, 4), (20, 5), (1, 1), (9, 16), (12, 3))
    expected = finish(Batcher(policy, ROOMY), work, SELDOM_STOPS)
    sizes = input_sizes(policy)
    responses = finish_within(cache_bytes, Batcher(policy, cache_bytes), work, SELDOM_STOPS)
    assert sum(r.prefilled for r in responses) > sum(r.prefilled for r in expected)
    assert_same(responses, expected)
    assert_true_to(oracle.load(tiny(architecture)), work, responses)
    assert max(sizes) <= TOKEN_BUDGET


@pytest.mark.parametrize(
    ("architecture", "cache_bytes"),
    [
        ("llama", 140_000),
        ("lfm2", 70_000),
        ("mamba", ROOMY),
        pytest.param("qwen3_5_text", 160_000, marks=pytest.mark.slow),
    ],
)
def test_each_token_is_true_to_its_version_whether_it_ran_or_waited_at_an_update(
    folder_of, device, scaled_down, architecture, cache_bytes
):
    policy, plain = load(folder_of(architecture), device), oracle.load(folder_of(architecture))
    batcher, versions, steps = Batcher(policy, cache_bytes), [plain], itertools.count(1)
    preempted = []

    def update():
        if next(steps) % 20 == 0:
            preempted.extend(group for group in batcher._scheduler.waiting if group.generated)
            versions.append(copy.deepcopy(versions[-1]))
            for model in policy.model, versions[-1]:
                model.get_input_embeddings().weight.data *= 1.05
            batcher.restart(len(versions) - 1)

    work = groups((3, 5), (10, 5), (6, 5))
    responses = finish(batcher, work, NEVER_STOPS, update)
    for response in responses:
        pair = work[response.group].prompt, response.token_ids
        for (start, version), (stop, _) in itertools.pairwise([*response.versions, (None, None)]):
            expected = oracle.logprobs(versions[version], [pair], 0.8).detach()
            np.testing.assert_allclose(
                response.logprobs[start:stop], expected[start:stop], atol=3e-4
            )
    assert bool(preempted) == (cache_bytes < ROOMY)
    assert all(response.versions[0][0] == 0 for response in responses)
    assert all(len(response.versions) > 1 for response in responses)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt_oss", "qwen3_5_text"])
def test_preempted_samples_are_true_to_the_model_in_bfloat16(tiny, scaled_down, architecture):
    """There the fused kernel computes the responses again, with their prompts from the cache."""
    policy = Policy.load(ModelSpec(name=tiny(architecture)), torch.device("cuda")).freeze()
    assert policy.decoder.packs
    work = groups((3, 4), (20, 5), (12, 3), max_new_tokens=16)
    batcher = Batcher(policy, ROOMY)
    responses = finish(batcher, work, SELDOM_STOPS, lambda: batcher.restart(0))
    pairs = [(work[response.group].prompt, response.token_ids) for response in responses]
    expected = oracle.logprobs(oracle.load(tiny(architecture)), pairs, 0.8).detach().numpy()
    logprobs = np.concatenate([response.logprobs for response in responses])
    assert np.abs(logprobs - expected).mean() < 0.05


@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3", *slow("qwen3_5")])
def test_a_preempted_sample_still_sees_its_image(tmp_path, scaled_down, kind):
    spec = ModelSpec(name=vision.save_seer(tmp_path, kind), sees=True)
    policy = Policy.load(spec, torch.device("cpu")).freeze()
    vision_inputs = policy.decoder.vision_inputs
    work = [
        *groups((5, 2)),
        Group(vision_inputs.dummy_ids, range(6), 12, images=vision_inputs.dummy_image),
    ]
    sampling, batcher = Sampling(0.8, frozenset([vision_inputs.token])), Batcher(policy, ROOMY)
    expected = finish(batcher, work, sampling)
    assert_same(finish(batcher, work, sampling, lambda: batcher.restart(0)), expected)


@pytest.mark.parametrize("architecture", ["llama", *slow("qwen3_5_text")])
def test_conversations_and_running_samples_together_stay_within_the_cache(
    tiny, scaled_down, architecture
):
    batcher, plain = Batcher(load(tiny(architecture)), 260_000), oracle.load(tiny(architecture))
    work = [replace(group, continues=0) for group in groups(*[(30, 2)] * 5)]
    for _ in range(2):
        responses = finish_within(260_000, batcher, work, SELDOM_STOPS)
        assert_true_to(plain, work, responses)
        texts = [np.concatenate([work[r.group].prompt, r.token_ids]) for r in responses[::-2]]
        work = [Group(np.r_[ids, ids[:3]], [1, 2, 3], 25, len(ids)) for ids in texts]


def test_samples_that_have_ended_give_their_room_to_their_siblings(tiny, scaled_down):
    """All that they sample would not fit, but what the running ones hold at any time does."""
    work, sampling = groups((2, 16), max_new_tokens=100), Sampling(0.8, frozenset(range(100, 112)))
    responses = finish(Batcher(load(tiny()), 256 * TOKEN_BYTES), work, sampling)
    lengths = np.array([len(response.token_ids) for response in responses])
    assert max(2 + step * (lengths > step).sum() for step in range(100)) <= 256 < lengths.sum() - 16
    assert sum(response.prefilled for response in responses) == 2
    assert_true_to(oracle.load(tiny()), work, responses)


@pytest.mark.parametrize("architecture", ["llama", "lfm2", *slow("qwen3_5_text")])
def test_every_sample_ends_the_same_in_a_cache_of_any_size(tiny, scaled_down, architecture):
    """Even in one that cannot hold a single sample."""
    policy = load(tiny(architecture))

    @settings(max_examples=8)
    @given(
        st.lists(st.tuples(st.integers(1, 70), st.integers(1, 5)), min_size=1, max_size=3),
        st.integers(1, 12),
        st.integers(-1, 200),
    )
    def check(shapes, max_new_tokens, slots):
        work = groups(*shapes, max_new_tokens=max_new_tokens)
        expected = finish(Batcher(policy, ROOMY), work)
        assert_same(finish(Batcher(policy, slots * TOKEN_BYTES), work), expected)

    check()
