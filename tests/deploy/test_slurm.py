"""The batch script on two hosts, with stand-ins for Slurm's two commands and for the GPU driver."""

import shlex
from pathlib import Path

import pytest

from tests.support.runs import Run
from tests.support.services import REWARDS

pytestmark = pytest.mark.deploy
SCRIPT = Path(__file__).parents[2] / "deploy/slurm/train.sbatch"


def test_the_script_trains_and_removes_its_credentials(network, tmp_path, tiny, nvml):
    run, programs = Run(tmp_path / "work", tiny()), tmp_path / "bin"
    nodes = [network.host(name) for name in ("node1", "node2")]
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
    script = nodes[0].start(
        SCRIPT, "tiny.toml", "train.steps=3", folder=run.home, **variables, **nvml
    )
    assert script.wait() == 0, network.logs()
    log = (tmp_path / "node1.log").read_text()
    assert len(run.metrics) == 3
    assert "2 ranks" in log
    assert log.count("claimed GPU") == 3
    assert not list(run.home.glob(".quartet-certs*"))
