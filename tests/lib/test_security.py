"""TLS, and the limits on calls."""

import asyncio
import ipaddress
import shutil
from dataclasses import replace

import grpc
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.rpc.credentials import FILES, Credentials, Tls
from quartet.rpc.network import is_loopback, join_address, split_address
from quartet.rpc.peer import Peer, ServiceError
from quartet.rpc.settings import MAX_CALLS, MAX_MESSAGE_BYTES
from quartet.rpc.streams import batch_requests
from quartet.v1 import lease_pb2, reward_pb2
from quartet.v1.lease_pb2_grpc import LeaseServiceStub
from quartet.v1.reward_pb2_grpc import ReferenceServiceStub, ScoringServiceStub
from tests.support.runs import quartet
from tests.support.services import TOKEN, refused


def test_certs_are_private_and_never_overwritten(tmp_path):
    folder = tmp_path / "new" / "certs"
    quartet("certs", folder)
    first = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert first.keys() == set(FILES)
    assert {path.stat().st_mode & 0o077 for path in [folder, *folder.iterdir()]} == {0}
    assert "already" in quartet("certs", folder)
    (folder / "tls.key").unlink()
    assert "tls.key" in quartet("certs", folder, status=2)
    assert all(path.read_bytes() == first[path.name] for path in folder.iterdir())


def test_certs_that_windows_has_saved_are_the_same(tmp_path, certs):
    copy = shutil.copytree(certs, tmp_path / "copy")
    (copy / "token").write_bytes(b"\xef\xbb\xbf" + (certs / "token").read_bytes().strip() + b"\r\n")
    assert Credentials.read(copy).token == Credentials.read(certs).token


async def test_only_a_caller_with_the_certificate_and_the_token_is_served(services, certs):
    address = await services.address("reward", QUARTET_CERTS=str(certs))
    ours, theirs = Tls.read(certs), Credentials.generate().tls
    async with Peer("reward", address, Credentials(TOKEN, ours)) as peer:
        await peer.connect(60)
        assert (await peer.describe()).role == "reward"
    for credentials, cause in [
        (Credentials("other", ours), "wrong or missing"),
        (Credentials(TOKEN), "perhaps it uses TLS"),
        (Credentials(TOKEN, theirs), "do not trust"),
        (Credentials(TOKEN, replace(theirs, ca=ours.ca)), "do not trust|hangs up"),
    ]:
        async with Peer("reward", address, credentials) as peer:
            with pytest.raises(ServiceError, match=cause):
                await peer.connect(0)
                await peer.describe()
    anonymous = grpc.ssl_channel_credentials(ours.ca)
    options = [("grpc.ssl_target_name_override", "quartet")]
    async with grpc.aio.secure_channel(address, anonymous, options) as channel:
        with refused("UNAVAILABLE"):
            await channel.unary_unary("/grpc.health.v1.Health/Check")(b"")


async def test_a_caller_with_tls_never_falls_back_to_plain_text(addresses, certs):
    async with Peer("reward", addresses["reward"][0], Credentials(TOKEN, Tls.read(certs))) as peer:
        with pytest.raises(ServiceError, match=r"does not use TLS|hangs up"):
            await peer.connect(0)


async def test_what_passes_a_limit_is_refused_and_the_service_goes_on(services):
    async with services.peer("reward", "--max-batch-mib=1") as peer:
        score, options = ScoringServiceStub(peer.channel).Score, {"metadata": peer.metadata}
        with refused("RESOURCE_EXHAUSTED"):
            sample = {"response": "x" * MAX_MESSAGE_BYTES}
            await score(reward_pb2.ScoreRequest(samples=[sample]), **options)
        with refused("RESOURCE_EXHAUSTED", "4096 samples"):
            await score(reward_pb2.ScoreRequest(samples=[{}] * 4097), **options)

        ids = np.zeros(1 << 16, np.int32)
        large = batch_requests(reward_pb2.LogProbsRequest, {}, [Batch.of([(ids, ids)])] * 20)
        with pytest.raises(ServiceError, match="--max-batch-mib of 1"), peer.errors():
            await ReferenceServiceStub(peer.channel).LogProbs(large, **options).read()

        acquire = LeaseServiceStub(peer.channel).Acquire
        calls = []
        with refused("RESOURCE_EXHAUSTED"):
            while len(calls) <= MAX_CALLS:
                calls += [acquire(lease_pb2.AcquireRequest(), **options) for _ in range(256)]
                await asyncio.gather(*(call.read() for call in calls[-256:]))
        assert len(calls) == MAX_CALLS
        for call in calls:
            call.cancel()
    async with services.peer("reward", "--max-batch-mib=1") as peer:
        assert (await peer.describe()).role == "reward"


@given(st.ip_addresses(), st.integers(0, 65535))
def test_an_address_survives_being_written_out(ip, port):
    host, found = split_address(join_address(str(ip), port))
    assert (ipaddress.ip_address(host), found, is_loopback(host)) == (ip, port, ip.is_loopback)


@given(st.text(max_size=30) | st.from_regex(r"(localhost|127\.0\.0\.1).{1,9}:80", fullmatch=True))
def test_nothing_but_loopback_passes_without_tls(address):
    try:
        Credentials(TOKEN).check_protects(address)
    except InputError:
        return
    host = address.rpartition(":")[0].strip("[]")
    assert host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
