"""Matrix products, in the form that each kind of device runs fastest."""

import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def matmul(spec: str, a: Array, b: Array, out_dtype: Any = None) -> Array:
    """An einsum that keeps full precision for float32 inputs, which accelerators would round by default.

    A product of bfloat16 arrays is summed in float32. Its result is bfloat16 unless `out_dtype` says otherwise.
    """
    if a.dtype == jnp.float32:
        return jnp.einsum(spec, a, b, precision="highest")
    return _bfloat16_product(spec, out_dtype or a.dtype, a, b)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _bfloat16_product(spec: str, out_dtype: Any, a: Array, b: Array) -> Array:
    elsewhere = partial(jnp.einsum, spec, preferred_element_type=out_dtype)
    return jax.lax.platform_dependent(a, b, cpu=lambda a, b: _on_cpu(spec, a, b).astype(out_dtype), default=elsewhere)


def _on_cpu(spec: str, a: Array, b: Array) -> Array:
    """XLA uses a CPU's bfloat16 instructions only for a float32 result, and only if `a`'s summed axes come last."""
    left, right, out = re.split(",|->", spec)
    batch = [axis for axis in left if axis in right and axis in out]
    ordered = "".join(sorted(left, key=lambda axis: (axis not in batch, axis not in out)))
    if ordered != left:
        a = _in_order(jnp.einsum(f"{left}->{ordered}", a))
    natural = "".join(dict.fromkeys(axis for axis in ordered + right if axis in out))
    product = jnp.einsum(f"{ordered},{right}->{natural}", a, b, preferred_element_type=jnp.float32)
    return product if natural == out else jnp.einsum(f"{natural}->{out}", _in_order(product))


def _in_order(x: Array) -> Array:
    """`x`, stored in the order of its axes. Otherwise XLA would fold a transpose next to it into the product."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _bfloat16_gradients(spec: str, _: Any, inputs: tuple[Array, Array], grad: Array) -> tuple:
    """Casts the gradient to the inputs' dtype. After a float32 result, the backward products would run in float32."""
    (a, b), (left, right, out) = inputs, re.split(",|->", spec)
    grad = grad.astype(a.dtype)
    return matmul(f"{out},{right}->{left}", grad, b), matmul(f"{left},{out}->{right}", a, grad)


_bfloat16_product.defvjp(lambda spec, dtype, a, b: (_bfloat16_product(spec, dtype, a, b), (a, b)), _bfloat16_gradients)
