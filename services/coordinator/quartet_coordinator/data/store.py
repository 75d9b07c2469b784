"""Rows on disk, so that only an index of them is in memory."""

import hashlib
import os
import pickle
import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np

from quartet.batch import Offsets
from quartet.client.types import Prompt
from quartet.errors import BadRow, InputError, TemplateError
from quartet_coordinator.data.readers import Reading
from quartet_coordinator.data.rows import Row, Skip
from quartet_coordinator.types import Example

T = TypeVar("T")

_ROWS_AT_ONCE = 64
_WINDOW_BYTES = 64 << 20
# Threads help because the tokenizer releases the GIL.
_THREADS = min(8, len(os.sched_getaffinity(0)))


def _hash(*parts: bytes) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for part in parts:
        digest.update(len(part).to_bytes(8) + part)
    return int.from_bytes(digest.digest(), signed=True)


def _images(item: object) -> list[bytes]:
    holder = item.sequences[0] if isinstance(item, Example) else item
    return list(filter(None, [getattr(holder, "images", None)]))


def prompt_of(item: object) -> Prompt | None:
    """Returns the prompt that scorers get for an item, if they get any."""
    prompt = item.prompt if isinstance(item, Example) else item
    return prompt if isinstance(prompt, Prompt) else None


def _hash_and_length(item: object) -> tuple[int, int]:
    """Returns a hash of all that is learned from the item, and its length in tokens."""
    if isinstance(item, Prompt):
        parts = item.token_ids.tobytes(), item.label_json.encode(), *_images(item)
        return _hash(*parts), len(item.token_ids)
    if isinstance(item, Example):
        arrays = [part.tobytes() for s in item.sequences for part in (s.ids, s.mask)]
        rest = repr((list(map(float, item.labels)), item.margin, item.head)).encode()
        return _hash(*arrays, rest, *_images(item)), max(len(s.ids) for s in item.sequences)
    return _hash(repr(item).encode()), 0


def fingerprint_of(items: Iterable[object]) -> str:
    """Returns a hash of all that is learned from the items, in their order."""
    return hashlib.sha256(array("q", (_hash_and_length(item)[0] for item in items))).hexdigest()


class Store(Generic[T]):
    """Keeps items by row index in an unnamed file, which only this process reads."""

    def __init__(self, *, drop_unshown: bool = False) -> None:
        """With `drop_unshown`, a row that a chat template cannot render is left out."""
        self._drop_unshown = drop_unshown
        self.unused: Counter[str] = Counter()  # for each field, the rows in which it went unread
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        self._columns = {name: array("q") for name in ("content", "prompt", "length", "row")}
        self.left_out: Counter[str] = Counter()
        self.first_left_out: dict[str, str] = {}
        self.cut = 0
        self.last_id = 0

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, row_index: int) -> T:
        start, end = self._ends[row_index : row_index + 2]
        item: T = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return item

    def column(self, name: str) -> Offsets:
        """Returns each row's `content` hash, `prompt` hash, `row` hash or `length`."""
        return np.frombuffer(self._columns[name], np.int64)

    def add(
        self,
        rows: Iterable[Row],
        read: Callable[[Row], Reading[T]],
        on_item: Callable[[T], None] = lambda _: None,
    ) -> Offsets:
        """Reads and stores the rows, and returns their items' row indices."""
        first = len(self)
        for row, reading in _in_threads(rows, read, drop_unshown=self._drop_unshown):
            self.last_id = row.id
            if isinstance(reading, Skip):
                self.left_out[str(reading)] += 1
                self.first_left_out.setdefault(str(reading), row.where)
                continue
            self.cut += reading.cut
            self.unused.update(row.unused)
            for item in reading.items:
                on_item(item)
                self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(item)))
                content, length = _hash_and_length(item)
                prompt = _hash(_normalized(reading.prompt).encode(), *_images(item))
                whole = _hash(getattr(prompt_of(item), "row_json", "").encode())
                for name, value in zip(
                    self._columns, (content, prompt, length, whole), strict=True
                ):
                    self._columns[name].append(value)
        self._file.flush()
        return np.arange(first, len(self))


def _normalized(prompt: Any) -> str:
    """Returns a prompt's words, so that roles, letter case and spacing do not matter."""
    text = prompt if isinstance(prompt, str) else " ".join(turn["content"] for turn in prompt)
    return " ".join(text.casefold().split())


def _in_threads(
    rows: Iterable[Row], read: Callable[[Row], Reading[T]], *, drop_unshown: bool
) -> Iterator[tuple[Row, Reading[T] | Skip]]:
    def one(row: Row) -> tuple[Row, Reading[T] | Skip]:
        try:
            return row, read(row)
        except Skip as skip:
            return row, skip
        except TemplateError as error:
            if drop_unshown:
                return row, Skip("something that the chat template cannot show")
            remedy = 'data.template_errors = "drop" leaves such rows out'
            raise InputError(f"{row.where}: {error} ({remedy})") from None
        except (BadRow, InputError) as error:
            raise InputError(f"{row.where}: {error}") from None
        except RecursionError:
            raise InputError(f"{row.where}: it is too deeply nested") from None

    with ThreadPoolExecutor(_THREADS) as threads:
        for window in _windows(rows):
            parts = (window[at : at + _ROWS_AT_ONCE] for at in range(0, len(window), _ROWS_AT_ONCE))
            for part in threads.map(lambda part: list(map(one, part)), parts):
                yield from part


def _windows(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Yields enough rows at a time to keep the threads busy, or fewer if they are large."""
    window, size = list[Row](), 0
    for row in rows:
        window.append(row)
        size += len(pickle.dumps(row.record))
        if len(window) == 2 * _THREADS * _ROWS_AT_ONCE or size >= _WINDOW_BYTES:
            yield window
            window, size = [], 0
    yield window


class View(Sequence[T]):
    """Presents some of a store's items, in any order and perhaps repeated."""

    def __init__(self, fetch: Callable[[int], T], row_indices: Offsets) -> None:
        self._fetch, self.row_indices = fetch, row_indices

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._fetch(int(row_index)) for row_index in self.row_indices[index]]
        return self._fetch(int(self.row_indices[index]))
