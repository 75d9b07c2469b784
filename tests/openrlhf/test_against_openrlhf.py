"""Converted configs against OpenRLHF's own functions, which `make test-slow` installs."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch

from quartet.batch import Batch
from quartet.client.types import Tokens
from quartet.models.head import TokenStats
from quartet.v1 import trainer_pb2 as pb
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.objective import ExampleBatch, averaging
from quartet_coordinator.algorithms.policy_loss import policy_loss
from quartet_coordinator.config.load import make_config
from quartet_coordinator.types import Example
from quartet_openrlhf.scripts.convert import translate
from quartet_openrlhf.scripts.shell import Command
from quartet_trainer.losses import make_loss
from quartet_trainer.losses.targets import Targets
from tests.support.episodes import episode, learner_of

pytestmark = pytest.mark.slow
PEER = Path(__file__).parents[2] / ".venv-openrlhf" / "openrlhf"
LENGTHS = np.array([10, 3, 7, 10, 1, 9, 5, 8])
MASK = torch.arange(10) < torch.tensor(LENGTHS)[:, None]


@pytest.fixture(scope="module")
def theirs():
    """Its packages' `__init__` files and its launcher would import vLLM and flash-attn."""
    if not PEER.exists():
        pytest.skip("needs .venv-openrlhf")
    with pytest.MonkeyPatch.context() as patch:
        for name in (
            "",
            ".models",
            ".utils",
            ".trainer",
            ".trainer.ppo_utils",
            ".trainer.ray.launcher",
        ):
            patch.setitem(sys.modules, f"openrlhf{name}", module := ModuleType(name))
            vars(module).update(__path__=[f"{PEER}{name.replace('.', '/')}"], RayActorGroup=None)
        names = ("models.loss", "models.utils", "trainer.ppo_utils.experience_maker")
        modules = [importlib.import_module(f"openrlhf.{name}") for name in names]
        yield Bag(**{key: value for loaded in modules for key, value in vars(loaded).items()})


def converted(flags, program="train_ppo_ray"):
    words = f"--pretrain org/m --dataset org/d --reward_pretrain org/r {flags}".split()
    return make_config(translate(Command(program, words, Path(), True)).settings, Path(), "test")


def noise(seed, scale=1.0):
    return scale * torch.randn(MASK.shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "name", ["gae", "reinforce", "reinforce_baseline", "rloo", "group_norm", "dr_grpo"]
)
@pytest.mark.parametrize(("stop", "centre", "kl"), [(0.5, False, "k1"), (-2, True, "k3")])
async def test_advantages(theirs, name, stop, centre, kl):
    config = converted(
        f"--advantage_estimator {name} --n_samples_per_prompt 4 --gamma 0.9 --lambd 0.8 "
        f"--init_kl_coef 0.1 --kl_estimator {kl} --max_new_tokens 10 --overlong_buffer_len 4 "
        f"--stop_properly_penalty_coef {stop} --reward_clip_range -1 1 --rollout_batch_size 2"
        + (" --no_advantage_std_norm" if centre else "")
    )
    rewards, logprobs, reference, values = noise(0, 2)[:, 0], noise(1), noise(2), noise(3)
    sample = Bag(index=range(8), rewards=rewards.clone(), action_mask=MASK, values=values, info={})
    sample.response_length, sample.truncated = MASK.sum(1), MASK[:, -1]
    sample.kl = theirs.compute_approx_kl(logprobs, reference, kl) * MASK
    # Quartet does not clip a token's KL estimate at 10.
    reference = torch.where(sample.kl.abs() < 10, reference, logprobs)
    sample.kl = theirs.compute_approx_kl(logprobs, reference, kl) * MASK
    shaping = Bag(
        overlong_buffer_len=4,
        overlong_penalty_factor=1,
        stop_properly_penalty_coef=stop,
        clip_range=(-1, 1),
    )
    advantage = Bag(estimator=name, gamma=0.9, lambd=0.8, no_std_norm=centre)
    rollout = Bag(n_samples_per_prompt=4, max_new_tokens=10)
    maker = object.__new__(theirs.RemoteExperienceMaker)
    maker.strategy = Bag(args=Bag(reward=shaping, algo=Bag(advantage=advantage), rollout=rollout))
    maker.kl_ctl, maker.advantage_estimator = Bag(value=0.1), name
    maker.compute_advantages_and_returns([sample])

    async def forward(*_):
        return values[MASK].numpy()

    episodes = [
        episode(
            rewards[at].item(),
            [1] * n,
            group=at // 4,
            stopped=n < 10,
            logprobs=logprobs[at, :n].numpy(),
            reference=reference[at, :n].numpy(),
        )
        for at, n in enumerate(LENGTHS)
    ]
    critic = Bag(forward=forward) if name == "gae" else None
    estimate = (await learner_of(config, None, critic, 0.1).targets(episodes, 1)).estimate
    np.testing.assert_allclose(estimate.advantages, sample.advantages[MASK], atol=1e-5)
    if critic:
        np.testing.assert_allclose(estimate.returns, sample.returns[MASK], atol=1e-5)


