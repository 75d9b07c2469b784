"""How a process reward model reads a solution, in training and in scoring alike."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from quartet.chat.control_tokens import encode


def encode_steps(
    tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], steps: Sequence[str], separator: str
) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of each step with its separator, and where each step ends.

    Each is encoded alone, so that a step ends with the same token whatever follows it.
    """
    ids, ends = list(prompt), []
    ending = encode(tokenizer, separator)
    for step in steps:
        ids += encode(tokenizer, step) + ending
        ends.append(len(ids) - 1)
    return ids, ends
