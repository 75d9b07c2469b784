"""The most bytes that each kind of process holds on its device."""

import math
from dataclasses import dataclass

from quartet_coordinator.sizing.attention import attention_memory, cache_bytes, computed_tokens
from quartet_coordinator.sizing.hardware import GIB, Hardware
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import Workload, colocated_length

# These tables are keyed by whether the device is a GPU. There, a process holds CUDA's context and
# NCCL's buffers. On a CPU, it holds Python with torch and transformers.
_PROCESS = {True: 1.5 * GIB, False: 0.5 * GIB}
# The allocator loses some memory to fragmentation.
_SLACK = {True: 1.15, False: 1.3}
_FOUR_BIT = 0.516
_COLOCATED_CONVERSATIONS = 8
# Rounding many buffers of assorted sizes up to powers of two enlarges them by this factor.
_MEAN_ROUNDING = 1 / math.log(2)
# These mirror the services' limits.
MICRO_BATCH_TOKENS = {True: 16384, False: 2048}
_CHUNK_LOGITS = {True: 1 << 28, False: 3 << 24}
_ROUTE_BYTES = {True: 512 << 20, False: 16 << 20}


@dataclass(frozen=True)
class Memory:
    process: float
    weights: float
    state: float = 0  # This is the optimizer's state with the gradients, or a sampler's cache.
    transient: float = 0  # These are activations and buffers.
    host: float = 0  # This much is offloaded, and is not part of the total.

    @property
    def floor(self) -> float:
        """Returns the part that only the layout changes. It is counted, not estimated."""
        return self.weights + self.state

    @property
    def total(self) -> float:
        return self.process + self.floor + self.transient


@dataclass(frozen=True)
class TrainerLayout:
    ranks: int
    zero_stage: int
    offload: str
    micro_batch_tokens: int
    kept_layers: int = 0  # This many layers are exempt from activation checkpointing.


def number_bytes(workload: Workload, hardware: Hardware) -> int:
    return 4 if workload.precision(hardware) == "float32" else 2


def recomputes_layers(workload: Workload, hardware: Hardware) -> bool:
    chosen = workload.config.train.activation_checkpointing
    return hardware.cuda if chosen == "auto" else chosen


def _weights(shape: Shape, size: int, parts: int = 1, *, four_bit: bool = False) -> float:
    divided = shape.linear * (_FOUR_BIT if four_bit or shape.four_bit else size) / parts
    return divided + (shape.parameters - shape.linear) * size


def _layer_activations(shape: Shape, parts: int = 1) -> float:
    """Returns how many numbers a layer keeps for each token, for the backward pass."""
    divided = 4 * shape.queries + 4 * shape.keys + 2 * (shape.matrices - 1) * shape.inner
    return 6 * shape.hidden + divided / parts


def _logits(shape: Shape, tokens: float, hardware: Hardware) -> float:
    return 4 * min(_CHUNK_LOGITS[hardware.cuda], tokens * shape.vocabulary)


def _pinned(size: float) -> float:
    """torch rounds each buffer of pinned memory up to a power of two."""
    return 2.0 ** math.ceil(math.log2(size))


def _offloaded_optimizer(count: float, size: int, stage: int, subgroup: float) -> float:
    """Returns the host memory that DeepSpeed needs for a rank's `count` trained parameters."""
    moments = 8 * count
    if stage < 3:
        # It pins the master weights, their gradients, and a copy of the weights for the GPU.
        # In float32, the gradients of the micro-batches are summed on the host too.
        return moments + (3 if size == 4 else 2) * _pinned(4 * count) + _pinned(size * count)
    # One buffer sums the gradients. The master weights and their gradients come in subgroups.
    subgroup = min(count, subgroup)
    return moments + _pinned(4 * count) + 2 * _pinned(4 * subgroup) * count / subgroup


