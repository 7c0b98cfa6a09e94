"""Trying an attention kernel on the device at hand: whether it is right, and how long it takes."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.models import Attend, AttentionMask, ModelConfig, dense_attention, xla_attention
from jax_mlm.utils import one_line

TOLERANCES = {"bfloat16": 0.03, "float32": 1e-4}  # Relative. Rounding to bfloat16 itself costs about 0.005.
TIMED_TOKENS = 16_384  # About one microbatch of a base model.
DOCUMENT_TOKENS = 512  # The mean length of the documents in the timed rows.
REPEATS = 3  # Timed rounds, of which the fastest counts.
CALLS = 4  # The calls in a round.


def kernel_error(
    kernel: Attend, model: ModelConfig, length: int, radius: int | None, dtype: Any, *, gradients: bool = True
) -> str | None:
    """Runs `kernel` beside XLA's float32 attention on packed, padded rows, and says what is wrong, if anything."""
    segments = np.ones((2, length), np.int32)  # The first row is one document. The second has two, and padding.
    segments[1, length // 3 :] = 2
    segments[1, -5:] = 0
    inputs = _random_inputs(model, segments, dtype)
    try:
        results = jax.device_get(_compiled(kernel, model, radius, gradients)(segments, *inputs))
    except Exception as error:  # A kernel's compiler can raise anything. The caller then falls back to XLA.
        return one_line(error)
    float32_inputs = [x.astype(jnp.float32) for x in inputs]
    reference = dense_attention if kernel is xla_attention else xla_attention  # Blocked XLA is checked too.
    expected = jax.device_get(_compiled(reference, model, radius, gradients)(segments, *float32_inputs))
    names = ("output", "gradient for the queries", "gradient for the keys", "gradient for the values")
    for name, result, correct in zip(names, results, expected, strict=False):
        distance = np.linalg.norm(result.astype(np.float32) - correct) / np.linalg.norm(correct)
        if not distance <= TOLERANCES[jnp.dtype(dtype).name]:  # Written this way round, NaN fails too.
            return f"its {name} is {distance:.2%} off the reference"
    return None


def kernel_seconds(
    kernel: Attend, model: ModelConfig, length: int, radius: int | None, dtype: Any, *, gradients: bool = True
) -> float:
    """The time of one call on a microbatch of packed rows. It is infinite if the call fails."""
    rows = max(TIMED_TOKENS // length, 1)
    starts_document = np.random.default_rng(0).random((rows, length)) < 1 / DOCUMENT_TOKENS
    segments = jnp.asarray(1 + starts_document.cumsum(1), jnp.int32)
    inputs = _random_inputs(model, segments, dtype)
    run = _compiled(kernel, model, radius, gradients)
    times = []
    try:
        for _ in range(1 + REPEATS):  # The first round compiles.
            start = time.perf_counter()
            jax.block_until_ready([run(segments, *inputs) for _ in range(CALLS)])
            times.append((time.perf_counter() - start) / CALLS)
    except Exception:  # Most often it needs too much memory, but a compiler can also fail on the larger shape alone.
        return np.inf
    return min(times[1:])


def _random_inputs(model: ModelConfig, segments: Any, dtype: Any) -> list[Array]:
    """Scaled queries, keys, values and a gradient for the output, each `[rows, length, heads, size]`."""
    shape = (4, 2, segments.shape[1], model.heads, model.head_width)
    q, k, v, d_out = np.random.default_rng(0).standard_normal(shape, np.float32)
    q = q * model.head_width**-0.5
    rows = np.arange(len(segments)) % 2  # Two rows are repeated. Drawing every row would take longer than the trial.
    return [jnp.asarray(x, dtype)[rows] for x in (q, k, v, d_out)]


def _compiled(kernel: Attend, model: ModelConfig, radius: int | None, gradients: bool) -> Callable[..., tuple]:
    def run(segments: Array, q: Array, k: Array, v: Array, d_out: Array) -> tuple:
        mask = AttentionMask(segments, segments, radius=radius, causal=model.causal)
        if not gradients:
            return (kernel(q, k, v, mask),)
        out, backward = jax.vjp(lambda q, k, v: kernel(q, k, v, mask), q, k, v)
        return out, *backward(d_out)

    return jax.jit(run)
