"""A data set of the caller's in pieces, which the run asks for one at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

_ROWS = 256
# Rows may hold images, and are plain Python objects here.
_PLAIN_ROWS = 64


def _arrow_bytes(table: Any) -> bytes:
    import pyarrow as pa

    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def pieces(data: Iterable[Any]) -> Iterator[bytes | list[Any]]:
    """Yields Arrow streams for a `datasets.Dataset`, and otherwise lists of rows."""
    layout: Any = getattr(data, "format", None)
    # A transform runs only as rows are read.
    if isinstance(layout, dict) and layout["type"] != "custom":
        yield from map(_arrow_bytes, data.with_format("arrow").iter(_ROWS))  # type: ignore[attr-defined]
        return
    rows = iter(data)
    while piece := list(itertools.islice(rows, _PLAIN_ROWS)):
        yield piece
