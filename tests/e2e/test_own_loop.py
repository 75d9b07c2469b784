"""`quartet.connect`, against plain transformers."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import psutil
import pytest
import torch

import quartet
from tests.support import oracle
from tests.support.runs import alive, wait_until
from tests.support.services import REWARDS, TOKEN, read_state

ROOT = Path(__file__).parents[2]
PROMPTS = ["the cat", "a big dog", "sun"]
SETTINGS = {
    "rewards": [{"function": f"{REWARDS}:letters", "weight": 2.0}],
    "rollout": {"engine": "torch", "max_new_tokens": 8},
    "train.max_grad_norm": 0,
}


def flat(groups):
    return [sample for group in groups for sample in group]


def pairs(samples):
    return [(sample.prompt_ids, sample.token_ids) for sample in samples]


def gradient_in(folder):
    """After one update, Adam's first moment is a tenth of the gradient."""
    return {name: 10 * moment for name, moment in read_state(folder)["exp_avg"].items()}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own-loop")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("QUARTET_TOKEN", TOKEN)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield folder


@pytest.fixture(scope="class")
def opened(home, tiny, addresses):
    """Its class ends the session, which frees the services for other tests."""
    services = {role: addresses[role] for role in ("trainer", "rollout", "reward")}
    with quartet.connect(tiny(), {**SETTINGS, "services": services}) as session:
        session.save("start")
        yield session
    assert not list(home.glob(".quartet-session-*"))


