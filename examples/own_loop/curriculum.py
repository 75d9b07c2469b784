"""A loop that a config cannot describe: it chooses the next prompts from the last rewards.

Each step practises the prompts that have done worst so far, and then draws more samples for any
group that has no success yet. Run it with `python examples/own_loop/curriculum.py`.
"""

import json
from pathlib import Path

import numpy as np

import quartet

REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SETTINGS = {"rewards": [{"model": REWARD_MODEL, "label": "POSITIVE"}], "rollout.max_new_tokens": 24}
PROMPTS = Path(__file__).parents[1] / "sentiment/prompts.jsonl"
STEPS, PROMPTS_PER_STEP, GROUP_SIZE, SUCCESS = 12, 8, 4, 0.5

prompts = [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()][:32]


def rollouts(session, chosen):
    """Returns, for each chosen prompt, a list of (sample, reward) pairs."""
    groups = session.sample([prompts[index] for index in chosen], n=GROUP_SIZE)
    rewards = iter(session.score([sample for group in groups for sample in group]))
    return [[(sample, next(rewards)) for sample in group] for group in groups]


def mean_rewards(groups):
    return np.array([np.mean([reward for _, reward in group]) for group in groups])


with quartet.connect("distilbert/distilgpt2", settings=SETTINGS, reference=False) as session:
    latest = mean_rewards(rollouts(session, range(len(prompts))))
    print(f"before training  reward {latest.mean():.3f}")

    for step in range(1, STEPS + 1):
        chosen = np.argsort(latest)[:PROMPTS_PER_STEP]
        groups = dict(zip(chosen, rollouts(session, chosen), strict=True))
        failing = [index for index in chosen if max(r for _, r in groups[index]) < SUCCESS]
        for index, more in zip(failing, rollouts(session, failing), strict=True):
            groups[index] += more

        latest[chosen] = mean_rewards(groups.values())
        samples = [sample for group in groups.values() for sample, _ in group]
        advantages = [reward - latest[index] for index in chosen for _, reward in groups[index]]
        session.forward_backward(samples, loss="policy", advantages=advantages)
        session.optim_step(learning_rate=5e-5)
        print(f"step {step}  prompts {sorted(chosen.tolist())}  {len(failing)} sampled again")

    print(
        f"after training  reward {mean_rewards(rollouts(session, range(len(prompts)))).mean():.3f}"
    )
