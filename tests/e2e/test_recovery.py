"""Losing services, and adding them. tests/chaos strikes at random; these take one case each."""

import asyncio
import json
import shutil
import signal
import subprocess
import time

import pytest

from tests.support.runs import (
    PROMPTS,
    REWARD_ARGUMENTS,
    Run,
    function,
    quartet,
    timeless,
    wait_until,
)

FOREVER = "train.steps=100000"


def finish(process, how=signal.SIGTERM):
    process.send_signal(how)
    return "".join(process.communicate(timeout=60))


def log_of(run):
    return (run.dir / "logs/coordinator.log").read_text()


def test_a_signal_saves_and_a_damaged_checkpoint_gives_way_to_the_one_before(
    tmp_path, tiny, addresses
):
    run = Run(tmp_path / "broken", tiny(), addresses)
    process = run.start(FOREVER, "train.checkpoint_minutes=0.001", "train.keep_checkpoints=3")
    run.wait_for_step(process, 8)
    assert f"Saved step {(finish(process, signal.SIGINT), run.step)[1]}." in log_of(run)
    oldest, middle, newest = sorted((run.dir / "checkpoints").iterdir())
    assert newest.name == f"step-{run.step:08}"

    manifest = newest / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"position": ', '"position": 1'))
    with next(middle.glob("trainer/*.safetensors")).open("r+b") as file:
        file.seek(-5, 2)
        file.write(b"\1\2")
    steps = f"train.steps={run.step + 1}"
    assert f"Going back to step {int(oldest.name[5:])}." in run.train(steps).stdout
    assert len(list(run.dir.glob("checkpoints/damaged-*"))) == 2
    whole = Run(tmp_path / "whole", tiny(), addresses).train(steps)
    assert (run.weights, timeless(run.metrics)) == (whole.weights, timeless(whole.metrics))


def test_the_folder_records_its_origins_and_refuses_another_model(tmp_path, tiny, addresses):
    model = shutil.copytree(tiny(), tmp_path / "model")
    run = Run(tmp_path, str(model), addresses).train("train.steps=1")
    (entry,) = json.loads((run.dir / "provenance.json").read_text())
    assert entry["models"].keys() == {str(model)}
    assert {"torch", "deepspeed", "transformers"} <= entry["versions"]["trainer"].keys()
    shutil.copy(f"{tiny(seed=1)}/model.safetensors", model)
    assert "has changed since" in run.train("train.steps=2", status=2).stderr


def test_a_crash_loop_stops_with_its_cause(tmp_path, tiny, addresses):
    (tmp_path / "fatal.py").write_text(
        "import os, sys\n\n"
        "def score(prompt, response, label):\n"
        "    print('error: the grader has no licence', file=sys.stderr)\n"
        "    os.killpg(0, 9)  # the whole service, and not only its worker\n"
    )
    run = Run(tmp_path, tiny(), {name: at for name, at in addresses.items() if name != "reward"})
    run.train(
        "rewards=[{function='fatal.py:score'}]", "train.kl_coef=0", "services.restarts=1", status=1
    )
    assert run.stdout.count("Starting it again") == 1
    assert "failed 2 times in a row" in run.stderr
    assert "the grader has no licence" in run.stderr


@pytest.mark.slow
async def test_replicas_join_drain_and_leave_a_live_run(tmp_path, tiny, addresses, services):
    second = await services.address("rollout", name="second")
    judge = await services.address("reward", *REWARD_ARGUMENTS, name="leaves")
    (tmp_path / "mood").write_text("0.2")
    run = Run(
        tmp_path, tiny(), addresses, [row | {"label": str(tmp_path / "mood")} for row in PROMPTS]
    )
    process = run.start(
        FOREVER,
        f"rewards=[{function('moody')}]",
        "rollout.max_staleness=1",
        "train.kl_coef=0",
        stdout=subprocess.DEVNULL,
    )
    try:
        run.wait_for_step(process, 1)
        (first,) = addresses["rollout"]
        assert "last rollout" in quartet("leave", run.dir, first, status=2)
        assert "is a reward service" in quartet("join", run.dir, "rollout", judge, status=2)
        assert "already has" in quartet("join", run.dir, "rollout", first, status=2)
        quartet("join", run.dir, "rollout", second)
        quartet("join", run.dir, "reward", judge)
        quartet("leave", run.dir, first)
        services.process(judge).terminate()
        wait_until(lambda: f"{judge} has left" in log_of(run))
        run.wait_for_step(process, run.step + 5)
        assert [entry["address"] for entry in run.services("rollout")] == [second]
        # The one that left is free.
        async with services.rollout() as rollout:
            await rollout.load(tiny())
    finally:
        process.terminate()
        process.communicate()
    assert "died" not in log_of(run)
    assert {row["dropped_episodes"] for row in run.metrics} == {0}


