"""The imports that the templates of all services with models share. None may start CUDA."""

import contextlib
import importlib
import os
from collections.abc import Iterator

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
