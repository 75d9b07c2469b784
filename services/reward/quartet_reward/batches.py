"""Padded batches, for models whose attention may be bidirectional."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quartet.models.decoder import default_token_budget

_CPU_TOKENS = 768


def batches_by_length(lengths: Mapping[int, int], device: torch.device) -> Iterator[list[int]]:
    """Yields batches of rows of similar length. A CPU gets smaller batches, which pad less."""
    budget = default_token_budget(device) if device.type == "cuda" else _CPU_TOKENS
    rows = sorted(lengths, key=lambda row: -lengths[row])
    while rows:
        count = max(1, budget // lengths[rows[0]])
        yield rows[:count]
        rows = rows[count:]


def padded(rows: Sequence[list[int]], filler: int, device: torch.device) -> dict[str, Tensor]:
    width = max(map(len, rows))
    ids = torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=device)
    mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
    return {"input_ids": ids, "attention_mask": mask.to(device).long()}
