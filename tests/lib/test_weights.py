"""Both transports, with each end on a thread."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quartet.errors import DamagedError
from quartet.models.device import shared_memory_folder
from quartet.v1.types_pb2 import Route
from quartet.weights.link import host_rendezvous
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
    st.integers(1, 9000),
)
def test_tensors_never_overlap_in_their_buckets(shapes, limit):
    tensors = {str(i): torch.full(shape, i, dtype=dtype) for i, (dtype, shape) in enumerate(shapes)}
    manifest, found = plan(tensors, limit), {}
    for position, entries in enumerate(manifest.buckets):
        bucket = torch.zeros(manifest.sizes[position], dtype=torch.uint8)
        for entry in entries:
            entry.view(bucket).copy_(tensors[entry.name])
        seal(bucket, 7, position)
        found |= {entry.name: entry.view(bucket) for entry in entries}
    torch.testing.assert_close(found, tensors)


@given(st.integers(256, 1023), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(byte, bit):
    bucket = torch.arange(1024).to(torch.uint8)
    seal(bucket, 1, 0)
    verify(bucket, 1, 0)
    bucket[byte] ^= 1 << bit
    with pytest.raises(DamagedError):
        verify(bucket, 1, 0)


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("transport", ["TRANSPORT_COLLECTIVE", "TRANSPORT_SHARED"])
def test_every_receiver_gets_every_update_even_after_refusing_one(monkeypatch, transport, count):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
    listener = socket.create_server(("127.0.0.1", 0))
    address = f"127.0.0.1:{listener.getsockname()[1]}"
    _store = host_rendezvous(listener)
    route = Route(id="test", transport=transport, rendezvous=address, receivers=2)
    tensors = {f"t{i}": torch.randn(100 + i, 7) for i in range(count)}
    manifest = plan(tensors, 4000)

    def take(receiver, version):
        return {k: v.clone() for bucket in receiver.receive(version) for k, v in bucket.items()}

    with ThreadPoolExecutor(2) as pool:
        joining = [pool.submit(WeightReceiver, route, index, CPU) for index in range(2)]
        link = open_route(route, manifest, CPU)
        receivers = [future.result() for future in joining]
        assert not list(shared_memory_folder().glob("quartet-*"))
        for sent, expected in [(1, 1), (2, 99), (3, 3)]:
            tensors = {name: tensor + 1 for name, tensor in tensors.items()}
            taking = [pool.submit(take, receiver, expected) for receiver in receivers]
            send([link], manifest, [tensors] * len(manifest.buckets), sent)
            for future in taking:
                if sent == expected:
                    torch.testing.assert_close(future.result(), tensors, atol=0, rtol=0)
                else:
                    assert isinstance(future.exception(), DamagedError)
