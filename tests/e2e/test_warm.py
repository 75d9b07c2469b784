"""`quartet up`, `down` and `sweep`."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from quartet.warm.folder import WARM_VARIABLE
from tests.support.runs import QUARTET, Run, alive, quartet, timeless, wait_until
from tests.support.warm import kept_warm, warm_processes

WARM = "\nstart    warm\n"
ENDLESS = "train.steps=100000"
NOBODY = 65534
slow = pytest.mark.slow
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as a second user")


@pytest.fixture(scope="module")
def variables():
    """The tests' own imports go on changing this process's variables."""
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def up(tmp_path_factory, variables):
    root = tmp_path_factory.mktemp("warm")
    with kept_warm(root, variables):
        yield root
    assert not warm_processes(root) and not any(root.iterdir())


@pytest.fixture
def cold(tmp_path, tiny):
    return Run(tmp_path / "cold", tiny())


@pytest.fixture
def warm(tmp_path, tiny, up, variables):
    run = Run(tmp_path / "warm", tiny())
    run.environment = variables | {WARM_VARIABLE: str(up)}
    return run


@pytest.fixture
def own(tmp_path, tiny):
    """A run with a `quartet up` that the test may damage."""
    run = Run(tmp_path / "own", tiny())
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("")
    run.environment["PYTHONPATH"] = str(site)
    with kept_warm(tmp_path / "up", run.environment) as run.environment:
        yield run


def command(run, *arguments, status=0):
    return quartet(*arguments, status=status, env=run.environment, cwd=run.home)


def processes_of(run):
    """The coordinator, the services, and all that they have started."""
    lock = str(run.dir / ".lock")
    warm = warm_processes(run.environment[WARM_VARIABLE])
    (coordinator,) = (p for p in warm if any(file.path == lock for file in p.open_files()))
    listed = json.loads((run.dir / "services.json").read_text())
    services = [psutil.Process(entry["pid"]) for entry in listed]
    return [coordinator, *services, *(c for s in services for c in s.children(recursive=True))]


def test_a_warm_run_is_the_cold_run_bit_for_bit(warm, cold):
    warm.train("run.dir=other", "run.seed=5", "train.steps=1")
    assert WARM in warm.train().stdout and "start " not in cold.train().stdout
    assert warm.weights == cold.weights
    assert timeless(warm.metrics) == timeless(cold.metrics) and warm.samples == cold.samples


def test_each_run_has_its_own_reward_file_variables_and_mask(warm):
    for number, mask in ((1, 0o022), (2, 0o077)):
        (warm.home / "mine.py").write_text(
            "import os\n"
            "def score(prompt, response, label):\n"
            f"    return {number} + int(os.environ['BONUS'])\n"
        )
        warm.environment["BONUS"], warm.dir = f"{number}0", warm.home / f"r{number}"
        settings = "rewards=[{function='mine.py:score'}]", f"run.dir=r{number}", "train.steps=1"
        assert WARM in warm.start(*settings, umask=mask).communicate()[0]
        assert warm.metrics[0]["reward/mean"] == 11 * number
        assert stat.S_IMODE(warm.dir.stat().st_mode) == 0o777 & ~mask


def test_descriptors_errors_and_the_status_are_the_commands_own(warm):
    reader, writer = os.pipe()
    os.write(writer, b"[train]\nstepz = 1\n")
    os.close(writer)
    warm.config = f"/dev/fd/{reader}"
    process = warm.start(pass_fds=[reader])
    os.close(reader)
    output, errors = process.communicate()
    assert (process.returncode, output) == (2, "") and "train.stepz" in errors


def test_ctrl_z_pauses_ctrl_c_saves_and_a_kill_leaves_nothing(warm):
    warm.wait_for_step(process := warm.start(ENDLESS), 2)
    coordinator = processes_of(warm)[0]
    process.send_signal(signal.SIGTSTP)
    pair = coordinator, psutil.Process(process.pid)
    wait_until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in pair))
    process.send_signal(signal.SIGCONT)
    process.send_signal(signal.SIGINT)
    assert "Interrupted" in process.communicate()[1] and process.returncode == 1
    assert any(warm.dir.glob(f"checkpoints/step-*{warm.step}/manifest.json"))

    warm.wait_for_step(process := warm.start(ENDLESS), warm.step + 2)
    started = processes_of(warm)
    process.kill()
    process.communicate()
    wait_until(lambda: not alive(started), 20)


@slow
def test_nohup_holds_and_a_killed_coordinator_is_a_killed_command(warm):
    warm.prefix = ["nohup"]
    warm.wait_for_step(process := warm.start(ENDLESS), 2)
    process.send_signal(signal.SIGHUP)
    warm.wait_for_step(process, warm.step + 10)
    (started := processes_of(warm))[0].kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    wait_until(lambda: not alive(started), 20)


@slow
def test_a_run_saves_when_each_of_its_processes_gets_sigterm(warm):
    warm.wait_for_step(process := warm.start(ENDLESS), 2)
    coordinator = processes_of(warm)[0]
    services = [psutil.Process(warm.services(role)[0]["pid"]) for role in ("trainer", "rollout")]
    for target in (coordinator, coordinator.parent(), *services, process):
        target.terminate()
    output = process.communicate()[0]
    assert f"Saved step {warm.step}." in output


@slow
def test_two_runs_at_once_and_a_lost_service(warm, tiny, tmp_path):
    other = Run(tmp_path / "other", tiny())
    other.environment = warm.environment
    first, second = warm.start("train.steps=40"), other.start("train.steps=40")
    warm.wait_for_step(first, 2)
    psutil.Process(warm.services("rollout")[0]["pid"]).kill()
    assert "was killed by SIGKILL" in first.communicate()[0] and WARM in second.communicate()[0]
    assert first.returncode == second.returncode == 0 and warm.weights == other.weights


@slow
@pytest.mark.parametrize(
    "settings",
    [
        ("train.ranks=2", "rollout.replicas=2"),
        ("algorithm=ppo", "model.lora_rank=4", "model.precision=bfloat16"),
    ],
)
def test_other_layouts_are_the_same_warm(warm, cold, settings):
    for run in (warm, cold):
        run.environment.pop("OMP_NUM_THREADS", None)
        run.train(*settings)
    assert timeless(warm.metrics) == timeless(cold.metrics) and warm.samples == cold.samples
    assert WARM in warm.train(*settings, "run.dir=again").stdout


@slow
def test_further_ranks_are_warm_and_a_frozen_one_is_replaced(warm):
    warm.wait_for_step(process := warm.start(ENDLESS, "train.ranks=2"), 2)
    first = psutil.Process(warm.services("trainer")[0]["pid"])
    log = str(warm.dir / "logs" / "trainer.log")
    forks = [p for p in warm_processes(warm.environment[WARM_VARIABLE]) if p != first]
    (second,) = (p for p in forks if any(file.path == log for file in p.open_files()))
    second.suspend()
    assert any("Going back" in line for line in process.stdout)
    process.kill()
    process.communicate()
    assert not alive([first, second])


@slow
def test_python_and_the_batch_commands_start_warm(warm, tiny):
    script = (
        "import quartet, sys\n"
        "quartet.train('tiny.toml', 'from-python')\n"
        "with quartet.connect(sys.argv[1]) as session:\n"
        "    print(len(session.sample(['the cat'], n=3, max_new_tokens=2)[0]), 'samples')\n"
    )
    options = {"cwd": warm.home, "env": warm.environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "-c", script, tiny()], check=True, **options)
    assert (result.stdout + result.stderr).count("start    warm\n") == 2
    assert "3 samples" in result.stdout
    said = command(warm, "generate", tiny(), "prompts.jsonl", "--out=o.jsonl", "--max-new-tokens=2")
    assert "start    warm\n" in said and (warm.home / "o.jsonl").read_text().count("\n") == 5


@slow
def test_what_the_imports_depend_on_is_never_stale(own, tmp_path):
    def start(name):
        return own.train(f"run.dir={name}", "train.steps=1").stdout

    own.environment |= {"TERM": "other", "UNRELATED": "1"}
    assert WARM in start("same")
    own.environment["HF_HUB_ETAG_TIMEOUT"] = "7"
    assert "anew, for another HF_HUB_ETAG_TIMEOUT" in start("variable")
    assert WARM in start("variable-again")
    (tmp_path / "site" / "sitecustomize.py").write_text("import os; os.environ['NEW'] = '3'")
    (own.home / "new.py").write_text("import os\ndef score(p, r, l): return int(os.environ['NEW'])")
    own.train("rewards=[{function='new.py:score'}]")
    assert "after importing the libraries" in own.stdout and own.metrics[0]["reward/mean"] == 3


@slow
def test_runs_outlast_whatever_happens_to_up(own, tmp_path):
    assert "Already warm" in command(own, "up")
    first, *others = warm_processes(tmp_path / "up")
    first.suspend()
    for template in others:
        template.kill()
    assert "start    warm" in own.train("run.dir=healed", "train.steps=1").stdout
    first.resume()

    own.wait_for_step(process := own.start(ENDLESS), 2)
    assert "Stopped" in command(own, "down")
    own.wait_for_step(process, own.step + 5)
    process.terminate()
    assert "Saving" in process.communicate()[0]
    wait_until(lambda: not warm_processes(tmp_path / "up"), 20)
    assert "Nothing" in command(own, "down")

    command(own, "up")
    (lock,) = (tmp_path / "up").glob("*/lock")
    psutil.Process(int(lock.read_text())).kill()
    wait_until(lambda: not warm_processes(tmp_path / "up"), 20)
    assert "cold: `quartet up` has ended" in own.train("run.dir=cold", "train.steps=1").stdout


ASK = """
import json, os, socket, struct, sys
os.chdir(sys.argv[1])
os.setuid(int(sys.argv[3]))
(client := socket.socket(socket.AF_UNIX)).connect(sys.argv[2])
request = json.dumps({"environment": {}, "circumstances": {}}).encode()
try:
    client.sendall(struct.pack("!I", len(request)) + request)
    print(len(client.recv(4)))
