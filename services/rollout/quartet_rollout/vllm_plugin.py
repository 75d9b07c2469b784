"""Quartet's entry in `vllm.general_plugins`. Any vLLM process here loads it, so it does little."""

import logging
import os

BACKEND = "quartet"
# A replica sets this for vLLM's processes. It names a file that gets a line per exception.
FAILURES_VARIABLE = "QUARTET_VLLM_FAILURES"
_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


class _ExceptionLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        assert record.exc_info
        error = record.exc_info[1]
        return f"{type(error).__name__}: {' '.join(str(error).split())[:1500]}"


def register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(
        BACKEND, "quartet_rollout.vllm_engine.transfer", "RouteTransferEngine"
    )
    if path := os.environ.get(FAILURES_VARIABLE):
        handler = logging.FileHandler(path, encoding="utf-8")
        handler.addFilter(lambda record: bool(record.exc_info) and record.levelno >= logging.ERROR)
        handler.setFormatter(_ExceptionLine())
        for name in _LOGGERS:
            logging.getLogger(name).addHandler(handler)
