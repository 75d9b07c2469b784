"""RolloutService, as every engine must serve it."""

import asyncio
import itertools
import re

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TopKLogitsWarper, TopPLogitsWarper

from quartet.v1 import rollout_pb2
from tests.support import oracle
from tests.support.models import CONTEXT, VOCAB, make_tokenizer
from tests.support.services import refused, sampled, token_ids

PROMPTS = [[0, 40, 41, 42, 43], [7], list(range(10, 60))]


@pytest.fixture(scope="module")
async def rollout(services, tiny, engine_and_gpus):
    engine, gpus = engine_and_gpus
    async with services.rollout(gpus=gpus) as rollout:
        await rollout.load(tiny(), engine)
        assert rollout_pb2.Engine.Name(rollout.loaded.engine) == f"ENGINE_{engine.upper()}"
        yield rollout


@pytest.fixture(scope="module")
def plain(tiny):
    return oracle.load(tiny()).requires_grad_(False)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
async def test_log_probabilities_are_the_models_after_temperature(rollout, plain, temperature):
    completions = await rollout.generate(PROMPTS, temperature=temperature)
    pairs, logprobs = sampled(PROMPTS, completions)
    assert [(c.group, c.index) for c in completions] == [(g, i) for g in range(3) for i in range(3)]
    np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs, temperature), atol=2e-4)


async def test_frequencies_match_the_softmax_whatever_the_generation_config_says(rollout, plain):
    completions = await rollout.generate(PROMPTS[:1], seeds=range(2500), tokens=1, temperature=0.7)
    counts = np.bincount([token_ids(c)[0] for c in completions], minlength=VOCAB)
    expected = (
        oracle.distributions(plain, PROMPTS[0], [0], 0.7)[0].double().softmax(0).numpy() * 2500
    )
    rare = expected < 5
    pooled = [np.append(column[~rare], column[rare].sum()) for column in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


async def test_a_sample_depends_on_its_seed_and_not_on_its_batch(rollout):
    together = await rollout.generate(PROMPTS, seeds=range(20))
    (alone,) = await rollout.generate(PROMPTS[1:2], seeds=[18])
    assert len({completion.token_ids for completion in together}) == 60
    assert alone.token_ids == together[20 + 18].token_ids


async def test_temperature_zero_is_greedy(rollout, plain):
    pairs, logprobs = sampled(PROMPTS, await rollout.generate(PROMPTS, seeds=[1], temperature=0))
    best = torch.cat([oracle.distributions(plain, *pair) for pair in pairs]).max(1)
    np.testing.assert_array_equal(np.concatenate([response for _, response in pairs]), best.indices)
    np.testing.assert_allclose(logprobs, best.values, atol=2e-4)


async def test_a_response_ends_with_its_first_stop_token_or_at_the_limit(rollout, plain):
    stop = list(range(100, 125))
    completions = await rollout.generate(PROMPTS, seeds=range(10), stop=stop)
    assert len({completion.finish_reason for completion in completions}) == 2
    for completion in completions:
        ids = token_ids(completion).tolist()
        stopped = completion.finish_reason == rollout_pb2.FINISH_REASON_STOP
        assert not set(ids[:-1]) & set(stop)
        assert (ids[-1] in stop) == stopped
        assert stopped or len(ids) == 12
        assert completion.text == make_tokenizer().decode(ids[:-1] if stopped else ids)
    pairs, logprobs = sampled(PROMPTS, completions)
    np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs), atol=2e-4)


async def test_the_whole_context_can_be_used(rollout):
    (completion,) = await rollout.generate([[9] * (CONTEXT - 3)], seeds=[1], tokens=3)
    assert len(token_ids(completion)) == 3


async def test_short_samples_arrive_while_long_ones_run(rollout):
    stream = rollout.stream(PROMPTS[:1], seeds=range(16), tokens=100, stop=range(100, 110))
    lengths = [[len(token_ids(c)) for c in response.completions] async for response in stream]
    assert max(lengths[0]) < max(lengths[-1])


async def test_requests_join_and_leave_a_running_batch(rollout, plain):
    abandoned = rollout.stream(PROMPTS, seeds=range(16), tokens=70, stop=range(100, 104))
    await abandoned.read()
    temperatures = [0.5, 1.0, 1.3]
    calls = [
        asyncio.create_task(rollout.generate(PROMPTS, tokens=30, temperature=t))
        for t in temperatures
    ]
    await abandoned.read()
    abandoned.cancel()
    for temperature, call in zip(temperatures, calls, strict=True):
        pairs, logprobs = sampled(PROMPTS, await call)
        np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs, temperature), atol=2e-4)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "one or more int32"),
        ([VOCAB], {}, "vocabulary"),
        ([-1], {}, "vocabulary"),
        ([5], {"seeds": []}, "seeds"),
        ([5], {"tokens": 0}, "room for a response"),
        ([5] * CONTEXT, {"tokens": 1}, "room for a response"),
        ([5], {"temperature": -1}, "temperature"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"top_k": 4097}, "top_k is at most 4096"),
        ([5], {"top_k": 5, "top_p": 1.5}, "between 0 and 1"),
        ([5], {"top_k": 5, "top_p": float("nan")}, "between 0 and 1"),
        ([5], {"top_p": 0.5}, "top_p needs top_k"),
    ],
)
async def test_a_bad_request_is_refused_and_harms_nothing(rollout, prompt, options, message):
    with refused("INVALID_ARGUMENT", message):
        await rollout.generate([prompt], **options)
    assert len(await rollout.generate([[5]])) == 3


