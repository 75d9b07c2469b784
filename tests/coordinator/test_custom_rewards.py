"""Users' own reward services: the HTTP protocol, TLS, and `quartet check-reward`."""

import asyncio
import contextlib
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import InputError, QuartetError
from quartet.v1 import reward_pb2 as pb
from quartet.v1.reward_pb2_grpc import ScoringServiceServicer, add_ScoringServiceServicer_to_server
from quartet_coordinator.cli.check_reward import check_reward
from quartet_coordinator.scoring import scorers as scoring
from quartet_coordinator.scoring.http import read_reply
from quartet_coordinator.settings.rewards import RewardConfig
from tests.support.runs import PROMPTS, Run
from tests.support.services import REWARDS, TOKEN

SAMPLE = pb.Sample(id="1.0.0", response="four", label_json="null")


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(scoring, "_PAUSES", (0, 0, 0))


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """Its file, and a certificate for 127.0.0.1."""
    ca, path = trustme.CA(), tmp_path_factory.mktemp("ca") / "ca.pem"
    ca.cert_pem.write_to_path(path)
    return str(path), ca.issue_cert("127.0.0.1")


@contextlib.contextmanager
def http_service(answer, certificate=None):
    """`answer` turns a request into a status and a body. Yields the URL, and what it was sent."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((dict(self.headers), request))
            status, body = answer(request)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        if certificate:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            certificate.configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield (
                f"http{'s' if certificate else ''}://127.0.0.1:{server.server_port}/get_reward",
                seen,
            )
        finally:
            server.shutdown()


@contextlib.asynccontextmanager
async def grpc_service(answer, certificate=None):
    class Scoring(ScoringServiceServicer):
        async def Score(self, request, context):
            return pb.ScoreResponse(results=answer(request.samples))

    server = grpc.aio.server()
    add_ScoringServiceServicer_to_server(Scoring(), server)
    if certificate:
        pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


def lengths(samples):
    return [{"id": sample.id, "reward": len(sample.response)} for sample in samples]


async def score(**settings):
    reward = RewardConfig(**settings)
    host = scoring.custom_backend(reward)
    try:
        (result,) = await scoring.ScorerClient(reward, host).score([SAMPLE])
    finally:
        await host.close()
    return result and result.reward


def test_a_run_trains_on_an_https_service_and_sends_it_only_its_own_token(
    tmp_path, tiny, addresses, authority
):
    def answer(request):
        ((query,), (prompt,)) = request["query"], request["prompts"]
        response = query.removeprefix(prompt).removesuffix("</s>").removesuffix("<end>")
        return 200, {"rewards": [len(response)], "scores": 0.5, "extra_logs": {"seven": [7]}}

    rows = [
        {**row, "label": label} for row, label in zip(PROMPTS, ["007", 7, [7], None], strict=False)
    ]
    run = Run(tmp_path, tiny(chat=True), addresses, rows)
    run.environment["THEIRS"] = "their-secret"
    with http_service(answer, authority[1]) as (url, seen):
        run.train(f"rewards=[{{url='{url}', ca_file='{authority[0]}', token_env='THEIRS'}}]")
    assert [s["reward"] for s in run.samples] == [len(s["response"]) for s in run.samples]
    assert (run.metrics[0]["reward/service/seven"], run.metrics[0]["reward/service/scores"]) == (
        7,
        0.5,
    )
    assert {(request["prompts"][0], json.dumps(request["labels"])) for _, request in seen} == {
        ("<s>user: the cat<end>assistant: ", '["007"]'),
        ("<s>user: the big dog<end>assistant: ", "[7]"),
        ("<s>user: the abacus<end>assistant: ", "[[7]]"),
        ("<s>user: the sun<end>assistant: ", '[""]'),
    }
    assert {headers["authorization"] for headers, _ in seen} == {"Bearer their-secret"}
    assert TOKEN not in str(seen)
    assert not any(b"their-secret" in p.read_bytes() for p in run.dir.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda _: (500, {"rewards": 0}), "status 500"),
        (lambda _: (307, {"rewards": 0}), "status 307"),
        (lambda _: (200, {"rewards": []}), "no one number"),
        (lambda _: (200, {"rewards": [1, 2]}), "no one number"),
        (lambda _: (200, {"rewards": [None]}), "no one number"),
        (lambda _: (200, {"rewards": float("nan")}), "returned nan"),
        (lambda _: (200, "x" * (2 << 20)), "over 1 MiB"),
        (lambda _: (200, time.sleep(1)), "timeout of 0.5 s"),
    ],
)
async def test_a_failure_over_http_is_retried_and_never_a_reward(answer, message):
    with http_service(answer) as (url, seen):
        with pytest.raises(QuartetError, match=message):
            await score(url=url, timeout=0.5)
        assert len(seen) == 3


async def test_a_passing_failure_is_forgotten_and_a_lasting_one_can_be_dropped():
    statuses = iter([503, 200, 503, 503, 503])
    with http_service(lambda _: (next(statuses), {"rewards": 2})) as (url, _):
        assert await score(url=url) == 2
        assert await score(url=url, on_failure="drop") is None


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(
    st.fixed_dictionaries({}, optional=dict.fromkeys(["rewards", "scores", "extra_logs"], JSON))
    | JSON
)
def test_a_reply_gives_the_number_that_it_holds_or_an_error(reply):
    result = read_reply("id", json.dumps(reply).encode())
    if not result.error:
        given = reply["rewards"][0] if isinstance(reply["rewards"], list) else reply["rewards"]
        assert repr(result.reward) == repr(float(given))


async def score_all(samples, **settings):
    reward = RewardConfig(**settings)
    host = scoring.custom_backend(reward)
    try:
        return [
            result and result.reward
            for result in await scoring.ScorerClient(reward, host).score(samples)
        ]
    finally:
        await host.close()


async def test_calls_are_split_to_fit_a_grpc_servers_default_limit():
    def labelled(mib):
        return [pb.Sample(id=str(i), response="ab", label_json="1" * (mib << 20)) for i in range(8)]

    calls = []
    async with grpc_service(lambda batch: calls.append(len(batch)) or lengths(batch)) as address:
        assert await score_all(labelled(1), address=address) == [2] * 8
        assert sorted(calls) == [2, 3, 3]
        with pytest.raises(QuartetError, match=r"has 5\.0 MiB with its row.*max_receive_message"):
            await score_all(labelled(5)[:1], address=address)


async def test_a_sample_that_fails_a_whole_call_is_the_only_one_dropped():
    def answer(samples):
        return [{"id": sample.id, "reward": 1 / len(sample.response)} for sample in samples]

    samples = [pb.Sample(id=response or "empty", response=response) for response in ("a", "", "ab")]
    async with grpc_service(answer) as address:
        assert await score_all(samples, address=address, on_failure="drop") == [1, None, 0.5]


async def test_a_service_under_tls_is_trusted_only_by_its_authority(authority, tmp_path):
    ca_file, certificate = authority
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    async with grpc_service(lengths, certificate) as address:
        assert await score(address=address, ca_file=ca_file) == 4
        with pytest.raises(QuartetError, match="CERTIFICATE_VERIFY_FAILED"):
            await score(address=address, ca_file=str(tmp_path / "other.pem"))
    with http_service(lambda _: (200, {"rewards": 1}), certificate) as (url, seen):
        with pytest.raises(QuartetError, match="CERTIFICATE_VERIFY_FAILED"):
            await score(url=url)
        assert not seen


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"url": "http://scorer.invalid/"}, "not encrypted"),
        ({"url": "https://me:secret@scorer.invalid/"}, "use token_env"),
        ({"url": "scorer.invalid:5000"}, "should have the form"),
        ({"address": "http://scorer.invalid:5000"}, "should have the form"),
        ({"address": "127.0.0.1:1", "ca_file": __file__}, "cannot read certificates"),
        ({"address": "127.0.0.1:1", "token_env": "UNSET_VARIABLE"}, "set UNSET_VARIABLE"),
    ],
)
def test_unsafe_or_broken_settings_are_refused_before_any_call(settings, message):
    with pytest.raises(InputError, match=message):
        scoring.check_custom(RewardConfig(**settings))


async def test_a_function_is_served_by_one_command(services, certs, capsys):
    address = await services.address(
        "reward", f"--function={REWARDS}:letters", QUARTET_CERTS=str(certs), QUARTET_TOKEN=""
    )
    await asyncio.sleep(0.1)
    assert await score(address=address, certs=str(certs)) == 0.5
    await check_reward(RewardConfig(address=address, certs=str(certs)), "prompt", None)
    assert capsys.readouterr().out.count("ok ") == 6


def by_position(samples):
    rewards = sorted(len(sample.response) for sample in samples)
    return [{"id": s.id, "reward": reward} for s, reward in zip(samples, rewards, strict=True)]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda samples: lengths(samples)[1:], "0 results"),
        (lambda samples: lengths(samples) * 2, "2 results"),
        (lambda samples: [{"id": str(i), "reward": 1} for i in range(3)], "copy each sample's id"),
        (by_position, "pair each reward"),
        (lambda samples: [{"id": s.id, "reward": 1 / len(s.response)} for s in samples], "ZeroDiv"),
    ],
)
async def test_check_reward_names_each_breach_of_the_contract(capsys, answer, message):
    async with grpc_service(answer) as address:
        with pytest.raises(QuartetError, match="1 of the checks failed"):
            await check_reward(RewardConfig(address=address), "prompt", None)
    assert message in capsys.readouterr().out
