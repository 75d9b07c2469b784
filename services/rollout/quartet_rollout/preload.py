"""What a warm rollout service has already imported."""

from quartet.models.preload import preload_lora, preloading


def preload() -> None:
    with preloading():
        preload_lora()
        import quartet_rollout.service  # noqa: F401
