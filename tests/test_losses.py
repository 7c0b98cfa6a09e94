import doctest
import importlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from scipy import special

from helpers import assert_close
from jax_mlm import masked_cross_entropy, replaced_token_loss

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(8, 10, 20)).astype("f")
LABELS = np.where(np.arange(10) < np.array([1, 9, 0, 3, 0, 10, 2, 5])[:, None], RNG.integers(0, 20, (8, 10)), -100)
LABELS[0, 0] = 0
EACH = np.where(
    LABELS >= 0, -np.take_along_axis(special.log_softmax(LOGITS, -1), LABELS[..., None] % 20, -1)[..., 0], 0
)


def test_reductions_match_scipy():
    for reduction, expected in {"none": EACH, "sum": EACH.sum(), "mean": EACH.sum() / 30}.items():
        assert_close(masked_cross_entropy(LOGITS, LABELS, reduction=reduction), expected)
    assert EACH[0, 0] > 0  # Label 0 is scored.


def test_nothing_selected_gives_zero_even_beside_infinities():
    logits = jnp.array([[np.inf, 0], [np.nan, -np.inf]])
    loss, gradient = jax.value_and_grad(masked_cross_entropy)(logits, np.full(2, -100))
    assert loss == 0 and (gradient == 0).all()


def test_huge_bfloat16_logits_stay_finite():
    loss, gradient = jax.value_and_grad(masked_cross_entropy)(jnp.array([[1e4, -1e4]], jnp.bfloat16), np.array([1]))
    assert loss.dtype == jnp.float32 and loss == pytest.approx(2e4, rel=0.01) and gradient.tolist() == [[1, -1]]


@pytest.mark.parametrize("label", [20, -1])
def test_a_label_outside_the_vocabulary_is_not_clamped(label):
    assert np.isnan(masked_cross_entropy(LOGITS[0, :1], [label]))


@pytest.mark.several_devices
def test_an_axis_gives_the_global_mean_and_its_gradient():
    loss = partial(masked_cross_entropy, axis_name="i")
    expected = EACH.sum() / 30
    assert_close(jax.pmap(loss, "i")(LOGITS, LABELS), np.full(8, expected))
    sharded = jax.shard_map(loss, mesh=Mesh(jax.devices(), "i"), in_specs=P("i"), out_specs=P())
    assert_close(
        jax.jit(jax.value_and_grad(sharded))(LOGITS, LABELS), jax.value_and_grad(masked_cross_entropy)(LOGITS, LABELS)
    )


def test_replaced_token_loss_matches_scipy():
    logits = 30 * LOGITS[..., 0]
    replaced = LOGITS[..., 1] > 1
    real = LABELS >= 0
    expected = -special.log_expit(np.where(replaced, logits, -logits))[real].mean()
    assert_close(replaced_token_loss(logits, replaced, real), expected)
    assert replaced_token_loss(logits, replaced, real & False) == 0


def test_wrong_arguments_are_named():
    with pytest.raises(AssertionError, match="logits must be"):
        masked_cross_entropy(LOGITS, LABELS[:, :5])
    with pytest.raises(ValueError, match="reduction"):
        masked_cross_entropy(LOGITS, LABELS, reduction="max")


@pytest.mark.parametrize("name", ["losses", "masking.tokens", "masking.gather", "masking.spans", "masking.replace"])
def test_docstring_examples(name):
    result = doctest.testmod(importlib.import_module(f"jax_mlm.{name}"))
    assert result.attempted and not result.failed
