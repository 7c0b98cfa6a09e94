import subprocess
import sys
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

from helpers import CLS, MASK, PAD, ROOT, SEP
from jax_mlm import gather_masked, mask_tokens
from jax_mlm.masking.selection import lowest

KEY = jax.random.key(0)
mask = partial(mask_tokens, mask_id=MASK, vocab=20, special_ids=(PAD, CLS, SEP))
TOKENS = np.random.default_rng(0).integers(4, 20, (8, 32), np.int32)


def within_four_errors(hits, share):
    return abs(hits.mean() - share) <= 4 * np.sqrt(share * (1 - share) / hits.size)


@pytest.mark.parametrize("exact", [False, True])
def test_only_ordinary_positions_are_selected(exact):
    assert mask(KEY, [CLS, 7, 8, SEP, PAD, PAD], rate=1, exact=exact)[1].tolist() == [-100, 7, 8, -100, -100, -100]
    assert (mask(KEY, [CLS, SEP, PAD], rate=1, exact=exact)[1] == -100).all()
    assert mask_tokens(KEY, [7, 8, 9], MASK, 20, 1.0, [True, False, True], exact=exact)[1].tolist() == [-100, 8, -100]


def test_an_exact_count_is_berts():
    assert (mask(KEY, np.tile([CLS, 7, SEP], (200, 1)), exact=True)[1][:, 1] == 7).all()
    lengths = np.arange(1, 513)
    labels = mask(KEY, np.where(np.arange(512) < lengths[:, None], 7, PAD), exact=True)[1]
    assert (labels != -100).sum(-1).tolist() == [max(1, round(15 * n / 100)) for n in lengths]


@pytest.mark.parametrize("exact", [False, True])
def test_a_million_selections_are_80_10_10_and_even(exact):
    tokens = np.full((4000, 500), 70_000, np.int32)
    inputs, labels = map(np.asarray, mask_tokens(KEY, tokens, MASK, 1_000_000, 0.5, exact=exact))
    selected = labels != -100
    assert within_four_errors(selected, 0.5) and (inputs[~selected] == 70_000).all()
    assert (labels[selected] == 70_000).all()  # The kept ones too.
    assert within_four_errors(inputs[selected] == MASK, 0.8) and within_four_errors(inputs[selected] == 70_000, 0.1)
    assert abs(selected.mean(0) - 0.5).max() < 4.5 * np.sqrt(0.25 / 4000)


@pytest.mark.parametrize(("rate", "share"), [(1.0, 1.0), (0.3, 0.1)])
def test_random_tokens_are_ordinary_and_uniform(rate, share):
    options = {"special_ids": (19, 0, 1, 10, 10, 11), "mask_prob": 0, "random_prob": share}
    inputs = mask_tokens(KEY, np.full(300_000, 25), MASK, 20, rate, **options)[0]
    ids, counts = np.unique(inputs[inputs != 25], return_counts=True)
    assert set(ids) == set(range(20)) - {0, 1, MASK, 10, 11, 19}
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_narrow_tokens_do_not_wrap(dtype):
    inputs, labels = mask_tokens(
        KEY, np.array([5, 200], dtype), 70_000, 70_001, 1, special_ids=[5], mask_prob=1, random_prob=0
    )
    assert (inputs.tolist(), labels.tolist(), labels.dtype) == ([5, 70_000], [-100, 200], np.int32)


@given(st.data(), st.floats(0, 1), st.booleans(), st.sampled_from([None, 5]), st.booleans())
def test_properties(data, rate, exact, cap, words):
    tokens = np.array(data.draw(st.lists(st.sampled_from([PAD, 4, 5, 19]), min_size=24, max_size=24)))
    word_ids = np.array(data.draw(st.lists(st.integers(-1, 1), min_size=24, max_size=24)))
    key = jax.random.key(data.draw(st.integers(0, 1000)))
    inputs, labels = map(
        np.asarray, mask(key, tokens, rate=rate, exact=exact, max_selected=cap, word_ids=word_ids if words else None)
    )
    selected = labels != -100
    open_ = (tokens != PAD) & ((word_ids >= 0) | (not words))
    np.testing.assert_array_equal(np.where(selected, labels, inputs), tokens)
    assert not (selected & ~open_).any() and (inputs[selected] >= MASK).all() and selected.sum() <= (cap or 24)
    runs = np.cumsum(np.diff(word_ids, prepend=-2) != 0) if words else np.arange(24)
    if exact:
        assert selected.sum() <= rate * open_.sum() + 0.51 or len(set(runs[selected])) == 1
        assert selected.any() or cap or rate < 1e-6 or not open_.any()
    if words:
        assert all(len(set(selected[(runs == run) & open_])) <= 1 for run in runs)


