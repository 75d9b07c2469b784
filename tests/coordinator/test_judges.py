"""Judges and frozen agents behind an API, against a server that answers as the providers do."""

import asyncio
import contextlib
import ssl
import time
from email.utils import formatdate

import pytest
import trustme
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import QuartetError
from quartet.v1.reward_pb2 import Sample
from quartet_coordinator.chat import chat_api
from quartet_coordinator.chat.models import NoAnswer, RemoteModel
from quartet_coordinator.chat.rate_limits import retry_after
from quartet_coordinator.scoring import scorers as scoring
from quartet_coordinator.scoring.judge import JudgeBackend
from quartet_coordinator.settings.agents import FrozenConfig
from quartet_coordinator.settings.rewards import RewardConfig

QUESTION = [{"role": "user", "content": "Hi"}]


def completion(text, finish_reason="stop", **fields):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return web.json_response({"choices": [choice], **fields})


def error(status, message="", param=None, code=None, headers=None):
    body = {"error": {"message": message, "param": param, "code": code}}
    return web.json_response(body, status=status, headers=headers)


@contextlib.asynccontextmanager
async def serving(answer, tls=None):
    """Yields the port, and the requests so far with their `path` and the `time` of arrival."""
    seen = []

    async def handle(request):
        seen.append(await request.json() | {"path": request.path_qs, "time": time.monotonic()})
        return answer(seen[-1])

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield runner.addresses[0][1], seen
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def remote(answer, path="/v1", **settings):
    async with serving(answer) as (port, seen):
        frozen = FrozenConfig(name="j", model="m", url=f"http://127.0.0.1:{port}{path}", **settings)
        model = RemoteModel(frozen)
        yield model, seen
        await model.close()


async def grade(model):
    host = JudgeBackend(RewardConfig(judge="j", rubric="Be nice.", scale=[0, 10]), model)
    (result,) = await host.score([Sample(id="1", prompt="Hi", response="Hello")])
    return result.error or result.reward


def reasoning_model(request):
    """As OpenAI's: it takes no temperature, and its hidden reasoning counts towards the limit."""
    if request.get("temperature", 1) != 1:
        message = "Unsupported value: 'temperature' does not support 0 with this model."
        return error(400, message, "temperature", "unsupported_value")
    if (most := request["max_completion_tokens"]) < 3000:
        usage = {"completion_tokens_details": {"reasoning_tokens": most}}
        return completion("", "length", usage=usage)
    return completion("Score: 7")


async def test_a_reasoning_model_judges_with_default_settings():
    async with remote(reasoning_model) as (model, seen):
        assert await grade(model) == 0.7
        seen.clear()
        assert await grade(model) == 0.7
        assert len(seen) == 1


async def test_an_agents_own_settings_are_not_given_up_silently():
    async with remote(reasoning_model, temperature=0.5) as (model, _):
        with pytest.raises(QuartetError, match="refuses the temperature"):
            await model.answer(QUESTION)
    async with remote(reasoning_model) as (model, _):
        with pytest.raises(NoAnswer, match="raise its max_new_tokens"):
            await model.answer(QUESTION)


async def test_a_judge_that_thinks_aloud_gets_the_rest_of_its_context():
    def qwen(request):
        most = request.get("max_completion_tokens", 4000)
        if most > 4000:
            return error(400, f"'max_tokens' or 'max_completion_tokens' is too large: {most}.")
        thought = "<think>At first sight, Score: 2"
        return (
            completion(f"{thought}</think>Score: 9")
            if most > 512
            else completion(thought, "length")
        )

    async with remote(qwen) as (model, seen):
        assert await grade(model) == 0.9
        assert {request["temperature"] for request in seen} == {0}


async def test_a_grade_that_was_cut_off_does_not_count():
    answers = iter([completion("Flawless. Score: 1", "length"), completion("Score: 10")])
    async with remote(lambda _: next(answers)) as (model, _):
        assert await grade(model) == 1


async def test_a_server_that_knows_only_the_older_limit_gets_that():
    def strict(request):
        if "max_completion_tokens" not in request:
            return completion("Score: 5")
        fault = {"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}
        return web.json_response({"detail": [{"input": request, **fault}]}, status=422)

    async with remote(strict) as (model, seen):
        assert await grade(model) == 0.5
        assert (seen[-1]["max_tokens"], seen[-1]["temperature"]) == (512, 0)


async def test_fields_of_the_body_and_the_urls_query_reach_the_server():
    fields = {"reasoning_effort": "low", "temperature": 0.6}
    settings = {"extra_body": fields, "chat_template_kwargs": {"enable_thinking": False}}
    async with remote(lambda _: error(400), "/v1/?key=secret", **settings) as (model, seen):
        assert "secret" not in await grade(model)
    assert fields.items() <= seen[0].items()
    assert seen[0]["chat_template_kwargs"] == {"enable_thinking": False}
    assert seen[0]["path"] == "/v1/chat/completions?key=secret"


async def test_a_rate_limit_is_waited_out_for_as_long_as_it_asks():
    waits = [{"Retry-After": "1"}, *[{"retry-after-ms": "1"}] * 4]
    answers = iter([*(error(429, headers=headers) for headers in waits), completion("Score: 3")])
    async with remote(lambda _: next(answers)) as (model, seen):
        assert await grade(model) == 0.3
    assert seen[1]["time"] - seen[0]["time"] >= 1


async def test_waiting_that_cannot_help_is_not_tried():
    async with remote(lambda _: error(429, code="insufficient_quota")) as (model, _):
        with pytest.raises(QuartetError, match="no credit"):
            await grade(model)
    async with remote(lambda _: error(429, headers={"Retry-After": "86400"})) as (model, seen):
        assert "status 429" in await grade(model)
        assert len(seen) == 1


async def test_a_reward_services_rate_limit_is_no_failure():
    refusals = [error(429, headers={"Retry-After": "0"}) for _ in range(3)]
    answers = iter([*refusals, web.json_response({"rewards": 2})])
    async with serving(lambda _: next(answers)) as (port, _):
        host = scoring.custom_backend(RewardConfig(url=f"http://127.0.0.1:{port}/"))
        (result,) = await host.score([Sample(id="1", label_json="null")])
        await host.close()
    assert result.reward == 2


@given(st.integers(0, 10**6), st.text(max_size=40))
def test_retry_after_is_a_number_of_seconds_or_a_date(seconds, other):
    now = 1_700_000_000
    for value in (str(seconds), formatdate(now + seconds, usegmt=True)):
        assert retry_after({"retry-after": value}, now) == seconds
    assert 0 <= (retry_after({"retry-after": other}, now) or 0) < float("inf")


async def test_only_https_beyond_loopback_goes_through_the_proxy(tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("judge.invalid", "127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tunnels = []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def tunnel(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, their_writer), copy(their_reader, writer))

    async with (
        serving(lambda _: completion("Score: 4"), tls) as (port, _),
        await asyncio.start_server(tunnel, "127.0.0.1") as proxy,
    ):
        monkeypatch.setattr(chat_api, "_PAUSES", (0,))
        for name in ("https_proxy", "http_proxy", "all_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
            monkeypatch.delenv(name.upper(), raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
        for host in ("judge.invalid", f"127.0.0.1:{port}"):
            url, ca_file = f"https://{host}/v1", str(tmp_path / "ca.pem")
            model = RemoteModel(FrozenConfig(name="j", model="m", url=url, ca_file=ca_file))
            assert await grade(model) == 0.4
            await model.close()
    assert tunnels == [[b"CONNECT", b"judge.invalid:443"]]
