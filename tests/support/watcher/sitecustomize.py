"""On PYTHONPATH, this writes to $WATCHER_LOG whenever a process compiles or unpickles anything.

It also makes bitsandbytes believe that the CPU has AVX512-BF16, on which it wants a hub kernel.
"""

import ctypes
import os
import pickle
import runpy
import sys
from importlib.machinery import PathFinder
from pathlib import Path

COMPILERS = {"c++", "cc", "clang", "g++", "gcc", "ninja", "nvcc", "ptxas"}


def record(text):
    with Path(os.environ["WATCHER_LOG"]).open("a") as log:
        print(text, file=log)


def audit(event, arguments):
    if event == "subprocess.Popen" and Path(os.fsdecode(arguments[0])).name in COMPILERS:
        record(f"compiled: {arguments[1]}")
    # Only a CUDA build of torch has these, so its switch is all that can be seen without one.
    if (
        event == "import"
        and arguments[0] == "torch"
        and os.getenv("TORCH_DISABLE_NATIVE_JIT") != "1"
    ):
        record("compiled: torch's Triton operators")
    # Where there is no nvcc, DeepSpeed gives up on a build before it starts a process.
    if event == "exec" and "comm/custom_collective" in getattr(arguments[0], "co_filename", ""):
        record("compiled: DeepSpeed's all-reduce")


class Unpickler(pickle.Unpickler):
    """torch's collectives of objects use this class."""

    def load(self):
        record("unpickled")
        return super().load()


def has_avx512bf16_cpu(library):
    record("asked for AVX512-BF16")
    return True


sys.addaudithook(audit)
pickle.Unpickler = Unpickler
ctypes.CDLL.has_avx512bf16_cpu = has_avx512bf16_cpu

# This file hides any other of its name, such as the simulated device's.
others = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
if hidden := PathFinder.find_spec("sitecustomize", others):
    runpy.run_path(hidden.origin)
