"""The imports that the templates of all services with models share. None may start CUDA."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from importlib.util import find_spec

from quartet.gpus import driver_version
from quartet.kernels import use_only_installed_kernels
from quartet.warm.fit import NVML_CHECK

_MODULES = (
    "quartet.rpc.server",
    "quartet.models.device",
    "quartet.models.loading",
    "quartet.models.policy",
    # Whatever its family, a model needs most of what this one imports.
    "transformers.models.llama.modeling_llama",
)


@contextlib.contextmanager
def preloading() -> Iterator[None]:
    """Imports the shared modules, and wraps a service's own imports."""
    use_only_installed_kernels()
    # A library that asks torch whether there is a GPU would start CUDA, which no fork could use.
    given = os.environ.get(NVML_CHECK)
    os.environ[NVML_CHECK] = "1"
    try:
        for module in _MODULES:
            importlib.import_module(module)
        yield
    finally:
        del os.environ[NVML_CHECK]
        os.environ.update({} if given is None else {NVML_CHECK: given})


def has_gpu_driver() -> bool:
    """A child asks, so that no connection to the driver is left for the forks to share."""
    if not (pid := os.fork()):
        os._exit(bool(driver_version()))
    return bool(os.waitpid(pid, 0)[1])


def preload_lora() -> None:
    importlib.import_module("peft")
    # peft imports this for any adapter, which takes a second and on a GPU may start CUDA.
    if find_spec("bitsandbytes") and not has_gpu_driver():
        importlib.import_module("peft.tuners.lora.bnb")
