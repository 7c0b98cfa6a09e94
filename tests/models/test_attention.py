from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import assert_close
from jax_mlm.kernels.choice import cudnn_attention, pallas_attention, splash_attention
from jax_mlm.models.attention import AttentionMask, dense_attention, dropout, xla_attention
from jax_mlm.models.positions import relative_bias, rotary_angles, rotary_frequencies, rotate, rotate_by_product

BACKENDS = {
    "xla": xla_attention,
    "pallas": partial(pallas_attention, interpret=True),
    "splash": partial(splash_attention, interpret=True),
    "cudnn's call, on xla": partial(cudnn_attention, implementation="xla"),
}


def inputs(length, size=8):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, length, 2, size)).astype("f")
    segments = np.zeros((2, length), np.int32)
    segments[0, : length // 3] = 1
    segments[0, length // 3 : -7] = 2
    segments[1, :3] = 1
    return q / size**0.5, k, v, jnp.asarray(segments)


def with_gradients(attend, q, k, v, mask):
    @jax.jit
    def run(*qkv):
        out, backward = jax.vjp(lambda *qkv: attend(*qkv, mask), *qkv)
        return out, backward(jnp.sin(v))

    return run(q, k, v)


def test_dense_attention_matches_a_loop():
    q, k, v, segments = inputs(20)
    found = dense_attention(q, k, v, AttentionMask(segments, segments, radius=3))
    for row, i, head in np.ndindex(2, 20, 2):
        seen = (np.asarray(segments)[row] == int(segments[row, i])) & (abs(np.arange(20) - i) <= 3)
        weights = np.exp(k[row, seen, head] @ q[row, i, head])
        assert_close(np.asarray(found)[row, i, head], weights @ v[row, seen, head] / weights.sum())


@pytest.mark.parametrize(("radius", "causal"), [(None, False), (64, False), (None, True), (5, True)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_back_ends_match_dense_attention(backend, radius, causal, monkeypatch):
    monkeypatch.setattr("jax_mlm.kernels.choice.CUDNN_LIMIT", 512 if causal else 600)
    q, k, v, segments = inputs(384, 64) if backend == "splash" else inputs(600)
    mask = AttentionMask(segments, segments, radius=radius, causal=causal)
    assert_close(with_gradients(BACKENDS[backend], q, k, v, mask), with_gradients(dense_attention, q, k, v, mask), 5e-5)


def test_blocks_keep_the_relative_bias():
    q, k, v, segments = inputs(600)
    bias = partial(relative_bias, jnp.asarray(q[0, :32, :, 0]), max_distance=128, causal=False)
    mask = AttentionMask(segments, segments, bias=bias)
    assert_close(with_gradients(xla_attention, q, k, v, mask), with_gradients(dense_attention, q, k, v, mask))


@pytest.mark.parametrize("backend", [*BACKENDS, "dense"])
def test_a_window_of_128_reaches_64_and_not_65(backend):
    q, k, v, _ = inputs(384, 64)
    ones = jnp.ones((2, 384), jnp.int32)
    moved = v.copy()
    moved[:, 200] += 1
    attend = jax.jit(lambda v: BACKENDS.get(backend, dense_attention)(q, k, v, AttentionMask(ones, ones, radius=64)))
    assert np.flatnonzero((attend(v) != attend(moved)).any((0, 2, 3))).tolist() == list(range(136, 265))


@pytest.mark.parametrize("radius", [None, 4])
def test_dropout_keeps_the_mean_in_blocks_and_bands(radius):
    q, k, _, segments = inputs(600)
    mask = AttentionMask(segments, segments, radius=radius, dropout=0.5)
    out = xla_attention(q, k, np.ones_like(k), replace(mask, dropout_keys=jax.random.split(jax.random.key(0), 2)))
    assert out.mean() == pytest.approx(1, abs=0.04) and out.std() > 0.02


@pytest.mark.parametrize("radius", [None, 64])
def test_memory_grows_linearly_and_a_windows_work_too(radius):
    def cost(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), "f")
        segments = jax.ShapeDtypeStruct((1, length), "i")
        step = jax.grad(lambda x, s: xla_attention(x, x, x, AttentionMask(s, s, radius=radius)).sum())
        compiled = jax.jit(step).lower(x, segments).compile()
        return np.array([compiled.memory_analysis().temp_size_in_bytes, compiled.cost_analysis()["flops"]])

    memory, work = cost(8192) / cost(2048)
    assert memory < 4.5 and (radius is None or work < 4.5)


def test_bfloat16_is_close_to_float32_forwards_and_backwards():
    *qkv, segments = inputs(64)
    narrow = with_gradients(
        xla_attention, *(jnp.asarray(x, jnp.bfloat16) for x in qkv), AttentionMask(segments, segments)
    )
    wide = with_gradients(xla_attention, *qkv, AttentionMask(segments, segments))
    assert_close(jax.tree.map(lambda x: x.astype("f"), narrow), wide, 0.06)


def test_dropout_has_its_rate_and_no_pattern_across_places_or_rows():
    kept = np.asarray(dropout(np.ones((64, 128, 128), np.float32), 0.1, jax.random.split(jax.random.key(0), 64)))
    assert set(np.unique(kept)) == {0, np.float32(1 / 0.9)}
    noise = ((kept == 0) - 0.1) / 0.3
    for moment in (noise, *(noise * np.roll(noise, shift, axis) for axis in range(3) for shift in (1, 2, 16))):
        assert abs(moment.mean()) < 4 / noise.size**0.5


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 1e-5), (jnp.bfloat16, 0.02)])
@pytest.mark.parametrize("rotation", [rotate, rotate_by_product])
def test_a_rotation_is_a_complex_product_and_its_gradient_undoes_it(rotation, dtype, tolerance):
    x = inputs(20)[1]
    places = np.arange(20)[None]
    turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * places[..., None, None] * 100 ** -(np.arange(4) / 4))

    @jax.jit
    def there_and_back(x):
        found, backward = jax.vjp(
            lambda x: rotation(x, rotary_angles(places, rotary_frequencies(8, 100))), x.astype(dtype)
        )
        return found.astype("f"), backward(found)[0].astype("f")

    assert_close(there_and_back(x), (np.concatenate([turned.real, turned.imag], -1), x), tolerance)
