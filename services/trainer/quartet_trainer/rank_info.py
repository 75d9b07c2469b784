"""A process's position among the trainer's ranks. Nothing here needs torch."""

import os
from dataclasses import dataclass, replace
from typing import Self

from quartet.errors import InputError
from quartet.files import memory_file
from quartet.rpc.credentials import Credentials
from quartet.rpc.network import join_address, split_address


@dataclass(frozen=True)
class RankInfo:
    rank: int
    size: int
    local_rank: int
    # The ranks meet at rank 0's service or, if one command started them all, in a file.
    address: str = ""
    file: str = ""

    @classmethod
    def first(cls, ranks: int, listen: str) -> Self:
        """Returns the first of this command's `ranks`. RANK and WORLD_SIZE count the commands."""
        if ranks < 1:
            raise InputError("--ranks must be at least 1")
        commands = _number("WORLD_SIZE", 1)
        if commands <= 1:
            with memory_file() as file:
                # The duplicate stays open for the life of the process.
                return cls(0, ranks, 0, file=f"/dev/fd/{os.dup(file.fileno())}")
        command, host = _number("RANK", commands), os.environ.get("MASTER_ADDR")
        if command >= commands or not host:
            raise InputError(f"with WORLD_SIZE={commands}, set MASTER_ADDR, and RANK below that")
        _, port = split_address(listen)
        if command and not port:
            raise InputError("every rank needs the port that rank 0 listens on, in --listen")
        address = join_address(host, port)
        Credentials.from_environment().check_protects(address)
        local = _number("LOCAL_RANK", 0)
        return cls(command * ranks, commands * ranks, local * ranks, address)

    def following(self, offset: int) -> Self:
        return replace(self, rank=self.rank + offset, local_rank=self.local_rank + offset)

    def at_port_of(self, listening: str) -> Self:
        if not self.address:
            return self
        host, port = split_address(self.address)[0], split_address(listening)[1]
        return replace(self, address=join_address(host, port))


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise InputError(f"{variable} should be a whole number, not {text!r}")
    return int(text)
