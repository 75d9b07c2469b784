import numpy as np

from quartet.client.types import Prompt, Trajectory
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.base import Experience
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.training.minibatches import LearnerSettings
from quartet_coordinator.training.rl_learner import RLLearner
from quartet_coordinator.types import Rollout, Score

NONE = np.zeros(0, np.int32)


def episode(
    reward, response, prompt=(5,), group=0, stopped=True, limit=10, logprobs=None, reference=None
):
    return Rollout(
        group,
        Prompt(group, "", (), "null", "", np.array(prompt, np.int32), limit),
        Trajectory(np.array(response, np.int32), logprobs, [(0, 0)], stopped, "", NONE, NONE),
        Score(reward, {}),
        reference,
    )


def experience_of(config, rewards, groups, lengths, **columns):
    return Experience(
        rewards,
        groups,
        lengths,
        gamma=config.train.gamma,
        gae_lambda=config.train.gae_lambda,
        advantage_clip=config.shaping.advantage_clip,
        turn_discount=config.environment.turn_discount,
        **columns,
    )


def learner_of(config, trainer, critic=None, kl_coef=None):
    state = LearnerState(kl_coef=config.train.kl_coef if kl_coef is None else kl_coef)
    settings = LearnerSettings.of(config)
    return RLLearner(ALGORITHMS[config.algorithm], settings, state, trainer, critic)


async def first_update(config, trainer, rollouts):
    learner = learner_of(config, trainer)
    return await learner.update(await learner.targets(rollouts, 1), 1, 1)
