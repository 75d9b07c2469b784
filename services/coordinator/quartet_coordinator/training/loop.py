"""The training loop. Every built-in method runs on it.

`run.py` builds the parts, and `hooks.py` has the bookkeeping that makes a run resumable.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from quartet.client.session import Session
from quartet_coordinator.algorithms.state import LearnerState
from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.training.batches import BatchSource, StepBatch
from quartet_coordinator.training.hooks import Hooks


class Learner(Protocol):
    """This is an `RLLearner` or a `SupervisedLearner`."""

    state: LearnerState

    async def targets(self, items: Sequence[Any], step: int) -> Any: ...

    async def update(self, targets: Any, step: int, steps: int) -> Metrics: ...


async def train(batches: BatchSource, learner: Learner, session: Session, hooks: Hooks) -> None:
    # Sample responses and score them, or read examples. This runs ahead by `max_staleness`.
    async for batch in hooks.until_the_end(batches):
        with batch.traced():
            await _learn_from(batch, learner, session, hooks)
            # Evaluate, record the metrics, raise alerts and save a checkpoint, as each is due.
            await hooks.after_step()


async def _learn_from(batch: StepBatch, learner: Learner, session: Session, hooks: Hooks) -> None:
    async with hooks.updating(batch):
        # Turn rewards into advantages, or choose the examples to imitate.
        targets = await learner.targets(batch.items, batch.step)
        # Call forward_backward and optim_step for each mini-batch.
        batch.metrics |= await learner.update(targets, batch.step, hooks.steps)
    with hooks.syncing(batch):
        if batch.sampled:
            await session.weights.publish(version=batch.step)