class TestOnRunningServices:
    @pytest.fixture
    def session(self, opened):
        assert opened.restore("start") == 0
        return opened

    def test_samples_scores_and_logprobs_are_the_models(self, session, tiny):
        groups = session.sample(PROMPTS, n=4, temperature=0.7)
        samples, plain = flat(groups), oracle.load(tiny())
        expected = oracle.logprobs(plain, pairs(samples), 0.7).detach()
        assert list(map(len, groups)) == [4, 4, 4]
        for logprobs in (
            [sample.logprobs for sample in samples],
            session.logprobs(samples),
            session.logprobs(samples, model="reference"),
        ):
            np.testing.assert_allclose(np.concatenate(logprobs), expected, atol=1e-4)
        letters = [len(re.findall("[a-z]", sample.text)) for sample in samples]
        assert session.score(samples) == pytest.approx([2 * count / 8 for count in letters])
        assert session.score([{"prompt": "p", "response": "ab!"}]) == [0.5]

    def test_each_call_has_sampling_settings_and_seeds_of_its_own(self, session, tiny):
        assert session.sample(PROMPTS, 2) != session.sample(PROMPTS, 2)
        assert session.sample(PROMPTS, 2, seed=1) == session.sample(PROMPTS, 2, seed=1)
        assert session.sample([]) == []
        ((greedy,),) = session.sample(["the cat"], temperature=0, max_new_tokens=3)
        ((top,),) = session.sample([greedy.prompt_ids], top_k=1, max_new_tokens=3)
        best = oracle.distributions(oracle.load(tiny()), *pairs([greedy])[0]).argmax(-1)
        assert greedy.token_ids == top.token_ids == best.tolist()
        assert top.logprobs == [0] * len(top.token_ids)
        few = flat(session.sample(PROMPTS, top_k=3))
        old = [torch.tensor(sample.logprobs) for sample in few]
        metrics = session.forward_backward(few, advantages=[1] * 3, old_logprobs=old)
        assert metrics["ratio/mean"] == pytest.approx(1, abs=1e-3)

    def test_an_update_is_the_mean_over_the_tokens_of_all_calls(self, session, tiny):
        first, second, third = session.sample(PROMPTS, n=3)
        advantages = [1.0, np.linspace(-1, 2, len(first[1].token_ids)), -2]
        session.forward_backward(first, loss="policy", advantages=advantages)
        nll = session.forward_backward(second, loss="supervised")["loss"]
        logprobs = [torch.tensor(part, requires_grad=True) for part in session.logprobs(third)]
        torch.cat(logprobs).square().sum().backward()
        session.forward_backward(third, loss="custom", gradients=[part.grad for part in logprobs])
        outcome = session.optim_step(learning_rate=1e-2)
        session.save("after")

        plain = oracle.load(tiny())
        a, b, c = (oracle.logprobs(plain, pairs(part)) for part in (first, second, third))
        spread = [
            np.broadcast_to(x, len(s.token_ids)) for x, s in zip(advantages, first, strict=True)
        ]
        total = -(torch.tensor(np.concatenate(spread)) * a).sum() - b.sum() + c.square().sum()
        (total / (len(a) + len(b) + len(c))).backward()
        oracle.assert_same_tensors(gradient_in(Path("after")), oracle.gradients(plain))
        norm = torch.cat([part.flatten() for part in oracle.gradients(plain).values()]).norm()
        assert outcome == {"grad_norm": pytest.approx(norm.item(), 1e-4), "skipped": 0, "step": 1}
        assert nll == pytest.approx(-b.mean().item(), 1e-4)

    def test_the_kl_term_the_clip_and_another_divisor(self, session, tiny):
        samples = flat(session.sample(PROMPTS, n=2))
        session.forward_backward(samples, advantages=[1, -1] * 3)
        session.optim_step(1e-2)
        session.export("moved")
        old = [sample.logprobs for sample in samples]
        session.forward_backward(samples, advantages=[1, -1] * 3, old_logprobs=old, kl_coef=0.5)
        norm = session.optim_step(0, divide_by=6)["grad_norm"]

        moved = oracle.load("moved")
        log_ratio = oracle.logprobs(moved, pairs(samples)) - torch.tensor(np.concatenate(old))
        signs = torch.tensor(np.repeat([1, -1] * 3, list(map(len, old))))
        gain = torch.minimum(log_ratio.exp() * signs, log_ratio.exp().clamp(0.8, 1.2) * signs)
        assert (log_ratio.exp() - 1).abs().max() > 0.2
        ((0.5 * ((-log_ratio).exp() + log_ratio - 1) - gain).sum() / 6).backward()
        expected = torch.cat([part.flatten() for part in oracle.gradients(moved).values()]).norm()
        assert norm == pytest.approx(expected.item(), 1e-3)

    def test_new_weights_sample_and_a_restore_repeats_what_followed(self, session):
        def step():
            samples = flat(session.sample(PROMPTS, n=4))
            session.forward_backward(samples, advantages=session.score(samples))
            session.optim_step(1e-2)
            return samples

        step()
        session.save("one")
        expected = [step(), step()]
        session.forward_backward(expected[0], "supervised")
        assert session.restore("one") == 1
        assert [step(), step()] == expected
        session.export("out")
        samples = flat(session.sample(PROMPTS))
        logprobs = oracle.logprobs(oracle.load("out"), pairs(samples)).detach()
        np.testing.assert_allclose(
            np.concatenate([s.logprobs for s in samples]), logprobs, atol=1e-4
        )
        assert {sample.policy_version for sample in samples} == {3}

    def test_rows_are_read_as_a_data_file_has_them(self, session, tiny):
        rows = [{"prompt": "the cat", "response": " sat"}]
        ((sample,),) = session.sample(rows)
        before = session.forward_backward(rows, "supervised")["loss"]
        assert before == pytest.approx(-np.mean(session.logprobs(rows)[0]), 1e-4)
        assert sample.prompt_ids == session.sample(["the cat"])[0][0].prompt_ids
        ((from_pandas,),) = session.sample([np.array(sample.prompt_ids)])
        assert from_pandas.prompt_ids == sample.prompt_ids
        session.optim_step(1e-2)
        assert -np.mean(session.logprobs(rows)[0]) < before

    def test_a_mistake_is_named_and_loses_nothing(self, session, home):
        groups = session.sample(PROMPTS, n=2)
        samples, backward = flat(groups), session.forward_backward
        few = flat(session.sample(PROMPTS, top_k=3))
        (home / "mine").mkdir()
        (home / "mine/notes.txt").write_text("keep")
        backward(samples, advantages=[1] * 6)
        mistakes = {
            "prompts must be a list": lambda: session.sample("the cat"),
            "n=0: Input should be greater": lambda: session.sample(PROMPTS, n=0),
            r"prompts\[1\]: -100 is not a token id": lambda: session.sample(["a", [5, -100]]),
            r"prompts\[0\]: it is only a part": lambda: session.sample(samples[0].prompt_ids),
            "in a list of its own": lambda: session.sample([{"role": "user", "content": "Hi"}]),
            r"samples\[1\]: its 200 tokens": lambda: session.logprobs(
                [samples[0], quartet.Sample([5] * 100, [6] * 100)]
            ),
            "a number for each token": lambda: backward(
                samples, advantages=[1] * 6, old_logprobs=[-9.0] * 6
            ),
            "old_logprobs must be": lambda: backward(
                few, advantages=[1] * 3, old_logprobs=session.logprobs(few)
            ),
            "does not exist": lambda: session.restore("nowhere"),
            "no field 'prompt'": lambda: session.sample([{"question": "a"}]),
            "flatten the groups": lambda: backward(groups, advantages=[1] * 3),
            "each of the 6 samples": lambda: backward(samples),
            r"advantages\[0\] is not finite": lambda: backward(samples, advantages=[np.nan] * 6),
            r"advantages\[0\] must be": lambda: backward(samples, advantages=[[1] * 99] * 6),
            "advantages does not apply": lambda: backward(samples, "supervised", advantages=[1]),
            "several temperatures": lambda: session.logprobs(
                [samples[0], replace(samples[1], temperature=0.5)]
            ),
            "vocabulary": lambda: backward([quartet.Sample([1], [10**6])], "supervised"),
            "cannot go here": lambda: backward(samples, loss=flat),
            "learning_rate must be": lambda: session.optim_step(-1),
            "scale": lambda: session.optim_step(1, divide_by=1e30),
            "call optim_step first": lambda: session.save("early"),
            "holds more than an earlier export": lambda: session.export("mine"),
            "not a folder that `save`": lambda: session.restore("mine"),
        }
        for message, mistake in mistakes.items():
            with pytest.raises(quartet.InputError, match=message):
                mistake()
        assert session.sample(PROMPTS)
        norm = session.optim_step(0)["grad_norm"]
        backward(samples, advantages=[1] * 6)
        assert session.optim_step(0)["grad_norm"] == norm
        assert (home / "mine/notes.txt").read_text() == "keep"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("run.toml", "settings must be a dict"),
        ({"model.lora_rnak": 4}, "did you mean model.lora_rank"),
        ({"train": {"learning_rate": 1e-4}}, "train.learning_rate does not apply to a session"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_starts(home, tiny, settings, message):
    with pytest.raises(quartet.InputError, match=message):
        quartet.connect(tiny(), settings)
    assert not list(home.glob(".quartet-session-*"))


def test_rows_that_pandas_read_from_parquet_are_the_rows_that_were_written(home, tiny, addresses):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"prompt": turns[:1], "messages": turns, "label": [1, 2]}]
    pandas.DataFrame(rows).to_parquet("rows.parquet")
    read = pandas.read_parquet("rows.parquet").to_dict("records")
    services = {role: addresses[role] for role in ("trainer", "rollout", "reward")}
    settings = {**SETTINGS, "services": services, "data.chat_template": "plain"}
    with quartet.connect(tiny(), settings) as session:
        ((expected,),), ((sample,),) = (session.sample(each, seed=1) for each in (rows, read))
        assert sample == expected
        assert sample._prompt.label_json == "[1, 2]"


