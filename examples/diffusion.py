"""Masked diffusion, as in LLaDA (Nie et al., 2025, arXiv:2502.09992), on the bytes of Python's documentation.

Each row is masked at a rate of its own. The sampler begins with masks alone, and reveals some of them at each step.

    python examples/diffusion.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_mlm import ModelConfig, build_encoder, mask_tokens, masked_cross_entropy

MASK_ID = 256  # The ids from 0 to 255 are bytes.
VOCAB = 257
BATCH_SIZE = 32
LENGTH = 64
LOWEST_RATE = 0.01  # It bounds the weights.


@nnx.jit
def train_step(encoder, optimizer, key, tokens):
    rate_key, mask_key = jax.random.split(key)
    rates = jax.random.uniform(rate_key, (len(tokens), 1), minval=LOWEST_RATE)
    inputs, labels = mask_tokens(mask_key, tokens, MASK_ID, VOCAB, rates, mask_prob=1.0, random_prob=0.0)

    def loss_of(encoder):
        # With these weights, the loss is an upper bound on the negative log-likelihood of a token.
        logits = encoder.logits(encoder(inputs))
        return masked_cross_entropy(logits, labels, weights=1 / rates, reduction="sum") / tokens.size

    loss, grads = nnx.value_and_grad(loss_of)(encoder)
    optimizer.update(encoder, grads)
    return loss


@nnx.jit
def reveal(encoder, key, tokens, share):
    """Fills about `share` of the masks in `tokens [rows, LENGTH]` with the model's samples."""
    token_key, place_key = jax.random.split(key)
    samples = jax.random.categorical(token_key, encoder.logits(encoder(tokens))[..., :MASK_ID])
    is_revealed = (tokens == MASK_ID) & jax.random.bernoulli(place_key, share, tokens.shape)
    return jnp.where(is_revealed, samples, tokens)


def sample(encoder, key, rows, steps=LENGTH):
    tokens = jnp.full((rows, LENGTH), MASK_ID)
    for steps_left in range(steps, 0, -1):
        tokens = reveal(encoder, jax.random.fold_in(key, steps_left), tokens, 1 / steps_left)
    return [bytes(row) for row in tokens.tolist()]


def main(steps):
    text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8)
    rows = np.lib.stride_tricks.sliding_window_view(text, LENGTH)
    init_key, mask_key, sample_key = jax.random.split(jax.random.key(0), 3)
    config = ModelConfig(vocab_size=VOCAB, layers=3, width=96, heads=4, mlp_width=192, window=16, init="local")
    encoder = build_encoder(config, init_key, length=LENGTH)
    optimizer = nnx.Optimizer(encoder, optax.adamw(optax.cosine_decay_schedule(3e-3, steps)), wrt=nnx.Param)

    random = np.random.default_rng(0)
    for step in range(1, steps + 1):
        batch = rows[random.integers(len(rows), size=BATCH_SIZE)]
        loss = train_step(encoder, optimizer, jax.random.fold_in(mask_key, step), batch)
        if step in (1, steps) or step % 200 == 0:
            print(f"step {step}: loss {loss:.3f}")
    print(*sample(encoder, sample_key, rows=4), sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
