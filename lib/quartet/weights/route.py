"""The sender and receivers of a route: versioned, verified updates over any transport."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quartet.errors import DamagedError, InputError, QuartetError, summary
from quartet.rpc.rendezvous import RANKS_TABLE, Rendezvous
from quartet.v1.types_pb2 import TRANSPORT_COLLECTIVE, TRANSPORT_SHARED, TRANSPORT_STREAM, Route
from quartet.weights import collective, shared, stream
from quartet.weights.link import Link
from quartet.weights.manifest import REFUSED, Entry, Manifest, seal, verify
from quartet.weights.rendezvous_store import connect_peers, route_credentials

BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 256 << 20}


def check_route(route: Route, index: int = 0) -> None:
    streams = route.transport == TRANSPORT_STREAM and route.sender_rank == 0
    direct = route.transport in (TRANSPORT_COLLECTIVE, TRANSPORT_SHARED)
    if not (streams or direct) or index >= route.receivers:
        raise InputError("a route needs a transport, and an index for each receiver")
    if route.id == RANKS_TABLE:
        raise InputError(f"a route cannot be named {RANKS_TABLE}")
    route_credentials(route)


class WeightSender:
    def __init__(
        self, route: Route, manifest: Manifest, device: torch.device, server: Rendezvous | None
    ) -> None:
        """`server` is the rendezvous service of this process, if it is rank 0."""
        self._link: Link
        with connect_peers(route, 0) as rendezvous:
            self._rendezvous, capacity = rendezvous, max(manifest.sizes)
            rendezvous.store.set("manifest", manifest.model_dump_json())
            if route.transport == TRANSPORT_STREAM:
                assert server is not None
                self._link = stream.Sender(rendezvous, server, route, capacity)
            elif route.transport == TRANSPORT_SHARED:
                self._link = shared.Sender(rendezvous, route.receivers, capacity, device)
            else:
                self._link = collective.Sender(rendezvous, 0, route.receivers + 1, capacity, device)
        self.buckets = self._link.buckets

    def close(self) -> None:
        self._rendezvous.close()
        self._link.close()


@torch.no_grad()
def send(
    links: Sequence[WeightSender],
    manifest: Manifest,
    gathered: Iterable[Mapping[str, Tensor]],
    version: int,
) -> None:
    """Sends one version over every link. `gathered` gives each bucket's tensors in turn.

    `gathered` is exhausted even with no links or a broken one, since other ranks take part in it.
    """
    slots, remaining = [link.buckets(manifest.sizes) for link in links], iter(gathered)
    try:
        for position, (*buckets, tensors) in enumerate(zip(*slots, remaining, strict=True)):
            for bucket in buckets:
                for entry in manifest.buckets[position]:
                    entry.in_bucket(bucket).copy_(entry.in_tensor(tensors[entry.name]))
                seal(bucket, version, position)
    except (QuartetError, OSError, RuntimeError) as error:
        for link in links:
            link.close()
        for _ in remaining:
            pass
        raise DamagedError(f"a route for weights has broken: {summary(error)}") from error


class WeightReceiver:
    def __init__(self, route: Route, index: int, device: torch.device) -> None:
        self._link: Link
        with connect_peers(route, index + 1) as rendezvous:
            self._rendezvous = rendezvous
            self.manifest = Manifest.model_validate_json(rendezvous.get("manifest"))
            capacity = max(self.manifest.sizes)
            if route.transport == TRANSPORT_STREAM:
                self._link = stream.Receiver(route, capacity)
            elif route.transport == TRANSPORT_SHARED:
                self._link = shared.Receiver(rendezvous, capacity, device)
            else:
                rank, size = index + 1, route.receivers + 1
                self._link = collective.Receiver(rendezvous, rank, size, capacity, device)

    def _verified(self, version: int) -> Iterator[list[tuple[Entry, Tensor]]]:
        buckets = self._link.buckets(self.manifest.sizes)
        try:
            for position, bucket in enumerate(buckets):
                verify(bucket, version, position)
                entries = self.manifest.buckets[position]
                yield [(entry, entry.in_bucket(bucket)) for entry in entries]
        except DamagedError:
            raise
        except (QuartetError, OSError, RuntimeError) as error:
            raise DamagedError(f"{REFUSED}: their route has broken: {summary(error)}") from error
        finally:
            # A refused update is still received to its end, so that the peers stay in step.
            for _ in buckets:
                pass

    @torch.no_grad()
    def receive_into(self, weights: Mapping[str, Tensor], version: int) -> None:
        for pieces in self._verified(version):
            for entry, piece in pieces:
                entry.in_tensor(weights[entry.name]).copy_(piece)

    def receive(self, version: int) -> Iterator[dict[str, Tensor]]:
        """Yields whole tensors, a few at a time. They are valid until the next are asked for."""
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
        self._rendezvous.close()
        self._link.close()
