"""How a process reward model reads a solution, in training and in scoring alike."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase


def encode_steps(
    tokenizer: PreTrainedTokenizerBase, prompt: Sequence[int], steps: Sequence[str], separator: str
) -> tuple[list[int], list[int]]:
    """The ids of the prompt and of each step with its separator, and where each step ends.

    Each is encoded alone, so that a step ends with the same token whatever follows it.
    """
    ids, ends = list(prompt), []
    ending, *encoded = tokenizer([separator, *steps], add_special_tokens=False, verbose=False)[
        "input_ids"
    ]
    for step in encoded:
        ids += step + ending
        ends.append(len(ids) - 1)
    return ids, ends
