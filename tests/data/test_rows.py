from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from helpers import CLS, PAD, SEP
from jax_mlm.data.cache.format import Tokens
from jax_mlm.data.pipeline.packing import filled_positions
from jax_mlm.data.pipeline.rows import MixedRows, ShuffledRows, assemble, batches
from jax_mlm.text.batch import RowLayout

FRAMED = RowLayout(128, PAD, (CLS,), (SEP,))


def shelf(blocks, first=10, reads=None):
    """Blocks with documents of the given lengths, in which every token is different."""

    def read(block):
        if reads is not None:
            reads.append(block.first)
        tokens = np.arange(block.first, block.first + block.tokens)
        return Tokens(tokens, np.array(block.lengths), tokens % 3 == 0)

    starts = first + np.cumsum([0] + [sum(lengths) for lengths in blocks])
    entries = [
        SimpleNamespace(first=start, lengths=lengths, tokens=sum(lengths), documents=len(lengths), whole=False)
        for start, lengths in zip(starts, blocks, strict=False)
    ]
    return [(SimpleNamespace(read=read), entry) for entry in entries]


BLOCKS = st.lists(st.lists(st.integers(1, 40), min_size=1, max_size=8), min_size=1, max_size=5)


@settings(max_examples=200)
@given(
    BLOCKS,
    st.integers(8, 24),
    st.sampled_from([((CLS,), (SEP,)), ((), (SEP,)), ((), ())]),
    st.integers(1, 3),
    st.integers(0, 9),
)
@example([[1000]], 128, ((CLS,), (SEP,)), 1, 0)
def test_each_epoch_has_every_token_once_in_framed_pieces(blocks, length, frame, window, epoch):
    rows = ShuffledRows(shelf(blocks), RowLayout(length, PAD, *frame), (0,), window)
    batch = rows.take(epoch * rows.per_epoch + np.arange(rows.per_epoch))
    ends = 10 + np.cumsum(np.concatenate(blocks))
    seen = []
    for tokens, segments, starts in zip(batch["tokens"], batch["segments"], batch["word_starts"], strict=True):
        real = np.trim_zeros(segments, "b")
        assert real[0] == 1
        assert np.isin(np.diff(real), (0, 1)).all()
        assert (tokens[segments == 0] == PAD).all()
        for segment in set(real):
            piece = tokens[segments == segment]
            is_text = (segments == segment) & (tokens >= 10)
            text = tokens[is_text]
            assert piece.tolist() == [*frame[0], *range(text[0], text[-1] + 1), *frame[1]]
            assert len(set(np.searchsorted(ends, text, "right"))) == 1  # One document.
            assert starts[is_text].tolist() == [True, *(text[1:] % 3 == 0)]
            seen += text.tolist()
    assert sorted(seen) == list(range(10, ends[-1]))


@given(BLOCKS, st.integers(8, 24))
def test_joined_rows_end_each_document_once(blocks, length):
    rows = ShuffledRows(shelf(blocks), RowLayout(length, PAD, separator=SEP), (0,), 2)
    batch = rows.take(np.arange(rows.per_epoch))
    ends = 9 + np.cumsum(np.concatenate(blocks))
    tokens = batch["tokens"]
    assert sorted(tokens[tokens != PAD]) == [SEP] * len(ends) + list(range(10, ends[-1] + 1))
    np.testing.assert_array_equal(batch["segments"], tokens != PAD)
    np.testing.assert_array_equal(tokens[:, 1:] == SEP, np.isin(tokens[:, :-1], ends))


@pytest.mark.parametrize("longest", [6, 60, 6000])
def test_rows_are_full_and_the_reported_share_is_the_real_one(longest):
    lengths = np.random.default_rng(0).integers(1, longest, 200_000 // longest).tolist()
    rows = ShuffledRows(shelf([lengths]), FRAMED, (0,), 1)
    real = (rows.take(np.arange(rows.per_epoch))["segments"] > 0).mean()
    assert real > 0.98
    reported = filled_positions(FRAMED, sum(lengths), len(lengths)) / (128 * rows.per_epoch)
    assert reported == pytest.approx(real, abs=1e-3)


def test_a_row_depends_on_its_number_and_the_seed_alone():
    def made(seed):
        return ShuffledRows(shelf([[300, 50, 700]] * 6), FRAMED, (seed,), 2)

    count = made(0).per_epoch
    whole = made(0).take(np.arange(2 * count))["tokens"]
    some = np.random.default_rng(0).permutation(2 * count)[:20]
    np.testing.assert_array_equal(made(0).take(some)["tokens"], whole[some])
    assert (whole[:count] != whole[count:]).any(-1).mean() > 0.8
    assert (whole[:count] != made(1).take(np.arange(count))["tokens"]).any(-1).mean() > 0.8


def test_step_1_000_000_reads_no_earlier_data():
    reads = []
    rows = ShuffledRows(shelf([[5000]] * 1000, reads=reads), FRAMED, (0,), 4)
    with batches(range(1_000_000, 1_000_001), lambda step: assemble(rows, 8 * step + np.arange(8)[None])) as stream:
        assert next(stream)["index"][0, 0].tolist() == [0, 8_000_000]
    assert len(reads) <= 8  # This window and the next.


def test_padding_rows_and_large_numbers():
    batch = assemble(ShuffledRows(shelf([[500]]), FRAMED, (0,), 1), np.array([[2**32 + 5], [-1]]))
    assert batch["index"][0].tolist() == [[1, 5]]
    assert batch["segments"][0].any()
    assert not batch["segments"][1].any()


def test_a_mixture_keeps_its_weights_and_each_sources_order():
    sources = [ShuffledRows(shelf([[size]], first), FRAMED, (0,), 1) for size, first in ((500, 10), (9000, 1000))]
    for start in (0, 65_500):
        tokens = MixedRows(sources, [3, 1]).take(start + np.arange(400))["tokens"]
        small = tokens[:, 1] < 1000
        assert small.reshape(-1, 4).sum(-1).tolist() == [3] * 100
        np.testing.assert_array_equal(tokens[~small], sources[1].take(start // 4 + np.arange(100))["tokens"])
