"""Where a run stands, as a checkpoint records it."""

from dataclasses import dataclass, field

from quartet_coordinator.metrics.step import Metrics
from quartet_coordinator.storage.checkpoints import RunState
from quartet_coordinator.training.batches import BatchSource
from quartet_coordinator.training.recorder import Recorder
from quartet_coordinator.training.rl_learner import RLLearner
from quartet_coordinator.training.supervised_learner import SupervisedLearner


@dataclass
class LiveState:
    start: RunState
    batches: BatchSource
    learner: RLLearner | SupervisedLearner
    recorder: Recorder
    step: int = field(init=False)
    # These are the step's metrics until they are in the journal.
    unrecorded: Metrics = field(init=False)
    # While this is set, the trainer may hold weights that belong to no step.
    in_mid_step: bool = False
    # It is as of the end of `step`, since sampling for the next step may already have changed it.
    user_state: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        self.step, self.unrecorded = self.start.step, self.start.unrecorded
        self.user_state = self.start.user_state

    def snapshot(self) -> RunState:
        return RunState(
            step=self.step,
            position=self.batches.position,
            untrained=self.batches.in_flight,
            learner=self.learner.state,
            journal_sizes=self.recorder.journal.sync(),
            unrecorded=self.unrecorded,
            best=self.recorder.best,
            data_fingerprint=self.start.data_fingerprint,
            models=self.start.models,
            trained_tokens=self.start.trained_tokens,
            heads=self.start.heads,
            rows_fingerprint=self.start.rows_fingerprint,
            user_state=self.user_state,
        )
