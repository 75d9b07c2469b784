"""A batch as a stream of requests, the first of which also carries the call's spec."""

import math
from collections.abc import AsyncIterable, Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from quartet.batch import CHUNK_BYTES, Batch
from quartet.errors import InputError, LimitError
from quartet.telemetry.activity import activity
from quartet.telemetry.spans import note
from quartet.v1 import types_pb2

Spec = TypeVar("Spec", covariant=True)
Request = TypeVar("Request")


class BatchRequest(Protocol[Spec]):
    @property
    def spec(self) -> Spec: ...
    @property
    def chunks(self) -> Iterable[types_pb2.BatchChunk]: ...


def batch_requests(
    kind: Callable[..., Request], spec: object, pieces: Iterable[Batch]
) -> Iterator[Request]:
    """Yields the pieces as one batch, in few messages, since each message has a fixed cost."""
    chunks, size = [], 0
    for chunk in (chunk for piece in pieces for chunk in piece.chunks()):
        chunks.append(chunk)
        size += len(chunk.data)
        if size >= CHUNK_BYTES:
            yield kind(spec=spec, chunks=chunks)
            spec, chunks, size = None, [], 0
    if chunks:
        yield kind(spec=spec, chunks=chunks)


async def read_batch(
    requests: AsyncIterable[BatchRequest[Spec]], max_mib: int
) -> tuple[Spec, Batch]:
    messages, size = [], 0
    async for request in requests:
        # Even an empty piece takes memory.
        size += 64 + sum(64 + len(chunk.data) for chunk in request.chunks)
        if size > max_mib << 20:
            raise LimitError(f"the batch is over the service's --max-batch-mib of {max_mib}")
        messages.append(request)
    if not messages:
        raise InputError("the stream is empty")
    batch = Batch.from_chunks(chunk for message in messages for chunk in message.chunks)
    activity.count(tokens=len(batch.token_ids))
    note(sequences=len(batch.lengths), tokens=len(batch.token_ids))
    return messages[0].spec, batch


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise InputError("the temperature must be above 0")
