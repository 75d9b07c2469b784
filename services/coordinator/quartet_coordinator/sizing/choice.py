"""Choosing a layout that fits, or refusing with one that would."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from quartet.errors import InputError
from quartet.layouts import sequence_parallel_obstacle, tensor_parallel_obstacle, vllm_sizes
from quartet.precision import bfloat16_refusal
from quartet.pretrained import adapter_of
from quartet.quantization import stored_format
from quartet.vllm_support import draft_obstacle, engine_refusal
from quartet_coordinator.settings.deployment import GpusConfig
from quartet_coordinator.sizing.fit import TRAINERS, USABLE, MemoryPlan, fit, roles_beside_rollout
from quartet_coordinator.sizing.hardware import GIB, Hardware
from quartet_coordinator.sizing.memory import frozen_memory, replica_memory
from quartet_coordinator.sizing.model_checks import check_torch_engine
from quartet_coordinator.sizing.placement import Placement, Widths, place, roles_to_start
from quartet_coordinator.sizing.workload import Workload

_WIDTHS = (1, 2, 4, 8)
# A replica's weights may take this share of a GPU, which leaves room for its cache.
_WEIGHTS_SHARE = 0.55


@dataclass(frozen=True)
class PlacementPlan:
    placements: Sequence[Placement]
    memory: MemoryPlan
    reasons: Sequence[str]


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size < 100 * GIB else f"{size / GIB:,.0f} GiB"


def check_divisions(workload: Workload) -> None:
    """Refuses parallel sizes, and other settings, that do not suit the models' architectures."""
    train, rollout = workload.config.train, workload.config.rollout
    for role, shape in workload.shapes.items():
        sizes, obstacle = vllm_sizes(shape.config), ""
        if role in TRAINERS:
            obstacle = tensor_parallel_obstacle(shape.config, train.tensor_parallel)
            obstacle = obstacle or sequence_parallel_obstacle(
                shape.config, train.sequence_parallel, train.tensor_parallel
            )
            if train.router_coef and role == "trainer" and not shape.experts:
                obstacle = f"a {shape.config.model_type} has no router for train.router_coef"
        elif role == "rollout" and rollout.tensor_parallel not in ("auto", *sizes):
            listed = ", ".join(map(str, sizes))
            obstacle = f"rollout.tensor_parallel must divide the model's heads; use {listed}"
        elif role == "rollout" and rollout.pipeline_parallel > shape.layers:
            obstacle = (
                f"rollout.pipeline_parallel can be at most {shape.layers}, one for each layer"
            )
        elif role == "draft":
            obstacle = draft_obstacle(workload.shapes["rollout"].config, shape.config)
        if obstacle:
            raise InputError(obstacle)


def _check_hardware(workload: Workload, hardware: Hardware) -> None:
    """Refuses early what the services would refuse once the run had started them."""
    config, rollout = workload.config, workload.config.rollout
    started = roles_to_start(config.services, workload.roles)
    computes = started - {"reward"} or (started and workload.frozen)
    if computes and config.model.precision == "bfloat16" and not hardware.bfloat16:
        raise InputError(bfloat16_refusal(hardware.name))
    if "rollout" not in started:
        return
    obstacle = workload.vllm_obstacle(hardware)
    needs_vllm = Widths.of(config).rollout > 1 or bool(rollout.speculate)
    if cause := engine_refusal(obstacle, chosen=rollout.engine == "vllm", needed=needs_vllm):
        raise InputError(cause)
    if obstacle:
        policy = workload.shapes["rollout"].whole_config
        check_torch_engine(config.model.name, policy, four_bit=config.model.four_bit)
    if rollout.engine == "torch" or not hardware.vllm:
        for frozen in config.colocated_models:
            shape = workload.colocated_models[frozen.name]
            check_torch_engine(frozen.model, shape.whole_config, four_bit=False)


def widths_for(workload: Workload, hardware: Hardware, gpus: int) -> Widths:
    """Replaces each `auto` width with the fewest GPUs that hold the models."""
    config, widths = workload.config, Widths.of(workload.config)
    divides = "rollout" in workload.shapes and not workload.vllm_obstacle(hardware)
    if divides and config.rollout.tensor_parallel == "auto":
        sizes, stages = vllm_sizes(workload.shapes["rollout"].config), widths.rollout
        for workers in (size * stages for size in _WIDTHS if size in sizes):
            if workers <= len(config.gpus.rollout or range(gpus)):
                widths = replace(widths, rollout=workers)
            weights = replica_memory(workload, workers, 0, hardware).weights
            if weights <= _WEIGHTS_SHARE * hardware.memory:
                break
    if config.placement.reward_gpus == "auto":
        for count in (size for size in _WIDTHS if size <= len(config.gpus.reward or range(gpus))):
            widths = replace(widths, reward=count)
            total = frozen_memory(workload, workload.frozen, count, hardware).total
            if total <= USABLE * hardware.memory:
                break
    return widths


