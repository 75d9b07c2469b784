"""Which stored rows go where: the held-out split, blends, and KTO's mismatched pairs."""

from collections.abc import Sequence

import numpy as np

from quartet.batch import Offsets
from quartet.errors import InputError

_MOST_REPEATS = 100
_MOST_NEIGHBOURS = 64


def held_out_of(slots: Offsets, about: Offsets, amount: float) -> Offsets:
    """Whole prompts, in the order of their hashes, so that no seed or reordering matters."""
    wanted = amount if amount >= 1 else max(1, round(amount * len(slots)))
    hashes = np.sort(about[slots])
    if wanted >= len(slots) or hashes[int(wanted) - 1] == hashes[-1]:
        raise InputError(f"data.held_out leaves none of the {len(slots)} rows to train on")
    chosen: Offsets = slots[about[slots] <= hashes[int(wanted) - 1]]
    return chosen


def blended(parts: Sequence[Offsets], weights: Sequence[float | None], seed: int) -> Offsets:
    """An epoch: each row at least once, and smaller sets repeated until the shares are right."""
    pairs = [(part, weight) for part, weight in zip(parts, weights, strict=True) if len(part)]
    if len(pairs) == 1 or None in weights:
        return np.concatenate(parts)
    scale = max(len(part) / (weight or 1) for part, weight in pairs)
    counts = [round(scale * (weight or 1)) for _, weight in pairs]
    if sum(counts) > _MOST_REPEATS * sum(map(len, parts)):
        raise InputError(f"the blend's weights would repeat its rows over {_MOST_REPEATS} times")
    random, repeated = np.random.default_rng(seed), []
    for (part, _), count in zip(pairs, counts, strict=True):
        whole, rest = divmod(count, len(part))
        repeated.append(np.concatenate([np.tile(part, whole), random.choice(part, rest, False)]))
    evenly = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    return np.concatenate(repeated)[np.argsort(evenly, kind="stable")]


def strangers(slots: Offsets, about: Offsets) -> Offsets:
    """For each of the distinct `slots`, the nearest before it with another prompt, if any has."""
    partners = np.roll(slots, 1)
    for distance in range(2, min(len(slots), _MOST_NEIGHBOURS)):
        alike = about[partners] == about[slots]
        if not alike.any():
            break
        partners[alike] = np.roll(slots, distance)[alike]
    return partners