def trainer_memory(
    workload: Workload, role: str, layout: TrainerLayout, hardware: Hardware
) -> Memory:
    """Estimates one trainer rank."""
    shape, config, size = workload.shapes[role], workload.config, number_bytes(workload, hardware)
    train, adapter, stage = config.train, workload.adapters[role], layout.zero_stage
    parts, shards = train.tensor_parallel, layout.ranks // train.tensor_parallel
    weights = _weights(shape, size, parts, four_bit=config.model.four_bit)
    trained = adapter.low_rank / parts + adapter.whole or weights / size
    weights += size * trained if adapter.trained else 0
    bucket = min(200e6, weights / size / 16)
    # The state is the gradients and two moments. ZeRO adds master weights, and in float32 it
    # briefly holds a second copy of the gradients.
    state = trained * (12 if stage == 0 else 16 / shards + (4 + size if stage == 1 else 0))
    buffers = 0.0 if stage == 0 else 8 * bucket
    copies_gradients = 0 < stage < 3 and (size == 4 or not hardware.cuda)
    gradient_copy = 4 * trained / shards if copies_gradients else 0
    if stage == 3:
        block = shape.attention + max(shape.experts, shape.feed_forward)
        weights /= shards
        buffers += size * (2 * bucket + block + shape.embeddings)
    host = 0.0
    if hardware.cuda and layout.offload != "none":
        # Below ZeRO-3, float32 gradients are still summed on the GPU.
        state = 4 * trained / shards if stage < 3 and size == 2 else 0
        # A subgroup ends with the matrix that takes it past a bucket, on average by half.
        subgroup = bucket + shape.hidden * shape.inner / layout.ranks / 2
        host, gradient_copy = _offloaded_optimizer(trained / shards, size, stage, subgroup), 0
        if layout.offload == "all":
            # Each shard is pinned as it is loaded. The trained ones then move into one buffer,
            # and torch keeps the blocks that they leave.
            host += _MEAN_ROUNDING * weights + _pinned(size * trained / shards)
            weights = 0

    step, sequence = workload.step, train.sequence_parallel
    longest = step.longest / sequence
    share = computed_tokens(shape, step) / shards
    tokens = max(longest, min(layout.micro_batch_tokens, share))
    layer = _layer_activations(shape, parts)
    recomputes = recomputes_layers(workload, hardware)
    kept = shape.layers * shape.hidden + 2 * layer if recomputes else shape.layers * layer
    if not hardware.cuda:
        # As measured, glibc's heap regains only part of what recomputing frees, and of what
        # DeepSpeed copies at the start; and an adapter's temporary sums leave holes in it.
        kept = max(kept, 0.45 * shape.layers * layer) * (1.5 if adapter.trained else 1)
        buffers += 4 * trained if stage else 0
    head = _logits(shape, tokens, hardware) * (1.5 if size == 2 else 1)
    trains_head = not adapter.trained or adapter.whole >= shape.hidden * shape.vocabulary
    head += (
        size * shape.hidden * (2 * tokens * sequence + (2 * shape.vocabulary if trains_head else 0))
    )
    # Under sequence parallelism, a rank attends with all tokens for its share of the heads.
    attention = attention_memory(shape, step, tokens * sequence, size, hardware)
    copies = (attention.transient + attention.kept * (1 if recomputes else shape.layers)) / parts
    transient = size * tokens * kept + copies / sequence + head + buffers + gradient_copy
    # Adapted experts run on a changed copy, which is kept for the backward pass and has a gradient.
    transient += (
        size * adapter.copied * (2 + (1 + layout.kept_layers if recomputes else shape.layers))
    )
    # A kept layer is counted for a full micro-batch, since too little here would end the run.
    # Under ZeRO-3 it also holds on to its gathered weights.
    full = max(longest, layout.micro_batch_tokens)
    if stage == 3:
        transient += layout.kept_layers * size * (shape.attention + shape.feed_forward) / parts
    per_token = size * layer + attention.kept / tokens / parts / sequence
    transient += layout.kept_layers * per_token * full
    if stage == 0 and share <= tokens:
        # In a single pass, the gradients come as the activations go.
        transient -= min(4 * trained, size * tokens * kept) / _SLACK[hardware.cuda]
    transient += _ROUTE_BYTES[hardware.cuda] if "rollout" in workload.shapes else 0
    return Memory(_PROCESS[hardware.cuda], weights, state, transient * _SLACK[hardware.cuda], host)


def cache_per_token(workload: Workload, hardware: Hardware) -> float:
    """The result includes the token's share of what gated-delta layers keep for each sample."""
    size, samples = number_bytes(workload, hardware), workload.step.sequences / workload.step.tokens
    shapes = [workload.shapes[role] for role in ("rollout", "draft") if role in workload.shapes]
    return sum(cache_bytes(shape, 1, samples, size) for shape in shapes)


def _inference(shape: Shape, size: int, tokens: float, logits: float, hardware: Hardware) -> float:
    transient = size * tokens * _layer_activations(shape) + _logits(shape, logits, hardware)
    return transient * _SLACK[hardware.cuda]


def colocated_memory(workload: Workload, hardware: Hardware) -> dict[str, float]:
    """Estimates each frozen model on a replica's first GPU, with a few conversations cached."""
    size, needs = number_bytes(workload, hardware), {}
    for frozen in workload.config.colocated_models:
        shape, tokens = workload.colocated_models[frozen.name], MICRO_BATCH_TOKENS[hardware.cuda]
        cache = _COLOCATED_CONVERSATIONS * cache_bytes(shape, colocated_length(frozen), 1, size)
        transient = _inference(shape, size, tokens, 1024, hardware)
        needs[frozen.name] = _weights(shape, size) + (cache + transient if hardware.cuda else 0)
    return needs


def replica_memory(workload: Workload, workers: int, tokens: float, hardware: Hardware) -> Memory:
    """Estimates one worker of a rollout replica whose cache holds `tokens` tokens."""
    shape, size, step = workload.shapes["rollout"], number_bytes(workload, hardware), workload.step
    weights = _weights(shape, size, four_bit=workload.config.model.four_bit) / workers
    weights += _weights(draft, size) / workers if (draft := workload.shapes.get("draft")) else 0
    weights += sum(colocated_memory(workload, hardware).values())
    at_once = min(MICRO_BATCH_TOKENS[hardware.cuda], max(step.groups * step.prompt, step.sequences))
    transient = _inference(shape, size, at_once / workers, min(step.sequences, 1024), hardware)
    adapter = workload.adapters["rollout"]
    transient += size * (adapter.trained + 2 * adapter.copied)
    cache = cache_per_token(workload, hardware) * tokens / workers
    return Memory(_PROCESS[hardware.cuda], weights, cache, transient + _ROUTE_BYTES[hardware.cuda])


def frozen_memory(workload: Workload, shapes: list[Shape], gpus: int, hardware: Hardware) -> Memory:
    """Estimates one device of a reward service that holds these models."""
    size, step = number_bytes(workload, hardware), workload.step
    tokens = max(step.longest, min(MICRO_BATCH_TOKENS[hardware.cuda], step.tokens))
    if not hardware.cuda:
        # On a CPU, calls come a group or two at a time, and do not fill a micro-batch.
        tokens = max(step.longest, min(tokens, 2 * step.tokens / step.groups))
    transient = [
        _inference(shape, size, tokens, tokens, hardware)
        + attention_memory(shape, step, tokens, size, hardware).forward
        for shape in shapes
    ]
    weights = sum(_weights(shape, size) for shape in shapes) / gpus
    return Memory(_PROCESS[hardware.cuda] if shapes else 0, weights, 0, max(transient, default=0))
