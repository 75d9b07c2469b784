import json
import shutil
import signal

import pytest

from tests.support.runs import PROMPTS, Run, timeless, write_lines


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("algorithm", [pytest.param("grpo", marks=pytest.mark.slow), "ppo"])
def test_an_interrupted_run_equals_an_uninterrupted_one(tmp_path, tiny, addresses, algorithm):
    settings = [f"algorithm={algorithm}", "train.steps=30", "train.checkpoint_every=4"]
    whole = Run(tmp_path / "whole", tiny(), addresses).train(*settings)
    broken = Run(tmp_path / "broken", tiny(), addresses)
    for step, how in [(2, signal.SIGKILL), (7, signal.SIGINT), (12, signal.SIGKILL)]:
        process = broken.start(*settings)
        broken.wait_for_step(process, step)
        process.send_signal(how)
        process.communicate()
    assert "resuming after step" in broken.train(*settings).stdout
    assert broken.weights == whole.weights
    assert timeless(broken.metrics) == timeless(whole.metrics)
    assert broken.samples == whole.samples


@pytest.mark.slow
def test_a_finished_run_can_be_made_longer_and_a_torn_checkpoint_is_passed_over(
    tmp_path, tiny, addresses
):
    whole = Run(tmp_path / "whole", tiny(), addresses).train("train.steps=6")
    parts = Run(tmp_path / "parts", tiny(), addresses).train("train.steps=3")
    torn = shutil.copytree(
        parts.dir / "checkpoints/step-00000003", parts.dir / "checkpoints/step-00000006"
    )
    (torn / "manifest.json").unlink()
    assert parts.train("train.steps=6").weights == whole.weights
    assert (
        Run(tmp_path / "other", tiny(), addresses).train("train.steps=6", "run.seed=1").weights
        != whole.weights
    )


def test_a_contradiction_is_refused_and_nothing_is_overwritten(run):
    run.train()
    before = snapshot(run.dir)
    assert (
        "train.learning_rate was 0.003, and is now 0.1"
        in run.train("train.learning_rate=0.1", status=2).stderr
    )
    assert "already at step 4" in run.train("train.steps=2", status=2).stderr
    write_lines(run.home / "other.jsonl", PROMPTS[::-1])
    assert "has changed" in run.train("train.steps=9", "data.train=other.jsonl", status=2).stderr
    assert snapshot(run.dir) == before

    manifest = run.dir / "checkpoints/step-00000004/manifest.json"
    manifest.write_text(json.dumps({"format_version": 99}))
    assert "newer Quartet" in run.train(status=2).stderr
    shutil.rmtree(run.dir / "checkpoints")
    assert "no checkpoint" in run.train(status=2).stderr
    assert run.weights == before[run.dir / "model/model.safetensors"]


def test_a_folder_has_one_coordinator(run):
    process = run.start("train.steps=100000")
    try:
        run.wait_for_step(process, 1)
        assert (
            "another quartet command is running" in run.train("train.steps=100000", status=1).stderr
        )
        assert (run.dir / "services.json").exists()
    finally:
        process.kill()
        process.communicate()
