"""Finding out why one of vLLM's processes failed.

They only log their exceptions, and the caller gets "see root cause above". So Quartet's plugin has
them also write each exception to a file, which the engine reads.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm.v1.engine.exceptions import EngineDeadError

from quartet.errors import LimitError, QuartetError, lacks_memory, summary
from quartet_rollout.vllm_plugin import FAILURES_VARIABLE

_MEMORY_ADVICE = (
    "vLLM's share of a GPU is rollout.gpu_memory_fraction, and its longest sequence follows from "
    "rollout.max_new_tokens; `quartet plan` shows what fits"
)


class Failures:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="quartet-vllm-")
        self._file = Path(self._folder.name, "failures")
        self._file.touch()

    def _causes(self) -> list[str]:
        return self._file.read_text(errors="replace").splitlines()

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps the start of vLLM's processes. A service starts one engine at a time."""
        os.environ[FAILURES_VARIABLE] = str(self._file)
        try:
            yield
        except Exception as error:
            # Later exceptions only report that another process has failed.
            cause, *_ = self._causes() or [summary(error)]
            if lacks_memory(RuntimeError(cause)):
                raise LimitError(f"vLLM did not start: {cause}\n{_MEMORY_ADVICE}") from error
            raise QuartetError(f"vLLM did not start: {cause}") from error
        finally:
            del os.environ[FAILURES_VARIABLE]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except EngineDeadError as error:
            # vLLM survived all but the last exception. The error keeps its type, which tells the
            # service that it has to exit.
            error.args = tuple(self._causes()[-1:]) or error.args
            raise

    def close(self) -> None:
        self._folder.cleanup()