def test_long_and_short_words_are_selected_alike():
    word_ids = np.tile([0, 1, 1, 1, 1, 0, 0, -1], (20_000, 1))
    selected = np.asarray(mask(KEY, np.full_like(word_ids, 7), word_ids=word_ids)[1] != -100)
    assert all(within_four_errors(selected[:, i], 0.15) for i in range(7))
    assert within_four_errors(selected[:, 0] & selected[:, 5], 0.15**2)  # One id, two words.


def test_tied_scores_still_give_the_exact_count():
    scores = jnp.array([5, 2**32 - 1, 5, 1, 5], jnp.uint32)
    candidates = jnp.ones(5, bool)
    assert lowest(scores, candidates, 2, split_ties=True).tolist() == [True, False, False, True, False]
    assert lowest(scores, candidates, 2, split_ties=False).tolist() == [False, False, False, True, False]
    assert lowest(scores, candidates, 5, split_ties=True).all()


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.several_devices
def test_one_key_gives_one_mask_under_every_transform(exact):
    row = partial(mask, exact=exact)
    keys = jax.random.split(KEY, 8)
    mesh = Mesh(jax.devices(), "rows")
    expected = jax.tree.map(lambda *rows: np.stack(rows), *map(row, keys, TOKENS))
    sharded = jax.shard_map(jax.vmap(row), mesh=mesh, in_specs=P("rows"), out_specs=P("rows"))
    for transformed in (jax.vmap(row), jax.jit(jax.vmap(row)), jax.pmap(row), jax.jit(sharded)):
        chex.assert_trees_all_equal(jax.device_get(transformed(keys, TOKENS)), expected)
    assert len({mask.tobytes() for mask in expected[1] != -100}) == 8
    whole = jax.device_get(row(KEY, TOKENS))
    spread = jax.device_put(TOKENS, NamedSharding(mesh, P("rows")))
    chex.assert_trees_all_equal(jax.device_get(jax.jit(row)(KEY, spread)), whole)
    with jax.disable_jit():
        chex.assert_trees_all_equal(jax.device_get(row(KEY, TOKENS)), whole)


def test_rate_and_ids_may_be_traced():
    traced = jax.jit(partial(mask_tokens, exact=True))
    for rate in (0.25, 0.5):
        inputs, labels = traced(jax.random.PRNGKey(0), TOKENS.reshape(2, 4, 32), MASK, 20, rate)
        assert inputs.shape == (2, 4, 32) and ((labels != -100).sum(-1) == 32 * rate).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": 15}, "rate must be between 0 and 1"),
        ({"tokens": TOKENS / 2}, "tokens must be integers"),
        ({"special": np.zeros(3, bool)}, "shape of tokens"),
        ({"word_ids": np.zeros(3, int)}, "shape of tokens"),
        ({"mask_id": 20}, "outside the vocabulary"),
        ({"special_ids": (0, 99)}, r"\[99\] are outside"),
        ({"special_ids": range(20)}, "no ordinary token"),
        ({"mask_prob": 0.95}, "at most 1"),
        ({"max_selected": 2.5}, "max_selected"),
    ],
)
def test_wrong_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError, AssertionError), match=message):
        mask(**{"key": KEY, "tokens": TOKENS} | changes)


@pytest.mark.parametrize("slots", [2, 12, 40])
def test_gathering_matches_indexing(slots):
    labels = np.asarray(mask(KEY, TOKENS)[1])
    hidden = np.random.default_rng(0).normal(size=(8, 32, 3)).astype("f")
    for row, (found, found_labels, positions) in enumerate(
        zip(*jax.device_get(gather_masked(hidden, labels, slots)), strict=True)
    ):
        wanted = np.flatnonzero(labels[row] != -100)[:slots]
        spare = slots - len(wanted)
        assert positions.tolist() == [*wanted, *[-1] * spare]
        assert found_labels.tolist() == [*labels[row, wanted], *[-100] * spare]
        np.testing.assert_array_equal(found, np.pad(hidden[row, wanted], ((0, spare), (0, 0))))


def test_the_masking_functions_load_nothing_heavy():
    code = """import sys
from jax_mlm import mask_tokens, gather_masked, masked_cross_entropy, corrupt_spans, replace_tokens
assert not {"flax", "orbax", "grain", "tensorflow_datasets", "optax", "tokenizers"} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
