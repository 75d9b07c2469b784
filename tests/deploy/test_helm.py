import subprocess
from pathlib import Path

import pytest
import yaml

from quartet_coordinator.config.load import load_config
from tests.support.runs import Run, read_lines

pytestmark = pytest.mark.deploy
CHART = Path(__file__).parents[2] / "deploy/helm/quartet"


@pytest.fixture
def render(tool):
    def render(*settings):
        options = [f"--set={setting}" for setting in settings]
        subprocess.run([tool("helm"), "lint", "--strict", CHART, *options], check=True)
        text = subprocess.check_output([tool("helm"), "template", "demo", CHART, *options])
        return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}

    return render


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def test_the_job_names_every_pod_and_each_gets_its_gpus(render, tmp_path, tiny):
    objects = render(
        "rollout.replicas=2", "trainer.gpus=8", "critic.replicas=1", "overrides={train.steps=7}"
    )
    _, _, *overrides = container(objects["Job", "demo-coordinator-1"])["args"]
    config = load_config(Run(tmp_path, tiny()).config, overrides)
    assert config.services.rollout == [f"demo-rollout-{n}.demo-rollout:7101" for n in (0, 1)]
    assert (config.services.trainer, config.train.steps) == ("demo-trainer-0.demo-trainer:7102", 7)
    assert config.services.critic == "demo-critic-0.demo-critic:7102"
    assert container(objects["StatefulSet", "demo-critic"])["args"][:2] == ["serve", "trainer"]
    trainer = container(objects["StatefulSet", "demo-trainer"])
    assert trainer["resources"] == {"limits": {"nvidia.com/gpu": 8}}
    assert trainer["args"][-2:] == ["--ranks", "8"]
    assert "persistentVolumeClaim" not in str(objects["StatefulSet", "demo-rollout"])
    assert ("Job", "demo-coordinator-1") not in render("config=")


def test_its_pods_train_with_a_trainer_on_two(render, network, tmp_path, tiny, certs):
    settings = [f"{role}.gpus=0" for role in ("trainer", "rollout", "reward")]
    objects = render(
        *settings,
        "trainer.replicas=2",
        "config=tiny.toml",
        "overrides={rewards=[{rule='exact'\\}]}",
    )
    rows = [{"prompt": "the cat", "label": "a"}]
    volumes = {"certs": certs, "work": Run(tmp_path / "work", tiny(), rows=rows).home}
    pods = {}
    for (kind, name), workload in objects.items():
        for index in range(workload["spec"].get("replicas", 1) * (kind in ("Job", "StatefulSet"))):
            own = container(workload)
            mounts = [
                (volumes[mount["name"]], mount["mountPath"], not mount.get("readOnly"))
                for mount in own["volumeMounts"]
                if mount["name"] in volumes
            ]
            host = network.host(f"{name}-{index}", f"{name}-{index}.{name}", mounts=mounts)
            host.environment |= {e["name"]: e.get("value", str(index)) for e in own["env"]}
            process = host.start("quartet", *own["args"], folder=own.get("workingDir", "/srv"))
            pods[host.name] = host, process, own
    assert pods.pop("demo-coordinator-1-0")[1].wait() == 0, network.logs()
    assert len(read_lines(tmp_path / "work/runs/tiny/metrics.jsonl")) == 4
    assert "2 ranks" in (tmp_path / "demo-coordinator-1-0.log").read_text()
    for host, _, own in pods.values():
        host.run(*own["readinessProbe"]["exec"]["command"])
