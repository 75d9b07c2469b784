"""One of the reward service's scorers behind `POST /get_reward`."""

import asyncio
import json
from typing import Any

from aiohttp import web

from quartet.errors import InputError, QuartetError
from quartet.functions import FunctionFile
from quartet.rpc.network import is_loopback, join_address, split_address
from quartet.rpc.worker import Worker
from quartet.v1 import reward_pb2 as pb
from quartet.v1.types_pb2 import ModelSpec
from quartet_coordinator.console import say
from quartet_reward.function import FunctionScorer
from quartet_reward.rules import rule_scorer
from quartet_reward.scorer import Scorer, to_result

_MOST_BYTES, _MOST_QUERIES = 16 << 20, 4096


def load_scorer(name: str, label: str, *, raw: bool) -> Scorer:
    if name.startswith("rule:"):
        return rule_scorer(name.removeprefix("rule:"))
    if name.endswith(".py") or ".py:" in name:
        reference = f"{name}:reward_func" if name.endswith(".py") else name
        return FunctionScorer(FunctionFile.read(reference))
    from quartet_reward.classifier import ModelScorer

    spec = pb.ModelScorer(model=ModelSpec(name=name, raw_scores=raw), label=label)
    scorer = ModelScorer(spec, Worker())
    # A query is the whole text, and there are no messages to build one from.
    scorer.reads_policy_text = True
    return scorer


def _samples(body: Any) -> list[pb.Sample]:
    queries = body["query"]
    if not isinstance(queries, list) or len(queries) > _MOST_QUERIES:
        raise ValueError
    prompts = body.get("prompts") or [""] * len(queries)
    labels = body.get("labels") or [None] * len(queries)
    rows = body.get("rows") or [{}] * len(queries)
    samples = []
    for query, prompt, label, row in zip(queries, prompts, labels, rows, strict=True):
        opening = prompt if query.startswith(prompt) else ""
        response = query.removeprefix(opening)
        texts = {"rendered_prompt": opening, "rendered_response": response, "response": response}
        values: dict[str, Any] = {
            "label_json": json.dumps(label),
            "row_json": json.dumps(dict(row)),
        }
        samples.append(pb.Sample(prompt=prompt, **texts, **values))
    return samples


async def serve(scorer: Scorer, address: str) -> None:
    async def get_reward(request: web.Request) -> web.Response:
        try:
            samples = _samples(await request.json())
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise web.HTTPBadRequest(
                text=f'"query" must be a list of up to {_MOST_QUERIES} texts, and any "prompts" '
                'and "labels" lists of that length'
            ) from None
        results = [to_result("", outcome) for outcome in await scorer.score(samples)]
        if errors := [result.error for result in results if not result.HasField("reward")]:
            raise web.HTTPInternalServerError(text=errors[0] or "the reward does not apply")
        rewards = [result.reward for result in results]
        names = [set(result.details) for result in results]
        shared = set.intersection(*names) if names else set()
        logs = {name: [result.details[name] for result in results] for name in sorted(shared)}
        reply = {"rewards": rewards, "scores": logs.pop("scores", rewards), "extra_logs": logs}
        return web.json_response(reply)

    app = web.Application(client_max_size=_MOST_BYTES)
    app.router.add_post("/get_reward", get_reward)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    host, port = split_address(address)
    try:
        await web.TCPSite(runner, host, port).start()
    except OSError as error:
        raise QuartetError(f"cannot listen on {address}: {error.strerror}") from error
    say(f"Serving http://{join_address(host, runner.addresses[0][1])}/get_reward")
    await asyncio.Event().wait()


def check_address(address: str, *, public: bool) -> None:
    if not (public or is_loopback(split_address(address)[0])):
        raise InputError(
            f"this protocol has no token and no TLS, so anyone who reaches {address} could use it; "
            "add --public if that is fine, or run `quartet serve reward`"
        )
