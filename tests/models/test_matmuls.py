import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_mlm.models.matmuls import matmul

SIZES = dict(zip("bqkhdnio", (2, 5, 6, 3, 8, 256, 128, 64), strict=True))


def operands(spec):
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(size=[SIZES[x] for x in axes]), jnp.bfloat16) for axes in re.split(",|->", spec)]


def with_gradients(product, a, b, grad):
    out, backward = jax.vjp(product, a, b)
    return out, *backward(grad.astype(out.dtype))


@pytest.mark.parametrize("out_dtype", [None, jnp.float32])
@pytest.mark.parametrize("spec", ["ni,io->no", "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd", "n,no->o"])
def test_a_bfloat16_product_and_its_gradients_are_rounded_once(spec, out_dtype):
    arrays = operands(spec)
    found = jax.jit(partial(with_gradients, partial(matmul, spec, out_dtype=out_dtype)))(*arrays)
    expected = with_gradients(partial(jnp.einsum, spec), *(x.astype("f") for x in arrays))
    assert [x.dtype for x in found] == [out_dtype or jnp.bfloat16, jnp.bfloat16, jnp.bfloat16]
    for ours, exact in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.astype("f"), exact, rtol=2**-8, atol=1e-4)


def test_a_linear_layers_three_products_reach_the_cpus_kernels_in_bfloat16():
    step = jax.jit(partial(with_gradients, partial(matmul, "ni,io->no")))
    program = step.lower(*operands("ni,io->no")).compile().as_text()
    types = dict(re.findall(r"(%[\w.-]+) = (\w+)\[", program))
    products = re.findall(r"= (\w+)\S* dot\((%[\w.-]+), (%[\w.-]+)\)", program)
    assert [(out, types[a], types[b]) for out, a, b in products] == [("f32", "bf16", "bf16")] * 3
