"""The size of a new encoder for a budget. The width is the one dial, and all other sizes follow from it.

`benchmarks/recipe.py` measures the rule on small budgets, and `docs/from-scratch.md` says where it is extrapolated.
"""

import math
from collections.abc import Callable

from jax_mlm.config.recipe import rounded
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import Settings
from jax_mlm.models.flops import TRAINING_PASSES, stack_flops, token_head_flops

WIDTHS = (64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024)  # Each costs about twice the one before it.
# A model of the reference width is the best one for a run of so many tokens.
REFERENCE_WIDTH = 128
REFERENCE_TOKENS = 10e6
# The tokens that suit a model grow with this power of its width, so that 768 gets a published base run's 1e11.
TOKENS_EXPONENT = 5
REFERENCE_RATE = 4e-3
SHORTEST_ROW = 64
SMALLEST_BATCH_TOKENS = 1024
UTILISATION = 0.4  # The share of the devices' peak that the choice assumes. It need only be right to a factor of two.
MASKING_RATE = 0.3
MOST_EPOCHS = 20
CHARACTERS_PER_TOKEN = 4
COUNTED_CHARACTERS = 100_000_000  # A corpus with more of them does not limit the vocabulary.


def suitable_tokens(width: int) -> float:
    """The length of the run for which this width is the best."""
    return REFERENCE_TOKENS * (width / REFERENCE_WIDTH) ** TOKENS_EXPONENT


def sizes(width: int, given_length: int | None = None) -> Settings:
    """At a width of 768, these are the layers of the published base recipe."""
    head_size = 32 if width < 256 else 64
    scale = width / REFERENCE_WIDTH
    length = _power_of_two(SHORTEST_ROW * max(scale, 1) ** 1.5)
    batch_tokens = max(math.sqrt(suitable_tokens(width)), SMALLEST_BATCH_TOKENS)
    return {
        "model.width": width,
        "model.layers": max(round(width / 35), 2),
        "model.heads": max(width // head_size, 1),
        "model.mlp_width": width * 3 // 2,
        "model.window": length // 8,
        "model.vocab_size": _power_of_two(64 * width),
        "data.length": length,
        "train.batch_size": max(_power_of_two(batch_tokens / (given_length or length)), 8),
        "optimizer.learning_rate": rounded(REFERENCE_RATE / scale),
    }


def best_width(config_of: Callable[[int], RunConfig], peak_flops: Callable[[], float], corpus_tokens: float) -> int:
    """The width whose run comes nearest to the tokens that suit it. A wider model gets fewer in the same time."""

    def mismatch(width: int) -> float:
        tokens = min(_tokens(config_of(width), peak_flops, corpus_tokens), MOST_EPOCHS * corpus_tokens)
        return abs(math.log(tokens / suitable_tokens(width)))

    return min(WIDTHS, key=mismatch)


def _tokens(config: RunConfig, peak_flops: Callable[[], float], corpus_tokens: float) -> float:
    """About how many tokens a run takes."""
    train = config.train
    length = config.data.length
    if train.minutes:
        row_flops = stack_flops(config.model, length) + token_head_flops(config.model, round(MASKING_RATE * length))
        return length * 60 * train.minutes * UTILISATION * peak_flops() / (TRAINING_PASSES * row_flops)
    if train.steps:
        return train.steps * train.batch_size * length
    return train.tokens or (train.epochs or 0) * corpus_tokens


def _power_of_two(number: float) -> int:
    return 2 ** round(math.log2(number))
