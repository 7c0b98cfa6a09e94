"""Your own training loop, with only the encoder and the masking functions from jax_mlm.

It learns to fill in masked bytes of Python's documentation.

    python examples/loop.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx

from jax_mlm import ModelConfig, build_encoder, gather_masked, mask_tokens, masked_cross_entropy

MASK_ID = 256  # The ids from 0 to 255 are bytes.
VOCAB = 257
BATCH_SIZE = 32
LENGTH = 64
MAX_MASKED = 10  # 15% of a row.


@nnx.jit
def train_step(encoder, optimizer, key, tokens):
    inputs, labels = mask_tokens(key, tokens, MASK_ID, VOCAB, rate=0.15, exact=True, max_selected=MAX_MASKED)

    def loss_of(encoder):
        # Only the masked positions go through the vocabulary projection.
        hidden, targets, _ = gather_masked(encoder(inputs), labels, MAX_MASKED)
        return masked_cross_entropy(encoder.logits(hidden), targets)

    loss, grads = nnx.value_and_grad(loss_of)(encoder)
    optimizer.update(encoder, grads)
    return loss


def documentation_rows():
    """Python's documentation as bytes, `[rows, LENGTH]`, with single spaces between the words."""
    words = " ".join(topics.values()).split()
    tokens = np.frombuffer(" ".join(words).encode(), np.uint8)
    whole_rows = len(tokens) // LENGTH
    return tokens[: whole_rows * LENGTH].reshape(whole_rows, LENGTH)


def main(steps):
    rows = documentation_rows()
    init_key, mask_key = jax.random.split(jax.random.key(0))
    # To start from a trained model, use build_encoder(jax_mlm.load(NAME)), with the ids of its tokenizer.
    config = ModelConfig(vocab_size=VOCAB, layers=2, width=64, heads=4, mlp_width=128, window=8, init="local")
    encoder = build_encoder(config, init_key, length=LENGTH)
    optimizer = nnx.Optimizer(encoder, optax.adamw(3e-3), wrt=nnx.Param)

    random = np.random.default_rng(0)
    for step in range(1, steps + 1):
        batch = random.choice(rows, BATCH_SIZE)
        loss = train_step(encoder, optimizer, jax.random.fold_in(mask_key, step), batch)
        if step in (1, steps) or step % 50 == 0:
            print(f"step {step}: loss {loss:.3f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
