"""Your own objective: shuffled-token detection (Yamaguchi et al., 2021, arXiv:2109.01819).

Some tokens swap places with a neighbour, and the model must say which ones moved.

    python examples/objective.py [key=value ...]
    jax-mlm train 'plugins=[examples.objective]' objective.kind=shuffled objective.rate=0.2 run_dir=runs/shuffled
"""

import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

import jax_mlm


def left_neighbour(rows):
    return jnp.roll(rows, 1, axis=-1)


def right_neighbour(rows):
    return jnp.roll(rows, -1, axis=-1)


@jax_mlm.register_objective("shuffled")
class ShuffledTokens(jax_mlm.Objective):
    @dataclass(frozen=True)
    class Config(jax_mlm.ObjectiveConfig):
        rate: float = 0.15  # This becomes the key objective.rate.

    token_head = False  # This objective predicts no tokens, so the model needs no head for that.

    @classmethod
    def make_head(cls, config, model, rngs):
        return nnx.Linear(model.width, 1, rngs=rngs)

    def prepare(self, keys, batch, progress):
        """Corrupts `[rows, length]` tokens. It returns the inputs of `losses`, and the weight of each position."""
        tokens = batch["tokens"]
        segments = batch["segments"]
        ordinary = (segments > 0) & ~jnp.isin(tokens, jnp.array(self.vocabulary.special))
        # Each row has its own key, so the result is the same on any number of devices.
        swap_rate = self.config.rate / 2  # A swap moves two tokens.
        drawn = jax.vmap(lambda key: jax.random.bernoulli(key, swap_rate, tokens.shape[1:]))(keys)

        # A drawn token swaps with the next one, if both are ordinary tokens of one text. Pairs must not overlap.
        next_in_same_text = jnp.diff(segments, append=0) == 0
        can_swap = ordinary & right_neighbour(ordinary) & next_in_same_text
        first_of_pair = drawn & can_swap & ~left_neighbour(drawn)
        second_of_pair = left_neighbour(first_of_pair)
        shuffled = jnp.where(first_of_pair, right_neighbour(tokens), tokens)
        shuffled = jnp.where(second_of_pair, left_neighbour(tokens), shuffled)
        inputs = {"tokens": shuffled, "segments": segments, "moved": shuffled != tokens, "scored": ordinary}
        return inputs, {"detection": ordinary}

    def losses(self, model, inputs, keys, training):
        """Returns sums, not means. The trainer divides each by the total weight of the global batch."""
        hidden = model(inputs["tokens"], inputs["segments"], keys=keys if training else None)
        logits = model.head(hidden)[..., 0]
        loss = jax_mlm.replaced_token_loss(logits, inputs["moved"], inputs["scored"], reduction="sum")
        correct = (logits > 0) == inputs["moved"]
        return {"detection": loss}, {"accuracy": jnp.sum(correct & inputs["scored"])}


if __name__ == "__main__":
    defaults = ["objective.kind=shuffled", "run_dir=runs/shuffled", "train.steps=200"]
    run = jax_mlm.train("modern_tiny", defaults + sys.argv[1:])
    print("Held-out loss:", run.metrics["loss"])
    print("An embedding has the shape", jax_mlm.load(run).embed("Return the next item.").shape)
