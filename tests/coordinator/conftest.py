import pytest

from quartet_coordinator.config.load import load_config

MINIMAL = """\
[model]
name = "org/model"
[data]
train = "prompts.jsonl"
[[rewards]]
model = "org/reward"
"""


@pytest.fixture(scope="session")
def configure(tmp_path_factory):
    """A minimal config with overrides."""
    path = tmp_path_factory.mktemp("config") / "run.toml"
    path.write_text(MINIMAL)
    return lambda *overrides: load_config(path, overrides)
