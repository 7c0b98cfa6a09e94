import numpy as np
import pytest
from scipy import sparse

from helpers import logged, settings, weights
from jax_mlm import train
from jax_mlm.data.cache.format import Tokens
from jax_mlm.svd import singular_vectors
from jax_mlm.training.setup.cooccurrence import token_vectors

TOPICS, PARTS, WORDS = 4, 3, 5  # A token is one of the words for a topic and a part of speech.
VOCABULARY = TOPICS * PARTS * WORDS


def block_of(documents):
    tokens = np.concatenate(documents).astype(np.uint16)
    return Tokens(tokens, np.array([len(x) for x in documents]), np.ones(len(tokens), bool), None)


def made_up_language():
    """Each document has one topic, and goes through the parts of speech in turn."""
    draws = np.random.default_rng(0)
    parts = np.arange(60) % PARTS
    topics = draws.integers(TOPICS, size=400)
    return block_of([(topic * PARTS + parts) * WORDS + draws.integers(WORDS, size=60) for topic in topics])


def nearest(vectors):
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)


def test_the_halves_find_the_part_of_speech_and_the_topic():
    tokens = np.arange(VOCABULARY)
    by_neighbours = token_vectors([made_up_language()], VOCABULARY, 2 * TOPICS * PARTS)[:, : TOPICS * PARTS]
    assert np.array_equal(nearest(by_neighbours) // WORDS, tokens // WORDS)
    by_passages = token_vectors([made_up_language()], VOCABULARY, 2 * TOPICS)[:, TOPICS:]
    assert np.array_equal(nearest(by_passages) // (WORDS * PARTS), tokens // (WORDS * PARTS))


def test_the_order_of_the_documents_does_not_matter():
    block = made_up_language()
    forward = token_vectors([block], VOCABULARY, 16)[:, :8]
    backward = token_vectors([block_of(block.documents()[::-1])], VOCABULARY, 16)[:, :8]
    np.testing.assert_allclose(forward @ forward.T, backward @ backward.T, atol=1e-3)


@pytest.mark.parametrize("documents", [[[3]], [[3], [4], [3]], [[3] * 300], [[1, 2, 3, 4]]])
def test_too_few_counts_give_finite_vectors_and_unseen_tokens_none(documents):
    vectors = token_vectors([block_of(documents)], 8, 32)
    assert vectors.shape == (8, 32) and np.isfinite(vectors).all()
    assert not vectors[5:].any()


def test_the_singular_vectors_are_numpys():
    draws = np.random.default_rng(0)
    matrix = (draws.normal(size=(80, 6)) * [32, 16, 8, 4, 2, 1]) @ draws.normal(size=(6, 50))
    found = singular_vectors(sparse.csr_array(matrix), 4, spare=8, power_steps=2)
    np.testing.assert_allclose(np.abs(np.linalg.svd(matrix)[2][:4] @ found), np.eye(4), atol=1e-5)


def test_a_run_learns_sooner_from_counts(corpus, tmp_path):
    def last_loss(from_counts):
        changes = {"train__steps": 30, "train__unigram_start": True, "train__cooccurrence_start": from_counts}
        return logged(train(None, settings(corpus, tmp_path / str(from_counts), **changes)), "validation")[-1]

    assert last_loss(True) < last_loss(False) - 0.1


def test_a_trained_model_keeps_its_embeddings(finished, corpus, tmp_path):
    changes = {"train.steps": 1, "optimizer.learning_rate": 0, "train.cooccurrence_start": True}
    run = train(None, {"init_from": finished.folder, "data.train": corpus, "run_dir": tmp_path / "run"} | changes)
    for name in ("embeddings.tokens", "token_head.norm.scale"):
        np.testing.assert_array_equal(weights(run)[name], weights(finished)[name])
