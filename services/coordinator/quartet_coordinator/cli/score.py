"""`quartet score`: a score for each row's response."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.cli.batch_job import Job, Record, Worker, batch_config
from quartet_coordinator.config.load import anchored
from quartet_coordinator.console import say
from quartet_coordinator.data.reward_templates import RewardTemplates
from quartet_coordinator.runtime.services import Services
from quartet_coordinator.scoring.rows import sample_of_row
from quartet_coordinator.scoring.scorers import CALL_SAMPLES


def scorer_table(model: str, label: str | None) -> dict[str, object]:
    if model.startswith("rule:"):
        return {"rule": model.removeprefix("rule:")}
    if ".py:" in model:
        return {"function": anchored(model, "rewards.function")}
    return {"model": anchored(model, "rewards.model"), "label": label}


def score(
    model: str,
    data: str,
    out: Path,
    label: str | None,
    overrides: Sequence[str],
    *,
    accept_code_changes: bool = False,
) -> None:
    rewards = [scorer_table(model, label)]
    config = batch_config("score", model, data, out, overrides, rewards=rewards)
    templates = RewardTemplates(config.scorers, config.services)
    prefix = config.data.response_prefix
    read = partial(sample_of_row, rewards=config.rewards, templates=templates, prefix=prefix)

    def start(services: Services) -> Worker:

        async def work(samples: Sequence[pb.Sample]) -> list[Record]:
            scores = await services.scorers.score_samples(samples)
            return [{"score": scored and scored.reward} for scored in scores]

        return Worker(work, CALL_SAMPLES, calls_at_once=2 * services.cluster.size("reward"))

    Job(config, out, read, "score").run(start, {"reward"}, accept_code_changes=accept_code_changes)
    with out.open("rb") as lines:
        if failed := sum(json.loads(line)["score"] is None for line in lines):
            say(
                f"{failed} of them are null: they could not be scored, or no reward applies",
                sys.stderr,
            )
