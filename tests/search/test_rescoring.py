import numpy as np
import pytest

from jax_mlm.inference.embedding import TextStates
from jax_mlm.search.rescoring import RESCORED, Query, hybrid_scores
from jax_mlm.search.vectors import Vector

EMBEDDED = TextStates(np.ones(2), np.zeros(1, int), np.ones((1, 8)))
# The first passage is about one topic, and all others are about another.
VECTORS = [Vector(np.array([1.0, 0])), *[Vector(np.array([0, 1.0]))] * 99]


def rescored(by_model, by_keywords, text="a query"):
    return hybrid_scores(Query(text, EMBEDDED), by_model, by_keywords, VECTORS.__getitem__, None)


def ranking(scores, by_keywords=None, text="a query"):
    new = rescored(dict(enumerate(scores)), by_keywords or {}, text)
    return sorted(new, key=new.get, reverse=True)


def test_feedback_leaves_a_clear_winner_first_and_moves_an_outlier_down():
    assert ranking([1, *np.linspace(0.5, 0, 99)])[0] == 0
    assert ranking(np.linspace(1, 0, 100))[0] == 1


def test_the_other_passages_keep_their_places():
    assert ranking(np.linspace(1, 0, 100))[RESCORED:] == list(range(RESCORED, 100))


def test_the_one_passage_with_a_querys_number_comes_first():
    by_model = [0.5, *np.linspace(1, 0, 99)]
    by_keywords = {0: 10} | dict.fromkeys(range(1, 100), 6)
    assert ranking(by_model, by_keywords | {99: 0}, "invoice 2024-7")[0] == 0
    assert ranking(by_model, by_keywords | {99: 0}, "an invoice")[0] == 1


@pytest.mark.parametrize("scores", [{}, {1: 0.3}, {1: 0.3, 2: 0.3 + 1e-8}])
def test_passages_that_only_rounding_tells_apart_get_one_score(scores):
    assert rescored(scores, {}) == dict.fromkeys(scores, 0.5)
