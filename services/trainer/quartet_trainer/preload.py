"""What a warm trainer has already imported."""

from quartet.models.preload import has_gpu_driver, preload_lora, preloading


def preload() -> None:
    with preloading():
        preload_lora()
        # Importing DeepSpeed starts CUDA, so with a GPU each trainer imports it for itself.
        if not has_gpu_driver():
            import quartet_trainer.service  # noqa: F401
