import numpy as np

from quartet_coordinator.types import Episode, Prompt, Score, Trajectory

NONE = np.zeros(0, np.int32)


def episode(
    reward, response, prompt=(5,), group=0, stopped=True, limit=10, logprobs=None, reference=None
):
    return Episode(
        group,
        Prompt(group, "", (), "null", "", np.array(prompt, np.int32), limit),
        Trajectory(np.array(response, np.int32), logprobs, [(0, 0)], stopped, "", NONE, NONE),
        Score(reward, {}),
        reference,
    )
