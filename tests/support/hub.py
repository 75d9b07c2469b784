"""A Hugging Face cache with several commits of one model, for use offline."""

import json
import shutil

MODEL_ID = "org/tiny"
FIRST, SECOND = "1" * 40, "2" * 40


def publish(cache, commit, model, **generation):
    """Adds the model's folder as a commit, and moves `main` to it."""
    repository = cache / "models--org--tiny"
    snapshot = shutil.copytree(model, repository / "snapshots" / commit)
    settings = snapshot / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | generation))
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs/main").write_text(commit)
    return snapshot
