"""Runs on real Ray clusters of several nodes, whose GPUs are only declared."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import transformers

from tests.deploy.ray_cluster import ROOT, node_of, ray_cluster
from tests.support.hub import HUB_TOKEN
from tests.support.models import LARGE
from tests.support.own_code import importers, save_own_model
from tests.support.runs import Run, alive, wait_until
from tests.support.services import REWARDS

pytestmark = pytest.mark.deploy
COUNTS = ["train.ranks=2", "rollout.replicas=1"]
# Prints how many GPUs each service of the 70B recipe gets on each node.
RESERVE = """
import asyncio, collections, json, pathlib, sys, ray
from quartet_coordinator.config.load import load_config
from quartet_coordinator.sizing.ray_layout import Layout
from quartet_coordinator.cluster.launchers.ray_reservation import Reservation
from quartet_coordinator.sizing.workload import StepShape, Workload

config = load_config(pathlib.Path("examples/large/70b.toml"), sys.argv[1:])
ray.init(config.ray.address, log_to_driver=False)
workload = Workload.of(config, StepShape.of(config, 512, 512))
resources = [node["Resources"] for node in ray.nodes()]
layout = Layout.plan(workload, resources, ray.available_resources())
reservation = asyncio.run(Reservation.make(layout.bundles))
nodes = ray.util.placement_group_table(reservation.group)["bundles_to_node_id"]
counts = [
    collections.Counter(nodes[reservation.bundle_indices[p.bundle]] for p in positions)
    for positions in layout.positions
]
print(json.dumps([(p.role, list(n.values())) for p, n in zip(layout.placements, counts)]))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    nodes = [{"GPU": 1}, {"GPU": 2, "big": 1}, {"GPU": 1}]
    with ray_cluster(tmp_path_factory.mktemp("ray"), nodes) as host:
        yield host


def run_on(cluster, folder, model):
    run = Run(folder, model)
    run.config.write_text(f'{run.config.read_text()}\n[ray]\naddress = "{cluster.address}"\n')
    run.prefix, run.environment = cluster.enter(folder), cluster.environment
    return run


@pytest.fixture
def run(tmp_path, tiny, cluster):
    before = set(psutil.Process().children())
    yield run_on(cluster, tmp_path, tiny())
    # A run that a failed test left behind would hold the cluster's GPUs.
    for process in set(psutil.Process().children()) - before:
        process.kill()


def services(cluster):
    """The processes, and the sorted GPUs of each role."""
    processes, gpus = [], {}
    for process in alive(psutil.Process(cluster.head.pid).children(recursive=True)):
        role = next((a[8:] for a in process.cmdline() if a.startswith("quartet_")), None)
        if role and role != "reward.function_worker":
            processes.append(process)
            gpus.setdefault(role, []).append(process.environ()["CUDA_VISIBLE_DEVICES"])
    return processes, {role: sorted(devices) for role, devices in gpus.items()}


def test_each_role_gets_gpus_of_its_own(run, cluster):
    process = run.start("train.steps=20", "ray.pools={trainer='big'}", *COUNTS)
    run.wait_for_step(process, 1)
    processes, gpus = services(cluster)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert {role: len(devices) for role, devices in gpus.items()} == {
        "trainer": 2,
        "rollout": 1,
        "reward": 1,
    }
    assert sorted(gpu for devices in gpus.values() for gpu in devices) == ["10", "20", "21", "30"]
    assert gpus["trainer"] == ["20", "21"]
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
    run.train("placement.reward_gpus=3", "placement.colocate=true", status=2)
    assert "needs 3 GPUs on one node, and the largest has 2" in run.stderr


