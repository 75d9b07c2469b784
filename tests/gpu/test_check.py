"""The ordered check keeps its results, whatever becomes of a stage."""

import json

import psutil
import pytest

from tests.gpu import check
from tests.gpu.check import Stage, run_stages
from tests.support.runs import alive, wait_until

TESTS = """
import os, signal, subprocess, time
def test_sound(): pass
def test_wrong(): assert 2 + 2 == 5
def test_hangs():
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    open({marker!r}, "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)
"""


def test_a_stage_that_hangs_loses_nothing_and_the_next_one_runs(tmp_path, monkeypatch):
    marker, folder = tmp_path / "pid", tmp_path / "results"
    folder.mkdir()
    (tmp_path / "test_planted.py").write_text(TESTS.format(marker=str(marker)))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(check, "_SECONDS_TO_STOP", 0.1)
    wait, children = check.subprocess.Popen.wait, []

    def time_is_up_once_it_hangs(process, timeout):
        if not children:
            wait_until(lambda: marker.exists() and marker.read_text())
            children.append(psutil.Process(int(marker.read_text())))
            timeout = 0
        return wait(process, timeout)

    monkeypatch.setattr(check.subprocess.Popen, "wait", time_is_up_once_it_hangs)
    stages = [
        Stage("first", 0.5, ["-m", "pytest", "-p", "tests.gpu.results", str(tmp_path)]),
        Stage("second", 0.5, ["-c", "print('a figure')"]),
    ]
    assert not run_stages(stages, 600, folder)

    summary = (folder / "summary.txt").read_text()
    for part in ("out of time", "1 failed, 1 passed", "test_wrong", "passed after", "a figure"):
        assert part in summary
    _, wrong = map(json.loads, (folder / "first.jsonl").read_text().splitlines())
    assert "2 + 2" in wrong["details"]
    wait_until(lambda: not alive(children))


def test_the_stages_share_out_all_the_time():
    stages = check.ordered_stages("7b-width", 4, None)
    assert [stage.name for stage in stages] == ["grpo", "nccl", "tests", "mfu"]
    assert sum(stage.share for stage in stages) == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.gpu
def test_the_benchmark_gives_the_trainers_throughput_before_any_peers(tmp_path):
    assert run_stages(check.ordered_stages("tiny", 1, None)[-1:], 1500, tmp_path)
    output = (tmp_path / "mfu.log").read_text()
    assert output.index("Its trainer:") < output.index("| Quartet |") < output.index("| plain |")
