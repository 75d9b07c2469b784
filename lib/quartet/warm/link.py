"""A Unix socket between two processes of one user. Messages are JSON, after their length."""

import json
import os
import select
import socket
import struct
from collections.abc import Sequence
from typing import Any

_LENGTH, _CREDENTIALS = struct.Struct("!I"), struct.Struct("iII")
_MOST_DESCRIPTORS = 253  # Linux passes no more in one message.


class Link:
    def __init__(self, connected: socket.socket) -> None:
        """Raises PermissionError, before anything is sent or read, if the peer is another user."""
        self._socket = connected
        peer = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] != os.geteuid():
            connected.close()
            raise PermissionError("another user is at the other end of its socket")

    def send(self, descriptors: Sequence[int] = (), /, **message: object) -> None:
        data = json.dumps(message).encode()
        socket.send_fds(self._socket, [_LENGTH.pack(len(data))], descriptors)
        self._socket.sendall(data)

    def receive(self) -> dict[str, Any]:
        """Returns a message, with the `descriptors` that came with it."""
        header, descriptors, _, _ = socket.recv_fds(self._socket, _LENGTH.size, _MOST_DESCRIPTORS)
        size = _LENGTH.unpack(header)[0] if len(header) == _LENGTH.size else 0
        data = b""
        while len(data) < size and (part := self._socket.recv(size - len(data))):
            data += part
        if not size or len(data) < size:
            raise ConnectionError("its process has ended")
        return {**json.loads(data), "descriptors": descriptors}

    def is_readable(self, seconds: float | None = 0) -> bool:
        """Waits that long for a message, or for the other end to close."""
        (poll := select.poll()).register(self._socket, select.POLLIN)
        return bool(poll.poll(None if seconds is None else 1000 * seconds))

    def close(self) -> None:
        self._socket.close()
