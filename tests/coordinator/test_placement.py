import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.client.weight_sync import plan_routes
from quartet.errors import InputError
from quartet.v1.types_pb2 import TRANSPORT_COLLECTIVE, TRANSPORT_SHARED, TRANSPORT_STREAM, Device
from quartet_coordinator.sizing.placement import place
from quartet_coordinator.sizing.roles import training_roles


def layout(config, gpus):
    roles = {}
    for placement in place(config, training_roles(config), gpus):
        roles.setdefault(placement.role, []).extend(placement.gpus)
    return roles


@pytest.mark.parametrize(
    ("gpus", "overrides", "trainer", "rollout", "reward"),
    [
        (1, [], [0], [0], [0]),
        (2, [], [0], [1], [1]),
        (3, [], [0], [1], [2]),
        (8, [], [0, 1, 2, 3], [4, 5, 6], [7]),
        (8, ["train.ranks=6"], [0, 1, 2, 3, 4, 5], [6], [7]),
        (4, ["train.ranks=4"], [0, 1, 2, 3], [3], [3]),
        (4, ["rollout.replicas=1"], [0, 1], [2], [3]),
        (4, ["gpus.rollout=[0]"], [1, 2], [0], [3]),
        (4, ["train.kl_coef=0", "rewards=[{rule='exact'}]"], [0, 1], [2, 3], []),
    ],
)
def test_gpus_are_shared_out(configure, gpus, overrides, trainer, rollout, reward):
    assert layout(configure(*overrides), gpus) == {
        "trainer": trainer,
        "rollout": rollout,
        "reward": reward,
    }


@given(st.integers(1, 16), st.sampled_from(["grpo", "ppo"]))
def test_no_gpu_is_left_idle(configure, gpus, algorithm):
    roles = layout(configure(f"algorithm={algorithm}"), gpus)
    assert {gpu for taken in roles.values() for gpu in taken} == set(range(gpus))
    assert ("critic" in roles) == (algorithm == "ppo")


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.ranks=3"],
        ["gpus.trainer=[2]"],
        ["gpus.rollout=[0,0]"],
        ["train.ranks=2", "gpus.trainer=[0]"],
    ],
)
def test_an_impossible_layout_is_refused(configure, overrides):
    with pytest.raises(InputError, match="GPUs"):
        place(config := configure(*overrides), training_roles(config), 2)


def test_a_replica_on_a_ranks_gpu_is_fed_by_that_rank():
    a, b, c, d = (Device(host="node", gpu=name) for name in "abcd")
    assert plan_routes([a, b], [c, b, d, a], "auto") == {
        (TRANSPORT_COLLECTIVE, 0): [0, 2],
        (TRANSPORT_SHARED, 1): [1],
        (TRANSPORT_SHARED, 0): [3],
    }
    for replicas, transport in [
        ([a], "collective"),
        ([c, c], "collective"),
        ([c], "shared"),
        ([Device(host="node")], "collective"),
    ]:
        with pytest.raises(InputError):
            plan_routes([a, b], replicas, transport)


def test_a_replica_that_no_collective_can_reach_is_streamed_to():
    a, b = (Device(host="node", gpu=name) for name in "ab")
    same_gpu_in_another_container, cpu = Device(host="other", gpu="a"), Device(host="laptop")
    assert plan_routes([a], [b, b, same_gpu_in_another_container, cpu], "auto") == {
        (TRANSPORT_COLLECTIVE, 0): [0],
        (TRANSPORT_STREAM, 0): [1, 2, 3],
    }
    assert plan_routes([a], [a, b], "stream") == {(TRANSPORT_STREAM, 0): [0, 1]}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["services.trainer=a:1", "train.ranks=16"], {"rollout": [0, 1, 2], "reward": [3]}),
        (["services.rollout=['a:1']"], {"trainer": [0, 1, 2], "reward": [3]}),
        (["algorithm=sft", "rewards=[]"], {"trainer": [0, 1, 2, 3]}),
        (["algorithm=dpo", "rewards=[]"], {"trainer": [0, 1, 2], "reward": [3]}),
    ],
)
def test_no_gpu_is_kept_for_a_service_that_is_not_started(configure, overrides, expected):
    assert layout(configure(*overrides), 4) == expected
