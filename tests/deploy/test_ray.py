"""Real Ray with declared GPUs, on a host with no route out: Ray may probe cloud addresses."""

import json
import shutil
import sys

import psutil
import pytest

from tests.support.hosts import Network
from tests.support.runs import Run, alive, wait_until
from tests.support.services import REWARDS

pytestmark = pytest.mark.deploy
COUNTS = ["train.ranks=2", "rollout.replicas=1"]
CLUSTER = """
import pathlib, signal, sys, ray
context = ray.init(address="local", include_dashboard=False, num_cpus=2, num_gpus=4,
                   _node_ip_address="127.0.0.1", resources={"big": 1},
                   object_store_memory=100 << 20)
pathlib.Path(sys.argv[1]).write_text(context.address_info["gcs_address"])
signal.pause()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with Network(home) as network:
        host = network.host("head")
        host.environment |= {
            "HOME": str(home),
            "RAY_TMPDIR": "/srv",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
        }
        (home / ".ray").mkdir()
        (home / ".ray/auth_token").write_text("ab" * 32)
        host.head = host.start(sys.executable, "-c", CLUSTER, home / "address")
        host.wait_for(host.head, "test", "-s", home / "address")
        host.address = (home / "address").read_text()
        descendants = psutil.Process(host.head.pid).children(recursive=True)
        yield host
        for process in alive(descendants):
            process.kill()


@pytest.fixture
def run(tmp_path, tiny, cluster):
    run = Run(tmp_path, tiny())
    run.config.write_text(f'{run.config.read_text()}\n[ray]\naddress = "{cluster.address}"\n')
    run.prefix, run.environment = cluster.enter(tmp_path), cluster.environment
    return run


def services(cluster):
    """The processes, and the sorted GPUs of each role."""
    processes, gpus = [], {}
    for process in alive(psutil.Process(cluster.head.pid).children(recursive=True)):
        if role := next((a[8:] for a in process.cmdline() if a.startswith("quartet_")), None):
            processes.append(process)
            gpus.setdefault(role, []).append(process.environ().get("CUDA_VISIBLE_DEVICES", ""))
    return processes, {role: sorted(own) for role, own in gpus.items()}


def test_each_role_gets_gpus_of_its_own(run, cluster):
    process = run.start("train.steps=20", "ray.pools={trainer='big'}", *COUNTS)
    run.wait_for_step(process, 1)
    processes, gpus = services(cluster)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert {role: len(own) for role, own in gpus.items()} == {
        "trainer": 2,
        "rollout": 1,
        "reward": 1,
    }
    assert sorted(gpu for own in gpus.values() for gpu in own) == list("0123")
    assert "2 ranks" in stdout
    assert run.gap < 1e-3
    assert "with mutual TLS" in (run.dir / "logs/rollout.log").read_text()
    wait_until(lambda: not alive(processes), 20)


def test_colocated_roles_share_gpus_and_die_with_the_coordinator(run, cluster, tmp_path):
    # This function's folder is mounted only where the coordinator can see it.
    code = tmp_path / "code"
    code.mkdir()
    prepare = f'mount -t tmpfs none {code} && cp {REWARDS} {code} && exec "$@"'
    run.prefix = [*run.prefix, shutil.which("unshare"), "--mount", "sh", "-c", prepare, "sh"]
    reward = f"rewards=[{{function={json.dumps(f'{code}/rewards.py:letters')}}}]"
    process = run.start("train.steps=100000", "placement.colocate=true", "ray.gpus=1", reward)
    run.wait_for_step(process, 2)
    processes, gpus = services(cluster)
    assert gpus["trainer"] == gpus["rollout"] == gpus["reward"] != []
    process.kill()
    process.communicate()
    wait_until(lambda: not alive(processes), 60)


def test_a_cluster_that_is_too_small_is_reported(run):
    run.train("train.ranks=4", "rollout.replicas=2", status=2)
    assert "too small: the run needs 6 GPUs" in run.stderr
    assert "absent" in run.train("ray.pools={rollout='absent'}", *COUNTS, status=2).stderr


def test_a_replica_spans_gpus_and_a_dead_trainer_is_started_again(run, cluster):
    process = run.start(
        "train.steps=100000", "placement.reward_gpus=2", "train.ranks=1", "rollout.replicas=1"
    )
    try:
        run.wait_for_step(process, 2)
        processes, gpus = services(cluster)
        assert len(set(",".join(gpu for own in gpus.values() for gpu in own).split(","))) == 4
        assert "," in gpus["reward"][0]
        next(own for own in processes if "quartet_trainer" in own.cmdline()).kill()
        log = run.dir / "logs/coordinator.log"
        wait_until(lambda: log.read_text().count("step 1 took") == 2)
    finally:
        process.terminate()
        process.communicate()


def test_replicas_are_added_while_the_trainer_waits_up_to_the_bound(run, cluster):
    settings = ["rollout.max_new_tokens=100", "train.kl_coef=0", "train.learning_rate=1e-9"]
    process = run.start(
        "train.steps=100000", "train.ranks=1", "rollout.replicas=1", "ray.max_replicas=2", *settings
    )
    try:
        run.wait_for_step(process, 1)
        wait_until(lambda: len(run.services("rollout")) == 2)
        run.wait_for_step(process, run.step + 15)
        assert len(set(services(cluster)[1]["rollout"])) == 2
    finally:
        process.terminate()
        stdout, _ = process.communicate()
    assert stdout.count("replica is added") == 1
    assert run.gap < 1e-3
