import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import VOCABULARY, sentences, tokenizer_of
from jax_mlm.metrics import class_outcomes, ranking_outcomes, tag_outcomes
from jax_mlm.text.examples import (
    EncodedSequence,
    SequencePacker,
    make_sequence,
    slot_order,
    token_positions,
    word_windows,
)

TOKENIZER = tokenizer_of(sentences(20), 400)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(8, 40))
def test_a_pair_is_framed_and_cut_as_the_tokenizer_does_it(first, second, length):
    texts = (" cat" * first, " dog" * second)
    backend = TOKENIZER.backend
    sequence = make_sequence(TOKENIZER.vocabulary, length, *TOKENIZER.encode(texts))
    backend.enable_truncation(length)
    expected = backend.encode(*texts)
    backend.no_truncation()
    assert sequence.ids.tolist() == expected.ids
    assert (np.arange(len(sequence.ids)) >= sequence.second).tolist() == expected.type_ids
    assert sequence.truncated == (len(backend.encode(*texts)) > length)


@given(st.lists(st.integers(1, 16), min_size=1, max_size=30), st.integers(1, 4))
def test_packing_keeps_every_piece_whole_and_can_be_undone(lengths, slots):
    sequences = [EncodedSequence(100 * n + np.arange(1, length + 1), length // 2) for n, length in enumerate(lengths)]
    batch = SequencePacker(sequences).pack(16, slots, 0)
    places = token_positions(batch, [np.arange(length) for length in lengths])
    assert batch["tokens"].ravel()[places].tolist() == [token for sequence in sequences for token in sequence.ids]
    assert batch["types"].sum() == sum(length - length // 2 for length in lengths)
    assert (batch["segments"] > 0).sum() == sum(lengths)
    assert batch["sequence"].ravel()[slot_order(batch)].tolist() == list(range(len(lengths)))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20))
def test_a_long_sentence_loses_no_word(sizes):
    windows = list(word_windows(VOCABULARY, 8, [np.arange(size) + 100 * (n + 1) for n, size in enumerate(sizes)]))
    assert all(len(sequence.ids) <= 8 for sequence, _ in windows)
    first_tokens = [int(token) for sequence, starts in windows for token in sequence.ids[starts]]
    assert first_tokens == [100 * (n + 1) for n in range(len(sizes))]


def test_metrics_on_cases_worked_by_hand():
    expected = {"accuracy": 3 / 4, "f1": 2 / 3, "matthews": 2 / 12**0.5}
    assert class_outcomes([1, 1, 0, 0], [1, 0, 0, 0], "ab").metrics == pytest.approx(expected)
    # An entity ends with its sentence, and half of one is wrong.
    metrics = tag_outcomes(
        [["B-X", "I-X"], ["I-X", "B-Y", "I-Y"]], ["B-X", "I-X", "I-X", "B-Y", "O"], ["O", "B-X"]
    ).metrics
    assert (metrics["accuracy"], metrics["entity_f1"]) == pytest.approx((4 / 5, 2 / 3))
    assert tag_outcomes([["NOUN"]], ["NOUN"], ["NOUN", "SYM"]).metrics == {"accuracy": 1}
    metrics = ranking_outcomes({"q": ["a", "b", "c"]}, {"q": {"b": 2, "z": 1, "a": 0}}).metrics
    ndcg = (2 / np.log2(3)) / (2 + 1 / np.log2(3))
    assert metrics == pytest.approx({"ndcg@10": ndcg, "mrr@10": 0.5, "recall@100": 0.5})
