"""The records of a data set that was given to `quartet.train` as an object."""

import io
import itertools
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from quartet.caller.link import caller_of
from quartet.errors import InputError
from quartet_coordinator.data.columnar import columnar_rows
from quartet_coordinator.types import Numbered

_readers = itertools.count()


def _checked(record: Any, where: str) -> dict[str, Any]:
    if not (isinstance(record, dict) and all(isinstance(key, str) for key in record)):
        raise InputError(f"{where}: each row must be a dict with text as keys, not {record!r:.60}")
    try:
        json.dumps(record, ensure_ascii=False, default=lambda _: None).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: a string holds half of a surrogate pair") from None
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{where}: JSON cannot hold it ({error})") from None
    return record


def caller_rows(reference: str) -> Iterator[Numbered]:
    fetch = partial(caller_of(reference).call, "rows", reference=reference, reader=next(_readers))
    if (first := fetch()) is None:
        return
    pieces = itertools.chain([first], iter(fetch, None))
    if isinstance(first, bytes):
        from pyarrow.ipc import open_stream

        batches = (batch for piece in pieces for batch in open_stream(io.BytesIO(piece)))
        yield from columnar_rows(batches, reference)
        return
    for number, record in enumerate(itertools.chain.from_iterable(pieces), 1):
        yield number, "row", _checked(record, f"{reference}, row {number}")
