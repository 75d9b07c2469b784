"""The messages between a user's process and the child process that holds its session or run.

They go over a socket pair that only those two processes have, and never over a network.
"""

import datetime
import inspect
import io
import os
import pickle
import socket
import struct
import sys
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from quartet.errors import InputError

HEADER = struct.Struct("<Q")  # the size of the message that follows


class _Pickler(pickle.Pickler):
    """It turns tensors, data sets and the like into plain values, which the child can read."""

    def reducer_override(self, value: Any) -> Any:
        is_named = isinstance(value, type) or inspect.isroutine(value)
        package = ((value if is_named else type(value)).__module__ or "").partition(".")[0]
        if isinstance(value, np.generic):
            return _same, (value.item(),)
        is_ours = package in ("quartet", "quartet_coordinator", "numpy")
        if is_ours or (is_named and package in sys.stdlib_module_names):
            return NotImplemented
        if is_named:
            raise InputError(
                f"code, such as {value.__name__}, cannot go here; give a tool as its JSON schema, "
                "and in a session a reward function as FILE.py:NAME and a loss as its `gradients`"
            )
        if isinstance(value, str | os.PathLike):
            return str, (str.__str__(os.fspath(value)),)
        if isinstance(value, datetime.date) or type(value).__name__ == "dtype":
            return str, (str(value).removeprefix("torch."),)
        if package == "PIL":
            value.save(png := io.BytesIO(), "PNG", compress_level=1)
            return bytes, (png.getvalue(),)
        if isinstance(value, Mapping):
            return dict, (list(value.items()),)
        if hasattr(value, "tolist"):
            return _same, (value.tolist(),)
        # A data frame would give its columns' names, and not its rows.
        if isinstance(value, Iterable) and not hasattr(value, "columns"):
            return list, (tuple(value),)
        if package in sys.stdlib_module_names:
            return NotImplemented
        raise InputError(f"a {type(value).__name__} cannot go here; give lists and dicts")


def child_environment() -> dict[str, str]:
    """Leaves out the cache folder that torch sets on import, since any user could write there."""
    torchs = ("TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), "torchinductor_"))  # noqa: PTH118
    return {k: v for k, v in os.environ.items() if not (k == torchs[0] and v.startswith(torchs[1]))}


def _same(value: object) -> object:
    return value


def encode(message: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    return HEADER.pack(buffer.tell()) + buffer.getvalue()


def receive(connection: socket.socket) -> Any:
    """Waits for one message, and reads nothing beyond it."""
    (size,) = HEADER.unpack(connection.recv(HEADER.size, socket.MSG_WAITALL))
    return decode(connection.recv(size, socket.MSG_WAITALL))


decode, read = pickle.loads, pickle.load
