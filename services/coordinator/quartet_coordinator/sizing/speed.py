"""The time of a step, from the devices' peaks and the shares of those that are usual."""

from collections.abc import Sequence

from quartet_coordinator.sizing.attention import computed_tokens
from quartet_coordinator.sizing.fit import TRAINERS, DeviceAssignment, MemoryPlan
from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.memory import cache_per_token, number_bytes, recomputes_layers
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import Workload

_OF_FLOPS = {True: 0.4, False: 0.7}
_OF_BANDWIDTH = 0.6
_GPUS_IN_A_NODE = 8
_BETWEEN_NODES, _TO_HOST = 25e9, 10e9  # bytes a second
_LAYER_SECONDS = 1e-4  # the least that a layer takes in a decode step


def _forward(workload: Workload, shape: Shape, *, sampling: bool = False) -> float:
    step = workload.step
    # A sampler computes a prompt once, whatever the model.
    tokens = step.tokens if sampling else computed_tokens(shape, step)
    layers = tokens * shape.flops(step.prompt + step.response / 2)
    return layers + step.targets * 2 * shape.hidden * shape.vocabulary


def step_seconds(
    workload: Workload,
    assignments: Sequence[DeviceAssignment],
    plan: MemoryPlan,
    hardware: Hardware,
) -> dict[str, float]:
    """By role, with `sync` and `sleep`. Every response is taken to reach its limit."""
    config, step, seconds = workload.config, workload.step, {}
    flops = hardware.flops * _OF_FLOPS[hardware.cuda]
    gpus = {
        s.role: sum(len(o.gpus) for o in assignments if o.role == s.role) or 1 for s in assignments
    }
    spans_nodes = (
        len({gpu for assignment in assignments for gpu in assignment.gpus}) > _GPUS_IN_A_NODE
    )
    link = _BETWEEN_NODES if spans_nodes else hardware.link * _OF_BANDWIDTH
    size = number_bytes(workload, hardware)
    if replicas := [assignment for assignment in assignments if assignment.role == "rollout"]:
        shape, memory, workers = (
            workload.shapes["rollout"],
            plan.by_role["rollout"],
            replicas[0].gpus,
        )
        per_token = cache_per_token(workload, hardware) / (len(workers) or 1)
        cache = per_token * step.tokens / len(replicas)
        batches = max(1, cache / max(memory.state, per_token * step.longest))
        read = (batches * memory.weights + cache / 2) / (hardware.bandwidth * _OF_BANDWIDTH)
        decoding = step.response * max(read, batches * shape.layers * _LAYER_SECONDS)
        seconds["rollout"] = (
            decoding + _forward(workload, shape, sampling=True) / flops / gpus["rollout"]
        )
    if workload.frozen and "reward" in gpus:
        # Of a model that is spread over GPUs, one works at a time.
        services = sum(assignment.role == "reward" for assignment in assignments)
        seconds["reward"] = (
            sum(_forward(workload, model) for model in workload.frozen) / flops / services
        )
    for role, layout in plan.trainers.items():
        shape, train = workload.shapes[role], config.train
        recomputed = recomputes_layers(workload, hardware) * (1 - layout.kept_layers / shape.layers)
        passes = train.passes * (3 + recomputed - bool(config.model.lora_rank))
        micro_batches = -(
            -computed_tokens(shape, step) // (layout.ranks * layout.micro_batch_tokens)
        )
        traffic = (
            shape.parameters * (4 + 2 * size * (layout.zero_stage == 3)) * micro_batches / link
        )
        seconds[role] = max(
            passes * _forward(workload, shape) / flops / gpus[role], traffic * (layout.ranks > 1)
        )
        seconds[role] += plan.by_role[role].host / _TO_HOST
    if replicas and plan.trainers:
        shape, rank = workload.shapes["rollout"], config.model.lora_rank
        seconds["sync"] = size * (shape.adapter(rank) / 1e9 if rank else shape.parameters / link)
    if plan.sleeps:
        moved = (
            model.floor if role in TRAINERS else model.weights
            for role, model in plan.by_role.items()
        )
        seconds["sleep"] = 2 * sum(moved) / _TO_HOST
    return seconds
