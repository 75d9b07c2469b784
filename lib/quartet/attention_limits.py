"""The limits on what packed attention holds at once. The planner counts with the same numbers."""

from typing import Any

# These kinds of layer, from a config's `layer_types`, can run packed in any model.
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# This kind can run packed only in the models below, where it means a gated-delta layer.
GATED_DELTA_LAYER = "linear_attention"
_GATED_DELTA_MODELS = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}
# One call of a kernel copies at most so many keys, or one sequence's if that is longer.
BLOCK_KEYS = 1 << 15
# A call with a mask takes so many queries of a sequence, and has at most so many scores for a head.
PIECE_QUERIES = 256
BLOCK_SCORES = 1 << 21
# Up to these limits, a layer keeps its copies and masks for the backward pass. Beyond them, the
# backward pass makes them again, one block at a time.
KEPT_KEYS_PER_TOKEN = 8
KEPT_SCORES = 1 << 22
# One call of the delta rule takes at most so many sequences, and so many tokens of each: the
# backward pass of transformers' form takes time that grows with the square of those.
BLOCK_STATES = 128
SCAN_TOKENS = 512
# The delta rule works in chunks of these lengths. The shorter ones are for short sequences.
SCAN_CHUNKS = (16, 32, 64)
# Each chunk's state is kept for the backward pass, unless chunks average fewer tokens than this.
KEPT_TOKENS_PER_STATE = 16


def gated_delta_layers(config: Any) -> int:
    known = config.model_type in _GATED_DELTA_MODELS
    return list(config.layer_types).count(GATED_DELTA_LAYER) if known else 0


def unpackable_layers(config: Any) -> set[str]:
    """Returns the kinds of layer in a text config that force the model to run padded."""
    kinds = set(getattr(config, "layer_types", None) or ()) - PACKABLE_LAYERS
    return kinds - {GATED_DELTA_LAYER} if gated_delta_layers(config) else kinds


def suits_flash_attention(key_size: int, value_size: int, *, capped: bool) -> bool:
    """Returns whether torch's FlashAttention takes such heads. It cannot soft-cap scores."""
    return not capped and key_size == value_size and key_size % 8 == 0 and key_size <= 256
