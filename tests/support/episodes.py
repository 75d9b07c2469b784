import numpy as np

from quartet.client.types import Prompt, Trajectory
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
