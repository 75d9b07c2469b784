"""A run or a job neither mixes two versions of its inputs, nor loses what it has done."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess

import pytest

from tests.support.hub import FIRST, MODEL_ID, SECOND, publish
from tests.support.models import TEMPLATE
from tests.support.runs import Run, free_port, quartet, read_lines, write_lines

# At any moment these two time zones have different dates.
YESTERDAY, TODAY = "AAA+12", "BBB-14"
OWN_REWARD = ["rewards=[{function='reward.py:score'}]", "train.kl_coef=0"]


def write_reward(home, value):
    (home / "reward.py").write_text(
        "from helper import VALUE\n\ndef score(prompt, response, label):\n    return VALUE\n"
    )
    (home / "helper.py").write_text(f"VALUE = {value}\n")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def own_reward(tmp_path, tiny, addresses):
    """A run that starts its own reward service, which can then load the test's function."""
    write_reward(tmp_path, 0.8)
    return Run(tmp_path, tiny(), {name: at for name, at in addresses.items() if name != "reward"})


def test_a_hangup_saves_privately_and_emptied_checkpoints_are_refused(run):
    (run.home / "prompts.jsonl").chmod(0o600)
    controller, terminal = pty.openpty()
    # The tests themselves may run under nohup, which a child inherits.
    run.prefix = ["env", "--default-signal=HUP"]
    process = run.start("train.steps=100000", stdout=terminal, stderr=terminal, umask=0o022)
    try:
        os.close(terminal)
        run.wait_for_step(process, 2)
        os.close(controller)
        # The kernel and the shell each send one.
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 1
    finally:
        process.kill()
    assert (run.dir / f"checkpoints/step-{run.step:08}/manifest.json").exists()
    modes = [mode(run.dir / name) for name in ("samples.jsonl", "report.html", "logs")]
    assert modes == [0o600, 0o600, 0o700]

    metrics = run.metrics
    for checkpoint in (run.dir / "checkpoints").iterdir():
        shutil.rmtree(checkpoint)
    assert "no checkpoint to go on from" in run.train("train.steps=100000", status=2).stderr
    assert run.metrics == metrics


async def test_weights_are_as_readable_as_the_files_beside_them(services, tiny, tmp_path):
    async with services.trainer() as trainer:
        await trainer.load(tiny())
        await trainer.export(tmp_path / "model")
    assert len({mode(path) for path in (tmp_path / "model").iterdir()}) == 1


@pytest.mark.slow
def test_a_finished_run_keeps_its_model_when_its_checkpoints_are_emptied(run):
    weights = run.train().weights
    shutil.rmtree(run.dir / "checkpoints/step-00000004")
    (run.dir / ".checkpointed").unlink()
    assert "no checkpoint to go on from" in run.train("train.steps=6", status=2).stderr
    assert (run.weights, run.step) == (weights, 4)


@pytest.mark.slow
def test_a_run_under_nohup_goes_on(run):
    run.prefix = ["nohup"]
    process = run.start("train.steps=100000", stdin=subprocess.DEVNULL)
    try:
        run.wait_for_step(process, 1)
        process.send_signal(signal.SIGHUP)
        run.wait_for_step(process, run.step + 5)
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_a_closed_pipe_saves_the_run_and_ends_other_commands_quietly(run):
    with run.start("train.steps=100000") as process:
        run.wait_for_step(process, 2)
        process.stdout.close()
        assert process.stderr.read().startswith("Interrupted. The same command resumes")
    assert (run.dir / f"checkpoints/step-{run.step:08}/manifest.json").exists()

    reader, writer = os.pipe()
    os.close(reader)
    with run.start("train.steps=100000", "--dry-run", stdout=writer) as process:
        os.close(writer)
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)


