import re
import subprocess
from pathlib import Path

import pytest
import yaml

from quartet_coordinator.config.load import load_config
from tests.support.runs import Run, read_lines

pytestmark = pytest.mark.deploy
CHART = Path(__file__).parents[2] / "deploy/helm/quartet"
IPC_LOCK = 1 << 14  # as in linux/capability.h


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


def pods_of(objects):
    """The pod template of each role."""
    templates = (
        workload["spec"]["template"]
        for workload in objects.values()
        if "template" in workload["spec"]
    )
    return {template["spec"]["containers"][0]["name"]: template for template in templates}


def containers_of(objects):
    return {role: pod["spec"]["containers"][0] for role, pod in pods_of(objects).items()}


def variables_of(container):
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert len(variables) == len(container["env"])
    return variables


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


def test_only_a_pod_that_asks_for_gpus_sees_any(render):
    sliced = r"rollout.resources.limits.nvidia\.com/mig-3g\.40gb=1"
    containers = containers_of(render("reward.gpus=0", "rollout.gpus=0", sliced))
    assert {
        role: variables_of(container_spec).get("NVIDIA_VISIBLE_DEVICES")
        for role, container_spec in containers.items()
    } == {"coordinator": "void", "reward": "void", "rollout": None, "trainer": None}


def test_the_cache_is_any_volume_and_a_role_may_have_its_own(render):
    def caches(*settings):
        return {
            role: next(volume for volume in pod["spec"]["volumes"] if volume.pop("name") == "cache")
            for role, pod in pods_of(render(*settings)).items()
        }

    assert list(caches().values()) == [{"emptyDir": {}}] * 4
    chosen = caches(
        "cache.persistentVolumeClaim.claimName=models", "rollout.cache.hostPath.path=/a"
    )
    assert chosen.pop("rollout") == {"hostPath": {"path": "/a"}}
    assert list(chosen.values()) == [{"persistentVolumeClaim": {"claimName": "models"}}] * 3


def test_a_roles_secret_and_variables_reach_only_its_pods(render):
    settings = ["envSecret=hub", "coordinator.envSecret=judge"]
    settings += ["env.NCCL_DEBUG=WARN", "trainer.env.NCCL_DEBUG=INFO"]
    for role, container_spec in containers_of(render(*settings)).items():
        secrets = [source["secretRef"]["name"] for source in container_spec["envFrom"]]
        assert secrets == (["hub", "judge"] if role == "coordinator" else ["hub"])
        assert variables_of(container_spec)["NCCL_DEBUG"] == (
            "INFO" if role == "trainer" else "WARN"
        )


def test_rdma_is_given_to_the_pods_that_use_nccl_and_only_when_asked_for(render):
    settings = ["critic.replicas=1", "trainer.annotations.team=7"]
    plain = pods_of(render(*settings))
    assert "IPC_LOCK" not in str(plain)
    settings += ["rdma.resources.rdma/ib=1", "rdma.annotations.networks=fabric"]
    pods = pods_of(render(*settings, "trainer.resources.limits.rdma/ib=8"))
    for role in ("coordinator", "reward"):
        assert pods[role] == plain[role]
    for role, devices in {"trainer": 8, "critic": 1, "rollout": 1}.items():
        (container_spec,) = pods[role]["spec"]["containers"]
        assert container_spec["resources"]["limits"] == {"nvidia.com/gpu": 1, "rdma/ib": devices}
        assert pods[role]["metadata"]["annotations"]["networks"] == "fabric"
    assert pods["trainer"]["metadata"]["annotations"]["team"] == "7"


def test_a_service_with_rdma_runs_as_user_1000_and_keeps_only_ipc_lock(render, tool):
    """The kernel's own account of the pod's command, started as a container runtime starts it."""
    held = int(re.search(r"CapEff:\s+(\w+)", Path("/proc/self/status").read_text())[1], 16)
    if not held & IPC_LOCK:
        pytest.skip("needs root, with IPC_LOCK")
    trainer = containers_of(render("rdma.resources.rdma/ib=1"))["trainer"]
    context = trainer["securityContext"]
    assert (context["runAsUser"], context["allowPrivilegeEscalation"]) == (0, False)
    added = "".join(f",+{name.lower()}" for name in context["capabilities"]["add"])
    runtime = [tool("setpriv"), "--no-new-privs", f"--bounding-set=-all{added}"]
    runtime += [f"--regid={context['runAsGroup']}", "--clear-groups"]
    *wrapper, program = trainer["command"]
    assert program == "quartet"
    # It is a child that answers, since a trainer's ranks and vLLM's workers are children.
    child = ["sh", "-c", "cat /proc/self/status; true"]
    lines = subprocess.check_output([*runtime, *wrapper, *child], text=True).splitlines()
    status = {name: values for name, *values in map(str.split, lines)}
    assert status["Uid:"] == status["Gid:"] == ["1000"] * 4
    assert int(status["CapEff:"][0], 16) == int(status["CapPrm:"][0], 16) == IPC_LOCK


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
            container_spec = container(workload)
            mounts = [
                (volumes[mount["name"]], mount["mountPath"], not mount.get("readOnly"))
                for mount in container_spec["volumeMounts"]
                if mount["name"] in volumes
            ]
            host = network.host(f"{name}-{index}", f"{name}-{index}.{name}", mounts=mounts)
            host.environment |= {
                e["name"]: e.get("value", str(index)) for e in container_spec["env"]
            }
            process = host.start(
                "quartet", *container_spec["args"], folder=container_spec.get("workingDir", "/srv")
            )
            pods[host.name] = host, process, container_spec
    assert pods.pop("demo-coordinator-1-0")[1].wait() == 0, network.logs()
    assert len(read_lines(tmp_path / "work/runs/tiny/metrics.jsonl")) == 4
    assert "2 ranks" in (tmp_path / "demo-coordinator-1-0.log").read_text()
    for host, _, container_spec in pods.values():
        host.run(*container_spec["readinessProbe"]["exec"]["command"])


def test_only_the_charts_opt_in_lets_services_run_a_models_code(render):
    for value, expected in [("false", set()), ("true", {"trainer", "critic", "rollout", "reward"})]:
        containers = containers_of(render(f"trustRemoteCode={value}", "critic.replicas=1"))
        trusting = {role for role, c in containers.items() if "--trust-remote-code" in c["args"]}
        assert trusting == expected


def test_the_secret_with_the_hubs_token_reaches_every_pod(render):
    containers = containers_of(render("envSecret=hub-token", "critic.replicas=1"))
    assert len(containers) == 5
    assert all(c["envFrom"] == [{"secretRef": {"name": "hub-token"}}] for c in containers.values())
