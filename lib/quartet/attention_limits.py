"""The limits on what packed attention holds at once. The planner counts with the same numbers."""

# The kinds of layer, in a config's `layer_types`, that can run packed.
PACKABLE_LAYERS = {"full_attention", "sliding_attention"}
# One call of a kernel copies at most so many keys, or one sequence's if that is longer.
BLOCK_KEYS = 1 << 15
# A call with a mask takes so many queries of a sequence, and has at most so many scores for a head.
PIECE_QUERIES = 256
BLOCK_SCORES = 1 << 21
# Up to these limits, a layer keeps its copies and masks for the backward pass. Beyond them, the
# backward pass makes them again, one block at a time.
KEPT_KEYS_PER_TOKEN = 8
KEPT_SCORES = 1 << 22


def suits_flash_attention(key_size: int, value_size: int, *, capped: bool) -> bool:
    """Whether torch's FlashAttention takes such heads. It cannot cap their scores."""
    return not capped and key_size == value_size and key_size % 8 == 0 and key_size <= 256
