import subprocess

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from quartet.rpc.peer import Peer, ServiceError
from quartet.v1 import (
    info_pb2,
    lease_pb2,
    model_store_pb2,
    rendezvous_pb2,
    reward_pb2,
    rollout_pb2,
    trainer_pb2,
)
from tests.support.runs import QUARTET
from tests.support.services import CREDENTIALS, Rollout, refused

CONTRACTS = {
    "rollout": [rollout_pb2, lease_pb2],
    "trainer": [trainer_pb2, lease_pb2, rendezvous_pb2],
    "reward": [reward_pb2, lease_pb2],
}


def services_of(role):
    modules = [*CONTRACTS[role], info_pb2, model_store_pb2]
    return [s for module in modules for s in module.DESCRIPTOR.services_by_name.values()]


@pytest.fixture(params=CONTRACTS)
async def peer(request, addresses):
    address = addresses[request.param]
    peer = Peer(request.param, address if isinstance(address, str) else address[0], CREDENTIALS)
    await peer.connect(120)
    yield peer
    await peer.close()


@pytest.mark.parametrize("metadata", [(), (("authorization", "Bearer wrong"),)])
async def test_every_method_refuses_a_caller_without_the_token(peer, metadata):
    methods = [f"/{s.full_name}/{m.name}" for s in services_of(peer.role) for m in s.methods]
    for method in [*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"]:
        with refused("UNAUTHENTICATED", "QUARTET_TOKEN"):
            await peer.channel.unary_unary(method)(b"", metadata=metadata)


async def test_health_is_open_and_reflection_lists_the_contracts(peer):
    health = await health_pb2_grpc.HealthStub(peer.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    call = reflection_pb2_grpc.ServerReflectionStub(peer.channel).ServerReflectionInfo(
        [reflection_pb2.ServerReflectionRequest(list_services="")], metadata=peer.metadata
    )
    listed = {s.name async for reply in call for s in reply.list_services_response.service}
    assert listed >= {service.full_name for service in services_of(peer.role)}


async def test_a_service_has_one_run_at_a_time_and_forgets_it(services, tiny):
    second = Peer("rollout", await services.address("rollout"), CREDENTIALS)
    async with services.rollout() as first:
        await first.load(tiny())
        old_lease = first.peer.lease_id
        with pytest.raises(ServiceError, match="in use by the run 'test'"):
            await second.lease("other")
        with refused("ABORTED"):
            await Rollout(second).load(tiny())
    await second.lease("other")
    with refused("FAILED_PRECONDITION", "no model"):
        await Rollout(second).generate([[5]], version=0)
    second.lease_id = old_lease
    with refused("ABORTED"):
        await Rollout(second).load(tiny())
    await second.close()


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (["--listen", "127.0.0.1:0"], "", "set QUARTET_TOKEN"),
        (["--listen", "0.0.0.0:0"], "x", "needs TLS: run `quartet certs DIR`"),
        (["--listen", "7101"], "x", "HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--function", "gone.py:f"], "x", "cannot read gone.py"),
        (["--listen", "TAKEN"], "x", "is the port in use"),
    ],
)
def test_serve_refuses_to_start_unsafely(monkeypatch, addresses, arguments, token, message):
    monkeypatch.setenv("QUARTET_TOKEN", token)
    arguments = [argument.replace("TAKEN", addresses["reward"][0]) for argument in arguments]
    result = subprocess.run(
        [QUARTET, "serve", "reward", *arguments], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert message in result.stderr
