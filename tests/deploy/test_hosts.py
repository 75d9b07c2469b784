"""docs/hosts.md on six hosts. Only the coordinator and the trainer's two share a disk."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.adapters import save_peft_adapter
from tests.support.hosts import Network
from tests.support.models import save_model
from tests.support.runs import Run, wait_until
from tests.support.services import REWARDS

pytestmark = pytest.mark.deploy
SERVICES = {"trainer": "train-a:7102", "rollout": ["samplers:7101"], "reward": ["judge:7103"]}


class Site:
    def __init__(self, network, certs):
        self.network, self.disk = network, network.folder / "disk"
        self.disk.mkdir()
        self.head, *self.trainers = map(network.host, ["head", "train-a", "train-b"])
        self.samplers = [network.host(f"sample-{n}", "samplers", hidden=[self.disk]) for n in "ab"]
        self.judge = network.host("judge", hidden=[self.disk])
        for host in network.hosts:
            host.environment["QUARTET_CERTS"] = str(certs)

    def start_trainer(self, launcher=lambda rank: []):
        command = ["quartet", "serve", "trainer", "--listen=0.0.0.0:7102", f"--root={self.disk}"]
        return [host.start(*launcher(rank), *command) for rank, host in enumerate(self.trainers)]

    def run(self, name, architecture="llama", services=SERVICES, seed=0):
        shutil.rmtree(self.disk / "model", ignore_errors=True)
        model = save_model(self.disk / "model", architecture, seed=seed)
        run = Run(self.disk / name, model, {**services, "wait": 300.0})
        run.prefix, run.environment = self.head.enter(run.home), self.head.environment
        return run


@pytest.fixture(scope="module")
def site(tmp_path_factory, certs):
    with Network(tmp_path_factory.mktemp("site")) as network:
        site = Site(network, certs)
        site.ranks = site.start_trainer(
            lambda rank: ["env", f"RANK={rank}", "WORLD_SIZE=2", "MASTER_ADDR=train-a"]
        )
        for host in site.samplers:
            host.start("quartet", "serve", "rollout", f"--listen={host.name}:7101")
        site.judge.start(
            "quartet", "serve", "reward", "--listen=0.0.0.0:7103", f"--function={REWARDS}:letters"
        )
        yield site


def test_both_transports_give_the_same_model_and_the_services_outlive_each_run(site, certs):
    broadcast = site.run("broadcast").train("train.steps=20")
    assert "2 ranks" in broadcast.stdout
    assert "weights  collective" in broadcast.stdout
    assert broadcast.gain > 0.05
    assert broadcast.gap < 1e-3
    assert abs(broadcast.metrics[0]["kl"]) < 1e-6

    streamed = site.run("streamed").train("train.steps=10", "weights.transport=stream")
    streamed.train("train.steps=20", "weights.transport=stream")
    assert "weights  stream" in streamed.stdout
    assert streamed.weights == broadcast.weights

    token = (certs / "token").read_text().strip().encode()
    files = [path for path in site.network.folder.rglob("*") if path.is_file()]
    assert not any(token in path.read_bytes() for path in files)


def test_a_folder_that_has_changed_is_sent_again(site):
    for seed in (1, 2):
        run = site.run(f"seed-{seed}", seed=seed).train("train.steps=1")
        assert abs(run.metrics[0]["kl"]) < 1e-6
        assert (run.dir / "logs/coordinator.log").read_text().count("sending") == 3


def test_an_adapter_is_sent_with_its_base_model(site):
    run, adapter = site.run("adapter", seed=3), site.disk / "their-adapter"
    save_peft_adapter(adapter, str(site.disk / "model"), modules_to_save=["lm_head"])
    run.train(f"model.name={adapter}", f"model.reference={adapter}", "model.save=adapter")
    assert abs(run.metrics[0]["kl"]) < 1e-6 < run.metrics[-1]["kl"]
    assert run.gap < 1e-3
    settings = json.loads((run.dir / "model/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(site.disk / "model")


def test_a_live_run_shows_its_replicas_and_listens_only_where_it_was_told(site):
    run = site.run("live")
    process = run.start("train.steps=100000")
    run.wait_for_step(process, 2)
    shown = site.head.run("quartet", "status", run.dir).stdout
    arguments = b"".join(
        path.read_bytes() for path in Path("/proc", str(process.pid)).glob("cmdline")
    )
    listeners = {host: host.listeners() for host in site.network.hosts}
    assert (
        "in use by the run 'tiny'"
        in site.head.run("quartet", "doctor", run.config, folder=run.home).stdout
    )
    process.kill()
    process.communicate()

    for host in site.samplers:
        assert re.search(rf"rollout +{host.ip}:7101 .* [1-9][\d,]* tokens", shown)
    assert (
        Path(site.head.environment["QUARTET_CERTS"], "token").read_bytes().strip() not in arguments
    )
    for host, addresses in listeners.items():
        host_ips = {"127.0.0.1"} if host is site.head else {host.ip}
        assert {
            a.rpartition(":")[0] for a in addresses if a[-5:] not in (":7102", ":7103")
        } <= host_ips
    assert (
        site.head.run("quartet", "doctor", run.config, folder=run.home).stdout.count(
            "link to the trainer"
        )
        == 2
    )


def test_replicas_follow_their_name_and_a_partition_loses_nothing(site):
    run, names, (first, second) = site.run("elastic"), site.network.names, site.samplers
    both = names.read_text()
    names.write_text(both.replace(f"{second.ip} samplers\n", ""))
    process = run.start("train.steps=100000", "services.silence=2", stdout=subprocess.DEVNULL)

    def replicas():
        return [entry["address"].partition(":")[0] for entry in run.services("rollout")]

    try:
        run.wait_for_step(process, 2)
        assert replicas() == [first.ip]
        names.write_text(both)
        wait_until(lambda: len(replicas()) == 2)
        run.wait_for_step(process, run.step + 10)
        first.plug("down")
        run.wait_for_step(process, run.step + 10)
        first.plug("up")
        wait_until(
            lambda: "has joined" in (run.dir / "logs/coordinator.log").read_text().split("died")[-1]
        )
        names.write_text(both.replace(f"{second.ip} samplers\n", ""))
        wait_until(lambda: replicas() == [first.ip])
        run.wait_for_step(process, run.step + 2)
    finally:
        names.write_text(both)
        process.terminate()
        process.communicate()
    assert run.gap < 1e-3


def test_the_run_starts_the_services_that_it_is_not_given(site):
    run = site.run("mixed", services={"rollout": ["sample-a:7101"], "reward": ["judge:7103"]})
    assert run.train().gap < 1e-3
    assert "weights  collective" in run.stdout


def test_a_trainer_that_cannot_see_the_run_folder_is_refused_at_once(site):
    run = site.run("unshared")
    run.dir.mkdir(parents=True)
    site.head.run("mount", "-t", "tmpfs", "none", run.dir)
    assert "a disk that both hosts mount" in run.train(status=2).stderr


def test_a_model_that_one_ranks_host_lacks_fails_on_all_ranks(site):
    run = site.run("lacking")
    site.trainers[1].run("mount", "-t", "tmpfs", "none", site.disk / "model")
    assert "on the host of rank 1, cannot load" in run.train(status=2).stderr
    site.trainers[1].run("umount", site.disk / "model")
    run.train("train.steps=1")


def test_the_death_of_a_rank_ends_the_others_and_torchrun_starts_them_too(site):
    site.ranks[1].kill()
    wait_until(lambda: site.ranks[0].poll() == 1, 30)
    options = ["--nnodes=2", "--master-addr=train-a", "--master-port=29500", "--no-python"]
    site.start_trainer(lambda rank: ["torchrun", f"--node-rank={rank}", *options])
    run = site.run("torchrun").train("train.zero_stage=3")
    assert "ZeRO-3, 2 ranks" in run.stdout
    assert run.gap < 1e-3
