"""Showing how the policy answered a few prompts in the first step, and how it does now."""

import asyncio
import contextlib

from quartet.errors import QuartetError
from quartet_coordinator.console import excerpt, say
from quartet_coordinator.data.schedule import Schedule
from quartet_coordinator.storage.journal import Journal
from quartet_coordinator.training.evaluator import Evaluator

_PROMPTS, _SECONDS = 4, 300


async def show_before_and_after(
    schedule: Schedule, journal: Journal, evaluator: Evaluator, step: int
) -> None:
    before = {row["prompt_id"]: row for row in journal.first_samples(_PROMPTS)}
    first = map(schedule.item, range(schedule.step_size))
    prompts = list({prompt.id: prompt for prompt in first if prompt.id in before}.values())
    # The model is already saved, so a scorer that fails here must not fail the run.
    with contextlib.suppress(QuartetError, TimeoutError):
        for rollout in await asyncio.wait_for(evaluator.collect(prompts, 1, step), _SECONDS):
            row = before[rollout.prompt.id]
            say(f"\nprompt         {excerpt(rollout.prompt.text)}")
            say(f"before {row['reward']:6.2f}  {excerpt(row['response'])}")
            say(f"after  {rollout.score.reward:6.2f}  {excerpt(rollout.trajectory.text)}")