def _explain(
    workload: Workload, placements: Sequence[Placement], plan: MemoryPlan
) -> Iterator[str]:
    """Yields the reason for each choice that differs from the simplest layout."""
    config, memory = workload.config, plan.by_role
    for role in ("rollout", "reward"):
        if (gpus := max((len(p.gpus) for p in placements if p.role == role), default=0)) > 1:
            size = gib(gpus * memory[role].weights)
            yield f"a {role} replica spans {gpus} GPUs, for {size} of weights"
    if "rollout" in workload.shapes and (obstacle := workload.sync_obstacle):
        yield f"the torch engine samples, since {obstacle}"
    if plan.sleeps:
        cause = "as set" if config.placement.sleep is True else "since all do not fit at once"
        yield f"services on the same devices sleep and wake in turn, {cause}"
    elif "trainer" in roles_beside_rollout(placements):
        yield f"a replica beside the trainer keeps {plan.replica_share:.0%} of its GPU, awake"
    if layout := plan.trainers.get("trainer"):
        if layout.zero_stage == 3 and config.train.zero_stage == "auto":
            yield "ZeRO-3, since a whole copy of the weights leaves a rank too little room"
        if layout.offload != "none" and config.train.offload == "auto":
            yield f"offload of {layout.offload}, since the GPUs alone are too few"
        if kept := layout.kept_layers:
            layers = workload.shapes["trainer"].layers
            yield f"{kept} of {layers} layers keep their activations, since there is room"


def _best(workload: Workload, hardware: Hardware, gpus: int) -> PlacementPlan:
    config, widths = workload.config, widths_for(workload, hardware, gpus)
    wanted = config.placement.colocate
    options = [(wanted is True, widths)]
    has_several_roles = len(roles_to_start(config.services, workload.roles)) > 1
    stay_apart = config.rollout.max_staleness or config.gpus != GpusConfig() or config.ray.pools
    if wanted == "auto" and has_several_roles and not stay_apart:
        options.append((True, widths))
    if config.placement.reward_gpus == "auto" and options[-1][0]:
        # Beside a rollout replica, a reward service may have to spread its models further.
        options += [(True, replace(widths, reward=n)) for n in _WIDTHS if widths.reward < n <= gpus]
    choices = []
    for colocate, tried in options:
        placements = place(config, workload.roles, gpus, tried, colocate=colocate)
        plan = fit(workload, placements, hardware)
        reasons = list(_explain(workload, placements, plan))
        if colocate and wanted == "auto":
            reasons.insert(0, "all roles share all GPUs, since a pool for each would be too small")
        choices.append(PlacementPlan(placements, plan, reasons))

    def cost(choice: PlacementPlan) -> tuple[bool, ...]:
        plan = choice.memory
        return any(plan.impossible(hardware)), any(plan.tight(hardware)), plan.offloads, plan.sleeps

    return min(choices, key=cost)


def _remedy(workload: Workload, hardware: Hardware, gpus: int) -> str:
    config = workload.config

    def works(count: int, **model: object) -> bool:
        opened = dict.fromkeys(["ranks", "zero_stage", "offload", "micro_batch_tokens"], "auto")
        automatic_replicas = dict.fromkeys(["replicas", "tensor_parallel"], "auto")
        changed = config.changed(model=model, train=opened, rollout=automatic_replicas)
        unplaced = {"placement": type(config.placement)(), "gpus": GpusConfig()}
        roles = None if workload.trains else workload.roles
        other = Workload.of(changed.model_copy(update=unplaced), workload.step, roles)
        plan = _best(other, hardware, count).memory
        return not (plan.tight(hardware) or plan.impossible(hardware))

    if works(gpus):
        return "with [gpus], [placement], the counts, train.zero_stage and train.offload left open"
    remedies = []
    if "trainer" in workload.shapes and config.train.tensor_parallel == 1:
        plain = not stored_format(workload.shapes["trainer"].whole_config)
        if adapter_of(config.model.name):
            # A saved adapter keeps its rank.
            if plain and works(gpus, four_bit=True):
                remedies.append("with model.four_bit = true")
        elif works(gpus, lora_rank=16):
            remedies.append("with model.lora_rank = 16")
        elif plain and works(gpus, lora_rank=16, four_bit=True):
            remedies.append("with model.lora_rank = 16 and model.four_bit = true")
    more = (count for count in (2**power for power in range(1, 11)) if count > gpus > 0)
    if count := next(filter(works, more), 0):
        remedies.append(f"on {count} such GPUs")
    return ", or ".join(remedies) or "only on larger devices"


def refusal(role: str, plan: MemoryPlan, hardware: Hardware) -> str:
    if plan.floor[role] <= hardware.memory:
        return (
            f"the {role} cannot fit: it would keep {gib(plan.host[role])} on the host, and "
            f"the host has {gib(hardware.host_share)} for each GPU"
        )
    kind = "each GPU" if hardware.cuda else "its host"
    return (
        f"the {role} cannot fit: weights and state alone take {gib(plan.floor[role])} on {kind}, "
        f"which has {gib(hardware.memory)}"
    )


def choose(workload: Workload, hardware: Hardware, gpus: int) -> PlacementPlan:
    """Lays out the services that the run starts, or raises with settings that would fit."""
    check_divisions(workload)
    _check_hardware(workload, hardware)
    choice = _best(workload, hardware, gpus)
    for role in choice.memory.impossible(hardware):
        remedy = _remedy(workload, hardware, gpus)
        cause = refusal(role, choice.memory, hardware)
        if role == "rollout" and hardware.cuda and (obstacle := workload.vllm_obstacle(hardware)):
            cause += f". Only vLLM spreads a replica over GPUs, but {obstacle}"
        raise InputError(f"{cause}.\nIt would fit {remedy}.")
    return choice
