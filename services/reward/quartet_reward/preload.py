"""What a warm reward service has already imported. Users' files are imported by each run."""

from quartet.models.preload import preloading


def preload() -> None:
    with preloading():
        import quartet_reward.classifier
        import quartet_reward.reference
        import quartet_reward.service  # noqa: F401
