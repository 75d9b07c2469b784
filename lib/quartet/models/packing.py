"""Dividing a batch into micro-batches, in which sequences with one prompt share it."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from quartet.batch import Batch, Offsets

T = TypeVar("T")


@dataclass(frozen=True)
class Tree:
    """Holds sequences of a batch whose first `shared` tokens are equal, and are computed once."""

    sequences: tuple[int, ...]
    shared: int
    branches: tuple[int, ...]  # These count further inputs; a last target is never an input.

    @property
    def tokens(self) -> int:
        return self.shared + sum(self.branches)

    def cost(self, hidden_size: int) -> float:
        """Returns the work in units of one token's matrix products, attention included."""
        keys = self.shared**2 / 2 + sum(b * (self.shared + b / 2) for b in self.branches)
        return self.tokens + keys / (6 * hidden_size)

    def split(self, max_tokens: int) -> Iterator["Tree"]:
        start, tokens = 0, self.shared
        for index, branch in enumerate(self.branches):
            # Where the prompt alone passes the limit, a split would repeat it and save little.
            if index > start and tokens + branch > max(max_tokens, self.shared * 9 // 8):
                yield Tree(self.sequences[start:index], self.shared, self.branches[start:index])
                start, tokens = index, self.shared
            tokens += branch
        yield Tree(self.sequences[start:], self.shared, self.branches[start:])


MicroBatch = Sequence[Tree]
# A bundle's trees must be in one micro-batch, since a loss compares their sequences.
Bundle = Sequence[Tree]


def find_trees(batch: Batch, *, share: bool, among: Iterable[int] | None = None) -> list[Tree]:
    """Groups sequences by their images, and by their tokens before the first target."""
    by_prompt: dict[object, list[tuple[int, int, int]]] = {}
    for sequence in range(len(batch.lengths)) if among is None else among:
        span = batch.span(sequence)
        mask = batch.mask[span]
        first, last = int(mask.argmax()), len(mask) - 1 - int(mask[::-1].argmax())
        prompt = batch.token_ids[span][:first].tobytes(), batch.packed_images[sequence]
        key = prompt if share else sequence
        by_prompt.setdefault(key, []).append((sequence, first, last - first))
    return [
        Tree(tuple(m[0] for m in group), group[0][1], tuple(m[2] for m in group))
        for group in by_prompt.values()
    ]


def _tokens(trees: Sequence[Tree]) -> int:
    return sum(tree.tokens for tree in trees)


def split_trees(trees: Sequence[Tree], budget: int, ranks: int) -> list[Bundle]:
    limit = min(budget, math.ceil(_tokens(trees) / ranks))
    return [[piece] for tree in trees for piece in tree.split(limit)]


def plan_micro_batches(
    bundles: Sequence[Bundle], budget: int, ranks: int, hidden_size: int, *, padded: bool = False
) -> list[list[MicroBatch]]:
    """Returns equally many micro-batches per rank, of like cost in each round, some maybe empty."""

    def cost(trees: Sequence[Tree]) -> float:
        return sum(tree.cost(hidden_size) for tree in trees)

    pieces = sorted(((cost(bundle), bundle) for bundle in bundles), key=lambda piece: -piece[0])
    bins = _fill_padded(bundles, budget) if padded else _fill(pieces, budget, ranks)
    bins += [[] for _ in range(-len(bins) % ranks)]
    bins.sort(key=lambda micro: -cost(micro))
    return [list(bins[rank::ranks]) for rank in range(ranks)]


def _fill(pieces: Sequence[tuple[float, Bundle]], budget: int, ranks: int) -> list[list[Tree]]:
    """Gives each piece, costliest first, to the cheapest bin, and adds rounds until all fit."""
    sizes = [_tokens(bundle) for _, bundle in pieces]
    rounds = math.ceil(sum(min(size, budget) for size in sizes) / (budget * ranks))
    while True:
        bins: list[list[Tree]] = [[] for _ in range(rounds * ranks)]
        loads = [(0.0, index, 0) for index in range(len(bins))]
        for (cost, bundle), size in zip(pieces, sizes, strict=True):
            load, index, tokens = loads[0]
            if tokens and tokens + size > budget:
                break
            bins[index] += bundle
            heapq.heapreplace(loads, (load + cost, index, tokens + size))
        else:
            return bins
        rounds = min(math.ceil(rounds * 1.05), math.ceil(len(pieces) / ranks))


def _fill_padded(bundles: Sequence[Bundle], budget: int) -> list[list[Tree]]:
    bins: list[list[Tree]] = []
    width = 0
    for bundle in sorted(bundles, key=lambda trees: -max(tree.tokens for tree in trees)):
        if not bins or (len(bins[-1]) + len(bundle)) * width > budget:
            bins.append([])
            width = max(tree.tokens for tree in bundle)
        bins[-1] += bundle
    return bins


def runs_within(budget: int, items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Yields consecutive items whose sizes add up to at most `budget`, or one larger item."""
    run, total = list[T](), 0
    for item in items:
        if run and total + size(item) > budget:
            yield run
            run, total = [], 0
        run.append(item)
        total += size(item)
    if run:
        yield run


def target_index(batch: Batch, micro: MicroBatch) -> Offsets:
    """Returns the indices of a micro-batch's targets among the batch's, in its output order."""
    starts = batch.target_offsets
    runs = [np.arange(starts[s], starts[s + 1]) for tree in micro for s in tree.sequences]
    return np.concatenate(runs)
