"""Each Dockerfile target's install step, in a new environment and from the build context alone."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import runs
from tests.support.services import REWARDS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]
PORTS = {role: runs.free_port() for role in ("rollout", "trainer", "reward", "reward-rules")}


def build(target, folder):
    context, environment = folder / "context", folder / target
    for name in re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        if not (context / name).exists():
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(
                ROOT / name, context / name
            )
    text = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    stage = re.search(rf" AS {target}\n(.*?)(\n\n|\Z)", text, re.S)[1]
    assert stage.strip().endswith("USER 1000")
    step = re.search(r"^RUN (?:--\S+ +)*(.*)", stage, re.M)[1].replace("/src", str(context))
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    variables = {
        "PATH": f"{environment}/bin:{os.environ['PATH']}",
        "STACK": "cpu",
        "PIP_NO_COMPILE": "0",
    }
    subprocess.run(["sh", "-c", step], env=os.environ | variables, check=True)
    return environment


def test_the_images_train_together_and_the_light_ones_have_no_torch(
    tmp_path, tiny, monkeypatch, request
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    images = {target: build(target, tmp_path) for target in ("coordinator", *PORTS)}
    with_torch = {name for name, image in images.items() if list(image.glob("lib/*/*/torch"))}
    assert with_torch == {"rollout", "trainer", "reward"}
    for package in ("plotly", "trustme", "tree_sitter", "tree_sitter_bash"):
        having = {name for name, image in images.items() if list(image.glob(f"lib/*/*/{package}"))}
        assert having == {"coordinator"}

    at = {name: f"127.0.0.1:{port}" for name, port in PORTS.items()}
    services = {
        "rollout": [at["rollout"]],
        "trainer": at["trainer"],
        "reward": [at["reward-rules"]],
    }
    run = runs.Run(tmp_path / "work", tiny(), services | {"wait": 300.0})
    for name, address in at.items():
        role = name.partition("-")[0]
        command = [images[name] / "bin/quartet", "serve", role, "--listen", address]
        command += [f"--function={REWARDS}:letters"] if role == "reward" else []
        request.addfinalizer(subprocess.Popen(command, env=run.environment, cwd=run.home).kill)
    monkeypatch.setattr(runs, "QUARTET", str(images["coordinator"] / "bin/quartet"))
    assert "install the `reward` extra" in run.train(status=2).stderr
    assert run.train(f"services.reference=['{at['reward']}']", "train.steps=30").gain > 0.15
