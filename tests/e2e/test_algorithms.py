"""Every algorithm and its parts, through real services."""

import json
import signal
from collections import Counter

import pytest
import torch

from quartet.client.trainer import TrainerClient
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.cluster.requests import trainer_request
from quartet_coordinator.config.load import load_config
from tests.support import oracle
from tests.support.episodes import episode, first_update
from tests.support.models import make_model, make_tokenizer
from tests.support.runs import REWARD_ARGUMENTS, REWARDS, Run, function, write_lines

OWN = REWARDS.with_name("own.py")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """A model of another architecture that favours lower-case letters."""
    folder, model, tokenizer = (
        tmp_path_factory.mktemp("teacher"),
        make_model("phi", initializer_range=0.02),
        make_tokenizer(),
    )
    model.lm_head.bias.data[
        tokenizer.convert_tokens_to_ids(list("abcdefghijklmnopqrstuvwxyz"))
    ] += 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("name", "staleness"),
    [
        pytest.param(name, ahead, marks=[pytest.mark.slow] if ahead > 0 and name != "ppo" else [])
        for name, found in ALGORITHMS.items()
        for ahead in (0, 2)
        if found.estimate
    ],
)
def test_each_algorithm_raises_the_reward_with_its_defaults(run, teacher, name, staleness):
    needs = [f"model.teacher={teacher}"] if ALGORITHMS[name].has_teacher else []
    # At the tests' usual rate, two updates move a tiny policy as far as train.max_logprob_gap
    # allows. At this one they move it half as far.
    needs += ["train.learning_rate=2e-3"] if staleness else []
    run.train(f"algorithm={name}", f"rollout.max_staleness={staleness}", "train.steps=25", *needs)
    assert run.gain > 0.1
    assert max(row["staleness/max"] for row in run.metrics) in ({1, 2} if staleness else {0})
    assert staleness or run.gap < 1e-3


@pytest.mark.slow
def test_many_parts_at_once(run):
    run.train(
        "algorithm=ppo",
        "train.steps=25",
        "rollout.top_p=0.9",
        "rollout.temperature=0.7",
        "rollout.stop=['!']",
        "train.passes=2",
        "train.mini_batches=2",
        "train.critic_warmup=2",
        "train.kl_target=1e-4",
        "train.kl_horizon=24",
        "train.optimizer=muon",
        "train.schedule=cosine",
        "train.warmup_steps=3",
        "train.entropy_coef=0.001",
        "train.dual_clip=3",
        "train.correction=mask-sequences",
        "shaping.normalize=true",
        "train.ema_decay=0.5",
    )
    warming, trained = run.metrics[:2], run.metrics[2:]
    assert all("critic/loss" in row and "loss" not in row and row["kl"] < 1e-6 for row in warming)
    assert max(row["logprob_gap/max"] for row in trained) < 1e-3
    assert trained[-1]["kl_coef"] == pytest.approx(1.2 * trained[-2]["kl_coef"])
    assert trained[-1]["learning_rate"] == pytest.approx(3e-4)
    assert run.gain > 0.1


@pytest.mark.slow
def test_controllers_and_refills_resume_exactly(run):
    settings = [
        "algorithm=dapo",
        "shaping.normalize=true",
        "train.kl_coef=0.1",
        "train.kl_target=1e-4",
        "train.kl_horizon=24",
        "rollout.samples_per_prompt=2",
    ]
    whole = run.train(*settings, "train.steps=6").weights
    assert any(row["filtered_groups"] for row in run.metrics)
    run.dir = run.home / "parts"
    run.train(*settings, "run.dir=parts", "train.steps=3")
    assert run.train(*settings, "run.dir=parts", "train.steps=6").weights == whole


def test_a_users_estimator_and_loss_are_what_is_trained_with(run):
    run.train("algorithm=dr-grpo", "train.correction=none", "train.steps=2")
    custom = [
        "train.kl_coef=0",
        "train.average=constant",
        f"train.estimator={OWN}:centred",
        f"train.loss={OWN}:reinforce",
    ]
    run.train(*custom, "train.correction=none", "train.steps=2", "run.dir=own")
    states = [oracle.load(folder / "model").state_dict() for folder in (run.dir, run.home / "own")]
    torch.testing.assert_close(*states, atol=2e-4, rtol=0)
    assert (
        "one finite number per episode"
        in run.train(f"train.estimator={OWN}:misshapen", "run.dir=bad", status=1).stderr
    )


