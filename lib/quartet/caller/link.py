"""The run's end of the link to the Python process that started it, if one did."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from quartet.caller.references import PREFIX
from quartet.client import pipe
from quartet.client.calls import Calls
from quartet.errors import InputError, QuartetError

_ENDED = "the Python process that started the run has ended"


@dataclass(frozen=True)
class Request:
    config: str | dict[str, Any]
    settings: Mapping[str, Any]
    _: KW_ONLY
    dry_run: bool
    accept_code_changes: bool
    digests: Mapping[str, Mapping[str, str]]  # of each callable's source, by its reference
    references: Sequence[str]  # of all callables and data sets
    has_callbacks: bool
    has_state: bool


class Caller:
    """Its calls name the methods of `server.Methods`."""

    current: ClassVar["Caller | None"] = None

    def __init__(self, connection: socket.socket) -> None:
        self._descriptors = socket.socket(fileno=socket.recv_fds(connection, 1, 1)[1][0])
        self._descriptors.set_inheritable(False)
        self.request: Request = pipe.receive(connection)
        self._calls = Calls(connection, _ENDED)
        self.stage, self.has_stopped_the_run = "", False

    def call(self, method: str, **arguments: object) -> Any:
        return self._calls.call(method, arguments).result()

    async def ask(self, method: str, **arguments: object) -> Any:
        return await asyncio.wrap_future(self._calls.call(method, arguments))

    def start_worker(self, descriptors: Sequence[int], references: Sequence[str]) -> None:
        try:
            socket.send_fds(self._descriptors, [b"\0"], descriptors)
        except ConnectionError:
            raise QuartetError(_ENDED) from None
        self._calls.call("start_worker", {"references": list(references)})


def caller_of(reference: str) -> Caller:
    """Returns the link to the process that holds the object."""
    if Caller.current is None or reference not in Caller.current.request.references:
        raise InputError(
            f"{reference.removeprefix(PREFIX)} is an object that was given to quartet.train; "
            "call that again, or name a file in its place"
        )
    return Caller.current
