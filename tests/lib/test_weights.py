"""Each transport, with each end on a thread."""

import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import DamagedError, QuartetError
from quartet.files import SHARED_MEMORY
from quartet.rpc.credentials import Credentials
from quartet.rpc.guard import Guard
from quartet.rpc.rendezvous import Rendezvous
from quartet.rpc.server import Server
from quartet.v1.types_pb2 import Route
from quartet.weights.manifest import Manifest, seal, verify
from quartet.weights.route import WeightReceiver, WeightSender, send

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.int64]


def plan(tensors, limit):
    return Manifest.plan([(name, t.dtype, t.shape) for name, t in tensors.items()], limit)


@given(
    st.lists(
        st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(1, 30), max_size=2)), min_size=1
    ),
    st.integers(8, 9000),
)
def test_tensors_never_overlap_in_their_buckets(shapes, limit):
    tensors = {str(i): torch.full(shape, i, dtype=dtype) for i, (dtype, shape) in enumerate(shapes)}
    manifest, received = plan(tensors, limit), {name: t - 1 for name, t in tensors.items()}
    assert max(manifest.sizes) < limit + 512
    for position, entries in enumerate(manifest.buckets):
        bucket = torch.zeros(manifest.sizes[position], dtype=torch.uint8)
        for entry in entries:
            entry.in_bucket(bucket).copy_(entry.in_tensor(tensors[entry.name]))
        seal(bucket, 7, position)
        for entry in entries:
            entry.in_tensor(received[entry.name]).copy_(entry.in_bucket(bucket))
    torch.testing.assert_close(received, tensors)


@given(st.integers(256, 1023), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(byte, bit):
    bucket = torch.arange(1024).to(torch.uint8)
    seal(bucket, 1, 0)
    verify(bucket, 1, 0)
    bucket[byte] ^= 1 << bit
    with pytest.raises(DamagedError):
        verify(bucket, 1, 0)


@pytest.fixture
async def served():
    rendezvous = Rendezvous()
    server = Server([rendezvous], Guard("unknown", rendezvous=rendezvous))
    yield rendezvous, await server.start("127.0.0.1:0", Credentials())
    await server.stop()


def route_of(served, transport, receivers):
    rendezvous, address = served
    return Route(
        id="test",
        transport=transport,
        rendezvous=address,
        rendezvous_token=rendezvous.token,
        receivers=receivers,
    )


async def test_a_peer_that_waits_for_another_gives_up_with_the_run(served):
    route = route_of(served, "TRANSPORT_COLLECTIVE", 1)
    joining = asyncio.ensure_future(asyncio.to_thread(WeightReceiver, route, 0, CPU))
    await asyncio.sleep(0.2)
    served[0].reset()
    with pytest.raises(QuartetError, match="a peer has left"):
        await joining


@pytest.mark.parametrize("leaver", ["sender", "receiver"])
async def test_either_peer_of_a_stream_notices_that_the_other_has_gone(served, leaver):
    route, tensors = route_of(served, "TRANSPORT_STREAM", 1), {"t": torch.zeros(1 << 23)}
    manifest = plan(tensors, 1 << 20)
    link, receiver = await asyncio.gather(
        asyncio.to_thread(WeightSender, route, manifest, CPU, served[0]),
        asyncio.to_thread(WeightReceiver, route, 0, CPU),
    )
    (link if leaver == "sender" else receiver).close()
    with pytest.raises(QuartetError, match="route for weights"):
        if leaver == "sender":
            await asyncio.to_thread(receiver.receive_into, tensors, 1)
        else:
            await asyncio.to_thread(send, [link], manifest, [tensors] * len(manifest.buckets), 1)


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize(
    "transport", ["TRANSPORT_COLLECTIVE", "TRANSPORT_SHARED", "TRANSPORT_STREAM"]
)
async def test_every_receiver_gets_every_update_even_after_refusing_one(
    monkeypatch, served, transport, count
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    route = route_of(served, transport, 2)
    tensors = {f"t{i}": torch.randn([100, 3, 5, 400][i % 4], 7) for i in range(count)}
    manifest = plan(tensors, 4000)

    def take(receiver, version):
        return {k: v.clone() for bucket in receiver.receive(version) for k, v in bucket.items()}

    link, *receivers = await asyncio.gather(
        asyncio.to_thread(WeightSender, route, manifest, CPU, served[0]),
        *(asyncio.to_thread(WeightReceiver, route, index, CPU) for index in range(2)),
    )
    assert not list(SHARED_MEMORY.glob("quartet-*"))
    for sent, expected in [(1, 1), (2, 99), (3, 3)]:
        tensors = {name: tensor + 1 for name, tensor in tensors.items()}
        failure, *results = await asyncio.gather(
            asyncio.to_thread(send, [link], manifest, [tensors] * len(manifest.buckets), sent),
            *(asyncio.to_thread(take, receiver, expected) for receiver in receivers),
            return_exceptions=True,
        )
        assert failure is None
        for result in results:
            if sent == expected:
                torch.testing.assert_close(result, tensors, atol=0, rtol=0)
            else:
                assert isinstance(result, DamagedError)
