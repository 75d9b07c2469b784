"""Importing large libraries without the garbage collector's cost."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the garbage collector, which afterwards skips every object that exists by then.

    It would otherwise walk all of torch and transformers whenever a model's memory is freed.
    Use this only at the start of a process, before it holds anything that must be freed.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
