"""The records of a data set that was given to `quartet.train` as an object."""

import io
import itertools
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from quartet.caller.link import caller_of
from quartet.errors import InputError
from quartet_coordinator.data.columnar import columnar_rows
from quartet_coordinator.types import Numbered

_readers = itertools.count()


def with_lists(value: Any) -> Any:
    """Turns the arrays in a row into lists. pandas reads a Parquet file's lists as arrays."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    value = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
    if isinstance(value, dict):
        return {key: with_lists(part) for key, part in value.items()}
    return list(map(with_lists, value)) if isinstance(value, list | tuple) else value


def _checked(record: Any, where: str) -> dict[str, Any]:
    if not (isinstance(record, dict) and all(isinstance(key, str) for key in record)):
        raise InputError(f"{where}: each row must be a dict with text as keys, not {record!r:.60}")
    try:
        plain: dict[str, Any] = with_lists(record)
        json.dumps(plain, ensure_ascii=False, default=lambda _: None).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: a string holds half of a surrogate pair") from None
    except (RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{where}: JSON cannot hold it ({error})") from None
    return plain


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
