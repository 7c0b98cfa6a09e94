from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import CLS, MASK, PAD, SEP
from jax_mlm import mask_tokens, masked_cross_entropy

KEY = jax.random.key(0)
DRAWS = 4000
TOKENS = np.full((3, 40), 7)
BY_ROW = np.array([0.0, 0.1, 0.75])
BY_POSITION = np.resize([0.0, 0.05, 0.3, 0.65, 1.0], 40) * np.array([[1], [0.5], [0.25]])


def selected(key, tokens, rate, **options):
    return mask_tokens(key, tokens, MASK, 20, rate, special_ids=(PAD, CLS, SEP), **options)[1] >= 0


def draws(tokens, rate, **options):
    """`[DRAWS, *tokens.shape]`, with a traced rate."""
    many = jax.jit(jax.vmap(partial(selected, **options), (0, None, None)))
    return np.asarray(many(jax.random.split(KEY, DRAWS), tokens, rate))


def assert_frequencies(hits, rates):
    assert (abs(hits.mean(0) - rates) <= 4 * np.sqrt(rates * (1 - rates) / len(hits))).all()


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"mean_span": 3.0}], ids=str)
@pytest.mark.parametrize("rate", [BY_ROW, BY_ROW[:, None], BY_POSITION, BY_POSITION[0], BY_POSITION[:1]], ids=np.shape)
def test_each_position_is_selected_at_its_rate(rate, options):
    hits = draws(TOKENS, rate, **options)
    rates = np.broadcast_to(rate[:, None] if rate.shape == (3,) else rate, TOKENS.shape)
    assert_frequencies(hits, rates)
    if "exact" in options:
        assert (hits.sum(-1) == rates.sum(-1).round()).all()


def test_vmap_gives_each_row_its_own_rates():
    keys = jax.random.split(KEY, 3)
    for rate in (BY_ROW, BY_POSITION):
        alone = [selected(key, row, own) for key, row, own in zip(keys, TOKENS, rate, strict=True)]
        np.testing.assert_array_equal(jax.vmap(selected)(keys, TOKENS, rate), alone)


def test_equal_rates_give_the_mask_of_one_rate():
    for rate in (np.full(3, 0.3), np.full(TOKENS.shape, 0.3)):
        np.testing.assert_array_equal(selected(KEY, TOKENS, rate), selected(KEY, TOKENS, 0.3))


def test_a_word_has_the_rate_of_its_first_piece():
    hits = draws(np.full(6, 7), np.array([0.2, 1, 0, 0, 0.9, 0]), word_ids=np.array([0, 0, 1, 1, 2, 2]))
    assert_frequencies(hits, np.array([0.2, 0.2, 0, 0, 0.9, 0.9]))
    assert (hits[:, ::2] == hits[:, 1::2]).all()


def test_a_cap_does_not_favour_the_positions_of_low_rates():
    hits = draws(np.full(200, 7), np.resize([0.1, 0.4], 200), max_selected=10)
    assert (hits.sum(1) == 10).all() and hits[:, 1::2].sum() > 3.5 * hits[:, ::2].sum()


def test_spans_have_their_mean_length_and_end_at_special_tokens():
    hits = draws(np.full(1000, 7), 0.05, mean_span=3.0)
    runs = (np.diff(hits.astype(int), prepend=0) == 1).sum()
    assert hits.sum() / runs == pytest.approx(3 / 0.95, rel=0.02)  # One in twenty goes on into the next span.
    across = draws(np.array([7, 7, SEP, 7, 7]), 0.5, mean_span=100.0)
    assert not across[:, 2].any() and (across[:, 0] == across[:, 1]).mean() > 0.98
    assert_frequencies(across[:, 1] & across[:, 3], np.array(0.25))


def test_spans_of_words_keep_them_whole():
    hits = draws(np.full(60, 7), 0.2, mean_span=2.0, word_ids=np.arange(60) // 3).reshape(DRAWS, 20, 3)
    assert (hits.all(-1) == hits.any(-1)).all()
    assert_frequencies(hits[..., 0], np.array(0.2))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 3), {"rate": np.full(3, 0.1)}, "ambiguous"),
        ((3, 8), {"rate": np.full(4, 0.1)}, "one a row or one a position"),
        ((3, 8), {"rate": np.array([0.1, 15, 0.1])}, "got 15"),
        ((3, 8), {"rate": np.array([0.1, np.nan, 0.1])}, "got nan"),
        ((3, 8), {"rate": 0.1, "mean_span": 0.5}, "at least 1"),
    ],
)
def test_wrong_rates_are_refused(shape, options, message):
    with pytest.raises(ValueError, match=message):
        selected(KEY, np.full(shape, 7), **options)


def test_weights_give_a_weighted_mean_and_do_not_matter_where_nothing_is_scored():
    logits = jax.random.normal(KEY, (2, 3, 5))
    labels = np.array([[1, -100, 4], [0, 2, -100]])
    plain = np.asarray(masked_cross_entropy(logits, labels, reduction="none"))
    weights = np.array([[0.1, np.inf, 0.2], [0.3, 0, np.nan]])
    total = 0.1 * plain[0, 0] + 0.2 * plain[0, 2] + 0.3 * plain[1, 0]
    loss = partial(masked_cross_entropy, labels=labels)
    assert loss(logits, weights=weights, reduction="sum") == pytest.approx(total)
    assert loss(logits, weights=weights) == pytest.approx(total / 0.6)
    assert jnp.isfinite(jax.grad(loss)(logits, weights=weights)).all()
    assert loss(logits, weights=np.array([0, 5])) == pytest.approx(plain[1].sum() / 2)
    assert loss(logits, weights=0) == 0
    by_row = jax.vmap(lambda *row: masked_cross_entropy(*row[:2], weights=row[2], axis_name="rows"), axis_name="rows")
    np.testing.assert_allclose(by_row(logits, labels, weights), total / 0.6, rtol=1e-6)


def test_an_exact_count_cuts_a_span_between_words():
    hits = draws(np.full(32, 7), 0.125, mean_span=4.0, word_ids=np.arange(32) // 2, exact=True)
    assert (hits.sum(1) == 4).all() and (hits[:, ::2] == hits[:, 1::2]).all()
    assert (hits[:, 2:] & hits[:, :-2]).any(1).mean() > 0.7  # Most spans have a second word.


def test_the_gradient_for_a_weight_of_zero_is_its_positions_loss():
    loss = partial(masked_cross_entropy, jnp.zeros((2, 4)), np.array([1, 2]), reduction="sum")
    np.testing.assert_allclose(jax.grad(lambda weights: loss(weights=weights))(jnp.array([0.0, 1])), np.log(4))
