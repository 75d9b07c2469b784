"""Dividing a batch into micro-batches, in which sequences with one prompt share it."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quartet.batch import Batch, Offsets


@dataclass(frozen=True)
class Tree:
    """Sequences of a batch whose first `shared` tokens are equal, and are computed once."""

    sequences: tuple[int, ...]
    shared: int
    branches: tuple[int, ...]  # further input tokens of each; a last target is never an input

    @property
    def tokens(self) -> int:
        return self.shared + sum(self.branches)

    def cost(self, hidden_size: int) -> float:
        """Work in units of one token's matrix products, to which attention adds its keys."""
        keys = self.shared**2 / 2 + sum(b * (self.shared + b / 2) for b in self.branches)
        return self.tokens + keys / (6 * hidden_size)

    def split(self, most_tokens: int) -> Iterator["Tree"]:
        start, tokens = 0, self.shared
        for index, branch in enumerate(self.branches):
            # Where the prompt alone passes the limit, a split would repeat it and save little.
            if index > start and tokens + branch > max(most_tokens, self.shared * 9 // 8):
                yield Tree(self.sequences[start:index], self.shared, self.branches[start:index])
                start, tokens = index, self.shared
            tokens += branch
        yield Tree(self.sequences[start:], self.shared, self.branches[start:])


MicroBatch = Sequence[Tree]


def find_trees(batch: Batch, *, share: bool) -> list[Tree]:
    """Group sequences by their tokens before the first target."""
    members: dict[bytes | int, list[tuple[int, int, int]]] = {}
    for sequence in range(len(batch.lengths)):
        span = batch.span(sequence)
        mask = batch.mask[span]
        first, last = int(mask.argmax()), len(mask) - 1 - int(mask[::-1].argmax())
        key = batch.token_ids[span][:first].tobytes() if share else sequence
        members.setdefault(key, []).append((sequence, first, last - first))
    return [
        Tree(tuple(m[0] for m in group), group[0][1], tuple(m[2] for m in group))
        for group in members.values()
    ]


def plan_micro_batches(
    trees: Sequence[Tree], budget: int, ranks: int, hidden_size: int, *, padded: bool = False
) -> list[list[MicroBatch]]:
    """Each rank's micro-batches: equally many, of like cost in each round, and perhaps empty."""
    share = math.ceil(sum(tree.tokens for tree in trees) / ranks)
    pieces = [piece for tree in trees for piece in tree.split(min(budget, share))]
    pieces.sort(key=lambda tree: -tree.cost(hidden_size))
    bins = _fill_padded(pieces, budget) if padded else _fill(pieces, budget, ranks, hidden_size)
    bins += [[] for _ in range(-len(bins) % ranks)]
    bins.sort(key=lambda micro: -sum(tree.cost(hidden_size) for tree in micro))
    return [list(bins[rank::ranks]) for rank in range(ranks)]


def _fill(pieces: Sequence[Tree], budget: int, ranks: int, hidden_size: int) -> list[list[Tree]]:
    """Give each piece, dearest first, to the cheapest bin; add rounds until all fit."""
    rounds = math.ceil(sum(min(tree.tokens, budget) for tree in pieces) / (budget * ranks))
    while True:
        bins: list[list[Tree]] = [[] for _ in range(rounds * ranks)]
        loads = [(0.0, index, 0) for index in range(len(bins))]
        for piece in pieces:
            cost, index, tokens = loads[0]
            if tokens and tokens + piece.tokens > budget:
                break
            bins[index].append(piece)
            heapq.heapreplace(loads, (cost + piece.cost(hidden_size), index, tokens + piece.tokens))
        else:
            return bins
        rounds = min(math.ceil(rounds * 1.05), math.ceil(len(pieces) / ranks))


def _fill_padded(pieces: Sequence[Tree], budget: int) -> list[list[Tree]]:
    bins: list[list[Tree]] = []
    for piece in pieces:
        if not bins or (len(bins[-1]) + 1) * bins[-1][0].tokens > budget:
            bins.append([])
        bins[-1].append(piece)
    return bins


def target_index(batch: Batch, micro: MicroBatch) -> Offsets:
    """Where a micro-batch's targets lie among the batch's, in the order in which it yields them."""
    starts = batch.target_offsets
    runs = [np.arange(starts[s], starts[s + 1]) for tree in micro for s in tree.sequences]
    return np.concatenate(runs)
