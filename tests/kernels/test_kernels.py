"""The fused kernels in their interpreters, and the choice among kernels on a make-believe accelerator."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import MODERN, T5, assert_close
from jax_mlm import InputError
from jax_mlm.kernels import blocks, trials
from jax_mlm.kernels import choice as kernels
from jax_mlm.kernels import triton as flash
from jax_mlm.kernels.choice import Kernel
from jax_mlm.models.attention import AttentionMask, dense_attention, xla_attention
from jax_mlm.parallel.devices import ComputeConfig

TPU = SimpleNamespace(platform="tpu", device_kind="TPU v5 lite")
GPU, T4 = (SimpleNamespace(platform="gpu", compute_capability=version) for version in ("9.0", "7.5"))


def visited(touching):
    start, stop = (np.asarray(x)[..., None] for x in blocks.spans(touching))
    return (start <= np.arange(touching.shape[-1])) & (np.arange(touching.shape[-1]) < stop)


@given(st.integers(0, 1000), st.sampled_from([None, 1, 64, 100]), st.booleans())
def test_exactly_the_blocks_in_which_something_is_seen_are_visited_and_the_open_ones_unmasked(seed, radius, causal):
    rng = np.random.default_rng(seed)
    segments = 1 + (rng.random((1, 512)) < 0.01).cumsum(1)
    segments[:, rng.integers(300, 513) :] = 0
    mask = AttentionMask(jnp.asarray(segments), jnp.asarray(segments), radius=radius, causal=causal)
    visible = np.asarray(mask.visible()).reshape(1, 8, flash.BLOCK, 8, flash.BLOCK)
    seen = visible.any((2, 4))
    is_open = blocks.open_blocks(blocks.block_mask(mask, flash.BLOCK), flash.BLOCK)
    np.testing.assert_array_equal(is_open, visible.all((2, 4)))
    touching = blocks.touching_blocks(blocks.block_mask(mask, flash.BLOCK), flash.BLOCK)
    np.testing.assert_array_equal(visited(touching), seen)
    np.testing.assert_array_equal(visited(touching.swapaxes(1, 2)), seen.swapaxes(1, 2))


@pytest.mark.parametrize("kernel", [kernels.pallas_attention, kernels.splash_attention])
@pytest.mark.long
def test_a_block_of_another_document_is_never_read(kernel):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 384, 1, 16)).astype("f")
    q[:, 128:] = k[:, 128:] = v[:, 128:] = np.nan  # A masked product would still spread these.
    segments = jnp.repeat(jnp.array([[1, 2, 2]]), 128, 1)
    attend = partial(kernel, mask=AttentionMask(segments, segments), interpret=True)
    out, backward = jax.vjp(attend, q, k, v)
    assert all(np.isfinite(x[:, :128]).all() for x in (out, *backward(v)))


@pytest.mark.parametrize("radius", [None, 20])
def test_pallas_serves_queries_at_chosen_places_and_segments_in_any_order(radius):
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, length, 2, 24)).astype("f") / 2 for length in (70, 200, 200))
    segments = np.repeat(rng.integers(0, 3, (2, 20)), 10, 1)
    places = rng.integers(0, 200, (2, 70))
    mask = AttentionMask(*map(jnp.asarray, (np.take_along_axis(segments, places, 1), segments, places)), radius)

    @partial(jax.jit, static_argnums=0)
    def with_gradients(attend):
        out, backward = jax.vjp(partial(attend, mask=mask), q, k, v)
        return out, backward(q)

    assert_close(with_gradients(partial(flash.flash_attention, interpret=True)), with_gradients(dense_attention))


@pytest.mark.parametrize("kernel", [kernels.splash_attention, kernels.pallas_attention])
def test_a_fused_kernel_passes_the_check_in_bfloat16(kernel):
    interpreted = partial(kernel, interpret=True)
    assert trials.kernel_error(interpreted, replace(MODERN, width=128), 128, 16, jnp.bfloat16) is None


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="before jax 0.12, Mosaic GPU's interpreter cannot run it")
@pytest.mark.parametrize(("radius", "causal", "chosen"), [(None, False, False), (20, False, True), (100, True, False)])
def test_mosaic_matches_dense_attention_with_holes_odd_sizes_and_chosen_queries(radius, causal, chosen):
    rng = np.random.default_rng(0)
    segments = np.array([[1] * 140 + [0] * 5 + [1] * 80 + [2] * 70 + [0] * 5])
    places = rng.integers(0, 300, (1, 70)) if chosen else None
    own = np.take_along_axis(segments, places, 1) if chosen else segments
    q, k, v = (jnp.asarray(rng.normal(size=(1, n, 1, 24)) / 2, jnp.bfloat16) for n in (own.shape[1], 300, 300))
    mask = AttentionMask(jnp.asarray(own), jnp.asarray(segments), places, radius, causal)

    def with_gradients(attend, dtype):
        out, backward = jax.vjp(partial(attend, mask=mask), *(x.astype(dtype) for x in (q, k, v)))
        return [np.asarray(x, "f") for x in (out, *backward(q.astype(dtype)))]

    found = with_gradients(partial(kernels.mosaic_attention, interpret=True), jnp.bfloat16)
    assert_close(found, with_gradients(dense_attention, jnp.float32), 0.02)


@pytest.mark.parametrize(("capability", "first"), [("8.0", "Pallas"), ("9.0", "Mosaic"), ("10.0", "Pallas")])
def test_mosaic_comes_first_on_hopper_alone(capability, first):
    device = SimpleNamespace(platform="gpu", compute_capability=capability)
    execution = kernels.choose_execution(ComputeConfig(), MODERN, 128, device, print, check=False)
    assert set(execution.attention.names().values()) == {first}


def test_a_kernel_that_cannot_run_is_a_reason_and_not_a_crash():
    assert "Error" in trials.kernel_error(kernels.cudnn_attention, MODERN, 128, None, jnp.bfloat16)


def test_the_timing_tells_much_work_from_little():
    dense, banded = (trials.kernel_seconds(k, MODERN, 512, 2, jnp.float32) for k in (dense_attention, xla_attention))
    assert 0 < banded < dense


def right(q, k, v, mask):
    return xla_attention(q, k, v, mask)


def ignores_windows(q, k, v, mask):
    return xla_attention(q, k, v, replace(mask, radius=None))


def loses_the_keys_gradient(q, k, v, mask):
    return xla_attention(q, jax.lax.stop_gradient(k), v, mask)


@pytest.fixture
def choose(monkeypatch):
    """Gives the notes of a choice among two GPU kernels and XLA, which take the stated seconds."""

    def run(pallas, cudnn, seconds, training=True, earlier=None, **options):
        notes = []
        times = dict(zip((pallas, cudnn, xla_attention), seconds, strict=True))
        monkeypatch.setitem(kernels.KERNELS, "gpu", [Kernel("Pallas", pallas), Kernel("cuDNN", cudnn)])
        monkeypatch.setattr(kernels, "kernel_seconds", lambda attend, *args, **kwargs: times[attend])
        kernels.choose_execution(
            ComputeConfig(**options), MODERN, 16, GPU, notes.append, training=training, earlier=earlier
        )
        return notes

    return run


@pytest.mark.parametrize(
    ("seconds", "winner"), [((2, 3, 4), "Pallas"), ((2, 1.9, 4), "Pallas"), ((2, 1, 4), "cuDNN"), ((2, 3, 1), "XLA")]
)
def test_the_fastest_kernel_wins_but_not_by_a_hair(seconds, winner, choose):
    assert choose(right, partial(right), seconds)[0].startswith(f"Global attention: {winner} (Pallas took 2000")


def test_a_resumed_run_keeps_its_kernel_whatever_the_times(choose):
    first, second = choose(right, partial(right), (1, 2, 3), earlier={"Global attention": "cuDNN"})
    assert first.startswith("Global attention: cuDNN") and second.startswith("Attention in a window of 4: Pallas")


def test_a_kernel_that_fails_only_on_a_whole_microbatch_takes_for_ever():
    assert trials.kernel_seconds(lambda q, k, v, pattern: q.reshape(2, 16, 2, 8), MODERN, 16, None, "float32") == np.inf


def test_each_kind_of_layer_is_checked_on_its_own(choose):
    first, second = choose(ignores_windows, right, (1, 2, 3))
    assert first.startswith("Global attention: Pallas") and "cuDNN (Pallas failed its check: its output is" in second


def test_a_wrong_gradient_rules_a_kernel_out_of_training_alone(choose):
    note = choose(loses_the_keys_gradient, right, (1, 2, 3))[0]
    assert "cuDNN (Pallas failed its check: its gradient for the keys is 100" in note
    assert choose(loses_the_keys_gradient, right, (1, 2, 3), training=False)[0].startswith("Global attention: Pallas")


def test_a_named_kernel_is_used_though_slower_but_only_if_right(choose):
    assert choose(partial(right), right, (1, 2, 1), attention="cudnn")[0].startswith("Global attention: cuDNN")
    with pytest.raises(InputError, match="attention=cudnn cannot run here: cuDNN failed its check: its output"):
        choose(right, ignores_windows, (1, 2, 1), attention="cudnn")


@pytest.mark.parametrize(
    ("model", "length", "device", "options", "reason"),
    [
        (T5, 128, TPU, {}, "bias"),
        (replace(MODERN, attention_dropout=0.1), 128, GPU, {}, "dropout"),
        (MODERN, 100, TPU, {}, "multiple of 128"),
        (MODERN, 128, TPU, {"dtype": "float32"}, "bfloat16"),
        (MODERN, 128, TPU, {"attention": "xla"}, "compute.attention"),
        (MODERN, 128, T4, {}, "Ampere"),
    ],
)
def test_the_reason_for_falling_back_is_given(model, length, device, options, reason):
    notes = []
    kernels.choose_execution(ComputeConfig(**options), model, length, device, notes.append)
    assert notes[0].startswith("Global attention: XLA (") and reason in notes[0]


def test_naming_another_platforms_kernel_is_refused():
    with pytest.raises(InputError, match="pallas cannot run here: it is not a kernel for a TPU"):
        kernels.choose_execution(ComputeConfig(attention="pallas"), MODERN, 128, TPU, print)
