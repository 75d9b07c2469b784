"""What a warm coordinator has already imported."""

import importlib

from quartet_coordinator.cli.errors import importing_without_torch

_COMMANDS = ("app", "chat", "evaluate", "export", "for_python", "generate", "score", "train")
# Every run needs these, which the libraries import only on first use.
_LAZY = ("numpy.ma", "numpy.random", "transformers.models.auto.modeling_auto")


def preload() -> None:
    with importing_without_torch():
        for command in _COMMANDS:
            importlib.import_module(f"quartet_coordinator.cli.{command}")
        for module in _LAZY:
            importlib.import_module(module)
