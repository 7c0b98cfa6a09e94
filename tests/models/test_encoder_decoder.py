from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

from helpers import PAD, SEP, T5, random_params, rows_of
from jax_mlm.models.encoder import Heads
from jax_mlm.models.pretrained import model_def_of


def shifted(targets):
    return jnp.pad(targets[:, :-1], ((0, 0), (1, 0)), constant_values=PAD)


def test_cached_decoding_equals_uncached():
    model_def = model_def_of(replace(T5, decoder_layers=2, tied_output=False), Heads())
    model = model_def.bind(jax.tree.map(jnp.asarray, random_params(model_def)))
    batch = rows_of([16, 9, 4, 12], 16)
    tokens = batch["tokens"]
    segments = batch["segments"]
    choose = jax.jit(lambda out: model.logits(model.decode(model(tokens, segments), segments, shifted(out))).argmax(-1))
    expected = np.zeros((4, 20), np.int32)
    for step in range(20):
        expected[:, step] = choose(expected)[:, step]
    assert len(np.unique(expected)) > 5
    generate = jax.jit(lambda eos: model.generate(tokens, segments, jnp.full((4, 20), -1), PAD, eos))
    np.testing.assert_array_equal(generate(99), expected)
    ended = np.cumsum(expected == expected[0, 3], -1) - (expected == expected[0, 3]) > 0
    np.testing.assert_array_equal(generate(int(expected[0, 3])), np.where(ended, PAD, expected))


def test_it_learns_a_task_that_only_the_input_can_solve():
    """Write the input's largest token and then its smallest."""
    model_def = model_def_of(replace(T5, layers=1, width=32, mlp_width=64), Heads())
    optimizer = optax.adam(optax.linear_schedule(1e-2, 0, 800))
    tokens = np.random.default_rng(0).integers(4, 20, (801, 64, 3), np.int32)
    targets = np.stack([tokens.max(-1), tokens.min(-1), np.full((801, 64), SEP)], -1)
    ones = jnp.ones((64, 3), int)

    def loss(params, tokens, targets):
        model = model_def.bind(params)
        return model.projection().score(model.decode(model(tokens), ones, shifted(targets)), targets).total

    def step(state, batch):
        updates, moments = optimizer.update(jax.grad(loss)(state[0], *batch), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    @jax.jit
    def trained_output(params):
        params = jax.lax.scan(step, (params, optimizer.init(params)), (tokens[1:], targets[1:]))[0][0]
        return model_def.bind(params).generate(tokens[0], ones, jnp.full((64, 3), -1), PAD, SEP)

    assert (trained_output(random_params(model_def)) == targets[0]).all(-1).mean() > 0.85
