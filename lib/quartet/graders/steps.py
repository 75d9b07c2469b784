"""How a process reward model reads a solution, in training and in scoring alike."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from quartet.chat.control_tokens import encode


def encode_steps(
    tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], steps: Sequence[str], separator: str
) -> tuple[list[int], list[int]]:
    """Returns the ids of the prompt and of each step with its separator, and where steps end.

    Each step is encoded alone, so that it ends with the same token whatever follows it.
    """
    ids, ends = list(prompt), []
    ending = encode(tokenizer, separator)
    for step in steps:
        ids += encode(tokenizer, step) + ending
        ends.append(len(ids) - 1)
    return ids, ends
