"""The two ends of a route: versioned, verified updates over any transport."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quartet.errors import InputError
from quartet.rpc.settings import loopback_host
from quartet.v1 import types_pb2
from quartet.weights import collective, shared
from quartet.weights.link import Link
from quartet.weights.manifest import Entry, Manifest, seal, verify
from quartet.weights.meeting import meet

_TRANSPORTS = {types_pb2.TRANSPORT_COLLECTIVE: collective, types_pb2.TRANSPORT_SHARED: shared}

BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}


def check_route(route: types_pb2.Route, index: int = 0) -> None:
    if route.transport not in _TRANSPORTS or index >= route.receivers:
        raise InputError("a route needs a transport, and a place for each receiver")
    loopback_host(route.rendezvous)


def open_route(route: types_pb2.Route, manifest: Manifest, device: torch.device) -> Link:
    sender = _TRANSPORTS[route.transport].Sender
    with meet(route) as store:
        store.set("manifest", manifest.model_dump_json())
        link: Link = sender(store, route.receivers, max(manifest.sizes), device)
    return link


@torch.no_grad()
def send(
    links: Sequence[Link],
    manifest: Manifest,
    gathered: Iterable[Mapping[str, Tensor]],
    version: int,
) -> None:
    """`gathered` gives each bucket's tensors in turn, and is run through even with no links."""
    slots = [link.buckets(manifest.sizes) for link in links]
    for position, (*buckets, tensors) in enumerate(zip(*slots, gathered, strict=True)):
        for bucket in buckets:
            for entry in manifest.buckets[position]:
                entry.in_bucket(bucket).copy_(entry.in_tensor(tensors[entry.name]))
            seal(bucket, version, position)


class WeightReceiver:
    def __init__(self, route: types_pb2.Route, index: int, device: torch.device) -> None:
        receiver = _TRANSPORTS[route.transport].Receiver
        with meet(route) as store:
            self.manifest = Manifest.model_validate_json(store.get("manifest"))
            self._link: Link = receiver(
                store, index, route.receivers, max(self.manifest.sizes), device
            )

    def _verified(self, version: int) -> Iterator[list[tuple[Entry, Tensor]]]:
        buckets = self._link.buckets(self.manifest.sizes)
        try:
            for position, bucket in enumerate(buckets):
                verify(bucket, version, position)
                yield [
                    (entry, entry.in_bucket(bucket)) for entry in self.manifest.buckets[position]
                ]
        finally:
            # A refused update is still taken to its end, so that both ends stay in step.
            for _ in buckets:
                pass

    @torch.no_grad()
    def receive_into(self, weights: Mapping[str, Tensor], version: int) -> None:
        for pieces in self._verified(version):
            for entry, piece in pieces:
                entry.in_tensor(weights[entry.name]).copy_(piece)

    def receive(self, version: int) -> Iterator[dict[str, Tensor]]:
        """Whole tensors, a few at a time. They last until the next are asked for."""
        for pieces in self._verified(version):
            entry, piece = pieces[0]
            if len(piece) == math.prod(entry.shape):
                yield {entry.name: piece.view(entry.shape) for entry, piece in pieces}
                continue
            if entry.start == 0:
                whole = piece.new_empty(entry.shape)
            entry.in_tensor(whole).copy_(piece)
            if entry.stop == whole.numel():
                yield {entry.name: whole}

    def close(self) -> None:
        self._link.close()
