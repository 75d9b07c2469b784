"""Keeping a process to the kernels that were installed with its libraries."""

import logging
import os
import sys


def use_only_installed_kernels() -> None:
    """Stops libraries from fetching or compiling kernels. Call it before torch is imported."""
    # transformers and bitsandbytes download code through this package and run it, and some of
    # their uses have no switch. With this entry, Python treats the package as not installed.
    sys.modules["kernels"] = None  # type: ignore[assignment]
    # bitsandbytes would advise installing it.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # This also reaches vLLM's workers, which are processes of their own.
    os.environ["USE_HUB_KERNELS"] = "NO"
    # On a GPU, torch would compile Triton versions of some operators, which needs a C compiler.
    os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"
