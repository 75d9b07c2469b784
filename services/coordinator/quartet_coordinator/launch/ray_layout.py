"""A run's services as the bundles of a Ray placement group. Nothing here needs Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from quartet.errors import InputError
from quartet_coordinator.launch.placement import Placement, place, roles_to_start, team_size
from quartet_coordinator.needs import holds_models
from quartet_coordinator.sizing.choice import choose, widths_for
from quartet_coordinator.sizing.demand import Demand
from quartet_coordinator.sizing.hardware import GPUS, Hardware

# Enough to tie a bundle to the nodes that have a resource, and too little to use it up.
_TRACE_AMOUNT = 0.001


@dataclass(frozen=True)
class Layout:
    placements: Sequence[Placement]
    bundles: Sequence[dict[str, float]]
    seats: Sequence[Sequence[int]]  # for each placement, the bundle of each rank or GPU

    @classmethod
    def plan(cls, demand: Demand, total: Mapping[str, float], free: Mapping[str, float]) -> Self:
        """One bundle for each GPU, and one for each process that needs none."""
        config, hardware = demand.config, _hardware(total)
        placements = _place(demand, hardware, int(free.get("GPU", 0))) if total.get("GPU") else None
        if placements is None and config.ray.gpus != "auto":
            raise InputError(f"ray.gpus is {config.ray.gpus}, but the Ray cluster has no GPU")
        placements = place(config, 0) if placements is None else placements
        bundles: dict[object, dict[str, float]] = {}
        seats = []
        for placement in placements:
            keys = placement.gpus or [object() for _ in range(placement.ranks)]
            for key in keys:
                bundle = bundles.setdefault(key, {"GPU": 1} if placement.gpus else {"CPU": 1})
                if pool := dict(config.ray.pools.items()).get(placement.role):  # type: ignore[call-overload]
                    bundle[pool] = _TRACE_AMOUNT
            seats.append([list(bundles).index(key) for key in keys])
        needed: Counter[str] = Counter()
        for bundle in bundles.values():
            needed.update(bundle)
        for resource, amount in needed.items():
            if amount > free.get(resource, 0):
                raise _too_small(f"{amount:g} of {resource}", free.get(resource, 0))
        return cls(placements, list(bundles.values()), seats)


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


def _place(demand: Demand, hardware: Hardware, free: int) -> Sequence[Placement]:
    config, widths = demand.config, widths_for(demand, hardware, free)
    starts, colocate = roles_to_start(config), config.placement.colocate is True
    ranks = config.train.ranks if "trainer" in starts else 0
    replicas = config.rollout.replicas if "rollout" in starts else 0
    least = [
        team_size(config) if ranks == "auto" else ranks,
        widths.rollout * (1 if replicas == "auto" else replicas),
    ]
    reward = widths.reward * (holds_models(config) and "reward" in starts)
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
    return choose(demand, hardware, gpus).placements
