"""PPO (arXiv 1707.06347) with generalised advantage estimation (arXiv 1506.02438)."""

import numpy as np

from quartet_coordinator.algorithms.base import Algorithm, Estimate, Experience


def estimate(experience: Experience) -> Estimate:
    """A_t = d_t + gamma lambda A_{t+1}, with d_t = r_t + gamma V_{t+1} - V_t; V ends at 0."""
    assert experience.values is not None
    gamma = experience.gamma
    values = experience.values.astype(np.float64)
    following = np.roll(values, -1)
    following[experience.offsets[1:] - 1] = 0
    td_errors = experience.token_rewards(experience.rewards) + gamma * following - values
    advantages = experience.discounted(td_errors, gamma * experience.gae_lambda)
    return Estimate(advantages.astype(np.float32), returns=(advantages + values).astype(np.float32))


PPO = Algorithm(
    "ppo",
    estimate,
    defaults={
        "train": {"kl_coef": 0.05, "kl_in": "reward", "average": "token", "whiten_advantages": True}
    },
    has_critic=True,
    discounts=True,
)
