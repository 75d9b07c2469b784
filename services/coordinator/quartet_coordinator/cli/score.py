"""`quartet score`: a score for each row's response."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from quartet.chat.messages import Message
from quartet.chat.samples import sample_of
from quartet.concurrency import together
from quartet.errors import BadRow
from quartet.pretrained import load_config
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.cli.batch_job import Job, Record, Worker, batch_config
from quartet_coordinator.config.load import anchored
from quartet_coordinator.console import say
from quartet_coordinator.data.context import as_turns, scored_conversation
from quartet_coordinator.data.exchanges import as_conversation, at_last_answer, is_transcript
from quartet_coordinator.data.reward_templates import RewardTemplates
from quartet_coordinator.data.rows import Content, Row
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.runtime.loader import Loader
from quartet_coordinator.scoring.scorers import CALL_SAMPLES, PooledBackend, Scorers


def scorer_table(model: str, label: str | None) -> dict[str, object]:
    if model.startswith("rule:"):
        return {"rule": model.removeprefix("rule:")}
    if ".py:" in model:
        return {"function": anchored(model, "rewards.function")}
    load_config(model)
    return {"model": anchored(model, "rewards.model"), "label": label}


def _exchange(row: Row) -> tuple[Content, Message | str]:
    whole = not row.holds("response_key") and row.holds("messages_key")
    response = row.content("messages_key" if whole else "response_key")
    turns = as_conversation(response, row.key("messages_key")) if whole else response
    before, last = ([], turns) if isinstance(turns, str) else (list(turns[:-1]), turns[-1])
    if not isinstance(last, str) and last["role"] != "assistant":
        raise BadRow("its last message must be the assistant's, which is the one to score")
    if before and (whole or is_transcript(before, row)):
        return before, last
    in_messages = not (row.has_prompt or whole) and row.holds("messages_key")
    prompt = at_last_answer(row.content("messages_key"))[0] if in_messages else row.prompt()
    return [*as_turns(prompt, "user"), *before] if before else prompt, last


def score(
    model: str,
    data: str,
    out: Path,
    label: str | None,
    overrides: Sequence[str],
    *,
    accept_code_changes: bool = False,
) -> None:
    config = batch_config(
        "score", model, data, out, overrides, rewards=[scorer_table(model, label)]
    )
    prefix, templates = config.data.response_prefix, RewardTemplates(config)

    def read(row: Row) -> pb.Sample:
        prompt, response = _exchange(row)
        if rule := config.rewards[0].rule:
            row.check_label(rule)
        text = response if isinstance(response, str) else response["content"]
        text = text if text.startswith(prefix) else prefix + text
        sample = sample_of(
            scored_conversation(row, prompt),
            text if isinstance(response, str) else {**response, "content": text},
            id=f"{row.id}.0",
            prompt=last_question(prompt),
            label_json=row.label_json,
        )
        templates.check(sample)
        return sample

    async def start(loader: Loader) -> Worker:
        hosts = {reward: loader.score_host(reward) for reward in config.rewards}
        pools = [host.pool for host in hosts.values() if isinstance(host, PooledBackend)]
        await together(pool.open() for pool in pools)
        scorers = Scorers(hosts, {})

        async def work(samples: Sequence[pb.Sample]) -> list[Record]:
            return [
                {"score": found and found.reward} for found in await scorers.score_samples(samples)
            ]

        return Worker(work, CALL_SAMPLES, calls_at_once=2 * pools[0].size)

    Job(config, out, read, "score").run(start, accept_code_changes=accept_code_changes)
    with out.open("rb") as lines:
        if failed := sum(json.loads(line)["score"] is None for line in lines):
            say(f"{failed} of them could not be scored, and have a score of null", sys.stderr)
