from functools import partial

import jax
import numpy as np
import pytest
from scipy import stats

from jax_mlm import corrupt_spans, span_lengths

KEY = jax.random.key(0)
EOS = 1
FIRST = 1000
corrupt = partial(corrupt_spans, sentinel_ids=np.arange(FIRST, FIRST + 100), eos_id=EOS, pad_id=0)


def rebuilt(inputs, targets):
    """The original sequence, and its number of spans."""
    inputs, targets = (np.trim_zeros(np.asarray(x), "b").tolist() for x in (inputs, targets))
    if not inputs:
        assert not targets
        return [], 0
    assert inputs.pop() == targets.pop() == EOS
    spans = {}
    for token in targets:
        if token >= FIRST:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == [t for t in inputs if t >= FIRST] == list(range(FIRST, FIRST + len(spans)))
    assert all(spans.values())
    return [piece for token in inputs for piece in spans.get(token, [token])], len(spans)


@pytest.mark.parametrize(
    ("length", "rate", "mean", "expected"),
    [(512, 0.15, 3, (568, 114)), (1024, 0.15, 3, (1137, 229)), (64, 0.2, 2, (70, 22)), (64, 0.2, 1, (63, 27))],
)
def test_t5s_table(length, rate, mean, expected):
    assert span_lengths(length, rate=rate, mean_span=mean) == expected
    inputs, targets = jax.eval_shape(partial(corrupt, rate=rate, mean_span=mean), KEY, np.ones(expected[0], int))
    assert (inputs.shape, targets.shape) == ((length,), expected[1:])


@pytest.mark.parametrize("mean", [1, 3, 10])
@pytest.mark.parametrize("rate", [0, 0.15, 0.5, 0.9])
def test_every_padded_length_rebuilds(rate, mean):
    lengths = np.tile(np.arange(33), 4)
    tokens = np.where(np.arange(32) < lengths[:, None], np.arange(10, 42), 0)
    for n, inputs, targets in zip(
        lengths, *jax.device_get(corrupt(KEY, tokens, rate=rate, mean_span=mean)), strict=True
    ):
        assert rebuilt(inputs, targets)[0] == list(range(10, 10 + n))


@pytest.mark.parametrize("length", [0, 1, 2, 190, 350, 390])
def test_shapes_and_masks_use_one_count(length):
    inputs, targets = corrupt(KEY, np.arange(10, 10 + length))
    tokens, spans = rebuilt(inputs, targets)
    assert tokens == list(range(10, 10 + length))
    if length > 2:
        assert inputs.all() and targets.all() and len(targets) == round(0.15 * length) + spans + 1


def test_a_single_span_starts_anywhere_with_equal_chance():
    targets = np.asarray(corrupt(KEY, np.tile(np.arange(10, 30), (9000, 1)))[1])
    starts, counts = np.unique(targets[:, 1], return_counts=True)
    assert starts.tolist() == list(range(10, 28)) and stats.chisquare(counts).pvalue > 1e-3


def test_only_the_ends_of_a_long_row_are_masked_less():
    targets = np.asarray(corrupt(KEY, np.tile(np.arange(10, 578), (3000, 1)))[1])
    chance = np.bincount(targets.ravel())[10:578] / 3000
    assert abs(chance[[0, -1]] - 28 / 484).max() < 0.017 and abs(chance[10:-10] - 0.15).max() < 0.03


@pytest.mark.several_devices
def test_transforms_agree():
    tokens = np.tile(np.arange(10, 50), (8, 1))
    keys = jax.random.split(KEY, 8)
    expected = np.stack([corrupt(key, row)[1] for key, row in zip(keys, tokens, strict=True)])
    for transformed in (jax.jit(jax.vmap(corrupt)), jax.pmap(corrupt)):
        np.testing.assert_array_equal(transformed(keys, tokens)[1], expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sentinel_ids": [99]}, "5 sentinel_ids"),
        ({"rate": 15}, "rate"),
        ({"mean_span": 0.5}, "mean_span"),
        ({"eos_id": 0}, "differ"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        corrupt(KEY, np.arange(10, 110), **changes)
