"""Installed as a user would install it, Quartet trains outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import runs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_trains(tmp_path, tiny, monkeypatch, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "--quiet"]
    location = f"git+file://localhost{ROOT}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        location = next(tmp_path.glob("*.whl")).as_uri()
    constraints = ["--constraint", ROOT / "constraints/cpu.txt", "--no-compile"]
    subprocess.run([*pip, "install", *constraints, f"quartet-rlhf[all] @ {location}"], check=True)

    monkeypatch.setattr(runs, "QUARTET", os.fspath(tmp_path / "env/bin/quartet"))
    assert runs.Run(tmp_path / "work", tiny()).train("train.steps=30").gain > 0.15
