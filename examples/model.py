"""Your own encoder: gated convolutions (Dauphin et al., 2017, arXiv:1612.08083) in place of attention.

jax_mlm keeps the embeddings and the heads, so the encoder works with masking, ELECTRA and fine-tuning.

    python examples/model.py [key=value ...]
    jax-mlm train 'plugins=[examples.model]' model.encoder=convolution model.radius=3 run_dir=runs/convolution
"""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mlm


class Block(nnx.Module):
    def __init__(self, config, rngs):
        last_offset = 0 if config.causal else config.radius
        self.offsets = range(-config.radius, last_offset + 1)
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)
        self.up = nnx.Linear(len(self.offsets) * config.width, 2 * config.mlp_width, rngs=rngs)
        self.down = nnx.Linear(config.mlp_width, config.width, rngs=rngs)

    def __call__(self, x, segments):
        length = x.shape[1]
        normed = self.norm(x)
        neighbours = []
        for offset in self.offsets:
            # A row holds several texts, and a token must see only its own.
            positions = jnp.arange(length) + offset
            in_row = (positions >= 0) & (positions < length)
            same_text = jnp.roll(segments, -offset, axis=1) == segments
            visible = in_row & same_text
            neighbours.append(jnp.roll(normed, -offset, axis=1) * visible[..., None])
        window = jnp.concatenate(neighbours, axis=-1)
        return x + self.down(jax.nn.glu(self.up(window)))


@jax_mlm.register_encoder("convolution")
class ConvolutionEncoder(nnx.Module):
    @dataclass(frozen=True)
    class Config(jax_mlm.ModelConfig):
        radius: int = 2  # This becomes the key model.radius.

    def __init__(self, config, rngs):
        self.blocks = nnx.List([Block(config, rngs) for _ in range(config.layers)])
        self.norm = nnx.LayerNorm(config.width, rngs=rngs)

    def __call__(self, x, segments, keys):
        """Maps embeddings `[rows, length, width]` to hidden states. `keys [rows]` are for dropout, if you want it."""
        for block in self.blocks:
            x = block(x, segments)
        return self.norm(x)


if __name__ == "__main__":
    defaults = ["model.encoder=convolution", "run_dir=runs/convolution", "train.steps=200"]
    run = jax_mlm.train("modern_tiny", defaults + sys.argv[1:])
    print("Held-out loss:", run.metrics["loss"])
    [candidates] = jax_mlm.load(run).fill("Return the number [MASK] items in the list.")
    print("Guesses:", [candidate.token for candidate in candidates])
