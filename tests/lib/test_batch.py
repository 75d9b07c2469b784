import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quartet.batch import CHUNK_BYTES, Batch
from quartet.errors import InputError
from quartet.v1.types_pb2 import BatchChunk
from tests.support.batches import training_batch
from tests.support.models import VOCAB
from tests.support.oracle import random_pairs


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.lists(st.integers(1, 200_000), min_size=1, max_size=2)),
        min_size=1,
        max_size=3,
    )
)
def test_a_batch_survives_the_wire(groups):
    batch = training_batch(random_pairs(groups=groups))
    chunks = list(batch.chunks())
    received = Batch.from_chunks(chunks)
    received.check(VOCAB, None)
    np.testing.assert_equal(received.columns(), batch.columns())
    assert max(len(chunk.data) for chunk in chunks) <= CHUNK_BYTES


@given(st.lists(st.builds(BatchChunk, column=st.integers(0, 12), data=st.binary(max_size=16))))
def test_arbitrary_chunks_are_refused_or_consistent(chunks):
    with contextlib.suppress(InputError):
        batch = Batch.from_chunks(chunks)
        batch.check(VOCAB, None)
        assert batch.lengths.sum() == len(batch.token_ids)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.array([3])}, "do not add up"),
        ({"token_ids": np.array([1, 2, 3, VOCAB])}, "vocabulary"),
        ({"mask": np.ones(4, bool)}, "first token"),
        ({"mask": np.zeros(4, bool)}, "needs a target"),
        ({"advantages": np.zeros(3)}, "3 advantages, but needs 2"),
        ({"advantages": np.array([0, np.nan])}, "not all finite"),
    ],
)
def test_a_malformed_batch_is_refused(changes, message):
    good = Batch.of(random_pairs(groups=[(2, [2])]))
    with pytest.raises(InputError, match=message):
        Batch(**{**good.columns(), **changes}).check(VOCAB, None)
