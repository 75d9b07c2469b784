"""Calls to the process at the other end of a socket pair."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from pickle import UnpicklingError
from queue import SimpleQueue
from typing import Any

from quartet.client import pipe
from quartet.errors import QuartetError


class Channel:
    """Threads do all its reading and writing, so that Ctrl-C never cuts a message short."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(pipe.encode(message))

    def hang_up(self) -> None:
        self._outbox.put(b"")

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, b""):
                self._socket.sendall(message, socket.MSG_NOSIGNAL)
            self._socket.shutdown(socket.SHUT_WR)

    def messages(self) -> Iterator[Any]:
        """Yields what arrives until the other end closes, and then closes this one."""
        ending = contextlib.suppress(OSError, EOFError, UnpicklingError)
        with self._socket, self._socket.makefile("rb") as file, ending:
            while file.read(pipe.HEADER.size):
                yield pipe.read(file)
        self.hang_up()


class Calls(Channel):
    def __init__(
        self, connection: socket.socket, ended: str, at_end: Callable[[], object] = lambda: None
    ) -> None:
        """Once the other end has closed and `at_end` has returned, calls fail with `ended`."""
        super().__init__(connection)
        self._numbers, self._waiting = itertools.count(), dict[int, Future[Any]]()
        self._ending: Exception | None = None
        threading.Thread(target=self._read, args=(ended, at_end), daemon=True).start()

    def call(self, method: str, arguments: Mapping[str, object]) -> Future[Any]:
        """Cancelling the result asks the other end to cancel the call."""
        number, result = next(self._numbers), Future[Any]()

        def cancel(_: object) -> None:
            if result.cancelled():
                self.send((number, "cancel", {}))

        result.add_done_callback(cancel)
        self._waiting[number] = result
        self.send((number, method, arguments))
        if self._ending:
            self._settle(number, self._ending)
        return result

    def _settle(self, number: int, outcome: object) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):
            result = self._waiting.pop(number)
            if isinstance(outcome, Exception):
                result.set_exception(outcome)
            else:
                result.set_result(outcome)

    def _read(self, ended: str, at_end: Callable[[], object]) -> None:
        cause: Exception = QuartetError(ended)
        for number, outcome in self.messages():
            cause = outcome if number is None else cause
            self._settle(number, outcome)
        at_end()
        self._ending = cause
        for number in list(self._waiting):
            self._settle(number, cause)
