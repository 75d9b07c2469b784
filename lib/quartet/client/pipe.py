"""The messages between a user's process and the child process that holds its session.

They go over a socket pair that only those two processes have, and never over a network.
"""

import datetime
import inspect
import io
import os
import pickle
import struct
import sys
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
        if package in ("quartet", "numpy") or (is_named and package in sys.stdlib_module_names):
            return NotImplemented
        if is_named:
            raise InputError(
                f"a session cannot take code, such as {value.__name__}; name a reward function as "
                "FILE.py:NAME, give a tool as its JSON schema, and a loss as its `gradients`"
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
        raise InputError(f"a session cannot take a {type(value).__name__}; give lists and dicts")


def _same(value: object) -> object:
    return value


def encode(message: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(message)
    return HEADER.pack(buffer.tell()) + buffer.getvalue()


decode, read = pickle.loads, pickle.load