def assert_truncated(plain, completions, top_k, top_p):
    """Compares kept tokens and log-probabilities with transformers' top-k and top-p."""
    pairs, logprobs = sampled(PROMPTS, completions)
    scores = torch.cat([oracle.distributions(plain, *pair) for pair in pairs])
    kept = []
    if top_k:
        scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, scores))
        kept = [set(row.isfinite().nonzero()[:, 0].tolist()) for row in scores]
    ids = iter(np.frombuffer(b"".join(c.kept_ids for c in completions), "<i4").tolist())
    counts = np.frombuffer(b"".join(c.kept_counts for c in completions), "<i4")
    assert [set(itertools.islice(ids, count)) for count in counts] == kept
    tokens = torch.tensor(np.concatenate([response for _, response in pairs])).long()
    expected = scores.log_softmax(1).gather(1, tokens[:, None])[:, 0]
    np.testing.assert_allclose(logprobs, expected, atol=2e-4)


async def test_concurrent_requests_override_the_loaded_top_k_and_top_p(
    rollout, tiny, plain, engine_and_gpus
):
    engine, _ = engine_and_gpus
    await rollout.load(tiny(), engine, frozen="truncated", top_k=8, top_p=0.7)
    # Each case has a request's options, and the top-k and top-p that should take effect.
    cases = [
        ({"frozen": "truncated"}, 8, 0.7),
        ({"frozen": "truncated", "top_k": 30}, 30, 0.7),
        ({"frozen": "truncated", "top_p": 1}, 8, 1.0),
        ({"frozen": "truncated", "top_k": 3, "top_p": 0.9}, 3, 0.9),
        ({"top_k": 0, "top_p": 1}, 0, 1.0),
    ]
    switches = [({"frozen": "truncated", "top_k": 0}, 0, 1.0), ({"top_k": 5, "top_p": 0.8}, 5, 0.8)]
    if engine == "vllm":
        for options, _, _ in switches:
            with refused("INVALID_ARGUMENT", "cannot turn top_k on or off"):
                await rollout.generate(PROMPTS, **options)
    else:
        cases += switches
    results = await asyncio.gather(*(rollout.generate(PROMPTS, **case[0]) for case in cases))
    for completions, (_, top_k, top_p) in zip(results, cases, strict=True):
        assert_truncated(plain, completions, top_k, top_p)


async def test_only_the_version_held_is_served(rollout):
    with refused("FAILED_PRECONDITION", "holds version 0"):
        await rollout.generate(PROMPTS, version=1)
    with refused("FAILED_PRECONDITION", "no route"):
        await rollout.receive(1)


async def test_a_response_ends_with_the_token_that_completes_a_stop_string(rollout):
    tokenizer = make_tokenizer()
    free = await rollout.generate(PROMPTS[:1], seeds=range(12), tokens=40)
    strings = [match[0] for c in free[:4] if (match := re.search("[!-~]{2}", c.text[5:]))]
    stopped = await rollout.generate(PROMPTS[:1], seeds=range(12), tokens=40, stop_strings=strings)
    assert strings
    for before, after in zip(free, stopped, strict=True):
        ids = token_ids(before).tolist()
        ends = [n for n in range(1, 41) if any(s in tokenizer.decode(ids[:n]) for s in strings)]
        assert token_ids(after).tolist() == ids[: min(ends, default=40)]
        assert after.text == tokenizer.decode(token_ids(after).tolist())
        assert (after.finish_reason == rollout_pb2.FINISH_REASON_STOP) == bool(ends)


async def test_a_chat_of_ten_turns_reads_each_token_about_once(services, tiny, engine_and_gpus):
    engine, gpus = engine_and_gpus
    model, random = tiny(max_position_embeddings=1024), np.random.default_rng(0)
    plain, ids, work = oracle.load(model).requires_grad_(False), [], []
    async with services.rollout(gpus=gpus, name="chats") as rollout:
        await rollout.load(model, engine, max_length=1024)
        for turn in range(10):
            prompt = [*ids, *random.integers(VOCAB, size=70).tolist()]
            (answer,) = await rollout.generate([prompt], seeds=[turn], continues=len(ids))
            pairs, logprobs = sampled([prompt], [answer])
            np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs), atol=3e-4)
            ids = [*prompt, *token_ids(answer)]
            work.append(answer.prefilled_tokens)
        print(f"{engine}: {work} tokens prefilled, in a chat of {len(ids)}")
        # vLLM keeps only whole blocks, of up to 32 tokens.
        assert all(70 <= count <= 71 + 31 * (engine == "vllm") for count in work)

        other = tiny("qwen2")
        await rollout.load(other, engine, frozen="other")
        pairs, logprobs = sampled(PROMPTS, await rollout.generate(PROMPTS, frozen="other"))
        expected = oracle.logprobs(oracle.load(other), pairs).detach()
        np.testing.assert_allclose(logprobs, expected, atol=3e-4)
        pairs, logprobs = sampled(PROMPTS, await rollout.generate(PROMPTS))
        np.testing.assert_allclose(logprobs, oracle.logprobs(plain, pairs), atol=3e-4)
        with refused("INVALID_ARGUMENT", "no frozen model"):
            await rollout.generate(PROMPTS, frozen="third")
