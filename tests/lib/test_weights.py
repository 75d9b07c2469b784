"""Both transports, with each end on a thread."""

import asyncio

import grpc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import DamagedError
from quartet.models.device import SHARED_MEMORY
from quartet.rpc.rendezvous import Rendezvous
from quartet.v1.rendezvous_pb2_grpc import add_RendezvousServiceServicer_to_server
from quartet.v1.types_pb2 import Route
from quartet.weights.manifest import Manifest, seal, verify
from quartet.weights.route import WeightReceiver, open_route, send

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
    manifest, found = plan(tensors, limit), {name: t - 1 for name, t in tensors.items()}
    assert max(manifest.sizes) < limit + 512
    for position, entries in enumerate(manifest.buckets):
        bucket = torch.zeros(manifest.sizes[position], dtype=torch.uint8)
        for entry in entries:
            entry.in_bucket(bucket).copy_(entry.in_tensor(tensors[entry.name]))
        seal(bucket, 7, position)
        for entry in entries:
            entry.in_tensor(found[entry.name]).copy_(entry.in_bucket(bucket))
    torch.testing.assert_close(found, tensors)


@given(st.integers(256, 1023), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(byte, bit):
    bucket = torch.arange(1024).to(torch.uint8)
    seal(bucket, 1, 0)
    verify(bucket, 1, 0)
    bucket[byte] ^= 1 << bit
    with pytest.raises(DamagedError):
        verify(bucket, 1, 0)


@pytest.fixture
async def address():
    server = grpc.aio.server()
    add_RendezvousServiceServicer_to_server(Rendezvous(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}"
    await server.stop(None)


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("transport", ["TRANSPORT_COLLECTIVE", "TRANSPORT_SHARED"])
async def test_every_receiver_gets_every_update_even_after_refusing_one(
    monkeypatch, address, transport, count
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    route = Route(id="test", transport=transport, rendezvous=address, receivers=2)
    tensors = {f"t{i}": torch.randn([100, 3, 5, 400][i % 4], 7) for i in range(count)}
    manifest = plan(tensors, 4000)

    def take(receiver, version):
        return {k: v.clone() for bucket in receiver.receive(version) for k, v in bucket.items()}

    link, *receivers = await asyncio.gather(
        asyncio.to_thread(open_route, route, manifest, CPU),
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
