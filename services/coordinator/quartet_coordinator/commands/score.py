"""`quartet score`: a score for each row's response."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from quartet.pretrained import load_config
from quartet.v1 import reward_pb2 as pb
from quartet_coordinator.clients.scoring import CALL_SAMPLES, PooledHost, Scorers, chat_messages
from quartet_coordinator.commands.job import Job, Record, Worker, batch_config
from quartet_coordinator.concurrency import together
from quartet_coordinator.config.load import anchored
from quartet_coordinator.data.exchanges import as_conversation, at_last_answer
from quartet_coordinator.data.rows import BadRow, Content, Row
from quartet_coordinator.data.tokens import last_question
from quartet_coordinator.loading import Loader
from quartet_coordinator.terminal import say


def scorer_table(model: str, label: str | None) -> dict[str, object]:
    if model.startswith("rule:"):
        return {"rule": model.removeprefix("rule:")}
    if ".py:" in model:
        return {"function": anchored(model, "rewards.function")}
    load_config(model)
    return {"model": anchored(model, "rewards.model"), "label": label}


def _exchange(row: Row) -> tuple[Content, str]:
    source = row.source
    whole = not row.has(source.response_key) and row.has(source.messages_key)
    response = row.content("messages_key" if whole else "response_key")
    if isinstance(response, str) and not whole:
        if row.has_prompt or not row.has(source.messages_key):
            return row.prompt(), response
        return at_last_answer(row.content("messages_key"))[0], response
    *before, last = as_conversation(response, source.messages_key)
    if last["role"] != "assistant":
        raise BadRow("its last message must be the assistant's, which is the one to score")
    return before or row.prompt(), last["content"]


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
    prefix = config.data.response_prefix

    def read(row: Row) -> pb.Sample:
        prompt, response = _exchange(row)
        if rule := config.rewards[0].rule:
            row.check_label(rule)
        return pb.Sample(
            id=f"{row.id}.0",
            prompt=last_question(prompt),
            response=response if response.startswith(prefix) else prefix + response,
            label_json=row.label_json,
            messages=[] if isinstance(prompt, str) else chat_messages(prompt),
        )

    async def start(loader: Loader) -> Worker:
        hosts = {reward: loader.score_host(reward) for reward in config.rewards}
        pools = [host.pool for host in hosts.values() if isinstance(host, PooledHost)]
        await together(pool.open() for pool in pools)
        scorers = Scorers(hosts, {})

        async def work(samples: Sequence[pb.Sample]) -> list[Record]:
            return [
                {"score": found and found.reward} for found in await scorers.score_samples(samples)
            ]

        return Worker(work, CALL_SAMPLES, calls_at_once=2 * pools[0].seats)

    Job(config, out, read, "score").run(start, accept_code_changes=accept_code_changes)
    with out.open("rb") as lines:
        if failed := sum(json.loads(line)["score"] is None for line in lines):
            say(f"{failed} of them could not be scored, and have a score of null", sys.stderr)
