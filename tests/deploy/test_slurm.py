"""The batch script on two hosts, with stand-ins for Slurm's two commands and for the GPU driver."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import Run, wait_until
from tests.support.services import REWARDS

pytestmark = pytest.mark.deploy
SCRIPT = Path(__file__).parents[2] / "deploy/slurm/train.sbatch"


@pytest.fixture
def job(network, tmp_path, tiny, nvml):
    """A run, and a function that starts the script. Each node has a second interface, ib0."""
    run, programs = Run(tmp_path / "work", tiny()), tmp_path / "bin"
    nodes = [network.host(name) for name in ("node1", "node2")]
    cable = f"ip link add ib0 type veth peer name ib0 netns {nodes[1].pid}"
    nodes[0].run(*cable.split())
    for number, node in enumerate(nodes, start=1):
        node.run("sh", "-c", f"ip address add 10.78.0.{number}/24 dev ib0 && ip link set ib0 up")
    cases = "".join(f'{n.name}) exec {shlex.join(n.enter(run.home))} "$@";;\n' for n in nodes)
    programs.mkdir()
    (programs / "scontrol").write_text("#!/bin/sh\nprintf 'node1\\nnode2\\n'\n")
    (programs / "srun").write_text(
        "#!/bin/bash\n"
        "while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && node=${1#*=}; shift; done\n"
        f"export QUARTET_GPU_CLAIMS={tmp_path}/claims-$node\ncase $node in\n{cases}esac\n"
    )
    for program in programs.iterdir():
        program.chmod(0o755)
    variables = {
        "PATH": f"{programs}:{nodes[0].environment['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_CPUS_ON_NODE": "2",
        "QUARTET_FUNCTION": f"{REWARDS}:letters",
    }

    def submit(*overrides, **more):
        return nodes[0].start(
            SCRIPT, "tiny.toml", *overrides, folder=run.home, **variables, **nvml, **more
        )

    return run, submit


def test_the_script_trains_on_its_interface_saves_in_time_and_removes_its_credentials(job, network):
    run, submit = job
    script = submit("train.steps=100000", QUARTET_INTERFACE="ib0")
    wait_until(lambda: run.step >= 3 or script.poll() is not None, 300)
    assert script.poll() is None, network.logs()
    for number, node in enumerate(network.hosts, start=1):
        # Besides gRPC's ports, what listens beyond loopback is gloo.
        hosts = {address.rpartition(":")[0] for address in node.listeners()}
        assert hosts - {"*", "0.0.0.0", "127.0.0.1"} == {f"10.78.0.{number}"}
    script.terminate()
    assert script.wait() == 1, network.logs()
    (checkpoint,) = (run.dir / "checkpoints").iterdir()
    assert int(checkpoint.name.rpartition("-")[2]) == run.step
    log = (network.folder / "node1.log").read_text()
    assert "2 ranks" in log
    assert log.count("claimed GPU") == 3
    assert not list(run.home.glob(".quartet-certs*"))


def test_a_run_that_finishes_ends_the_job_well(job, network):
    run, submit = job
    for node in network.hosts:
        node.run("ip", "address", "flush", "dev", "ib0")
    assert submit("train.steps=3").wait() == 0, network.logs()
    assert len(run.metrics) == 3


def test_a_service_that_refuses_its_command_ends_the_job(job, network):
    run, submit = job
    script = submit(QUARTET_INTERFACE="ib7")
    assert script.wait() == 2, network.logs()
    log = (network.folder / "node1.log").read_text()
    assert "--interface must be one of" in log
    assert "a service refused to start" in log
    assert not list(run.home.glob(".quartet-certs*"))


def test_services_that_all_refuse_at_once_leave_no_credentials(tmp_path):
    programs = {
        "scontrol": "printf 'node1\\nnode2\\n'",
        "srun": "sleep 0.3; exit 2",
        "quartet": 'if [ "$1" = certs ]; then mkdir "$2"; else exec sleep 30; fi',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_GPUS_ON_NODE": "8",
        "SLURM_CPUS_ON_NODE": "2",
    }
    for _ in range(10):
        assert subprocess.call([SCRIPT, "run.toml"], cwd=tmp_path, env=variables) == 2
        assert not list(tmp_path.glob(".quartet-certs*"))


def test_the_job_asks_for_all_of_each_nodes_memory():
    # sbatch reads directives only up to the first command.
    header = re.match(r"(#.*\n)*", SCRIPT.read_text())[0]
    assert {"--exclusive", "--mem=0"} <= set(re.findall(r"^#SBATCH (\S+)", header, re.M))


def test_every_service_gets_the_options_and_the_hubs_token(tmp_path):
    programs = {
        "scontrol": "printf 'node1\\nnode2\\n'",
        "srun": 'echo "$HF_TOKEN $*" >> started; exec sleep 30',
        "quartet": 'if [ "$1" = certs ]; then mkdir "$2"; touch started; exit; fi\n'
        "until [ $(wc -l < started) = 3 ]; do sleep 0.1; done",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURM_GPUS_ON_NODE": "2",
        "SLURM_CPUS_ON_NODE": "2",
        "HF_TOKEN": "hub-secret",
        "QUARTET_SERVE_OPTIONS": "--trust-remote-code",
    }
    subprocess.run([SCRIPT, "run.toml"], cwd=tmp_path, env=variables, check=True, timeout=60)
    for line in (tmp_path / "started").read_text().splitlines():
        # Without --export, srun hands its whole environment to the task.
        assert re.fullmatch(r"hub-secret ((?!--export|hub-secret).)* --trust-remote-code", line)
