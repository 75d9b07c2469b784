"""The rows of Parquet and Arrow files, whose sizes are checked before they are unpacked."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from quartet.errors import InputError
from quartet_coordinator.types import Numbered

# A row of a columnar file may hold images, so it gets more room than one of text.
_MAX_ROW_BYTES = 64 << 20
# A dictionary can make each row as large as the largest, so only a few are decoded at once.
_BATCH_ROWS = 16
# A page or a batch is unpacked whole. No ordinary one is both this large and this well compressed.
_SUSPECT_BYTES, _SUSPECT_RATIO = 256 << 20, 200
# The first four bytes of a Zstandard frame and of an LZ4 frame.
_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)


def columnar_rows(batches: Iterable[Any], name: object) -> Iterator[Numbered]:
    """The rows of Arrow's batches or tables, each measured before it becomes Python objects."""
    number = 0
    for whole in batches:
        for start in range(0, len(whole), _BATCH_ROWS):
            batch = whole.slice(start, _BATCH_ROWS)
            for offset in range(len(batch)) if batch.nbytes > _MAX_ROW_BYTES else ():
                if batch.slice(offset, 1).nbytes > _MAX_ROW_BYTES:
                    raise InputError(
                        f"{name}, row {number + offset + 1}: a row must be under 64 MiB"
                    )
            for record in batch.to_pylist():
                yield (number := number + 1), "row", record


def _is_suspect(size: int, packed: int) -> bool:
    return size > max(_SUSPECT_BYTES, _SUSPECT_RATIO * packed)


def _check_row_groups(metadata: Any, path: Path) -> None:
    """Refuses by the sizes that the file states, before anything is unpacked."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = list(map(group.column, range(group.num_columns)))
        packed = sum(column.total_compressed_size for column in columns)
        # A run of equal values is stored as one, but each takes room once it is read.
        size = sum(max(own.total_uncompressed_size, 4 * own.num_values) for own in columns)
        is_suspect = _is_suspect(group.total_byte_size, packed)
        if is_suspect or size > _MAX_ROW_BYTES * max(1, group.num_rows):
            raise InputError(
                f"{path}, from row {first}: {group.num_rows} rows unpack to {size >> 20} MiB; "
                "a row must be under 64 MiB, and such repetitive data needs smaller row groups"
            )
        first += group.num_rows


def parquet_rows(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    _check_row_groups(parquet.metadata, path)
    return columnar_rows(parquet.iter_batches(_BATCH_ROWS, use_threads=False), path)


class _CheckedArrowFile:
    """pyarrow reads a batch in one call, and unpacks it without a way to ask for its size."""

    closed = False

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        # A compressed buffer is aligned to 8 bytes, and has its unpacked size before its frame.
        words = np.frombuffer(data, "<u8", len(data) // 8)
        sizes = words[:-1][np.isin(words[1:].astype("<u4"), _FRAME_MAGICS)]
        # A larger number is other data that happens to precede such bytes.
        if _is_suspect(unpacked := int(sizes[sizes < 1 << 40].sum()), len(data)):
            raise InputError(
                f"{self._path}: a batch unpacks to {unpacked >> 20} MiB; a row must be under "
                "64 MiB, and such repetitive data needs smaller batches"
            )
        return data


def arrow_rows(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    from pyarrow.ipc import open_stream

    return columnar_rows(open_stream(_CheckedArrowFile(file, path)), path)
