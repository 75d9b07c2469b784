"""Services that `quartet train` starts itself."""

import json
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.runs import Run, alive, wait_until

FOREVER = "train.steps=100000"


def services_of(run):
    return {entry["role"]: entry for entry in json.loads((run.dir / "services.json").read_text())}


def count_services(processes):
    """Without the reward function's workers, whose number depends on how long its calls take."""
    return sum("quartet_reward.function_worker" not in process.cmdline() for process in processes)


def test_services_stay_on_loopback_with_a_token_of_their_own_and_leave_nothing(tmp_path, tiny):
    run = Run(tmp_path, tiny("gemma2"))
    process = run.start(
        "train.ranks=2", "weights.transport=collective", "train.kl_coef=0", "train.steps=20"
    )
    run.wait_for_step(process, 1)
    children = psutil.Process(process.pid).children(recursive=True)
    services = count_services(children)
    sockets = [socket for child in children for socket in child.net_connections()]
    tokens = {child.environ()["QUARTET_TOKEN"] for child in children}
    assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()
    assert {entry["pid"] for entry in services_of(run).values()} < {child.pid for child in children}
    stdout, _ = process.communicate()

    assert process.returncode == 0
    assert "ZeRO-2, 2 ranks, float32, packed" in stdout
    assert "weights  collective" in stdout
    assert services == 4 < len(children)
    wait_until(lambda: not alive(children), 10)
    assert {socket.laddr.ip.removeprefix("::ffff:") for socket in sockets} == {"127.0.0.1"}
    (token,) = tokens
    assert token != run.environment["QUARTET_TOKEN"]
    assert not any(token.encode() in p.read_bytes() for p in run.dir.rglob("*") if p.is_file())
    assert run.gap < 1e-3


@pytest.mark.parametrize(
    "how",
    [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL],
    ids=lambda s: s.name,
)
def test_no_process_outlives_the_coordinator(tmp_path, tiny, addresses, how):
    run = Run(tmp_path, tiny(), {"rollout": addresses["rollout"]})
    process = run.start(FOREVER, "train.ranks=2", "train.kl_coef=0")
    run.wait_for_step(process, 1)
    children = psutil.Process(process.pid).children(recursive=True)
    services = count_services(children)
    psutil.Process(services_of(run)["reward"]["pid"]).suspend()
    process.send_signal(how)
    _, stderr = process.communicate()
    assert services == 3 < len(children)
    wait_until(lambda: not alive(children), 10)
    assert how == signal.SIGKILL or (process.returncode, stderr.split(".")[0]) == (1, "Interrupted")


def test_a_function_that_cannot_be_imported_is_a_config_error(tmp_path, tiny, addresses):
    run = Run(tmp_path, tiny(), {name: at for name, at in addresses.items() if name != "reward"})
    (tmp_path / "mine.py").write_text("import json\nimport absent_module\n")
    run.train("rewards=[{function='mine.py:score'}]", status=2)
    assert "No module named 'absent_module' (mine.py, line 2)" in run.stderr
    # Nothing was trained, so the folder takes a corrected config.
    assert len(run.train("train.kl_coef=0").metrics) == 4
