"""A run's services as the bundles of a Ray placement group. Nothing here needs Ray."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from quartet.errors import InputError
from quartet_coordinator.config.schema import Config, GpuPlan
from quartet_coordinator.launch.placement import Placement, place, roles_to_start
from quartet_coordinator.needs import holds_models

# Enough to tie a bundle to the nodes that have a resource, and too little to use it up.
_TRACE_AMOUNT = 0.001


@dataclass(frozen=True)
class Layout:
    placements: Sequence[Placement]
    bundles: Sequence[dict[str, float]]
    seats: Sequence[Sequence[int]]  # for each placement, the bundle of each of its ranks

    @classmethod
    def plan(cls, config: Config, total: Mapping[str, float], free: Mapping[str, float]) -> Self:
        """One bundle for each GPU, and one for each process that needs none."""
        placements = _place(config, int(free.get("GPU", 0))) if total.get("GPU") else None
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
        "lower train.ranks or rollout.replicas, or set ray.colocate"
    )


def _place(config: Config, free: int) -> list[Placement]:
    ray, starts = config.ray, roles_to_start(config)
    counts = [
        count if role in starts else 0
        for role, count in (("trainer", config.train.ranks), ("rollout", config.rollout.replicas))
    ]
    least = [count if isinstance(count, int) else 1 for count in counts]
    reward = holds_models(config) and "reward" in starts
    chosen = [gpu for gpus in config.gpus.model_dump(exclude_none=True).values() for gpu in gpus]
    needed = max(chosen) + 1 if chosen else max(least) if ray.colocate else sum(least)
    if ray.gpus != "auto":
        gpus = ray.gpus
        if gpus < needed:
            raise InputError(f"ray.gpus is {gpus}, but the run's ranks and replicas need {needed}")
    elif "auto" in counts and not (config.gpus.trainer and config.gpus.rollout):
        gpus = max(free, needed)
    else:
        gpus = max(
            needed, min(free, needed + (reward and not (ray.colocate or config.gpus.reward)))
        )
    if gpus > free:
        raise _too_small(f"{gpus} GPUs", free)
    if ray.colocate:
        ranks, replicas = (gpus if count == "auto" else int(count) for count in counts)
        plan = GpuPlan(
            trainer=list(range(ranks)) or None,
            rollout=list(range(gpus - replicas, gpus)) or None,
            reward=[gpus - 1] if reward else None,
        )
        config = config.model_copy(update={"gpus": plan})
    return place(config, gpus)
