"""GRPO as your own loop: it teaches distilgpt2 to finish reviews on a positive note.

Run it with `python examples/own_loop/grpo.py`. It does what `make demo` does.
"""

import json
import random
from pathlib import Path

import numpy as np

import quartet

REWARD_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SETTINGS = {"rewards": [{"model": REWARD_MODEL, "label": "POSITIVE"}]}
PROMPTS = Path(__file__).parents[1] / "sentiment/prompts.jsonl"
STEPS, PROMPTS_PER_STEP, GROUP_SIZE = 12, 8, 8

prompts = [json.loads(line)["prompt"] for line in PROMPTS.read_text().splitlines()]
random.seed(0)

with quartet.connect("distilbert/distilgpt2", settings=SETTINGS) as session:
    for step in range(1, STEPS + 1):
        batch = random.sample(prompts, PROMPTS_PER_STEP)
        groups = session.sample(batch, n=GROUP_SIZE, max_new_tokens=24)
        samples = [sample for group in groups for sample in group]

        # Each sample is compared with the others of its prompt.
        rewards = np.reshape(session.score(samples), (PROMPTS_PER_STEP, GROUP_SIZE))
        centred = rewards - rewards.mean(axis=1, keepdims=True)
        advantages = centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-6)

        metrics = session.forward_backward(
            samples, loss="policy", advantages=advantages.ravel(), kl_coef=0.04
        )
        session.optim_step(learning_rate=5e-5)
        print(f"step {step}  reward {rewards.mean():.3f}  KL {metrics['kl']:.3f}")

    session.export("runs/own-grpo")
