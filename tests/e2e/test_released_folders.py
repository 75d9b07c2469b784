"""What release 0.1.0 left on disk still opens. tests/released/make_folders.py made it."""

import json
import os
import shutil

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

from quartet.model_files import fingerprint
from tests.released.make_folders import run_release, unpack_release
from tests.released.relocation import PLACEHOLDER, PROJECT, relocate
from tests.support.models import TEMPLATE
from tests.support.runs import quartet, read_lines, write_lines
from tests.support.services import TOKEN


@pytest.fixture
def project(tmp_path):
    home = shutil.copytree(PROJECT, tmp_path / "project")
    relocate(home, PLACEHOLDER, str(home))
    return home


def command(project, *arguments, **options):
    environment = os.environ | {"QUARTET_TOKEN": TOKEN, "CUDA_VISIBLE_DEVICES": ""}
    return quartet(*arguments, cwd=project, env=environment, **options)


def test_its_run_exports_and_resumes(project, addresses):
    """Its template writes the date, which has long passed."""
    run = project / "runs/run"
    command(project, "export", "runs/run", "--out=exported")
    released = load_file(run / "model/model.safetensors")
    exported = load_file(project / "exported/model.safetensors")
    torch.testing.assert_close(exported, released, atol=0, rtol=0)

    journals = {path: path.read_bytes() for path in run.glob("*.jsonl")}
    services = [f"services.{role}={addresses[role]}" for role in ("trainer", "rollout")]
    shown = command(project, "train", "run.toml", "train.steps=4", *services)
    assert "resuming after step 2" in shown
    assert all(path.read_bytes().startswith(lines) for path, lines in journals.items())
    metrics = read_lines(run / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2, 3, 4]
    # A policy that had started afresh would equal its reference.
    assert metrics[0]["kl"] < 1e-9 < 1e-6 < metrics[2]["kl"]
    newest = run / "checkpoints/step-00000004"
    assert json.loads((newest / "trainer/index.json").read_text())["updates"] == 4
    models = json.loads((newest / "manifest.json").read_text())["models"]
    assert models == {str(project / "base"): fingerprint(project / "base")}


@pytest.mark.slow
def test_its_chat_runs_resume_though_their_tokens_are_now_marked_otherwise(tmp_path, project):
    """The release itself trains them here. It trained the line break after a stop token."""
    unpack_release(source := tmp_path / "source")
    (project / "lines.jinja").write_text(TEMPLATE.replace("<end>", "<end>{{ '\\n' }}"))
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]
    rows = {
        "sft": {"messages": turns},
        "dpo": {"prompt": "a", "chosen": "b", "rejected": "c"},
        "distill": {"messages": turns, "system": "It was not read."},
    }
    for name, row in rows.items():
        write_lines(project / f"{name}.jsonl", [row])
        model = {"name": "base"} | ({"teacher": "base"} if name == "distill" else {})
        data = {"train": f"{name}.jsonl", "chat_template": "lines.jinja"}
        settings = {"algorithm": name, "model": model, "data": data, "train": {"steps": 1}}
        (project / f"{name}.toml").write_text(tomli_w.dumps(settings))
        run_release(source, project, "train", f"{name}.toml")
        resume = ["train", f"{name}.toml", "train.steps=2"]
        if name == "distill":
            assert "read otherwise" in command(project, *resume, status=2)
            resume.append("--accept-code-changes")
        assert "resuming after step 1" in command(project, *resume)
        assert "already taken" in command(project, "train", f"{name}.toml", "train.steps=2")
        write_lines(project / f"{name}.jsonl", [row, row])
        assert "has changed" in command(project, *resume, status=2)


@pytest.mark.slow
def test_its_metrics_are_kept_when_they_are_all_that_is_left(project):
    run = project / "runs/run"
    for name in ("model", "checkpoints"):
        shutil.rmtree(run / name)
    metrics = (run / "metrics.jsonl").read_bytes()
    assert "no checkpoint to go on from" in command(project, "train", "run.toml", status=2)
    assert (run / "metrics.jsonl").read_bytes() == metrics


@pytest.mark.slow
def test_its_run_refuses_another_model(project):
    with (project / "base/model.safetensors").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")
    assert "base has changed" in command(project, "train", "run.toml", "train.steps=4", status=2)


@pytest.mark.slow
def test_its_job_goes_on(project):
    shown = command(project, "score", "reward.py:score", "prompts.jsonl", "--out=scored.jsonl")
    assert "going on after row 3" in shown
    assert [row["score"] for row in read_lines(project / "scored.jsonl")] == list(range(8))
