"""What a warm rollout service has already imported."""

from quartet.models.preload import preloading


def preload() -> None:
    with preloading():
        import peft  # noqa: F401

        import quartet_rollout.service  # noqa: F401