@pytest.mark.slow
def test_a_coordinator_takes_its_runs_services_from_a_frozen_one_which_then_stops(run):
    old = run.start(FOREVER, "services.silence=60")
    run.wait_for_step(old, 2)
    old.send_signal(signal.SIGSTOP)
    # As on a file system whose locks do not reach other hosts.
    secret = (run.dir / ".lock").read_text()
    (run.dir / ".lock").unlink()
    (run.dir / ".lock").write_text(secret)
    new = run.start(FOREVER)
    try:
        run.wait_for_step(new, run.step + 5)
        said = finish(old, signal.SIGCONT)
        assert "another coordinator of this run has taken" in said
        run.wait_for_step(new, run.step + 5)
        assert run.services("trainer")
    finally:
        old.kill()
        finish(new)
    assert [row["step"] for row in run.metrics] == list(range(1, run.step + 1))


@pytest.mark.slow
def test_runs_queue_for_a_trainer_by_priority(tmp_path, tiny, addresses):
    holder, low, high = runs = [Run(tmp_path / name, tiny(), addresses) for name in "abc"]
    processes = [holder.start(FOREVER, "rewards=[" + function("slow") + "]")]
    holder.wait_for_step(processes[0], 1)
    for run, priority in [(low, 1), (high, 50)]:
        processes.append(run.start("services.queue=true", f"run.priority={priority}"))
        log = run.dir / "logs/coordinator.log"
        wait_until(lambda: log.exists() and "waiting for the trainer" in log.read_text())  # noqa: B023
    finish(processes[0])
    assert [(process.communicate(), process.returncode)[1] for process in processes[1:]] == [0, 0]
    ends = [(run.dir / "model").stat().st_mtime for run in runs[1:]]
    assert ends[1] < ends[0]


async def test_a_run_waits_for_a_users_own_service_and_not_for_ever(
    tmp_path, tiny, addresses, services
):
    judge = await services.address("reward", REWARD_ARGUMENTS[0], name="own")
    rows = [row | {"label": 1} for row in PROMPTS]
    run = Run(tmp_path, tiny(), addresses, rows)
    reward = f"rewards=[{{address='{judge}', token_env='QUARTET_TOKEN'}}]"
    process = run.start(FOREVER, reward, "services.patience=1", "train.kl_coef=0")
    run.wait_for_step(process, 1)
    services.process(judge).kill()
    stdout, stderr = await asyncio.to_thread(process.communicate)
    assert "Waiting for its return" in stdout
    assert judge in stderr


@pytest.mark.slow
def test_an_interrupted_evaluation_is_made_on_resuming_and_a_failed_one_loses_no_step(
    tmp_path, tiny, addresses
):
    mood = tmp_path / "mood"
    rows = [row | {"label": str(mood)} for row in PROMPTS]
    settings = [
        f"eval.rewards=[{function('moody')}]",
        "data.held_out=1",
        "eval.every=2",
        "train.steps=1000",
    ]
    whole, broken = (Run(tmp_path / name, tiny(), addresses, rows) for name in ("whole", "broken"))
    mood.write_text("0")
    process = broken.start(*settings)
    broken.wait_for_step(process, 1)
    mood.write_text("20")
    wait_until(
        lambda: (
            log_of(broken).endswith("evaluating\n")
            and time.time() - (broken.dir / "metrics.jsonl").stat().st_mtime > 0.5
        )
    )
    assert f"Saved step {broken.step + 1}." in finish(process)
    mood.write_text("0")
    process = broken.start(*settings)
    broken.wait_for_step(process, broken.step + 2)
    mood.write_text("-1")
    stdout, stderr = process.communicate()
    assert f"Saved step {broken.step + 1}." in stdout
    assert "not now" in stderr
    mood.write_text("0")
    settings.append(f"train.steps={broken.step + 1}")
    assert timeless(broken.train(*settings).metrics) == timeless(whole.train(*settings).metrics)
