"""Which stored rows go where: the held-out split, blends, and KTO's mismatched pairs."""

from collections.abc import Sequence

import numpy as np

from quartet.batch import Offsets
from quartet.errors import InputError

_MAX_REPEATS = 100
_MAX_NEIGHBOURS = 64


def held_out_of(rows: Offsets, prompt_hashes: Offsets, amount: float) -> Offsets:
    """Picks the rows to hold out by their prompts' hashes, so that no seed or order matters."""
    wanted = amount if amount >= 1 else max(1, round(amount * len(rows)))
    hashes = np.sort(prompt_hashes[rows])
    if wanted >= len(rows) or hashes[int(wanted) - 1] == hashes[-1]:
        raise InputError(f"data.held_out leaves none of the {len(rows)} rows to train on")
    chosen: Offsets = rows[prompt_hashes[rows] <= hashes[int(wanted) - 1]]
    return chosen


def blended(parts: Sequence[Offsets], weights: Sequence[float | None], seed: int) -> Offsets:
    """Returns an epoch: each row at least once, with smaller sets repeated to fit the weights."""
    pairs = [(part, weight) for part, weight in zip(parts, weights, strict=True) if len(part)]
    if len(pairs) == 1 or None in weights:
        return np.concatenate(parts)
    scale = max(len(part) / (weight or 1) for part, weight in pairs)
    counts = [round(scale * (weight or 1)) for _, weight in pairs]
    if sum(counts) > _MAX_REPEATS * sum(map(len, parts)):
        raise InputError(f"the blend's weights would repeat its rows over {_MAX_REPEATS} times")
    random, repeated = np.random.default_rng(seed), []
    for (part, _), count in zip(pairs, counts, strict=True):
        whole, rest = divmod(count, len(part))
        repeated.append(np.concatenate([np.tile(part, whole), random.choice(part, rest, False)]))
    evenly = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.concatenate(repeated)[np.argsort(evenly, kind="stable")]


def mismatch_partners(rows: Offsets, prompt_hashes: Offsets) -> Offsets:
    """Returns for each row the nearest earlier row with a different prompt, if there is one."""
    partners = np.roll(rows, 1)
    for distance in range(2, min(len(rows), _MAX_NEIGHBOURS)):
        alike = prompt_hashes[partners] == prompt_hashes[rows]
        if not alike.any():
            break
        partners[alike] = np.roll(rows, distance)[alike]
    return partners