def test_a_run_saves_on_sigterm_and_a_service_that_reserved_no_gpu_sees_none(run, cluster):
    process = run.start("train.steps=100000", "train.kl_coef=0", *COUNTS)
    run.wait_for_step(process, 2)
    processes, gpus = services(cluster)
    process.terminate()
    stdout, stderr = process.communicate()
    assert process.returncode == 1, stdout + stderr
    (checkpoint,) = (run.dir / "checkpoints").iterdir()
    assert int(checkpoint.name.rpartition("-")[2]) == run.step
    assert len({node_of(gpu) for gpu in gpus["trainer"] + gpus["rollout"]}) > 1
    assert gpus["reward"] == [""]
    wait_until(lambda: not alive(processes), 20)


def test_a_replica_spans_gpus_and_a_dead_trainer_is_started_again(run, cluster):
    process = run.start(
        "train.steps=100000", "placement.reward_gpus=2", "train.ranks=1", "rollout.replicas=1"
    )
    try:
        run.wait_for_step(process, 2)
        processes, gpus = services(cluster)
        assert (
            len(set(",".join(gpu for devices in gpus.values() for gpu in devices).split(","))) == 4
        )
        assert gpus["reward"] == ["20,21"]
        next(service for service in processes if "quartet_trainer" in service.cmdline()).kill()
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


def test_services_that_share_a_lost_node_move_to_another_together(tmp_path, tiny):
    with ray_cluster(tmp_path, [{}, {"GPU": 2}, {"GPU": 2}]) as cluster:
        run = run_on(cluster, tmp_path / "work", tiny())
        shared = "gpus={trainer=[0], rollout=[1], reward=[0, 1]}"
        process = run.start("train.steps=100000", "placement.reward_gpus=2", shared)
        try:
            run.wait_for_step(process, 2)
            processes, before = services(cluster)
            raylet = next(parent for parent in processes[0].parents() if parent.name() == "raylet")
            for member in [raylet, *raylet.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            log = run.dir / "logs/coordinator.log"
            wait_until(lambda: process.poll() or log.read_text().count("step 1 took") == 2, 300)
            _, after = services(cluster)
        finally:
            process.terminate()
            output = process.communicate()
    assert after.keys() == before.keys(), output
    for gpus in (before, after):
        assert gpus["reward"] == [f"{gpus['trainer'][0]},{gpus['rollout'][0]}"]
    assert {node_of(gpus["trainer"][0]) for gpus in (before, after)} == {2, 3}


def test_the_70b_recipe_gets_each_replica_on_one_of_eight_nodes(tmp_path):
    for name in ("8B", "70B"):
        kind, sizes = LARGE[name]
        transformers.AutoConfig.for_model(kind, **sizes).save_pretrained(tmp_path / name)
    with ray_cluster(tmp_path, [{"GPU": 8, "accelerator_type:H100": 1}] * 8) as cluster:
        settings = [f"model.name={tmp_path}/70B", f"rewards.0.model={tmp_path}/8B"]
        settings.append(f"ray.address={cluster.address}")
        shown = cluster.run(sys.executable, "-c", RESERVE, *settings, folder=ROOT).stdout
    assert json.loads(shown) == [
        ["trainer", [8] * 6],
        ["rollout", [4]],
        ["rollout", [4]],
        ["reward", [1]],
    ]


def test_services_get_the_opt_in_for_code_and_the_hubs_token(run, cluster, tmp_path):
    model = save_own_model(tmp_path / "own", marks := tmp_path / "marks")
    run.environment = run.environment | {"HF_TOKEN": HUB_TOKEN}
    settings = [f"model.name={model}", "model.trust_remote_code=true", "train.steps=10"]
    process = run.start(*settings, "train.ranks=1", "rollout.replicas=1")
    run.wait_for_step(process, 1)
    processes, _ = services(cluster)
    assert [service.environ()["HF_TOKEN"] for service in processes] == [HUB_TOKEN] * 3
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    # These are the coordinator, the trainer, the replica and the reference.
    assert len(importers(marks)) == 4
    files = filter(Path.is_file, run.dir.rglob("*"))
    assert not [file for file in files if HUB_TOKEN.encode() in file.read_bytes()]