async def test_the_async_form_overlaps_calls_with_lora(home, tiny, addresses):
    services = {role: addresses[role] for role in ("trainer", "rollout", "reward")}
    settings = {**SETTINGS, "services": services, "model": {"lora_rank": 4}}
    async with quartet.connect_async(tiny(), settings) as session:
        samples = flat(await session.sample(PROMPTS, n=4))
        *_, overlapping = await asyncio.gather(
            session.forward_backward(samples, advantages=await session.score(samples)),
            session.optim_step(1e-2),
            session.sample(PROMPTS),
        )
        abandoned = asyncio.create_task(session.sample(PROMPTS * 50, n=8))
        await asyncio.sleep(0.05)
        abandoned.cancel()
        start = np.concatenate([sample.logprobs for sample in samples])
        reference, policy = [await session.logprobs(samples, m) for m in ("reference", "policy")]
        np.testing.assert_allclose(np.concatenate(reference), start, atol=1e-4)
        assert np.abs(np.concatenate(policy) - start).max() > 1e-2
        assert len(overlapping) == 3
    with pytest.raises(quartet.QuartetError, match="the session has ended"):
        await session.sample(PROMPTS)


@pytest.mark.parametrize(
    ("engine", "gpus"),
    [
        pytest.param("torch", "0", marks=pytest.mark.gpu),
        pytest.param("vllm", "", marks=pytest.mark.vllm),
        pytest.param("vllm", "0", marks=[pytest.mark.gpu, pytest.mark.vllm]),
    ],
)
def test_the_reward_rises_on_each_engine_and_device(home, tiny, monkeypatch, engine, gpus):
    """On a GPU, the trainer sleeps between its two batches while more is sampled."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    settings = SETTINGS | {"rollout.engine": engine, "placement.sleep": bool(gpus)}
    means, gaps = [], []
    with quartet.connect(tiny(), settings | {"rollout.top_k": 200}, reference=False) as session:
        for _ in range(6):
            for top_k in (None, 100):
                samples = flat(session.sample(PROMPTS, n=8, top_k=top_k))
                rewards = np.array(session.score(samples))
                metrics = session.forward_backward(samples, advantages=rewards - rewards.mean())
                means.append(rewards.mean())
                gaps.append(metrics["logprob_gap/mean"])
            session.optim_step(1e-2)
    assert np.mean(means[-2:]) > 1.5 * np.mean(means[:2])
    assert max(gaps) < (0.05 if gpus else 1e-3)


def service(role):
    children = psutil.Process().children(recursive=True)
    started = [p for p in alive(children) if f"quartet_{role}" in p.cmdline()]
    (process,) = [
        p for p in started if "quartet_coordinator.cli.session_host" in p.parent().cmdline()
    ]
    return process


@pytest.mark.slow
def test_it_starts_its_services_and_outlives_their_loss(home, tiny):
    with quartet.connect(tiny(), {**SETTINGS, "train.ranks": 2}) as session:
        samples = flat(session.sample(PROMPTS, n=2))
        session.forward_backward(samples, advantages=session.score(samples))
        session.optim_step(1e-2)
        session.save("saved")
        expected = session.sample(PROMPTS, n=2)
        session.restore("saved")
        service("rollout").kill()
        assert session.sample(PROMPTS, n=2) == expected
        service("trainer").kill()
        with pytest.raises(quartet.QuartetError, match="`restore` goes on from a `save`"):
            session.forward_backward(samples, "supervised")
        assert session.restore("saved") == 1
        assert session.sample(PROMPTS, n=2) == expected
        processes = [service(role) for role in ("trainer", "rollout", "reward")]
    wait_until(lambda: not alive(processes), 30)


SCRIPT = """
import signal, sys, time, quartet
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
session = quartet.connect(sys.argv[1], {"rollout.engine": "torch"}, reference=False)
try:
    print("sampling", flush=True)
    session.sample(["the cat"] * 2000, n=64)