@pytest.mark.slow
def test_edited_code_is_refused_until_it_is_accepted_and_the_record_shows_it(own_reward):
    run, helper = own_reward, str(own_reward.home / "helper.py")
    run.train(*OWN_REWARD, "train.steps=1")
    write_reward(run.home, -681)
    assert f"{helper} has changed" in run.train(*OWN_REWARD, "train.steps=2", status=2).stderr
    run.train(*OWN_REWARD, "train.steps=2", "--accept-code-changes")
    run.train(*OWN_REWARD, "train.steps=3")
    assert [row["reward/mean"] for row in run.metrics] == pytest.approx([0.8, -681, -681])
    entries = json.loads((run.dir / "provenance.json").read_text())
    assert [(e["after_step"], e["changed_code"]) for e in entries] == [
        (0, []),
        (1, [helper]),
        (2, []),
    ]


@pytest.mark.slow
def test_a_service_that_restarts_does_not_pick_up_an_edit(own_reward):
    run = own_reward
    process = run.start(*OWN_REWARD, "train.steps=100000")
    try:
        run.wait_for_step(process, 2)
        write_reward(run.home, -681)
        os.kill(run.services("reward")[0]["pid"], signal.SIGKILL)
        _, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert "helper.py has changed while the command was running" in errors
    assert [row["reward/mean"] for row in run.metrics] == pytest.approx([0.8] * run.step)
    assert (run.dir / f"checkpoints/step-{run.step:08}/manifest.json").exists()


@pytest.mark.slow
def test_score_does_not_keep_the_scores_of_edited_code(tmp_path):
    write_lines(tmp_path / "rows.jsonl", [{"prompt": f"{n}", "response": "a"} for n in range(3)])
    out, arguments = tmp_path / "out.jsonl", ["score", "reward.py:score", "rows.jsonl"]
    arguments.append("--out=out.jsonl")
    (tmp_path / "rows.jsonl").chmod(0o600)
    write_reward(tmp_path, 1)
    quartet(*arguments, cwd=tmp_path)
    assert mode(out) == 0o600
    write_reward(tmp_path, 22)
    assert "helper.py has changed" in quartet(*arguments, cwd=tmp_path, status=2)
    out.write_bytes(out.read_bytes()[:-9])
    quartet(*arguments, "--accept-code-changes", cwd=tmp_path)
    assert [row["score"] for row in read_lines(out)] == [1, 1, 22]
    job = json.loads((tmp_path / ".out.jsonl.job/job.json").read_text())
    assert job["changed_code"] == [{"after_row": 2, "files": [str(tmp_path / "helper.py")]}]

    out.write_text("my own notes")
    assert "is not this job's" in quartet(*arguments, cwd=tmp_path, status=2)
    assert out.read_text() == "my own notes"


@pytest.mark.slow
def test_a_run_and_a_job_go_on_the_next_day_although_the_hub_has_moved(tmp_path, tiny):
    cache, run = tmp_path / "hub", Run(tmp_path, MODEL_ID)
    template = publish(cache, FIRST, tiny(chat=True)) / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b') }}" + TEMPLATE)
    run.environment |= {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "TZ": YESTERDAY}
    job = ["generate", MODEL_ID, "prompts.jsonl", "--out=out.jsonl", "--max-new-tokens=8"]
    run.train("train.steps=1")
    assert "were cut off at the length limit" in quartet(*job, cwd=tmp_path, env=run.environment)
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(whole[:20])

    publish(cache, SECOND, tiny(seed=1))
    run.environment["TZ"] = TODAY
    assert "resuming after step 1" in run.train("train.steps=2").stdout
    quartet(*job, cwd=tmp_path, env=run.environment)
    assert (tmp_path / "out.jsonl").read_bytes() == whole


@pytest.mark.slow
def test_a_key_in_a_url_reaches_no_file_and_no_message(run):
    url = f"http://127.0.0.1:{free_port()}/score?key=hunter2"
    run.train(f"rewards=[{{url='{url}'}}]", "services.wait=1", status=1)
    assert "/score does not answer" in run.stderr
    assert "/score?key=REDACTED" in (run.dir / "config.toml").read_text()
    files = [path.read_text() for path in run.dir.rglob("*") if path.is_file()]
    assert not any("hunter2" in text for text in [run.stdout, run.stderr, *files])
