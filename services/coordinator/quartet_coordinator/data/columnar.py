"""The rows of Parquet and Arrow files, whose sizes are checked before they are unpacked."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from quartet.errors import InputError
from quartet_coordinator.data.arrow_values import record_converter
from quartet_coordinator.types import Numbered

# A row of a columnar file may hold images, so it gets more room than one of text.
_MAX_ROW_BYTES = 64 << 20
# A dictionary can make each row as large as the largest, so only a few are decoded at once.
_BATCH_ROWS = 16
# A page or a batch is unpacked whole. No ordinary one is both this large and this well compressed.
_SUSPECT_BYTES, _SUSPECT_RATIO = 256 << 20, 200
# The first four bytes of a Zstandard frame and of an LZ4 frame.
_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)
# Arrow's file format starts with this, and its stream format does not.
_ARROW_FILE_MAGIC = b"ARROW1"


def _size(array: Any) -> int:
    """Returns the array's bytes. `nbytes` would also count other rows that share its buffers."""
    import pyarrow as pa

    if isinstance(array, pa.ChunkedArray):
        return sum(map(_size, array.chunks))
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray) and len(array):
        # Each view is four 32-bit words, and the first is its length.
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * len(array), 16 * array.offset)
        return int(views[::4].sum(dtype=np.int64)) + views.nbytes
    if isinstance(array, pa.DictionaryArray):
        used = array.indices.drop_null().unique().to_pylist()
        return _size(array.indices) + sum(_size(array.dictionary.slice(at, 1)) for at in used)
    if isinstance(array, pa.StructArray):
        return sum(map(_size, array.flatten()))
    if type(array) in (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray):
        return 4 * len(array) + _size(array.flatten())
    return int(array.nbytes)


def _is_too_large(batch: Any) -> bool:
    return bool(batch.nbytes > _MAX_ROW_BYTES) and sum(map(_size, batch.columns)) > _MAX_ROW_BYTES


def columnar_rows(batches: Iterable[Any], name: object) -> Iterator[Numbered]:
    """Yields the rows of Arrow batches, checking their sizes before they become Python objects."""
    number, convert = 0, None
    for whole in batches:
        convert = convert or record_converter(whole.schema)
        for start in range(0, len(whole), _BATCH_ROWS):
            batch = whole.slice(start, _BATCH_ROWS)
            if _is_too_large(batch):
                for offset in range(len(batch)):
                    if _is_too_large(batch.slice(offset, 1)):
                        row = number + 1 + offset
                        raise InputError(f"{name}, row {row}: a row must be under 64 MiB")
            for record in batch.to_pylist():
                number += 1
                try:
                    converted = convert(record)
                except ValueError as error:
                    raise InputError(f"{name}, row {number}: {error}") from None
                yield number, "row", converted


def _is_suspect(size: int, packed: int) -> bool:
    return size > max(_SUSPECT_BYTES, _SUSPECT_RATIO * packed)


def _check_row_groups(metadata: Any, path: Path) -> None:
    """Refuses oversized row groups by the file's metadata, before anything is unpacked."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = list(map(group.column, range(group.num_columns)))
        packed = sum(column.total_compressed_size for column in columns)
        # A run of equal values is stored as one, but each takes room once it is read.
        size = sum(max(column.total_uncompressed_size, 4 * column.num_values) for column in columns)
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
    """Checks each read, since pyarrow unpacks a batch without a way to ask for its size first."""

    closed = False

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self.seek, self.tell = file.seek, file.tell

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
    """Reads the stream format, which `datasets` writes, or the file format, also called Feather."""
    from pyarrow.ipc import open_file, open_stream

    is_file_format = file.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    file.seek(0)
    if not is_file_format:
        return columnar_rows(open_stream(_CheckedArrowFile(file, path)), path)
    reader = open_file(_CheckedArrowFile(file, path))
    return columnar_rows(map(reader.get_batch, range(reader.num_record_batches)), path)
