import jax
import numpy as np
import pytest
from scipy import special, stats

from jax_mlm import gather_masked, mask_tokens, replace_tokens, replaced_token_loss

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(4, 20, (2, 3, 16))


def test_a_generator_that_is_always_right_replaces_nothing():
    masked, labels = mask_tokens(KEY, TOKENS, 3, 20, 0.5)
    inputs, replaced = replace_tokens(KEY, masked, labels, 1e4 * np.eye(20)[TOKENS])
    np.testing.assert_array_equal(inputs, TOKENS)
    assert not replaced.any()
    assert replaced_token_loss(np.zeros(TOKENS.shape), replaced, TOKENS > 0) == pytest.approx(np.log(2))


@pytest.mark.parametrize("slots", [8, 16])
def test_gathered_logits_fill_the_same_places(slots):
    masked, labels = mask_tokens(KEY, TOKENS, 3, 20, 0.4, max_selected=8)
    logits = np.random.default_rng(1).normal(size=(*TOKENS.shape, 20)).astype("f")
    expected = np.where(labels == -100, TOKENS, logits.argmax(-1))
    gathered, gathered_labels, positions = gather_masked(logits, labels, slots)
    for either in (labels, gathered_labels):
        inputs, replaced = jax.jit(replace_tokens)(KEY, masked, either, gathered, positions=positions, temperature=0)
        np.testing.assert_array_equal(inputs, expected)
        np.testing.assert_array_equal(replaced, expected != TOKENS)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_samples_follow_the_softmax(temperature):
    logits = np.array([-np.inf, 0, 2, -np.inf, 1, -1e30], "f")
    zeros = np.zeros(50_000, int)
    samples = replace_tokens(KEY, zeros, zeros, np.tile(logits, (50_000, 1)), temperature=temperature)[0]
    ids, counts = np.unique(samples, return_counts=True)
    assert ids.tolist() == [1, 2, 4]
    assert stats.chisquare(counts, 50_000 * special.softmax(logits[ids].astype(float) / temperature)).pvalue > 1e-3


def test_mismatched_logits_are_refused():
    with pytest.raises(AssertionError, match="one row per position"):
        replace_tokens(KEY, TOKENS, TOKENS, np.zeros((2, 3, 4, 20)))
