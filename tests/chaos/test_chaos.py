"""Faults at every phase. `make chaos` runs the long forms; CHAOS_SEED varies them."""

import os
import subprocess
import time
from collections import Counter

import psutil
import pytest

from tests.chaos.sites import Hosts, Launched
from tests.chaos.storm import Storm
from tests.support.hosts import Network
from tests.support.runs import Run

SEED = int(os.environ.get("CHAOS_SEED", 0))
REPLICAS = ["rollout.replicas=2", "weights.transport=collective"]
# At the usual rate a tiny policy can move further in two updates than train.max_logprob_gap allows.
AHEAD = ["rollout.max_staleness=2", "train.learning_rate=1e-3"]


@pytest.fixture
def model(tiny):
    """Its embedding fills several buckets, so that a sync and a save last long enough to hit."""
    return tiny("gpt2", n_positions=40_000)


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600m", "none", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_run_that_loses_each_of_its_services_ends_as_if_it_had_not(tmp_path, model):
    storm = Storm(tmp_path / "runs", model, Launched([]), [*REPLICAS, "train.kl_coef=0"])
    storm.weather(
        [
            ("SIGKILL", "rollout", "syncing"),
            ("failing writes", "trainer", "training"),
            ("SIGKILL", "reward", "waiting"),
            ("failing scorer", "", "training"),
            ("SIGKILL", "trainer", "saving"),
            ("SIGSTOP", "rollout", "training"),
        ]
    )
    storm.assert_each_prompt_once_an_epoch()
    storm.assert_same_as_a_calm_run()
    assert "was not written, and the run goes on" in storm.said
    assert "Going back to step" in storm.said


def summarise(storm, count):
    # A few may miss a process that had just died.
    assert sum(storm.tally.values()) >= count - 2
    print(f"\n{sum(storm.tally.values())} faults in {storm.steps} steps")
    for part in range(3):
        totals = Counter(key[part] for key in storm.tally.elements() if key[part])
        print(", ".join(f"{name} {count}" for name, count in totals.most_common()))


@pytest.mark.chaos
def test_a_run_that_starts_its_own_services(disk, model):
    site = Launched(["trainer", "rank", "rollout", "reward"])
    settings = ["rollout.replicas=2", "train.ranks=2", "train.zero_stage=3", "train.kl_coef=0"]
    storm = Storm(disk / "runs", model, site, settings, disk)
    storm.weather(storm.schedule(30, SEED), SEED)
    storm.assert_each_prompt_once_an_epoch()
    storm.assert_same_as_a_calm_run()
    summarise(storm, 30)


@pytest.mark.chaos
def test_a_run_that_learns_from_pairs(disk, model):
    settings = ["algorithm=dpo", "rewards=[]", "train.batch_size=2", "model.lora_rank=4"]
    storm = Storm(disk / "runs", model, Launched(["trainer"]), settings, disk)
    storm.weather(storm.schedule(10, SEED + 1), SEED)
    storm.assert_same_as_a_calm_run()
    summarise(storm, 10)


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("count", "roles", "settings"),
    [
        (70, ["trainer", "critic", "rollout", "rollout", "reward", "reward"], ["algorithm=ppo"]),
        (
            100,
            ["trainer", "rollout", "rollout", "reward"],
            [*AHEAD, "train.kl_coef=0", "weights.transport=stream"],
        ),
    ],
    ids=["synchronous PPO", "asynchronous GRPO"],
)
def test_a_run_on_separate_hosts(tmp_path, disk, model, certs, count, roles, settings):
    with Network(tmp_path) as network:
        storm = Storm(disk / "runs", model, Hosts(network, certs, disk, roles), settings, disk)
        storm.weather(storm.schedule(count, SEED + len(roles)), SEED)
        storm.assert_each_prompt_once_an_epoch()
        if "critic" in roles:
            storm.assert_same_as_a_calm_run()
        else:
            assert max(row["staleness/max"] for row in storm.run.metrics) == 2
    summarise(storm, count)


def holdings(processes):
    maps = [mapping for process in processes for mapping in process.memory_maps()]
    return {
        "MiB": sum(mapping.anonymous for mapping in maps) >> 20,
        "shared MiB": sum(mapping.size for mapping in maps if mapping.path.startswith("/dev/shm"))
        >> 20,
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
    }


@pytest.mark.chaos
def test_five_thousand_steps_leak_nothing(tmp_path, tiny):
    run, seen = Run(tmp_path, tiny()), {}
    with (tmp_path / "output").open("w") as output:
        process = run.start(
            "train.steps=5020", "rollout.replicas=2", "train.learning_rate=1e-5", stdout=output
        )
    for step in (510, 1010, 2010, 3010, 4010, 5010):
        while run.step < step:
            assert process.poll() is None
            time.sleep(0.1)
        coordinator = psutil.Process(process.pid)
        seen[step] = holdings([coordinator, *coordinator.children(recursive=True)])
        print(step, seen[step])
    assert process.wait() == 0
    first, last = seen[1010], seen[5010]
    assert last["MiB"] < 1.02 * first["MiB"]
    assert last["shared MiB"] == first["shared MiB"]
    assert last["descriptors"] <= first["descriptors"] + 2
    assert last["threads"] <= first["threads"] + 8
