"""A run's services as the bundles of a Ray placement group. Nothing here needs Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from quartet.errors import InputError
from quartet_coordinator.settings.deployment import RayConfig
from quartet_coordinator.sizing.choice import choose, widths_for
from quartet_coordinator.sizing.hardware import GPUS, Hardware
from quartet_coordinator.sizing.placement import Placement, place, roles_to_start
from quartet_coordinator.sizing.roles import holds_models
from quartet_coordinator.sizing.workload import Workload

# This amount ties a bundle to the nodes that have a resource, without using the resource up.
_TRACE_AMOUNT = 0.001
_WIDTH_SETTINGS = {
    "rollout": "rollout.tensor_parallel or rollout.pipeline_parallel",
    "reward": "placement.reward_gpus",
}

# A bundle holds amounts of Ray resources, all on one node.
Bundle = dict[str, float]


@dataclass(frozen=True)
class BundlePosition:
    """It says where a trainer rank runs, or where one of a replica's GPUs is."""

    bundle: int
    gpu: int | None = None  # This is an index among the bundle's GPUs.


@dataclass(frozen=True)
class Layout:
    placements: Sequence[Placement]
    bundles: Sequence[Bundle]
    positions: Sequence[Sequence[BundlePosition]]  # There is one list for each placement.

    @classmethod
    def plan(
        cls, workload: Workload, nodes: Sequence[Mapping[str, float]], free: Mapping[str, float]
    ) -> Self:
        """`nodes` has all the resources of each node, and `free` the cluster's unused ones."""
        config, total = workload.config, _sum(nodes)
        if total.get("GPU"):
            placements = _place(workload, _hardware(total), int(free.get("GPU", 0)))
        elif config.ray.gpus == "auto":
            placements = place(config, workload.roles, 0)
        else:
            raise InputError(f"ray.gpus is {config.ray.gpus}, but the Ray cluster has no GPU")
        layout = cls.of(placements, config.ray)
        for resource, amount in _sum(layout.bundles).items():
            if amount > free.get(resource, 0):
                raise _too_small(f"{amount:g} of {resource}", free.get(resource, 0))
        layout._check_node_sizes(nodes)
        return layout

    @classmethod
    def of(cls, placements: Sequence[Placement], ray: RayConfig) -> Self:
        """GPUs that must be on one node share a bundle. A process without a GPU gets a new one."""
        bundles: list[Bundle] = []
        position_of: dict[int, BundlePosition] = {}
        for gpus in _gpus_by_bundle(placements):
            for index, gpu in enumerate(gpus):
                position_of[gpu] = BundlePosition(len(bundles), index)
            bundles.append({"GPU": len(gpus)})
        positions = []
        for placement in placements:
            taken = [position_of[gpu] for gpu in placement.gpus]
            if not taken:
                taken = [BundlePosition(len(bundles) + rank) for rank in range(placement.ranks)]
                bundles += [{"CPU": 1} for _ in taken]
            if pool := dict(ray.pools.items()).get(placement.role):  # type: ignore[call-overload]
                for position in taken:
                    bundles[position.bundle][pool] = _TRACE_AMOUNT
            positions.append(taken)
        return cls(placements, bundles, positions)

    def describe(self) -> str:
        """Lists the bundles, as in "2 x (4 GPU), 48 x (1 GPU, h100)"."""
        kinds = Counter(
            ", ".join(name if n == _TRACE_AMOUNT else f"{n:g} {name}" for name, n in bundle.items())
            for bundle in self.bundles
        )
        return ", ".join(f"{count} x ({kind})" for kind, count in kinds.items())

    def _check_node_sizes(self, nodes: Sequence[Mapping[str, float]]) -> None:
        replicas = [
            (placement, self.bundles[positions[0].bundle])
            for placement, positions in zip(self.placements, self.positions, strict=True)
            if _spans_gpus(placement)
        ]
        for replica, bundle in sorted(replicas, key=lambda pair: -len(pair[0].gpus)):
            eligible = (node for node in nodes if bundle.keys() <= node.keys())
            largest = max((node["GPU"] for node in eligible), default=0)
            if bundle["GPU"] > largest:
                is_shared = bundle["GPU"] > len(replica.gpus)
                others = ", with those that share its GPUs," if is_shared else ""
                raise InputError(
                    f"a {replica.role} replica{others} needs {bundle['GPU']:g} GPUs on one node, "
                    f"and the largest has {largest:g}; lower {_WIDTH_SETTINGS[replica.role]}"
                )


def _spans_gpus(placement: Placement) -> bool:
    """Returns whether one process has several GPUs. A trainer has a process for each GPU."""
    return len(placement.gpus) > placement.ranks


def _gpus_by_bundle(placements: Sequence[Placement]) -> list[list[int]]:
    """A replica's GPUs stay together, and so do those of replicas that share a GPU."""
    groups = [{gpu} for gpu in {gpu for placement in placements for gpu in placement.gpus}]
    for replica in filter(_spans_gpus, placements):
        joined = {gpu for group in groups if group.intersection(replica.gpus) for gpu in group}
        groups = [joined, *(group for group in groups if group.isdisjoint(joined))]
    return sorted(map(sorted, groups))


def _sum(resources: Sequence[Mapping[str, float]]) -> Mapping[str, float]:
    return sum(map(Counter, resources), Counter[str]())


def _too_small(needed: str, free: float) -> InputError:
    return InputError(
        f"the Ray cluster is too small: the run needs {needed}, and {free:g} are free; add nodes, "
        "lower train.ranks or rollout.replicas, or set placement.colocate"
    )


def _hardware(resources: Mapping[str, float]) -> Hardware:
    """Ray names a kind of GPU, but not its memory, so this assumes the largest of that kind."""
    kinds = {name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")}
    known = [gpu for name, gpu in GPUS.items() if name.partition("-")[0] in kinds]
    return max(known, key=lambda gpu: gpu.memory, default=Hardware("GPU", float("inf")))


def _place(workload: Workload, hardware: Hardware, free: int) -> Sequence[Placement]:
    config, widths = workload.config, widths_for(workload, hardware, free)
    started = roles_to_start(config.services, workload.roles)
    colocate = config.placement.colocate is True
    ranks = config.train.ranks if "trainer" in started else 0
    replicas = config.rollout.replicas if "rollout" in started else 0
    least = [
        config.train.model_parallel_size if ranks == "auto" else ranks,
        widths.rollout * (1 if replicas == "auto" else replicas),
    ]
    reward = widths.reward if "reward" in started and holds_models(config, workload.roles) else 0
    chosen = [gpu for gpus in config.gpus.model_dump(exclude_none=True).values() for gpu in gpus]
    needed = max(chosen) + 1 if chosen else max(*least, reward) if colocate else sum(least)
    if (gpus := config.ray.gpus) != "auto":
        if gpus < needed:
            raise InputError(f"ray.gpus is {gpus}, but the run's ranks and replicas need {needed}")
    elif "auto" in (ranks, replicas) and not (config.gpus.trainer and config.gpus.rollout):
        gpus = max(free, needed)
    else:
        gpus = max(needed, min(free, needed + (0 if colocate or config.gpus.reward else reward)))
    if gpus > free:
        raise _too_small(f"{gpus} GPUs", free)
    return choose(workload, hardware, gpus).placements