except KeyboardInterrupt:
    groups = session.sample(["the cat"], max_new_tokens=2)
print(len(groups), {"torch", "transformers"} & sys.modules.keys(), flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_a_script_imports_no_torch_goes_on_after_ctrl_c_and_leaves_nothing_if_killed(
    tmp_path, tiny
):
    command, variables = (
        [sys.executable, "-c", SCRIPT, tiny()],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    with subprocess.Popen(
        command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE, text=True, process_group=0
    ) as script:
        try:
            assert script.stdout.readline() == "sampling\n"
            processes = psutil.Process(script.pid).children(recursive=True)
            os.killpg(script.pid, signal.SIGINT)
            assert script.stdout.readline() == "1 set()\n"
        finally:
            script.kill()
    wait_until(lambda: not alive(processes), 30)
    assert not list(tmp_path.iterdir())


def printed(example, folder):
    command = [sys.executable, ROOT / "examples/own_loop" / example]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_grpo_on_the_client_learns_the_demos_task(tmp_path):
    rewards = list(map(float, re.findall(r"reward (\S+)", printed("grpo.py", tmp_path))))
    assert rewards[0] < 0.65
    assert np.mean(rewards[-3:]) >= 0.9
    assert oracle.load(tmp_path / "runs/own-grpo").config.model_type == "gpt2"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_curriculum_follows_the_rewards_and_learns(tmp_path):
    output = printed("curriculum.py", tmp_path)
    before, after = map(float, re.findall(r"reward (\S+)", output))
    assert after > before + 0.2
    assert len(set(re.findall(r"prompts (\[.*\])", output))) > 6
