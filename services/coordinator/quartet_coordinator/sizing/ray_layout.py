"""A run's services as the bundles of a Ray placement group. Nothing here needs Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from quartet.errors import InputError
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.choice import choose, widths_for
from quartet_coordinator.sizing.hardware import GPUS, Hardware
from quartet_coordinator.sizing.placement import (
    Placement,
    model_parallel_size,
    place,
    roles_to_start,
)
from quartet_coordinator.sizing.roles import holds_models
from quartet_coordinator.sizing.workload import Workload

# Enough to tie a bundle to the nodes that have a resource, and too little to use it up.
_TRACE_AMOUNT = 0.001
_WIDTH_SETTINGS = {
    "rollout": "rollout.tensor_parallel or rollout.pipeline_parallel",
    "reward": "placement.reward_gpus",
}

# Amounts of Ray resources, all of which lie on one node.
Bundle = dict[str, float]


@dataclass(frozen=True)
class BundlePosition:
    """Where a trainer rank runs, or where one of a replica's GPUs is."""

    bundle: int
    gpu: int | None = None  # among the bundle's


@dataclass(frozen=True)
class Layout:
    placements: Sequence[Placement]
    bundles: Sequence[Bundle]
    positions: Sequence[Sequence[BundlePosition]]  # for each placement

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
        layout = cls.of(config, placements)
        for resource, amount in _sum(layout.bundles).items():
            if amount > free.get(resource, 0):
                raise _too_small(f"{amount:g} of {resource}", free.get(resource, 0))
        layout._check_node_sizes(nodes)
        return layout

    @classmethod
    def of(cls, config: Config, placements: Sequence[Placement]) -> Self:
        """GPUs that must be on one node share a bundle. A process without a GPU has its own."""
        bundles: list[Bundle] = []
        position_of: dict[int, BundlePosition] = {}
        for gpus in _gpus_by_bundle(placements):
            position_of |= {
                gpu: BundlePosition(len(bundles), index) for index, gpu in enumerate(gpus)
            }
            bundles.append({"GPU": len(gpus)})
        positions = []
        for placement in placements:
            taken = [position_of[gpu] for gpu in placement.gpus]
            if not taken:
                taken = [BundlePosition(len(bundles) + rank) for rank in range(placement.ranks)]
                bundles += [{"CPU": 1} for _ in taken]
            if pool := dict(config.ray.pools.items()).get(placement.role):  # type: ignore[call-overload]
                for position in taken:
                    bundles[position.bundle][pool] = _TRACE_AMOUNT
            positions.append(taken)
        return cls(placements, bundles, positions)

    def describe(self) -> str:
        """The bundles, as in "2 x (4 GPU), 48 x (1 GPU, h100)"."""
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
                others = ", with those that share its GPUs," * (bundle["GPU"] > len(replica.gpus))
                raise InputError(
                    f"a {replica.role} replica{others} needs {bundle['GPU']:g} GPUs on one node, "
                    f"and the largest has {largest:g}; lower {_WIDTH_SETTINGS[replica.role]}"
                )


def _spans_gpus(placement: Placement) -> bool:
    """Whether it is one process on several GPUs. A trainer has a process for each."""
    return len(placement.gpus) > placement.ranks


def _gpus_by_bundle(placements: Sequence[Placement]) -> list[list[int]]:
    """A replica's GPUs stay together, and so do those of replicas that share a GPU."""
    groups = [{gpu} for gpu in {gpu for placement in placements for gpu in placement.gpus}]
    for replica in filter(_spans_gpus, placements):
        joined = {gpu for group in groups if group.intersection(replica.gpus) for gpu in group}
        groups = [joined, *(group for group in groups if group.isdisjoint(joined))]
    return sorted(map(sorted, groups))


def _sum(resources: Sequence[Mapping[str, float]]) -> Mapping[str, float]:
    total: Counter[str] = Counter()
    for amounts in resources:
        total.update(amounts)
    return total


def _too_small(needed: str, free: float) -> InputError:
    return InputError(
        f"the Ray cluster is too small: the run needs {needed}, and {free:g} are free; add nodes, "
        "lower train.ranks or rollout.replicas, or set placement.colocate"
    )


def _hardware(resources: Mapping[str, float]) -> Hardware:
    """Ray names a kind of GPU, but not its memory. Of several that it may be, the largest."""
    kinds = {name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")}
    known = [gpu for name, gpu in GPUS.items() if name.partition("-")[0] in kinds]
    return max(known, key=lambda gpu: gpu.memory, default=Hardware("GPU", float("inf")))


def _place(workload: Workload, hardware: Hardware, free: int) -> Sequence[Placement]:
    config, widths = workload.config, widths_for(workload, hardware, free)
    started, colocate = roles_to_start(config, workload.roles), config.placement.colocate is True
    ranks = config.train.ranks if "trainer" in started else 0
    replicas = config.rollout.replicas if "rollout" in started else 0
    least = [
        model_parallel_size(config) if ranks == "auto" else ranks,
        widths.rollout * (1 if replicas == "auto" else replicas),
    ]
    reward = widths.reward * (holds_models(config, workload.roles) and "reward" in started)
    chosen = [gpu for gpus in config.gpus.model_dump(exclude_none=True).values() for gpu in gpus]
    needed = max(chosen) + 1 if chosen else max(*least, reward) if colocate else sum(least)
    if (gpus := config.ray.gpus) != "auto":
        if gpus < needed:
            raise InputError(f"ray.gpus is {gpus}, but the run's ranks and replicas need {needed}")
    elif "auto" in (ranks, replicas) and not (config.gpus.trainer and config.gpus.rollout):
        gpus = max(free, needed)
    else:
        gpus = max(needed, min(free, needed + reward * (not (colocate or config.gpus.reward))))
    if gpus > free:
        raise _too_small(f"{gpus} GPUs", free)
    return choose(workload, hardware, gpus).placements
