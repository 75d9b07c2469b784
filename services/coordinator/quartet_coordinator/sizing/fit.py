"""The settings under which services fit the devices that they are on."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.memory import (
    MICRO_BATCH_TOKENS,
    Memory,
    TrainerLayout,
    cache_per_token,
    frozen_memory,
    guest_memory,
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

    def meets(self, other: "DeviceAssignment") -> bool:
        return other is not self and not set(self.gpus).isdisjoint(other.gpus)


@dataclass(frozen=True)
class MemoryPlan:
    sleeps: bool = False  # the trainers and the services on their GPUs take turns
    trainers: dict[str, TrainerLayout] = field(default_factory=dict)
    replica_share: float = _SHARE_ALONE
    memory: dict[str, Memory] = field(default_factory=dict)  # by role, on each of its devices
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


def _ladder(workload: Workload, ranks: int, hardware: Hardware) -> Iterator[TrainerLayout]:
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


def _memory(workload: Workload, seat: DeviceAssignment, hardware: Hardware) -> Memory:
    """Of a service that is not a trainer; for a replica, the least that will do."""
    gpus = len(seat.gpus) or 1
    if seat.role == "rollout":
        tokens = workload.work.tokens
        if hardware.cuda:
            room = _LEAST_CACHE_SHARE * gpus * hardware.memory / cache_per_token(workload, hardware)
            tokens = max(_LEAST_CACHED * workload.work.longest, min(tokens, room))
        return replica_memory(workload, gpus, tokens, hardware)
    shapes = workload.frozen if seat.role == "reward" else [workload.shapes[seat.role]]
    return frozen_memory(workload, shapes, gpus, hardware)


def _with_loads(
    fit: MemoryPlan, workload: Workload, seats: Sequence[DeviceAssignment], hardware: Hardware
) -> MemoryPlan:
    adapted = bool(workload.config.model.lora_rank)
    vllm = "rollout" in fit.memory and not workload.vllm_obstacle(hardware)
    peak, floor = dict.fromkeys(fit.memory, 0.0), dict.fromkeys(fit.memory, 0.0)
    host, counted = (
        dict(peak),
        {r: m.weights if r == "rollout" else m.floor for r, m in fit.memory.items()},
    )
    roles: dict[Hashable, list[str]] = {}
    for seat in seats:
        for device in seat.gpus or [seat.role]:
            roles.setdefault(device, []).append(seat.role)
    for here in set(map(tuple, roles.values())):
        for role in here:
            awake = [r for r in here if not fit.sleeps or (r in TRAINERS) == (role in TRAINERS)]
            load = sum(fit.memory[r].total if r in awake else fit.memory[r].process for r in here)
            if fit.sleeps and role == "rollout" and "trainer" in here and not adapted:
                # In a sync, both have their weights there.
                weights = fit.memory[role].weights + fit.memory["trainer"].weights
                load = max(load, weights + sum(fit.memory[r].process for r in here))
            peak[role] = max(peak[role], load)
            floor[role] = max(floor[role], sum(counted[r] for r in awake))
            on_host = set(here) - set(awake)
            if vllm and fit.sleeps and not set(here).isdisjoint(TRAINERS):
                # Once vLLM has slept, it keeps the host's copy of its weights while awake too.
                on_host.add("rollout")
            away = (fit.memory[r].host + counted[r] * (r in on_host) for r in here)
            host[role] = max(host[role], sum(away))
    return replace(fit, peak=peak, floor=floor, host=host)


def _fit(
    workload: Workload, seats: Sequence[DeviceAssignment], hardware: Hardware, sleeps: bool
) -> MemoryPlan:
    memory = {s.role: _memory(workload, s, hardware) for s in seats if s.role not in TRAINERS}
    share = _SHARE_ALONE
    if hardware.cuda and "rollout" in memory:
        replicas, least = [s for s in seats if s.role == "rollout"], memory["rollout"]
        others = {s.role for s in seats if any(map(s.meets, replicas))}
        share -= sum(memory[role].total for role in others - {*TRAINERS}) / hardware.memory
        crowded = "rollout" in others or (others & {*TRAINERS} and not sleeps)
        share = _SHARE_CROWDED if crowded else share
        needed = (least.total - least.process) / hardware.memory
        chosen = workload.config.rollout.gpu_memory_fraction
        share = min(USABLE, max(share, needed, 0.05)) if chosen == "auto" else chosen
        if hardware.memory < float("inf"):
            cache = max(0, share * hardware.memory - least.weights - least.passing)
            memory["rollout"] = replace(least, state=cache)
    trainers = [seat for seat in seats if seat.role in TRAINERS]
    fits = [MemoryPlan(sleeps, {}, share, memory)] * (not trainers)
    # A critic goes down the ladder with the policy.
    for layouts in zip(*(_ladder(workload, s.ranks, hardware) for s in trainers), strict=False):
        chosen_layouts = {s.role: layout for s, layout in zip(trainers, layouts, strict=True)}
        own = {
            r: trainer_memory(workload, r, layout, hardware) for r, layout in chosen_layouts.items()
        }
        fits.append(MemoryPlan(sleeps, chosen_layouts, share, own | memory))
    fits = [_with_loads(each, workload, seats, hardware) for each in fits]
    roomy = [each for each in fits if not set(each.tight(hardware)) & {*TRAINERS}] or fits[-1:]
    # Pinned buffers are rounded, so the host may hold a later layout where it cannot an earlier.
    best = min(roomy, key=lambda each: bool(each.impossible(hardware)))
    colocated_models = guest_memory(workload, hardware).items() if hardware.cuda else ()
    shares = {
        name: min(USABLE, max(0.01, size / hardware.memory)) for name, size in colocated_models
    }
    return replace(best, colocated_shares=shares)


def _keep_activations(
    found: MemoryPlan,
    role: str,
    workload: Workload,
    seats: Sequence[DeviceAssignment],
    hardware: Hardware,
) -> MemoryPlan:
    """Gives spare memory to layers that then need no recomputation."""
    shape, train, layout = workload.shapes[role], workload.config.train, found.trainers[role]

    def most_layers(tokens: int) -> MemoryPlan:
        best = found
        # Fewer than an eighth of the layers would save too little to be worth a fuller GPU.
        for count in range(-(-shape.layers // 8), shape.layers + 1):
            larger = replace(layout, micro_batch_tokens=tokens, kept_layers=count)
            memory = found.memory | {role: trainer_memory(workload, role, larger, hardware)}
            option = replace(found, trainers=found.trainers | {role: larger}, memory=memory)
            option = _with_loads(option, workload, seats, hardware)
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


def fit(workload: Workload, seats: Sequence[DeviceAssignment], hardware: Hardware) -> MemoryPlan:
    found = _fit_awake_or_in_turns(workload, seats, hardware)
    is_open = workload.config.train.activation_checkpointing == "auto"
    if is_open and hardware.cuda and hardware.memory < float("inf"):
        for role in TRAINERS:
            if role in found.trainers and workload.shapes[role].is_plain:
                found = _keep_activations(found, role, workload, seats, hardware)
    return found


def _fit_awake_or_in_turns(
    workload: Workload, seats: Sequence[DeviceAssignment], hardware: Hardware
) -> MemoryPlan:
    """They sleep if told to, or if awake they would not fit, or would have to train slower."""
    config = workload.config
    if config.placement.sleep != "auto":
        return _fit(workload, seats, hardware, config.placement.sleep)
    awake = _fit(workload, seats, hardware, False)
    shared = any(
        a.meets(b) for a in seats for b in seats if a.role in TRAINERS and b.role == "rollout"
    )
    if not shared or config.rollout.max_staleness:
        return awake
    asleep = _fit(workload, seats, hardware, True)
    return asleep if awake.tight(hardware) or awake.trainers != asleep.trainers else awake
