"""Reading the rows of a `.json` file one at a time, with a bound on each one's size."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

_CHUNK_CHARACTERS = 1 << 16
_SPACE = re.compile(r"[ \t\r\n]*")
# The decoder reports a token that was cut short at its start, and the longest is a surrogate pair.
_LONGEST_TOKEN = len(r"\ud83d\ude42")


class ValueTooLong(Exception):
    pass


def parse_json(text: str) -> Any:
    """Raises JSONDecodeError, or for JSON that cannot be used a ValueError that says why."""
    try:
        value = json.loads(text)
        if "\\ud" in text.lower():
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError:
        raise
    except UnicodeEncodeError:
        raise ValueError("a string holds half of a surrogate pair") from None
    except (RecursionError, ValueError):
        raise ValueError("too deeply nested, or a number with too many digits") from None
    return value


class _Scanner:
    def __init__(self, text: IO[str], limit: int) -> None:
        self._text, self._limit = text, limit
        self._buffer, self._position = "", 0
        self._decode = json.JSONDecoder().raw_decode

    def _read_more(self) -> bool:
        """Doubles the text that waits to be decoded. Returns False at the end of the file."""
        waiting = self._buffer[self._position :]
        if len(waiting) >= self._limit:
            raise ValueTooLong
        size = min(max(_CHUNK_CHARACTERS, len(waiting)), self._limit - len(waiting))
        more = self._text.read(size)
        self._buffer, self._position = waiting + more, 0
        return bool(more)

    def peek(self) -> str:
        """Returns the next character after any white space, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._position = space.end() if space else self._position
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._position += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._position = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                near_the_end = error.pos >= len(self._buffer) - _LONGEST_TOKEN
                is_cut = near_the_end or error.msg.startswith("Unterminated string")
                if not (is_cut and self._read_more()):
                    raise
            else:
                return value


def json_values(text: IO[str], limit: int) -> Iterator[Any]:
    """Yields the text's top-level values or, for a top-level list, its items.

    Raises JSONDecodeError, or ValueTooLong for a value of over `limit` characters.
    """
    scanner = _Scanner(text, limit)
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.value()
        elif not scanner.take("]"):
            yield scanner.value()
            while scanner.take(","):
                yield scanner.value()
            if not scanner.take("]"):
                raise json.JSONDecodeError("Expecting ',' or ']'", "", 0)
