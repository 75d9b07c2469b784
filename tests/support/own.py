"""A user's own estimator and loss, which together are Dr. GRPO on policy."""


def centred(experience):
    return experience.centred_rewards


def reinforce(logprobs, targets):
    return -targets.advantages * logprobs


def misshapen(experience):
    return [1, 2]
