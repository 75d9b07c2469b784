import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig

from quartet.errors import InputError
from quartet_coordinator.sizing.placement import Placement
from quartet_coordinator.sizing.ray_layout import Layout
from quartet_coordinator.sizing.roles import training_roles
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import StepShape, Workload

LLAMA = AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"])
SHAPES = dict.fromkeys(["trainer", "critic", "rollout"], Shape.of(LLAMA))


def plan(config, nodes):
    free = {name: sum(node.get(name, 0) for node in nodes) for name in ("GPU", "CPU", "a", "b")}
    return Layout.plan(
        Workload(config, StepShape(1, 1, 1, 1, 2), training_roles(config), SHAPES, []), nodes, free
    )


def bundle_indices(config, gpus):
    layout = plan(config, [{"GPU": gpus, "CPU": 16, "a": 1, "b": 1}])
    indices = {}
    for placement, positions in zip(layout.placements, layout.positions, strict=True):
        indices.setdefault(placement.role, []).extend(position.bundle for position in positions)
    return indices, layout.bundles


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
    indices, bundles = bundle_indices(configure("ray.address=auto", *overrides), 8)
    assert (len(indices["trainer"]), len(indices["rollout"])) == (trainer, rollout)
    assert not set(indices["trainer"]) & set(indices["rollout"])
    assert bundles == [{"GPU": 1}] * gpus


def test_colocated_roles_are_on_every_gpu(configure):
    indices, _ = bundle_indices(
        configure("ray.address=auto", "placement.colocate=true", "algorithm=ppo"), 4
    )
    assert indices["trainer"] == indices["critic"] == indices["rollout"] == [0, 1, 2, 3]


def test_pools_tie_bundles_to_nodes_and_a_cluster_without_gpus_gives_cpus(configure):
    indices, bundles = bundle_indices(
        configure(
            "ray={address='auto', pools={trainer='a', rollout='b'}}",
            "train.ranks=1",
            "rollout.replicas=1",
        ),
        0,
    )
    assert [set(bundles[indices[role][0]]) for role in indices] == [
        {"CPU", "a"},
        {"CPU", "b"},
        {"CPU"},
    ]


def test_too_few_gpus_are_never_shared_unasked(configure):
    with pytest.raises(InputError, match="needs 2 GPUs, and 1 are free"):
        bundle_indices(configure("ray.address=auto"), 1)


GPU_LISTS = st.lists(st.integers(0, 11), min_size=1, max_size=4, unique=True).map(tuple)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(trainer=GPU_LISTS, replicas=st.lists(GPU_LISTS, max_size=4))
def test_a_replica_is_in_one_bundle_and_each_gpu_has_one_slot(configure, trainer, replicas):
    placements = [Placement("trainer", trainer, len(trainer))]
    placements += [Placement("rollout", gpus) for gpus in replicas]
    layout = Layout.of(placements, configure("ray.address=auto").ray)
    assert all(
        len({position.bundle for position in positions}) == 1 for positions in layout.positions[1:]
    )
    pairs = {
        (gpu, (position.bundle, position.gpu))
        for placement, positions in zip(placements, layout.positions, strict=True)
        for gpu, position in zip(placement.gpus, positions, strict=True)
    }
    reserved = [
        (at, gpu) for at, bundle in enumerate(layout.bundles) for gpu in range(bundle["GPU"])
    ]
    assert sorted(position for _, position in pairs) == reserved
    assert len(reserved) == len(set(trainer).union(*replicas))


def test_a_replica_needs_a_node_of_its_pool_that_is_large_enough(configure):
    counts = ["train.ranks=2", "rollout.replicas=1", "rollout.tensor_parallel=4"]
    nodes = [{"GPU": 4, "CPU": 1, "a": 1}, *[{"GPU": 2, "CPU": 1, "b": 1}] * 2]
    fitting = plan(configure("ray={address='auto', pools={rollout='a'}}", *counts), nodes)
    assert fitting.describe() == "3 x (1 GPU), 1 x (4 GPU, a)"
    with pytest.raises(InputError, match="needs 4 GPUs on one node, and the largest has 2; lower"):
        plan(configure("ray={address='auto', pools={rollout='b'}}", *counts), nodes)
