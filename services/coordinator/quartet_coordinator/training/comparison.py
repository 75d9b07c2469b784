"""A few prompts of the first step, as the policy answered them then and as it does now."""

import asyncio
import contextlib

from quartet.errors import QuartetError
from quartet_coordinator.console import excerpt, say
from quartet_coordinator.runtime.preflight import Preflight
from quartet_coordinator.storage.journal import Journal
from quartet_coordinator.training.evaluator import Evaluator

_PROMPTS, _SECONDS = 4, 300


async def show_before_and_after(
    plan: Preflight, journal: Journal, evaluator: Evaluator, step: int
) -> None:
    before = {row["prompt_id"]: row for row in journal.first_samples(_PROMPTS)}
    first = map(plan.schedule.item, range(plan.schedule.step_size))
    prompts = list({prompt.id: prompt for prompt in first if prompt.id in before}.values())
    # The model is saved, and a scorer that fails on these few should not say otherwise.
    with contextlib.suppress(QuartetError, TimeoutError):
        for episode in await asyncio.wait_for(evaluator.play(prompts, 1, step), _SECONDS):
            row = before[episode.prompt.id]
            say(f"\nprompt         {excerpt(episode.prompt.text)}")
            say(f"before {row['reward']:6.2f}  {excerpt(row['response'])}")
            say(f"after  {episode.score.reward:6.2f}  {excerpt(episode.trajectory.text)}")
