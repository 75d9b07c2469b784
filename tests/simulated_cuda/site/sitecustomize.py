"""Python runs this at start-up. It installs the simulation in the libraries that get imported.

A process that never imports torch, such as the coordinator, stays without it.
"""

import importlib
import importlib.abc
import importlib.util
import sys


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls `install()` of another module as soon as a library has been imported."""

    def __init__(self, library, installer):
        self._library, self._installer = library, installer
        self._searching = False

    def find_spec(self, name, path, target=None):
        if name != self._library or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                importlib.import_module(self._installer).install()

            spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path[:0] = [
    AfterImport("torch", "simulated_cuda.installation"),
    AfterImport("pynvml", "simulated_cuda.nvml"),
]
