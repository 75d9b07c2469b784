"""Resources held on a Ray cluster, as a placement group."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from quartet.concurrency import together
from quartet_coordinator.cluster.launchers.ray_actor import ServiceActor
from quartet_coordinator.sizing.ray_layout import Bundle, BundlePosition

_PLACING_SECONDS = 15


@dataclass(frozen=True)
class Reservation:
    """Ray moves the bundles of a lost node to another, each of them whole."""

    group: Any
    bundle_indices: Sequence[int]  # These are the requested bundles' indices in the group.

    @classmethod
    async def make(cls, bundles: Sequence[Bundle]) -> Self | None:
        """Returns None if the free resources cannot hold the bundles."""
        group = ray.util.placement_group(list(bundles), strategy="PACK")
        if not await asyncio.to_thread(group.wait, _PLACING_SECONDS):
            ray.util.remove_placement_group(group)
            return None
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        # Equal bundles are handed out node by node, starting with the node that has most of them,
        # so that the trainer lies on few nodes and its neighbouring ranks share one.
        kinds = [(nodes[index], frozenset(bundle.items())) for index, bundle in enumerate(bundles)]
        counts = Counter(kinds)
        unused = sorted(range(len(bundles)), key=lambda at: (-counts[kinds[at]], nodes[at]))
        indices = [unused.pop([bundles[at] for at in unused].index(bundle)) for bundle in bundles]
        return cls(group, indices)

    def start_actor(self, position: BundlePosition) -> Any:
        return ray.remote(ServiceActor).options(**self._options(position.bundle, gpus=0)).remote()

    async def gpus(self, positions: Sequence[BundlePosition]) -> list[str]:
        """Returns each position's GPU as CUDA_VISIBLE_DEVICES names it, or "" if it has none."""
        bundles = list({position.bundle for position in positions if position.gpu is not None})
        names = dict(zip(bundles, await together(map(self._gpus_in, bundles)), strict=True))
        return ["" if at.gpu is None else names[at.bundle][at.gpu] for at in positions]

    def release(self) -> None:
        ray.util.remove_placement_group(self.group)

    async def _gpus_in(self, bundle: int) -> list[str]:
        # Ray cannot give an actor a chosen GPU of a bundle. So a short task takes them all and
        # reports their names, and the group goes on holding them for the services.
        count = self.group.bundle_specs[self.bundle_indices[bundle]]["GPU"]
        task: Any = ray.remote(lambda: ray.get_gpu_ids())
        names = map(str, await task.options(**self._options(bundle, gpus=count)).remote())
        # Every service that shares the bundle must number its GPUs alike.
        return sorted(names, key=lambda name: (len(name), name))

    def _options(self, bundle: int, gpus: float) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self.group, self.bundle_indices[bundle])
        return {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": strategy}
