"""The time of a step, from the devices' peak rates and the shares of them that are usual."""

from quartet_coordinator.sizing.attention import computed_tokens
from quartet_coordinator.sizing.choice import PlacementPlan
from quartet_coordinator.sizing.fit import TRAINERS
from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.memory import cache_per_token, number_bytes, recomputes_layers
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import Workload

_OF_FLOPS = {True: 0.4, False: 0.7}
_OF_BANDWIDTH = 0.6
_GPUS_IN_A_NODE = 8
_BETWEEN_NODES, _TO_HOST = 25e9, 10e9  # These are in bytes a second.
_LAYER_SECONDS = 1e-4  # A layer takes at least this long in a decode step.


def _forward(workload: Workload, shape: Shape, *, sampling: bool = False) -> float:
    step = workload.step
    # A sampler computes a prompt once, whatever the model.
    tokens = step.tokens if sampling else computed_tokens(shape, step)
    layers = tokens * shape.flops(step.prompt + step.response / 2)
    return layers + step.targets * 2 * shape.hidden * shape.vocabulary


def step_seconds(workload: Workload, choice: PlacementPlan, hardware: Hardware) -> dict[str, float]:
    """Estimates each role's time, and `sync` and `sleep`, if every response reaches its limit."""
    config, step, seconds = workload.config, workload.step, {}
    plan, placements = choice.memory, choice.placements
    flops, size = hardware.flops * _OF_FLOPS[hardware.cuda], number_bytes(workload, hardware)
    gpus = {r: sum(len(p.gpus) for p in placements if p.role == r) or 1 for r in plan.by_role}
    spans_nodes = len({gpu for p in placements for gpu in p.gpus}) > _GPUS_IN_A_NODE
    link = _BETWEEN_NODES if spans_nodes else hardware.link * _OF_BANDWIDTH
    if replicas := [p for p in placements if p.role == "rollout"]:
        shape, memory = workload.shapes["rollout"], plan.by_role["rollout"]
        per_token = cache_per_token(workload, hardware) / (len(replicas[0].gpus) or 1)
        cache = per_token * step.tokens / len(replicas)
        batches = max(1, cache / max(memory.state, per_token * step.longest))
        read = (batches * memory.weights + cache / 2) / (hardware.bandwidth * _OF_BANDWIDTH)
        computing = _forward(workload, shape, sampling=True) / flops / gpus["rollout"]
        decoding = step.response * max(read, batches * shape.layers * _LAYER_SECONDS)
        seconds["rollout"] = decoding + computing
    if workload.frozen and "reward" in gpus:
        # When a model is spread over GPUs, only one of them works at a time.
        services = sum(p.role == "reward" for p in placements)
        seconds["reward"] = sum(_forward(workload, m) for m in workload.frozen) / flops / services
    for role, layout in plan.trainers.items():
        shape, passes = workload.shapes[role], 2.0 if workload.adapters[role].trained else 3.0
        if recomputes_layers(workload, hardware):
            passes += 1 - layout.kept_layers / shape.layers
        computing = config.train.passes * passes * _forward(workload, shape) / flops / gpus[role]
        batches = -(-computed_tokens(shape, step) // (layout.ranks * layout.micro_batch_tokens))
        sent = shape.parameters * (4 + 2 * size if layout.zero_stage == 3 else 4)
        sending = sent * batches / link if layout.ranks > 1 else 0
        seconds[role] = max(computing, sending) + plan.by_role[role].host / _TO_HOST
    if replicas and plan.trainers:
        shape, trained = workload.shapes["rollout"], workload.adapters["rollout"].trained
        seconds["sync"] = size * (trained / 1e9 if trained else shape.parameters / link)
    if plan.sleeps:
        moved = (m.floor if role in TRAINERS else m.weights for role, m in plan.by_role.items())
        seconds["sleep"] = 2 * sum(moved) / _TO_HOST
    return seconds
