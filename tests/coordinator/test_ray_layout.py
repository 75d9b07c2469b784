import pytest
from transformers import AutoConfig

from quartet.errors import InputError
from quartet_coordinator.launch.ray_layout import Layout
from quartet_coordinator.sizing.demand import Demand, Work
from quartet_coordinator.sizing.shape import Shape

SHAPES = dict.fromkeys(["trainer", "critic", "rollout"], Shape.of(AutoConfig.for_model("llama")))


def seats(config, gpus):
    resources = {"GPU": gpus, "CPU": 16, "a": 1, "b": 1}
    layout = Layout.plan(Demand(config, Work(1, 1, 1, 1, 2), SHAPES, []), resources, resources)
    found = {}
    for placement, bundles in zip(layout.placements, layout.seats, strict=True):
        found.setdefault(placement.role, []).extend(bundles)
    return found, layout.bundles


@pytest.mark.parametrize(
    ("overrides", "trainer", "rollout", "gpus"),
    [
        ([], 4, 3, 8),
        (["ray.gpus=4"], 2, 1, 4),
        (["train.ranks=2", "rollout.replicas=3"], 2, 3, 6),
        (["train.ranks=4", "rollout.replicas=4"], 4, 4, 8),
        (["gpus={trainer=[0], rollout=[1], reward=[1]}"], 1, 1, 2),
    ],
)
def test_it_takes_what_the_run_needs_and_keeps_the_roles_apart(
    configure, overrides, trainer, rollout, gpus
):
    found, bundles = seats(configure("ray.address=auto", *overrides), 8)
    assert (len(found["trainer"]), len(found["rollout"])) == (trainer, rollout)
    assert not set(found["trainer"]) & set(found["rollout"])
    assert bundles == [{"GPU": 1}] * gpus


def test_colocated_roles_are_on_every_gpu(configure):
    found, _ = seats(configure("ray.address=auto", "placement.colocate=true", "algorithm=ppo"), 4)
    assert found["trainer"] == found["critic"] == found["rollout"] == [0, 1, 2, 3]


def test_pools_tie_bundles_to_nodes_and_a_cluster_without_gpus_gives_cpus(configure):
    found, bundles = seats(
        configure(
            "ray={address='auto', pools={trainer='a', rollout='b'}}",
            "train.ranks=1",
            "rollout.replicas=1",
        ),
        0,
    )
    assert [set(bundles[found[role][0]]) for role in found] == [{"CPU", "a"}, {"CPU", "b"}, {"CPU"}]


def test_too_few_gpus_are_never_shared_unasked(configure):
    with pytest.raises(InputError, match="needs 2 GPUs, and 1 are free"):
        seats(configure("ray.address=auto"), 1)
