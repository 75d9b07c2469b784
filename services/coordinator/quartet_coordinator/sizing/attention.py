"""The memory of packed attention, beyond each token's own queries, keys and values."""

from dataclasses import dataclass

from quartet.attention_limits import (
    BLOCK_KEYS,
    BLOCK_SCORES,
    KEPT_KEYS_PER_TOKEN,
    KEPT_SCORES,
    PIECE_QUERIES,
    suits_flash_attention,
)
from quartet.layouts import Heads
from quartet_coordinator.sizing.demand import Work
from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.shape import Shape


@dataclass(frozen=True)
class AttentionMemory:
    kept: float  # bytes that each layer keeps for the backward pass
    passing: float  # bytes that one call of the kernel needs, backward pass included


def _copied_keys(context: float, own: float, piece: float) -> float:
    """Each piece of a segment's queries copies the context, and the segment up to its own end."""
    pieces = max(1.0, own / piece)
    return pieces * context + own * (pieces + 1) / 2 if own else 0


def attention_memory(
    shape: Shape, work: Work, tokens: float, size: int, hardware: Hardware
) -> AttentionMemory:
    """For a micro-batch of so many tokens, whose numbers have `size` bytes."""
    capped = bool(getattr(shape.config, "attn_logit_softcapping", None))
    kinds = [_layer_memory(heads, capped, work, tokens, size, hardware) for heads in shape.heads]
    return AttentionMemory(max(kind.kept for kind in kinds), max(kind.passing for kind in kinds))


def _layer_memory(
    heads: Heads, capped: bool, work: Work, tokens: float, size: int, hardware: Hardware
) -> AttentionMemory:
    flash = hardware.cuda and hardware.bfloat16 and size == 2
    flash = flash and suits_flash_attention(heads.key_size, heads.value_size, capped=capped)
    piece = work.longest if flash else PIECE_QUERIES
    of_group = _copied_keys(0, work.prompt, piece)
    of_group += work.samples * _copied_keys(work.prompt, work.response, piece)
    keys = of_group * tokens / (work.tokens / work.groups)
    block_keys = max(work.longest, min(keys, BLOCK_KEYS))
    # Keys and values are copied by way of float32, and so are their gradients.
    key_bytes = heads.keys * (heads.key_size + heads.value_size) * size
    passing = block_keys * (2 * key_bytes + (key_bytes * 2 if size == 2 else 0))
    kept = (keys - tokens) * key_bytes
    scores = 0.0
    if flash:
        if heads.queries > heads.keys:
            # Its backward pass has the gradients of keys and values for each query head.
            passing += block_keys * key_bytes * heads.queries / heads.keys
    else:
        queries = min(PIECE_QUERIES, work.response if work.samples > 1 else work.longest)
        scores = keys * queries
        block_scores = max(min(PIECE_QUERIES, work.longest) * work.longest, BLOCK_SCORES)
        # Only a CPU's kernel can be relied on never to hold all scores, in float32 for each head.
        score_bytes = 4 * heads.queries if capped or hardware.cuda else 0
        # The weights are kept, and so are capped scores. The backward pass adds two gradients.
        passing += min(scores, block_scores) * (size + 2 + (3 + capped) * score_bytes)
        kept += scores * (1 + capped) * score_bytes
    keeps = keys <= KEPT_KEYS_PER_TOKEN * tokens and scores <= KEPT_SCORES
    return AttentionMemory(kept if keeps else 0, passing)
