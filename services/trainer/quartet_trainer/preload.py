"""What a warm trainer has already imported."""

import os

from quartet.gpus import driver_version
from quartet.models.preload import preloading


def _has_gpu_driver() -> bool:
    """A child asks, so that no connection to the driver is left for the forks to share."""
    if not (pid := os.fork()):
        os._exit(bool(driver_version()))
    return bool(os.waitpid(pid, 0)[1])


def preload() -> None:
    with preloading():
        import peft  # noqa: F401

        # Importing DeepSpeed starts CUDA, so with a GPU each trainer imports it for itself.
        if not _has_gpu_driver():
            import quartet_trainer.service  # noqa: F401
