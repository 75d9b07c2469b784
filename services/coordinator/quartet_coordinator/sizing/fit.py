"""The settings under which services fit the devices that they are on."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.memory import (
    MICRO_BATCH_TOKENS,
    Memory,
    TrainerLayout,
    cache_per_token,
    colocated_memory,
    frozen_memory,
    number_bytes,
    replica_memory,
    trainer_memory,
)
from quartet_coordinator.sizing.workload import Workload

TRAINERS = ("trainer", "critic")
USABLE = 0.95
# Activations are kept, to save their recomputation, only until a GPU is this full.
_USABLE_FOR_SPEED = 0.9
# A micro-batch is halved to keep them only if its tokens times the hidden size stay this large.
_LEAST_HALVED_ACTIVATIONS = 1 << 24
# A replica takes the first share of a GPU that it has to itself, and else at least the second.
_SHARE_ALONE, _SHARE_CROWDED = 0.85, 0.3
# Below this size a GPU's matrix products slow down, and offloading costs less.
_LEAST_MICRO_BATCH = 4096
# A replica's cache must hold this many of the longest sequences. It must also hold the whole
# step, unless that would take more than this share of its GPUs.
_LEAST_CACHED, _LEAST_CACHE_SHARE = 4, 0.12


@dataclass(frozen=True)
class DeviceAssignment:
    role: str
    gpus: Sequence[Hashable] = ()
    ranks: int = 1

    def overlaps(self, other: "DeviceAssignment") -> bool:
        return other is not self and not set(self.gpus).isdisjoint(other.gpus)


@dataclass(frozen=True)
class MemoryPlan:
    sleeps: bool = False  # If so, the trainers and the services on their GPUs take turns.
    trainers: dict[str, TrainerLayout] = field(default_factory=dict)
    replica_share: float = _SHARE_ALONE  # It includes the `colocated_shares`.
    by_role: dict[str, Memory] = field(default_factory=dict)  # These are for one device.
    # These three add up all that shares a role's fullest device. They give the most bytes at any
    # time, the weights and state alone, and what is offloaded or asleep on the host.
    peak: dict[str, float] = field(default_factory=dict)
    floor: dict[str, float] = field(default_factory=dict)
    host: dict[str, float] = field(default_factory=dict)
    colocated_shares: dict[str, float] = field(default_factory=dict)

    def tight(self, hardware: Hardware) -> list[str]:
        return [role for role, peak in self.peak.items() if peak > USABLE * hardware.memory]

    def impossible(self, hardware: Hardware) -> list[str]:
        return [
            role
            for role, floor in self.floor.items()
            if floor > hardware.memory or (hardware.cuda and self.host[role] > hardware.host_share)
        ]

    @property
    def offloads(self) -> bool:
        return any(layout.offload != "none" for layout in self.trainers.values())


@dataclass(frozen=True)
class _Planner:
    workload: Workload
    assignments: Sequence[DeviceAssignment]
    hardware: Hardware

    def plan(self) -> MemoryPlan:
        """Services sleep if told to, or if awake they would not fit or would train slower."""
        config = self.workload.config
        if config.placement.sleep != "auto":
            return self._fastest_plan(sleeps=config.placement.sleep)
        awake = self._fastest_plan(sleeps=False)
        beside = roles_beside_rollout(self.assignments)
        if config.rollout.max_staleness or beside.isdisjoint(TRAINERS):
            return awake
        asleep = self._fastest_plan(sleeps=True)
        return asleep if awake.tight(self.hardware) or awake.trainers != asleep.trainers else awake

    def _fastest_plan(self, *, sleeps: bool) -> MemoryPlan:
        workload, hardware = self.workload, self.hardware
        ranks = {a.role: a.ranks for a in self.assignments if a.role in TRAINERS}
        memory = {
            a.role: self._inference_memory(a) for a in self.assignments if a.role not in ranks
        }
        share = _SHARE_ALONE
        if hardware.cuda and (replica := memory.get("rollout")):
            share = self._replica_share(memory, sleeps=sleeps)
            if hardware.memory < float("inf"):
                cache = max(0, share * hardware.memory - replica.weights - replica.transient)
                memory["rollout"] = replace(replica, state=cache)
        plans = [] if ranks else [MemoryPlan(sleeps, {}, share, memory)]
        # The critic moves to a smaller layout whenever the policy does.
        for candidates in zip(*map(self._candidate_layouts, ranks.values()), strict=False):
            layouts = dict(zip(ranks, candidates, strict=True))
            trained = {r: trainer_memory(workload, r, layouts[r], hardware) for r in layouts}
            plans.append(MemoryPlan(sleeps, layouts, share, trained | memory))
        plans = list(map(self._with_peaks, plans))
        fitting = [plan for plan in plans if ranks.keys().isdisjoint(plan.tight(hardware))]
        # Pinned buffers are rounded up, so a later layout may need less of the host's memory.
        best = min(fitting or plans[-1:], key=lambda plan: bool(plan.impossible(hardware)))
        sizes = colocated_memory(workload, hardware) if hardware.cuda else {}
        shares = {name: min(USABLE, max(0.01, sizes[name] / hardware.memory)) for name in sizes}
        return replace(best, colocated_shares=shares)

    def _inference_memory(self, assignment: DeviceAssignment) -> Memory:
        """Estimates a service that does not train. A rollout replica gets its smallest cache."""
        workload, hardware = self.workload, self.hardware
        role, gpus, tokens = assignment.role, len(assignment.gpus) or 1, workload.step.tokens
        if role != "rollout":
            shapes = workload.frozen if role == "reward" else [workload.shapes[role]]
            return frozen_memory(workload, shapes, gpus, hardware)
        if hardware.cuda:
            room = _LEAST_CACHE_SHARE * gpus * hardware.memory / cache_per_token(workload, hardware)
            tokens = max(_LEAST_CACHED * workload.step.longest, min(tokens, room))
        return replica_memory(workload, gpus, tokens, hardware)

    def _replica_share(self, memory: dict[str, Memory], *, sleeps: bool) -> float:
        if (chosen := self.workload.config.rollout.gpu_memory_fraction) != "auto":
            return chosen
        others, capacity = roles_beside_rollout(self.assignments), self.hardware.memory
        share = _SHARE_ALONE - sum(memory[role].total for role in others - {*TRAINERS}) / capacity
        if "rollout" in others or (others & {*TRAINERS} and not sleeps):
            share = _SHARE_CROWDED
        needed = (memory["rollout"].total - memory["rollout"].process) / capacity
        return min(USABLE, max(share, needed, 0.05))

    def _candidate_layouts(self, ranks: int) -> Iterator[TrainerLayout]:
        """Yields the layouts that the config allows, from the fastest to the smallest."""
        workload, hardware, train = self.workload, self.hardware, self.workload.config.train
        shapes = [shape for role, shape in workload.shapes.items() if role in TRAINERS]
        four_bit = workload.config.model.four_bit or any(shape.four_bit for shape in shapes)
        needs_zero = ranks > 1 or number_bytes(workload, hardware) != 4
        offloads = ["none", "optimizer", "all"] if hardware.cuda else ["none"]
        budgets = [MICRO_BATCH_TOKENS[hardware.cuda]]
        while budgets[-1] > _LEAST_MICRO_BATCH:
            budgets.append(budgets[-1] // 2)
        if train.micro_batch_tokens != "auto":
            budgets = [train.micro_batch_tokens]
        for offload in offloads if train.offload == "auto" else [train.offload]:
            lowest, usual = (1, 2) if needs_zero or offload != "none" else (0, 0)
            stages = [usual, 3] if train.zero_stage == "auto" else [max(lowest, train.zero_stage)]
            for stage in stages:
                if not ((stage < 3 and offload == "all") or (stage == 3 and four_bit)):
                    yield from (TrainerLayout(ranks, stage, offload, budget) for budget in budgets)

    def _with_peaks(self, plan: MemoryPlan) -> MemoryPlan:
        """Fills in `peak`, `floor` and `host` by adding up the roles that share each device."""
        memory, has_adapter = plan.by_role, self.workload.config.model.has_adapter
        vllm = "rollout" in memory and not self.workload.vllm_obstacle(self.hardware)
        peak, floor, host = (dict.fromkeys(memory, 0.0) for _ in range(3))
        floors = {r: m.weights if r == "rollout" else m.floor for r, m in memory.items()}
        roles: dict[Hashable, list[str]] = {}
        for assignment in self.assignments:
            for device in assignment.gpus or [assignment.role]:
                roles.setdefault(device, []).append(assignment.role)
        for sharing in set(map(tuple, roles.values())):
            for role in sharing:
                awake = [
                    r for r in sharing if not plan.sleeps or (r in TRAINERS) == (role in TRAINERS)
                ]
                load = sum(memory[r].total if r in awake else memory[r].process for r in sharing)
                if plan.sleeps and role == "rollout" and "trainer" in sharing and not has_adapter:
                    # During a weight sync, both have their weights on the device.
                    weights = memory[role].weights + memory["trainer"].weights
                    load = max(load, weights + sum(memory[r].process for r in sharing))
                peak[role] = max(peak[role], load)
                floor[role] = max(floor[role], sum(floors[r] for r in awake))
                on_host = set(sharing) - set(awake)
                if vllm and plan.sleeps and not set(sharing).isdisjoint(TRAINERS):
                    # Once vLLM has slept, it keeps the host's copy of its weights while awake too.
                    on_host.add("rollout")
                moved = (memory[r].host + (floors[r] if r in on_host else 0) for r in sharing)
                host[role] = max(host[role], sum(moved))
        return replace(plan, peak=peak, floor=floor, host=host)

    def keep_activations(self, plan: MemoryPlan, role: str) -> MemoryPlan:
        """Gives spare memory to layers, which then need no recomputation."""
        workload, hardware = self.workload, self.hardware
        shape, config, layout = workload.shapes[role], workload.config, plan.trainers[role]

        def most_layers(tokens: int) -> MemoryPlan:
            best = plan
            # Fewer than an eighth of the layers would save too little to be worth a fuller GPU.
            for count in range(-(-shape.layers // 8), shape.layers + 1):
                larger = replace(layout, micro_batch_tokens=tokens, kept_layers=count)
                memory = plan.by_role | {role: trainer_memory(workload, role, larger, hardware)}
                option = replace(plan, trainers=plan.trainers | {role: larger}, by_role=memory)
                option = self._with_peaks(option)
                if option.peak[role] > _USABLE_FOR_SPEED * hardware.memory - hardware.used:
                    break
                best = option
            return best

        whole, half = most_layers(layout.micro_batch_tokens), layout.micro_batch_tokens // 2
        # Recomputing all layers costs 20%. Twice as many micro-batches cost about 2%, unless each
        # moves the model's gradient or weights, or is too small to hide its kernels' launches.
        moves_little = layout.ranks == 1 or config.model.has_adapter
        moves_little = moves_little and layout.zero_stage < 3 and layout.offload == "none"
        is_large = half * shape.hidden >= _LEAST_HALVED_ACTIVATIONS
        if not (config.train.micro_batch_tokens == "auto" and moves_little and is_large):
            return whole
        halved = most_layers(half)
        gained = halved.trainers[role].kept_layers - whole.trainers[role].kept_layers
        return halved if gained >= shape.layers / 4 else whole


def roles_beside_rollout(assignments: Sequence[DeviceAssignment]) -> set[str]:
    """Returns the roles of the services that share a GPU with a rollout replica."""
    replicas = [assignment for assignment in assignments if assignment.role == "rollout"]
    return {other.role for other in assignments if any(map(other.overlaps, replicas))}


def fit(
    workload: Workload, assignments: Sequence[DeviceAssignment], hardware: Hardware
) -> MemoryPlan:
    """Returns the fastest settings that fit the devices, or the smallest if none does."""
    planner = _Planner(workload, assignments, hardware)
    plan, is_auto = planner.plan(), workload.config.train.activation_checkpointing == "auto"
    if is_auto and hardware.cuda and hardware.memory < float("inf"):
        for role in TRAINERS:
            if role in plan.trainers and workload.shapes[role].is_plain:
                plan = planner.keep_activations(plan, role)
    return plan
