import numpy as np
import pytest

from jax_mlm.inference.embedding import TextStates
from jax_mlm.search.rescoring import RESCORED, rescored
from jax_mlm.search.vectors import Vector

QUERY = TextStates(np.ones(2), np.zeros(1, int), np.ones((1, 8)))
# The first passage is about one topic, and all others are about another.
VECTORS = [Vector(np.array([1.0, 0])), *[Vector(np.array([0, 1.0]))] * 99]


def ranking(scores):
    new = rescored(dict(enumerate(scores)), VECTORS.__getitem__, QUERY, None)
    return sorted(new, key=new.get, reverse=True)


def test_feedback_leaves_a_clear_winner_first_and_moves_an_outlier_down():
    assert ranking([1, *np.linspace(0.5, 0, 99)])[0] == 0
    assert ranking(np.linspace(1, 0, 100))[0] == 1


def test_the_other_passages_keep_their_places():
    assert ranking(np.linspace(1, 0, 100))[RESCORED:] == list(range(RESCORED, 100))


@pytest.mark.parametrize("scores", [{}, {1: 0.5}, {1: 0.5, 2: 0.5}])
def test_passages_that_nothing_tells_apart_keep_their_scores(scores):
    assert rescored(scores, VECTORS.__getitem__, QUERY, None) == scores
