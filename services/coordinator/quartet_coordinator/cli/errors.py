"""Error reporting and quick imports, for the start of every command."""

import contextlib
import os
import sys
from collections.abc import Iterator

import typer

from quartet.errors import InputError, QuartetError
from quartet.remote_code import TORCH_VARIABLE
from quartet.start_up import importing_libraries
from quartet.url_secrets import hide_secrets
from quartet_coordinator.cli.streams import guard_standard_streams
from quartet_coordinator.console import say


@contextlib.contextmanager
def reporting(after_interruption: str = "") -> Iterator[None]:
    # gRPC would print each failed handshake, beside the error that explains it.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    guard_standard_streams()
    try:
        yield
    except QuartetError as error:
        say(hide_secrets(f"error: {error}"), sys.stderr)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        say(f"Interrupted. {after_interruption}".strip(), sys.stderr)
        raise typer.Exit(1) from None


def _keep_torch_out() -> None:
    """transformers imports torch if it can, which costs seconds and is of no use here."""
    import logging

    if hides := not os.environ.get(TORCH_VARIABLE):
        sys.modules["torch"] = None  # type: ignore[assignment]
    logging.disable(logging.WARNING)
    import transformers

    # transformers caches this answer, so the entry can go before SciPy trips over it.
    transformers.is_torch_available()
    if hides:
        del sys.modules["torch"]
    logging.disable(logging.NOTSET)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


@contextlib.contextmanager
def importing_without_torch() -> Iterator[None]:
    """Wraps the imports at the start of a command that needs transformers."""
    with importing_libraries():
        _keep_torch_out()
        yield