def test_filtering_refills_the_batch_and_uses_each_row_once(run):
    write_lines(run.home / "prompts.jsonl", [{"prompt": "Hi", "label": i % 2} for i in range(16)])
    run.train(f"rewards=[{function('parity')}]", "rollout.filter=equal", "train.epochs=1")
    useful = Counter(sample["step"] for sample in run.samples if sample["prompt_id"] % 2 == 0)
    assert useful == {1: 24, 2: 24, 3: 16}
    assert Counter(sample["prompt_id"] for sample in run.samples) == dict.fromkeys(range(1, 17), 8)
    assert sum(row["filtered_groups"] for row in run.metrics) == 8


def test_filtering_everything_stops_with_the_reason(run):
    run.train(f"rewards=[{function('constant')}]", "algorithm=dapo", status=1)
    assert "all too easy or too hard" in run.stderr


def test_episodes_that_cannot_be_scored_are_dropped_and_counted(run):
    run.train(
        f"rewards=[{function('picky', on_failure=repr('drop'))}]",
        "train.steps=1",
        "rollout.max_new_tokens=30",
    )
    assert not any("e" in sample["response"] for sample in run.samples)
    assert run.metrics[0]["dropped_episodes"] == 24 - len(run.samples) > 0
    run.train(f"rewards=[{function('raises', on_failure=repr('drop'))}]", "run.dir=all", status=1)
    assert "24 of 24 episodes could not be scored" in run.stderr


def test_asynchronously_each_prompt_is_trained_once_across_kills(run):
    write_lines(run.home / "prompts.jsonl", [{"prompt": f"{i}"} for i in range(100)])
    settings = [
        "rollout.max_staleness=3",
        "train.epochs=1",
        "train.checkpoint_every=2",
        "train.learning_rate=1e-4",
    ]
    for step in (5, 12):
        process = run.start(*settings)
        run.wait_for_step(process, step)
        process.send_signal(signal.SIGKILL)
        process.communicate()
    assert json.loads(max(run.dir.glob("checkpoints/*/manifest.json")).read_text())["untrained"]
    run.train(*settings)
    assert Counter(sample["prompt_id"] for sample in run.samples) == dict.fromkeys(range(1, 101), 8)
    assert [row["step"] for row in run.metrics] == list(range(1, 35))
    assert 0 < max(row["staleness/max"] for row in run.metrics) <= 3


def test_a_teacher_with_another_vocabulary_is_refused(run, tiny):
    run.train("algorithm=on-policy-distill", f"model.teacher={tiny(vocab_size=100)}", status=2)
    assert "another vocabulary" in run.stderr


@pytest.mark.slow
async def test_several_replicas_share_an_asynchronous_run(tmp_path, tiny, services, addresses):
    rollout = await services.address("rollout", name="second")
    reward = await services.address("reward", *REWARD_ARGUMENTS, name="second")
    more = {"rollout": [*addresses["rollout"], rollout], "reward": [*addresses["reward"], reward]}
    run = Run(tmp_path, tiny(), addresses | more).train("rollout.max_staleness=2", "train.steps=25")
    assert run.gain > 0.1
    assert len(run.samples) == 25 * 24
    assert max(row["staleness/max"] for row in run.metrics) <= 2


async def test_whitened_advantages_have_a_mean_of_zero_and_a_deviation_of_one(
    services, tiny, tmp_path
):
    rewards, responses, plain = [1.0, 4.0], [[7, 8, 9], [10]], oracle.load(tiny())
    logprobs = [oracle.logprobs(plain, [([5], response)]) for response in responses]
    config = load_config(
        Run(tmp_path, tiny()).config,
        [
            "algorithm=reinforce++",
            "train.kl_coef=0",
            "train.max_grad_norm=0",
            f"run.dir={tmp_path}",
        ],
    )
    (tmp_path / "logs").mkdir()
    episodes = [
        episode(reward, response, logprobs=sampled_logprobs.detach().numpy())
        for reward, response, sampled_logprobs in zip(rewards, responses, logprobs, strict=True)
    ]
    async with services.trainer() as service:
        trainer = TrainerClient(service.peer, await trainer_request(service.peer, config, []))
        await trainer.load()
        metrics = await first_update(config, trainer, episodes)
    (-(torch.tensor([-1, -1, -1, 3]) / 3**0.5 * torch.cat(logprobs)).mean()).backward()
    norm = torch.cat([gradient.flatten() for gradient in oracle.gradients(plain).values()]).norm()
    assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