def ours(spec, batch, outputs):
    loss = make_loss(
        spec, Targets.select(batch, np.arange(batch.targets), torch.device("cpu")), None
    )
    if callable(loss):
        return loss(outputs[:, None])
    return loss.of(slice(None), TokenStats(outputs, outputs, outputs * 0, None))


def batch_of(config, **columns):
    plain = Batch.of([(np.ones(1, np.int32), np.ones(n, np.int32)) for n in LENGTHS])
    columns = {name: column[MASK].numpy() for name, column in columns.items()}
    return Batch(
        **plain.columns(),
        weights=averaging(LENGTHS, config.train, config.rollout.max_new_tokens),
        **columns,
    )


def assert_same(one, other, leaf):
    torch.testing.assert_close(one.float(), other, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaf)[0] for loss in (one, other)))


@pytest.mark.parametrize(
    ("kind", "correction"),
    [("ppo", None), ("gspo", None), ("ppo", "tis"), ("ppo", "icepop"), ("ppo", "seq-mask-tis")],
)
def test_policy_losses(theirs, kind, correction):
    flags = f"--policy_loss_type {kind} --eps_clip_low_high 0.1 0.3 --dual_clip 1.5"
    if correction:
        flags += f" --enable_vllm_is_correction --vllm_is_correction_type {correction}"
    config = converted(
        f"{flags} --vllm_is_truncated_threshold 0.8 1.2 --advantage_estimator reinforce"
    )
    now, old, sampler = noise(0, 0.3).requires_grad_(), noise(1, 0.3), noise(2, 0.3)
    advantages = noise(3)[:, :1].expand(MASK.shape) if kind == "gspo" else noise(3)
    loss = theirs.PolicyLoss(
        0.1, 0.3, 1.5, True, kind, bool(correction), [0.8, 1.2], correction or "tis"
    )
    batch = batch_of(config, advantages=advantages, old_logprobs=old, sampler_logprobs=sampler)
    found = ours(
        pb.StepSpec(policy=policy_loss(config.train, config.rollout.temperature)), batch, now[MASK]
    )
    assert_same(found, loss(now, old, advantages, MASK, sampler)[0], now)


def test_value_loss(theirs):
    config, values = converted(""), noise(0).requires_grad_()
    batch = batch_of(config, old_values=noise(1), returns=noise(2))
    found = ours(pb.StepSpec(value={"clip": config.train.value_clip}), batch, values[MASK])
    assert_same(found, theirs.ValueLoss(0.5)(values, noise(1), noise(2), MASK), values)


def posed(config, sides, **fields):
    sequences = [Tokens.of([1], [1] * n) for n in LENGTHS]
    examples = [
        Example(sequences[at : at + sides], **{k: of(at) for k, of in fields.items()})
        for at in range(0, 8, sides)
    ]
    exercise = ALGORITHMS[config.algorithm].objective.build_loss(
        ExampleBatch(config.train, config.rollout.max_new_tokens, examples, [""])
    )
    return exercise.loss, exercise.batch


@pytest.mark.parametrize("flags", ["", "--label_smoothing 0.2", "--ipo"])
def test_preference_losses(theirs, flags):
    config, now, before = converted(flags, "train_dpo"), noise(0).requires_grad_(), noise(1)[:, 0]
    found = ours(*posed(config, 2, reference=lambda at: before[at : at + 2].tolist()), now[MASK])
    loss, sums = theirs.DPOLoss(0.1, 0.2 * ("smooth" in flags), "ipo" in flags), (now * MASK).sum(1)
    assert_same(found, loss(sums[::2], sums[1::2], before[::2], before[1::2])[0], now)


def test_supervised_and_reward_model_losses(theirs):
    now = noise(0).requires_grad_()
    found = ours(*posed(converted("--output_key a", "train_sft"), 1), now[MASK])
    assert_same(found, theirs.SFTLoss()(now, MASK), now)
    for loss, margin in ((theirs.PairWiseLoss(), 0.5), (theirs.LogExpLoss(), 0.0)):
        last = now[range(8), LENGTHS - 1]
        found = ours(*posed(converted("", "train_rm"), 2, margin=lambda _, m=margin: m), now[MASK])
        assert_same(found, loss(last[::2], last[1::2], torch.tensor(margin)), now)
