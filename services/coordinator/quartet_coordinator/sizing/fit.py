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
# A micro-batch is halved for that only if its tokens times the model's width stay this large.
_LEAST_HALVED_ACTIVATIONS = 1 << 24
# A replica's share of its GPUs: if it has them to itself, and at least if it does not.
_SHARE_ALONE, _SHARE_CROWDED = 0.85, 0.3
# Below this a GPU's matrix products slow down, and offload is the smaller evil.
_LEAST_MICRO_BATCH = 4096
# A replica should have room for so many of the longest sequences, and for the step's or else this
# share of its GPUs.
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
    sleeps: bool = False  # the trainers and the services on their GPUs take turns
    trainers: dict[str, TrainerLayout] = field(default_factory=dict)
    replica_share: float = _SHARE_ALONE
    by_role: dict[str, Memory] = field(default_factory=dict)  # by role, on each of its devices
    # By role: the most that one of its devices holds at once, with all that are there.
    peak: dict[str, float] = field(default_factory=dict)
    floor: dict[str, float] = field(default_factory=dict)
    host: dict[str, float] = field(default_factory=dict)  # offloaded or asleep, for such a device
    colocated_shares: dict[str, float] = field(default_factory=dict)  # parts of `replica_share`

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


def _candidate_layouts(
    workload: Workload, ranks: int, hardware: Hardware
) -> Iterator[TrainerLayout]:
    """What the config leaves open, from the fastest to the smallest."""
    config, train = workload.config, workload.config.train
    four_bit = config.model.four_bit or any(
        shape.four_bit for role, shape in workload.shapes.items() if role in TRAINERS
    )
    plain = ranks == 1 and number_bytes(workload, hardware) == 4
    offloads: list[str] = ["none", "optimizer", "all"][: 3 if hardware.cuda else 1]
    for offload in offloads if train.offload == "auto" else [train.offload]:
        lowest = int(not (plain and offload == "none"))
        stages = [2 * lowest, 3] if train.zero_stage == "auto" else [max(lowest, train.zero_stage)]
        budgets = [MICRO_BATCH_TOKENS[hardware.cuda]]
        while budgets[-1] > _LEAST_MICRO_BATCH:
            budgets.append(budgets[-1] // 2)
        for stage in stages:
            if (stage < 3 and offload == "all") or (stage == 3 and four_bit):
                continue
            for budget in budgets if (own := train.micro_batch_tokens) == "auto" else [own]:
                yield TrainerLayout(ranks, stage, offload, int(budget))


def _inference_memory(
    workload: Workload, assignment: DeviceAssignment, hardware: Hardware
) -> Memory:
    """Of a service that is not a trainer; for a replica, the least that will do."""
    gpus = len(assignment.gpus) or 1
    if assignment.role == "rollout":
        tokens = workload.step.tokens
        if hardware.cuda:
            room = _LEAST_CACHE_SHARE * gpus * hardware.memory / cache_per_token(workload, hardware)
            tokens = max(_LEAST_CACHED * workload.step.longest, min(tokens, room))
        return replica_memory(workload, gpus, tokens, hardware)
    shapes = workload.frozen if assignment.role == "reward" else [workload.shapes[assignment.role]]
    return frozen_memory(workload, shapes, gpus, hardware)


def _with_peaks(
    plan: MemoryPlan,
    workload: Workload,
    assignments: Sequence[DeviceAssignment],
    hardware: Hardware,
) -> MemoryPlan:
    has_adapter = bool(workload.config.model.lora_rank)
    vllm = "rollout" in plan.by_role and not workload.vllm_obstacle(hardware)
    peak, floor = dict.fromkeys(plan.by_role, 0.0), dict.fromkeys(plan.by_role, 0.0)
    host, floors = (
        dict(peak),
        {r: m.weights if r == "rollout" else m.floor for r, m in plan.by_role.items()},
    )
    roles: dict[Hashable, list[str]] = {}
    for assignment in assignments:
        for device in assignment.gpus or [assignment.role]:
            roles.setdefault(device, []).append(assignment.role)
    for sharing in set(map(tuple, roles.values())):
        for role in sharing:
            awake = [r for r in sharing if not plan.sleeps or (r in TRAINERS) == (role in TRAINERS)]
            load = sum(
                plan.by_role[r].total if r in awake else plan.by_role[r].process for r in sharing
            )
            if plan.sleeps and role == "rollout" and "trainer" in sharing and not has_adapter:
                # In a sync, both have their weights there.
                weights = plan.by_role[role].weights + plan.by_role["trainer"].weights
                load = max(load, weights + sum(plan.by_role[r].process for r in sharing))
            peak[role] = max(peak[role], load)
            floor[role] = max(floor[role], sum(floors[r] for r in awake))
            on_host = set(sharing) - set(awake)
            if vllm and plan.sleeps and not set(sharing).isdisjoint(TRAINERS):
                # Once vLLM has slept, it keeps the host's copy of its weights while awake too.
                on_host.add("rollout")
            host_bytes = (plan.by_role[r].host + floors[r] * (r in on_host) for r in sharing)
            host[role] = max(host[role], sum(host_bytes))
    return replace(plan, peak=peak, floor=floor, host=host)


def _fit(
    workload: Workload, assignments: Sequence[DeviceAssignment], hardware: Hardware, sleeps: bool
) -> MemoryPlan:
    memory = {
        s.role: _inference_memory(workload, s, hardware)
        for s in assignments
        if s.role not in TRAINERS
    }
    share = _SHARE_ALONE
    if hardware.cuda and "rollout" in memory:
        replicas, least = [s for s in assignments if s.role == "rollout"], memory["rollout"]
        others = {s.role for s in assignments if any(map(s.overlaps, replicas))}
        share -= sum(memory[role].total for role in others - {*TRAINERS}) / hardware.memory
        crowded = "rollout" in others or (others & {*TRAINERS} and not sleeps)
        share = _SHARE_CROWDED if crowded else share
        needed = (least.total - least.process) / hardware.memory
        chosen = workload.config.rollout.gpu_memory_fraction
        share = min(USABLE, max(share, needed, 0.05)) if chosen == "auto" else chosen
        if hardware.memory < float("inf"):
            cache = max(0, share * hardware.memory - least.weights - least.transient)
            memory["rollout"] = replace(least, state=cache)
    trainers = [assignment for assignment in assignments if assignment.role in TRAINERS]
    plans = [MemoryPlan(sleeps, {}, share, memory)] * (not trainers)
    # A critic goes down the ladder with the policy.
    for layouts in zip(
        *(_candidate_layouts(workload, s.ranks, hardware) for s in trainers), strict=False
    ):
        chosen_layouts = {s.role: layout for s, layout in zip(trainers, layouts, strict=True)}
        memories = {
            r: trainer_memory(workload, r, layout, hardware) for r, layout in chosen_layouts.items()
        }
        plans.append(MemoryPlan(sleeps, chosen_layouts, share, memories | memory))
    plans = [_with_peaks(plan, workload, assignments, hardware) for plan in plans]
    fitting = [plan for plan in plans if not set(plan.tight(hardware)) & {*TRAINERS}] or plans[-1:]
    # Pinned buffers are rounded, so the host may hold a later layout where it cannot an earlier.
    best = min(fitting, key=lambda plan: bool(plan.impossible(hardware)))
    colocated_models = colocated_memory(workload, hardware).items() if hardware.cuda else ()
    shares = {
        name: min(USABLE, max(0.01, size / hardware.memory)) for name, size in colocated_models
    }
    return replace(best, colocated_shares=shares)


def _keep_activations(
    plan: MemoryPlan,
    role: str,
    workload: Workload,
    assignments: Sequence[DeviceAssignment],
    hardware: Hardware,
) -> MemoryPlan:
    """Gives spare memory to layers that then need no recomputation."""
    shape, train, layout = workload.shapes[role], workload.config.train, plan.trainers[role]

    def most_layers(tokens: int) -> MemoryPlan:
        best = plan
        # Fewer than an eighth of the layers would save too little to be worth a fuller GPU.
        for count in range(-(-shape.layers // 8), shape.layers + 1):
            larger = replace(layout, micro_batch_tokens=tokens, kept_layers=count)
            memory = plan.by_role | {role: trainer_memory(workload, role, larger, hardware)}
            option = replace(plan, trainers=plan.trainers | {role: larger}, by_role=memory)
            option = _with_peaks(option, workload, assignments, hardware)
            if option.peak[role] > _USABLE_FOR_SPEED * hardware.memory - hardware.used:
                break
            best = option
        return best

    whole, half = most_layers(layout.micro_batch_tokens), layout.micro_batch_tokens // 2
    # Twice as many micro-batches cost about 2%, unless each moves the model's gradient or weights,
    # or is too little work to hide the launch of its kernels. Recomputing all layers costs 20%.
    moves_little = layout.ranks == 1 or workload.config.model.lora_rank
    moves_little = moves_little and layout.zero_stage < 3 and layout.offload == "none"
    if train.micro_batch_tokens != "auto" or not moves_little:
        return whole
    if half * shape.hidden < _LEAST_HALVED_ACTIVATIONS:
        return whole
    halved = most_layers(half)
    gained = halved.trainers[role].kept_layers - whole.trainers[role].kept_layers
    return halved if gained >= shape.layers / 4 else whole


def fit(
    workload: Workload, assignments: Sequence[DeviceAssignment], hardware: Hardware
) -> MemoryPlan:
    plan = _fit_awake_or_sleeping(workload, assignments, hardware)
    is_auto = workload.config.train.activation_checkpointing == "auto"
    if is_auto and hardware.cuda and hardware.memory < float("inf"):
        for role in TRAINERS:
            if role in plan.trainers and workload.shapes[role].is_plain:
                plan = _keep_activations(plan, role, workload, assignments, hardware)
    return plan


def _fit_awake_or_sleeping(
    workload: Workload, assignments: Sequence[DeviceAssignment], hardware: Hardware
) -> MemoryPlan:
    """They sleep if told to, or if awake they would not fit, or would have to train slower."""
    config = workload.config
    if config.placement.sleep != "auto":
        return _fit(workload, assignments, hardware, config.placement.sleep)
    awake = _fit(workload, assignments, hardware, False)
    shared = any(
        a.overlaps(b)
        for a in assignments
        for b in assignments
        if a.role in TRAINERS and b.role == "rollout"
    )
    if not shared or config.rollout.max_staleness:
        return awake
    asleep = _fit(workload, assignments, hardware, True)
    return asleep if awake.tight(hardware) or awake.trainers != asleep.trainers else awake
