"""Requests that are a spec followed by the chunks of a batch."""

from collections.abc import AsyncIterable
from typing import Protocol, TypeVar

from quartet.batch import Batch
from quartet.errors import InputError
from quartet.v1 import types_pb2

Spec = TypeVar("Spec", covariant=True)


class BatchRequest(Protocol[Spec]):
    @property
    def spec(self) -> Spec: ...
    @property
    def chunk(self) -> types_pb2.BatchChunk: ...


async def read_batch(requests: AsyncIterable[BatchRequest[Spec]]) -> tuple[Spec, Batch]:
    messages = [request async for request in requests]
    if not messages:
        raise InputError("the stream is empty")
    return messages[0].spec, Batch.from_chunks(message.chunk for message in messages[1:])
