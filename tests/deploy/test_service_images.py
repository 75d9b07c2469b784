"""The services run without the packages that their images leave out."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.services import REWARDS, TOKEN

SCRIPT = (Path(__file__).parents[2] / "deploy/remove-cli-packages.sh").read_text()
MODULES = re.search(r"pip uninstall --yes (.*)", SCRIPT)[1].replace("-", "_").split()


@pytest.mark.parametrize(
    "role", ["reward", *(pytest.param(r, marks=pytest.mark.slow) for r in ("rollout", "trainer"))]
)
def test_serve_and_health_need_none_of_the_removed_packages(role, tmp_path):
    # Python treats a module whose entry is None as not installed.
    hiding = f"import sys; sys.modules.update(dict.fromkeys({MODULES}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "QUARTET_TOKEN": TOKEN}
    options = {"env": environment | {"CUDA_VISIBLE_DEVICES": ""}, "cwd": tmp_path}
    hidden = subprocess.run([sys.executable, "-c", "import plotly"], capture_output=True, **options)
    assert b"ModuleNotFoundError" in hidden.stderr

    address = f"127.0.0.1:{runs.free_port()}"
    command = [runs.QUARTET, "serve", role, "--listen", address]
    if role == "reward":
        command.append(f"--function={REWARDS}:letters")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as service:
        try:
            assert any("listening on" in line for line in service.stderr)
            health = [runs.QUARTET, "health", address]
            while (check := subprocess.run(health, capture_output=True, **options)).returncode:
                assert b"still starting" in check.stderr
        finally:
            service.kill()
