import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.hosts import Network

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def tool():
    def find(name):
        return shutil.which(name) or pytest.skip(f"needs {name}")

    return find


@pytest.fixture(scope="session")
def node_example(tmp_path_factory, tool):
    """A copy of the Node.js reward service, with its packages."""
    folder = tmp_path_factory.mktemp("node") / "app"
    shutil.copytree(ROOT / "examples/reward_services/node", folder)
    subprocess.run(
        [tool("npm"), "install", "--omit=dev", "--no-audit", "--silent"], cwd=folder, check=True
    )
    return folder


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as made:
        yield made
