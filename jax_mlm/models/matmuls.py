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
    def on_cpu(a: Array, b: Array) -> Array:
        return _cpu_product(spec, a, b).astype(out_dtype)

    def on_accelerator(a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, preferred_element_type=out_dtype)

    return jax.lax.platform_dependent(a, b, cpu=on_cpu, default=on_accelerator)


def _cpu_product(spec: str, a: Array, b: Array) -> Array:
    """XLA uses a CPU's bfloat16 instructions only for a float32 result, and only if `a`'s summed axes come last."""
    left, right, out = re.split(",|->", spec)
    batch_axes = [axis for axis in left if axis in out and axis in right]
    free_axes = [axis for axis in left if axis in out and axis not in right]
    summed_axes = [axis for axis in left if axis not in out]
    ordered = "".join(batch_axes + free_axes + summed_axes)
    if ordered != left:
        a = _in_order(jnp.einsum(f"{left}->{ordered}", a))

    # This is the order of the axes that a product gives without a transpose.
    right_free_axes = [axis for axis in right if axis in out and axis not in left]
    natural = "".join(batch_axes + free_axes + right_free_axes)
    product = jnp.einsum(f"{ordered},{right}->{natural}", a, b, preferred_element_type=jnp.float32)
    if natural == out:
        return product
    return jnp.einsum(f"{natural}->{out}", _in_order(product))


def _in_order(x: Array) -> Array:
    """`x`, stored in the order of its axes. Otherwise XLA would fold a transpose next to it into the product."""
    return jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _forward(spec: str, out_dtype: Any, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return _bfloat16_product(spec, out_dtype, a, b), (a, b)


def _backward(spec: str, out_dtype: Any, inputs: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Casts the gradient to the inputs' dtype. After a float32 result, the backward products would run in float32."""
    a, b = inputs
    left, right, out = re.split(",|->", spec)
    grad = grad.astype(a.dtype)
    grad_a = matmul(f"{out},{right}->{left}", grad, b)
    grad_b = matmul(f"{left},{out}->{right}", a, grad)
    return grad_a, grad_b


_bfloat16_product.defvjp(_forward, _backward)
