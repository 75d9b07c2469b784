"""The compose files, as `docker-compose config` resolves them, with a namespace per container."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import Run, read_lines
from tests.support.services import REWARDS

pytestmark = pytest.mark.deploy
ROOT = Path(__file__).parents[2]
SERVERS = ("trainer", "critic", "rollout", "reward")


@pytest.fixture
def resolve(tool):
    def resolve(*files, folder=ROOT / "deploy", **variables):
        command = [tool("docker-compose"), *(f"--file={folder / file}" for file in files)]
        environment = {"PATH": os.environ["PATH"], **variables}
        return json.loads(
            subprocess.check_output([*command, "config", "--format=json"], env=environment)
        )

    return resolve


def bring_up(network, project, scale, extra_mounts):
    """What `docker compose up` does, with this environment's `quartet` for the images'."""
    started = {}

    def container(name, number):
        service, mounts = project["services"][name], list(extra_mounts.get(name, ()))
        for volume in service.get("volumes", ()):
            source = network.folder / volume["source"]
            source.mkdir(exist_ok=True)
            mounts.append((source, volume["target"], not volume.get("read_only")))
        host = network.host(f"{name}-{number}", name, mounts=mounts)
        host.environment |= {k: v for k, v in service["environment"].items() if v is not None}
        if name in extra_mounts:
            return host, host.start(*service["command"], folder="/srv/app")
        return host, host.start("quartet", *service["command"], XDG_CACHE_HOME="/srv/cache")

    def start(name):
        if name in started:
            return
        needs = project["services"][name].get("depends_on", {})
        needs = {other: need for other, need in needs.items() if other in project["services"]}
        for other in needs:
            start(other)
        for other, need in needs.items():
            for host, process in started[other]:
                if need["condition"] == "service_completed_successfully":
                    assert process.wait() == 0, network.logs()
                elif need["condition"] == "service_healthy":
                    kind, *check = project["services"][other]["healthcheck"]["test"]
                    assert kind == "CMD"
                    host.wait_for(process, *check)
        started[name] = [container(name, number) for number in range(scale.get(name, 1))]

    start("coordinator")
    assert started["coordinator"][0][1].wait() == 0, network.logs()


def work_folder(tmp_path, tiny):
    work = Run(tmp_path / "work", "model").home
    shutil.copytree(tiny(), work / "model")
    shutil.copy(REWARDS, work)
    (work / "tiny.toml").write_text(
        (work / "tiny.toml").read_text().replace(f"{REWARDS.parent}/", "")
    )
    return {"QUARTET_WORK": str(work), "QUARTET_CONFIG": "tiny.toml"}


def test_up_trains_with_two_replicas_and_a_critic(network, resolve, tmp_path, tiny):
    variables = work_folder(tmp_path, tiny) | {
        "QUARTET_FUNCTION": "rewards.py:letters",
        "QUARTET_OVERRIDES": "train.steps=20 algorithm=ppo",
        "COMPOSE_PROFILES": "ppo",
    }
    bring_up(network, resolve("compose.cpu.yaml", **variables), {"rollout": 2}, {})
    rows = read_lines(tmp_path / "runs/tiny/metrics.jsonl")
    assert len(rows) == 20
    assert max(row["logprob_gap/max"] for row in rows) < 1e-3
    assert (tmp_path / "runs/tiny/model/model.safetensors").exists()
    for number in (0, 1):
        log = (tmp_path / f"rollout-{number}.log").read_text()
        assert "with mutual TLS" in log
        assert "leased to 'tiny'" in log


def test_the_override_swaps_in_a_reward_service(network, resolve, tmp_path, tiny, node_example):
    variables = work_folder(tmp_path, tiny) | {"REWARD_TOKEN": "theirs"}
    project = resolve("compose.cpu.yaml", "compose.custom-reward.yaml", **variables)
    assert "QUARTET" not in str(project["services"]["custom-reward"])
    image = [(node_example, "/srv/app", False), (ROOT / "protos", "/srv/protos", False)]
    bring_up(network, project, {}, {"custom-reward": image})
    assert (
        read_lines(tmp_path / "runs/custom-reward/metrics.jsonl")[0]["reward/service/characters"]
        > 0
    )


def test_the_gpu_file_only_adds_gpus(resolve):
    variables = {"COMPOSE_PROFILES": "telemetry,ppo", "HF_TOKEN": "hub-secret"}
    gpu, cpu = (
        resolve(file, **variables)["services"] for file in ("compose.yaml", "compose.cpu.yaml")
    )
    assert gpu.keys() == cpu.keys() >= {"collector", "jaeger"}
    for name, service in gpu.items():
        assert service.get("command") == cpu[name].get("command")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        if name not in SERVERS:
            assert service == cpu[name]
            continue
        (device,) = service["deploy"]["resources"]["reservations"]["devices"]
        assert (device["capabilities"], service["build"]["args"]["STACK"]) == (["gpu"], "cuda")
        assert service["environment"]["HF_TOKEN"] == "hub-secret"
        assert service["environment"]["QUARTET_GPU_CLAIMS"] in [
            v["target"] for v in service["volumes"]
        ]


@pytest.mark.parametrize("file", ["compose.yaml", "compose.cpu.yaml"])
def test_each_variable_reaches_only_the_services_that_need_it(resolve, tmp_path, file):
    folder = shutil.copytree(ROOT / "deploy", tmp_path / "deploy")
    (folder / ".env").write_text("JUDGE_API_KEY=given\n")
    (folder / "coordinator.env").write_text("WANDB_ENTITY=given\nSEARCH_KEY=given\n")
    (folder / "reward.env").write_text("GRADER_KEY=given\n")
    (folder / "critic.env").write_text("NCCL_BUFFSIZE=given\n")
    from_shell = {
        "HF_TOKEN": {"coordinator", *SERVERS},
        "HF_ENDPOINT": {"coordinator", *SERVERS},
        "HF_HUB_OFFLINE": {"coordinator", *SERVERS},
        "OTEL_EXPORTER_OTLP_HEADERS": {"coordinator", *SERVERS},
        "NCCL_DEBUG": {"trainer", "critic", "rollout"},
        "NCCL_P2P_DISABLE": {"trainer", "critic", "rollout"},
        "WANDB_API_KEY": {"coordinator"},
        "WANDB_PROJECT": {"coordinator"},
        # These describe the host, or are none of Quartet's business.
        "HF_HOME": set(),
        "NCCL_SOCKET_IFNAME": set(),
        "AWS_SECRET_ACCESS_KEY": set(),
    }
    expected = from_shell | {
        "JUDGE_API_KEY": {"coordinator"},
        "WANDB_ENTITY": {"coordinator"},
        "SEARCH_KEY": {"coordinator"},
        "GRADER_KEY": {"reward"},
        "NCCL_BUFFSIZE": {"critic"},
    }
    shell = dict.fromkeys(from_shell, "given") | {"COMPOSE_PROFILES": "telemetry,ppo"}
    project = resolve(file, "compose.custom-reward.yaml", folder=folder, **shell)
    environments = {
        name: service.get("environment", {}) for name, service in project["services"].items()
    }
    assert expected == {
        variable: {
            name
            for name, environment in environments.items()
            if environment.get(variable) == "given"
        }
        for variable in expected
    }
    # One that is not set stays unset, since an empty value would replace its default.
    assert "NCCL_CUMEM_ENABLE" not in environments["trainer"]


@pytest.mark.parametrize("options", [{}, {"QUARTET_SERVE_OPTIONS": "--trust-remote-code"}])
def test_the_services_run_a_models_code_only_by_their_options(resolve, options):
    services = resolve("compose.yaml", COMPOSE_PROFILES="ppo", **options)["services"]
    trusting = {name for name, s in services.items() if "--trust-remote-code" in s["command"]}
    assert trusting == (set(SERVERS) if options else set())