except ConnectionError:
    print(0)
"""
LISTEN = f"""
import os, socket, sys
os.chdir(sys.argv[1])
(server := socket.socket(socket.AF_UNIX)).bind(f"quartet_trainer.{{os.getpid()}}")
os.setuid({NOBODY})
server.listen()
print(flush=True)
print(len(server.accept()[0].recv(4)))
"""


@as_root
def test_another_user_gets_no_answer(up):
    (address, *_) = up.glob("*/quartet_trainer.*")

    def ask(user):
        arguments = [sys.executable, "-c", ASK, address.parent, address.name, str(user)]
        return subprocess.run(arguments, capture_output=True, text=True)

    assert ask(0).stdout == "4\n" and "PermissionError" in ask(NOBODY).stderr
    with contextlib.ExitStack() as stack:
        for path in (address.parent, address):
            stack.callback(path.chmod, path.stat().st_mode)
            path.chmod(0o777)
        assert ask(NOBODY).stdout == "0\n"


@as_root
@slow
def test_another_user_cannot_pose_as_it(own, tmp_path):
    (folder,) = (tmp_path / "up").iterdir()
    with subprocess.Popen([sys.executable, "-c", LISTEN, folder], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "another user" in own.train("train.steps=1").stdout
        assert other.stdout.read() == b"0\n"
    os.chown(folder, NOBODY, -1)
    try:
        assert "is open to other users" in command(own, "up", status=2)
        assert "is open to other users" in own.train("train.steps=2").stdout
    finally:
        os.chown(folder, 0, -1)


def test_a_sweep_checks_first_survives_a_failure_resumes_and_is_compared(warm):
    def sweep(*settings, status):
        return command(
            warm, "sweep", warm.config, "data.eval=prompts.jsonl", *settings, status=status
        )

    folder = warm.home / "runs" / "tiny-sweep"
    said = sweep("train.learning_rate=1e-3,-1", status=2)
    assert "train.learning_rate=-1: " in said and not folder.exists()

    (warm.home / "mine.py").write_text(
        "import os\n"
        "def low(prompt, response, label): return 1\n"
        "def high(prompt, response, label): return 2 + float(os.environ['BONUS'])\n"
    )
    rewards = "rewards.0.function=mine.py:high,mine.py:low"
    warm.environment["BONUS"] = "nan"
    said = sweep(rewards, "train.steps=2", status=1)
    assert "1 of 2 runs failed" in said and said.count(WARM) == 2
    (low,) = folder.glob("rewards.0.function=mine.py_low-*")
    before = (low / "metrics.jsonl").read_text()

    warm.environment["BONUS"] = "1"
    said = sweep(rewards, "train.steps=2", status=0)
    assert "already taken its 2 steps" in said and (low / "metrics.jsonl").read_text() == before
    table = command(warm, "compare", folder)
    _, high_row, low_row, note = table.splitlines()
    assert table in said and high_row.split()[1:3] == ["2", "3.0000"]
    assert low_row.split()[:3] == [low.name, "2", "1.0000"] and "lower" not in low_row
    assert note.startswith(f"{low.name}: it has other rewards than the first")


@slow
def test_a_sweep_warms_its_own_services_saves_at_ctrl_c_and_leaves_nothing(cold, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    cold.environment |= {WARM_VARIABLE: str(tmp_path / "never-up"), "TMPDIR": str(scratch)}
    cold.dir = cold.home / "grid" / "train.steps=100000"
    arguments = [QUARTET, "sweep", cold.config, "train.steps=4,100000,5", "run.dir=grid"]
    arguments.append(f"run.store={tmp_path / 'store'}")
    options = {"cwd": cold.home, "env": cold.environment, "stdout": subprocess.PIPE, "text": True}
    cold.wait_for_step(process := subprocess.Popen(arguments, process_group=0, **options), 2)
    os.killpg(process.pid, signal.SIGINT)
    assert WARM in process.communicate()[0] and process.returncode == 1
    assert any(cold.dir.glob("checkpoints/*")) and not (cold.dir.parent / "train.steps=5").exists()
    assert all(any((tmp_path / "store" / f"train.steps={n}").iterdir()) for n in (4, 100000))
    assert not warm_processes(scratch) and not any(scratch.glob("quartet-warm-*"))

    cold.wait_for_step(process := subprocess.Popen(arguments, **options), cold.step + 2)
    process.kill()
    process.communicate()
    wait_until(lambda: not warm_processes(scratch), 20)

    cold.environment[WARM_VARIABLE], cold.dir = "off", cold.home / "runs" / "tiny"
    swept = Path(cold.home, "grid/train.steps=4/model/model.safetensors").read_bytes()
    assert cold.train().weights == swept
    said = command(cold, "report", "grid", "--out=all.html")
    assert "all.html" in said and "train.steps=100000" in (cold.home / "all.html").read_text()


@slow
@pytest.mark.gpu
def test_runs_on_a_gpu_are_the_same_warm(tmp_path, tiny):
    warm, cold = (Run(tmp_path / name, tiny(), gpus="0") for name in ("warm", "cold"))
    with kept_warm(tmp_path / "up", warm.environment) as warm.environment:
        assert WARM in warm.train("train.steps=1").stdout
    assert warm.samples == cold.train("train.steps=1").samples
