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
    work = workload.work
    # A sampler computes a prompt once, whatever the model.
    tokens = work.tokens if sampling else computed_tokens(shape, work)
    layers = tokens * shape.flops(work.prompt + work.response / 2)
    return layers + work.targets * 2 * shape.hidden * shape.vocabulary


def step_seconds(
    workload: Workload, seats: Sequence[DeviceAssignment], fit: MemoryPlan, hardware: Hardware
) -> dict[str, float]:
    """By role, with `sync` and `sleep`. Every response is taken to reach its limit."""
    config, work, seconds = workload.config, workload.work, {}
    flops = hardware.flops * _OF_FLOPS[hardware.cuda]
    gpus = {s.role: sum(len(o.gpus) for o in seats if o.role == s.role) or 1 for s in seats}
    spans_nodes = len({gpu for seat in seats for gpu in seat.gpus}) > _GPUS_IN_A_NODE
    link = _BETWEEN_NODES if spans_nodes else hardware.link * _OF_BANDWIDTH
    size = number_bytes(workload, hardware)
    if replicas := [seat for seat in seats if seat.role == "rollout"]:
        shape, memory, workers = workload.shapes["rollout"], fit.memory["rollout"], replicas[0].gpus
        per_token = cache_per_token(workload, hardware) / (len(workers) or 1)
        cache = per_token * work.tokens / len(replicas)
        waves = max(1, cache / max(memory.state, per_token * work.longest))
        read = (waves * memory.weights + cache / 2) / (hardware.bandwidth * _OF_BANDWIDTH)
        decoding = work.response * max(read, waves * shape.layers * _LAYER_SECONDS)
        seconds["rollout"] = (
            decoding + _forward(workload, shape, sampling=True) / flops / gpus["rollout"]
        )
    if workload.frozen and "reward" in gpus:
        # Of a model that is spread over GPUs, one works at a time.
        services = sum(seat.role == "reward" for seat in seats)
        seconds["reward"] = (
            sum(_forward(workload, own) for own in workload.frozen) / flops / services
        )
    for role, layout in fit.trainers.items():
        shape, train = workload.shapes[role], config.train
        recomputed = recomputes_layers(workload, hardware) * (1 - layout.kept_layers / shape.layers)
        passes = train.passes * (3 + recomputed - bool(config.model.lora_rank))
        rounds = -(-computed_tokens(shape, work) // (layout.ranks * layout.micro_batch_tokens))
        traffic = shape.parameters * (4 + 2 * size * (layout.zero_stage == 3)) * rounds / link
        seconds[role] = max(
            passes * _forward(workload, shape) / flops / gpus[role], traffic * (layout.ranks > 1)
        )
        seconds[role] += fit.memory[role].host / _TO_HOST
    if replicas and fit.trainers:
        shape, rank = workload.shapes["rollout"], config.model.lora_rank
        seconds["sync"] = size * (shape.adapter(rank) / 1e9 if rank else shape.parameters / link)
    if fit.sleeps:
        moved = (own.floor if role in TRAINERS else own.weights for role, own in fit.memory.items())
        seconds["sleep"] = 2 * sum(moved) / _TO_HOST
    return seconds
