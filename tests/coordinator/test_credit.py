"""Credit across turns, against the formulas written out."""

from dataclasses import replace
from statistics import fmean

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.algorithms.credit import advantage_group_ids, by_token, by_turn
from quartet_coordinator.settings.agents import EnvironmentConfig
from quartet_coordinator.types import Dialogue
from tests.support.episodes import episode, experience_of

REWARD = st.integers(-3, 3).map(float)
# A role, the episode's reward, and each turn's length and reward.
CHAT = st.tuples(
    st.sampled_from("ab"),
    REWARD,
    st.lists(st.tuples(st.integers(1, 3), REWARD), min_size=1, max_size=4),
)
CHATS = st.lists(CHAT, min_size=1, max_size=6)


def advantages(credit, config, chats):
    episodes = []
    for role, _, turns in chats:
        lengths, rewards = zip(*turns, strict=True)
        dialogue = Dialogue(0, "", role, None, lengths, rewards, [])
        episodes.append(replace(episode(0, [1] * sum(lengths)), dialogue=dialogue))
    lengths = np.array([len(rollout.trajectory.token_ids) for rollout in episodes])
    finals = np.array([final for _, final, _ in chats])
    experience = experience_of(config, finals, advantage_group_ids(episodes), lengths)
    return credit(ALGORITHMS[config.algorithm].estimate, experience, episodes).advantages


@given(CHATS, st.sampled_from([1.0, 0.5]))
def test_a_turn_gets_what_follows_it_less_its_roles_mean(configure, chats, discount):
    config = configure("algorithm=dr-grpo")
    config = config.model_copy(update={"environment": EnvironmentConfig(turn_discount=discount)})

    def to_go(chat, turn):
        _, final, turns = chat
        later = [reward * discount**i for i, (_, reward) in enumerate(turns[turn:])]
        return sum(later) + final * discount ** max(0, len(later) - 1)

    expected = [
        to_go(chat, turn) - fmean(to_go(other, turn) for other in chats if other[0] == chat[0])
        for chat in chats
        for turn, (length, _) in enumerate(chat[2])
        for _ in range(length)
    ]
    np.testing.assert_allclose(advantages(by_turn, config, chats), expected, atol=1e-5)


@given(CHATS)
def test_a_turns_reward_is_discounted_from_its_last_token(configure, chats):
    expected = []
    for _, final, turns in chats:
        rewards = [
            token_reward
            for length, reward in turns
            for token_reward in [*[0] * (length - 1), reward]
        ]
        rewards[-1] += final
        expected += [
            sum(r * 0.9**i for i, r in enumerate(rewards[start:])) for start in range(len(rewards))
        ]
    config = configure("algorithm=reinforce++", "train.gamma=0.9")
    np.testing.assert_allclose(advantages(by_token, config, chats), expected, atol=1e-5)
