"""The memory of packed attention and gated-delta layers, beyond queries, keys and values."""

from dataclasses import astuple, dataclass

from quartet.attention_limits import (
    BLOCK_KEYS,
    BLOCK_SCORES,
    BLOCK_STATES,
    KEPT_KEYS_PER_TOKEN,
    KEPT_SCORES,
    PIECE_QUERIES,
    gated_delta_layers,
    suits_flash_attention,
    unpackable_layers,
)
from quartet.layouts import Heads
from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.shape import Shape
from quartet_coordinator.sizing.workload import StepShape


@dataclass(frozen=True)
class AttentionMemory:
    kept: float  # Each layer keeps this many bytes for the backward pass.
    transient: float  # One call of the kernel needs this many, backward pass included.
    forward: float  # It needs this many if no backward pass follows.


def computed_tokens(shape: Shape, step: StepShape) -> float:
    """A model whose layers cannot be packed computes a prompt once for each sample."""
    padded = unpackable_layers(shape.config)
    return step.sequences * step.prompt + step.targets if padded else step.tokens


def cache_bytes(shape: Shape, tokens: float, sequences: float, size: int) -> float:
    """A sampler keeps keys and values for each token, and recurrent states for each sequence."""
    config, recurrent = shape.config, gated_delta_layers(shape.config)
    attended = 2 * (shape.layers - recurrent) * shape.keys * size * tokens
    if not recurrent:
        return attended
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    convolved = (config.linear_conv_kernel_dim - 1) * (2 * keys + values) * size
    state: int = 4 * config.linear_key_head_dim * values + convolved
    return attended + recurrent * sequences * state


def _copied_keys(context: float, length: float, piece: float) -> float:
    """Each piece of a segment's queries copies the context, and the segment up to its own end."""
    pieces = max(1.0, length / piece)
    return pieces * context + length * (pieces + 1) / 2 if length else 0


def attention_memory(
    shape: Shape, step: StepShape, tokens: float, size: int, hardware: Hardware
) -> AttentionMemory:
    """Estimates a micro-batch of `tokens` tokens, whose numbers take `size` bytes each."""
    capped = bool(getattr(shape.config, "attn_logit_softcapping", None))
    kinds = [_layer_memory(heads, capped, step, tokens, size, hardware) for heads in shape.heads]
    if gated_delta_layers(shape.config):
        kinds.append(_delta_rule_memory(shape, step, tokens))
    return AttentionMemory(*map(max, zip(*map(astuple, kinds), strict=True)))


def _delta_rule_memory(shape: Shape, step: StepShape, tokens: float) -> AttentionMemory:
    """The factors were measured on transformers' code, in float32 copies of a token's values."""
    config = shape.config
    copy = 4 * config.linear_num_value_heads * config.linear_value_head_dim
    # However short it is, each sequence of a call has a few states and a chunk of tokens.
    sequences = min(BLOCK_STATES, step.sequences * tokens / step.tokens)
    least = sequences * (4 * config.linear_key_head_dim + 400)
    kept, transient = 22 * tokens * copy, (4 * tokens + least) * copy
    return AttentionMemory(kept, transient, (kept + transient) / 2)


def _layer_memory(
    heads: Heads, capped: bool, step: StepShape, tokens: float, size: int, hardware: Hardware
) -> AttentionMemory:
    flash = hardware.cuda and hardware.bfloat16 and size == 2
    flash = flash and suits_flash_attention(heads.key_size, heads.value_size, capped=capped)
    piece = step.longest if flash else PIECE_QUERIES
    group_keys = _copied_keys(0, step.prompt, piece)
    group_keys += step.samples * _copied_keys(step.prompt, step.response, piece)
    keys = group_keys * tokens / (step.tokens / step.groups)
    block_keys = max(step.longest, min(keys, BLOCK_KEYS))
    # Keys and values are copied by way of float32, and so are their gradients.
    key_bytes = heads.keys * (heads.key_size + heads.value_size) * size
    transient = block_keys * (2 * key_bytes + (key_bytes * 2 if size == 2 else 0))
    kept = (keys - tokens) * key_bytes
    scores = 0.0
    if flash:
        if heads.queries > heads.keys:
            # Its backward pass has the gradients of keys and values for each query head.
            transient += block_keys * key_bytes * heads.queries / heads.keys
    else:
        queries = min(PIECE_QUERIES, step.response if step.samples > 1 else step.longest)
        scores = keys * queries
        block_scores = max(min(PIECE_QUERIES, step.longest) * step.longest, BLOCK_SCORES)
        # Only a CPU's kernel can be relied on never to hold all scores, in float32 for each head.
        score_bytes = 4 * heads.queries if capped or hardware.cuda else 0
        # The weights are kept, and so are capped scores. The backward pass adds two gradients.
        copies = 2 if capped else 1
        transient += min(scores, block_scores) * (size + 2 + (copies + 2) * score_bytes)
        kept += scores * copies * score_bytes
    keeps = keys <= KEPT_KEYS_PER_TOKEN * tokens and scores <= KEPT_SCORES
    return AttentionMemory(kept if keeps else 0, transient, transient / 2)
