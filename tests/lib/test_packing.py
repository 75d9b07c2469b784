import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from quartet.batch import Batch
from quartet.models.packing import find_trees, plan_micro_batches, split_trees, target_index
from tests.support.oracle import random_pairs

GROUPS = st.lists(
    st.tuples(st.integers(1, 40), st.lists(st.integers(1, 40), min_size=1, max_size=6)),
    min_size=1,
    max_size=8,
)


@given(GROUPS, st.integers(1, 300), st.integers(1, 4), st.booleans())
def test_a_plan_has_each_target_once_within_the_budget(groups, budget, ranks, share):
    batch = Batch.of(random_pairs(groups=groups))
    plan = plan_micro_batches(
        split_trees(find_trees(batch, share=share), budget, ranks),
        budget,
        ranks,
        64,
        padded=not share,
    )

    assert len({len(micro_batches) for micro_batches in plan}) == 1
    used = [micro for micro_batches in plan for micro in micro_batches if micro]
    targets = np.concatenate([target_index(batch, micro) for micro in used])
    assert sorted(targets) == list(range(batch.targets))
    for micro in used:
        tokens = [tree.tokens for tree in micro]
        size = sum(tokens) if share else max(tokens) * len(tokens)
        indivisible = len(micro) == 1 and (
            len(micro[0].sequences) == 1 or size <= micro[0].shared * 9 / 8
        )
        assert size <= budget or indivisible


def test_ranks_get_like_amounts_of_long_tailed_work():
    random = np.random.default_rng(0)
    groups = [(200, random.lognormal(6, 1, 8).clip(1, 8000).astype(int)) for _ in range(64)]
    trees = find_trees(Batch.of(random_pairs(groups=groups)), share=True)
    plan = plan_micro_batches(split_trees(trees, 16384, 8), 16384, 8, 1024)
    costs = np.array([[sum(t.cost(1024) for t in micro) for micro in rank] for rank in plan])
    # Ranks wait for each other in every round.
    assert costs.max(axis=0).sum() < 1.1 * costs.mean(axis=0).sum()
