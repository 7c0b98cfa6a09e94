"""The rules that turn "auto" into a value. `benchmarks/sweep.py` measures them against a search."""

import math

import numpy as np

from jax_mlm.models import ModelConfig
from jax_mlm.optim.optimizers import LORA_FACTOR

FEW_LABELS = 2000  # With fewer examples than this, none can be spared, so the run is cross-validated.
LEAST_HOLDOUT = 0.05
LEAST_HELD_OUT = 200  # Examples. Fewer could not tell two steps apart.
ENOUGH_EXAMPLES = round(LEAST_HELD_OUT / LEAST_HOLDOUT)  # From here on, their number does not change the split.

BATCH_SIZE = 32
SMALL_BATCH_SIZE = 16
SMALL_BATCH_EXAMPLES = 64
FEWEST_STEPS = 20
CONTINUING_STEPS = 1000
MOST_CONTINUING_EPOCHS = 5
CONTINUING_FACTOR = 2.5
LONG_RUN_STEPS = 400
USUAL_LENGTH = 256
LONGEST_ROW = 1024
FAMILY_EPOCHS = 100
FEWEST_FAMILY_STEPS = 500
MOST_FAMILY_STEPS = 20_000
RELATIVE_RATE = 0.055
RANDOM_START_FACTOR = 2.5
REFERENCE_SIZE = 6 * 384**2  # That of all-MiniLM-L6-v2.


def holdout(examples: int) -> float:
    if examples < FEW_LABELS:
        return 0.0
    return max(round(LEAST_HELD_OUT / examples, 3), LEAST_HOLDOUT)


def folds(examples: int) -> int:
    """With k folds a run trains k times as long. More folds leave more examples to learn from, which few need."""
    return 3 if examples < FEW_LABELS // 2 else 2


def fine_tuning_batch_size(examples: int) -> int:
    return SMALL_BATCH_SIZE if examples < SMALL_BATCH_EXAMPLES else BATCH_SIZE


def fine_tuning_steps(examples: int, classes: int, model: ModelConfig) -> int:
    """Few examples need many epochs. Many classes need more steps, and so does a small model, which knows less."""
    smallness = max(REFERENCE_SIZE / (model.layers * model.width**2), 1) ** 0.25
    return max(round(3 * math.sqrt(examples) * math.log2(classes) ** 0.25 * smallness), FEWEST_STEPS)


def fine_tuning_rate(model: ModelConfig, weight_size: float | None, lora: bool, classes: int, steps: int) -> float:
    """Many classes need a higher rate, and a long run a lower one."""
    long_run = min(LONG_RUN_STEPS / steps, 1) ** 0.25
    return rounded(_rate(model, weight_size, lora) * math.log2(classes) ** (2 / 3) * max(long_run, 0.5))


def row_length(lengths: np.ndarray, model: ModelConfig) -> int:
    """A row holds any document of these `lengths`, but for a few that are far longer than the rest."""
    longest = min(lengths.max(), 1.25 * np.quantile(lengths, 0.99))
    return min(8 * math.ceil(longest / 8), LONGEST_ROW, model.max_positions)


def family_steps(rows: int, batch_size: int) -> int:
    """A new model of one family of sequences has little to learn from, so it reads each cluster many times."""
    steps = math.ceil(FAMILY_EPOCHS * rows / batch_size)
    return min(max(steps, FEWEST_FAMILY_STEPS), MOST_FAMILY_STEPS)


def continuing_batch_size(rows: int) -> int:
    """A small corpus gets small batches, so that it gives more steps."""
    return next((size for size in (32, 16) if rows >= size * CONTINUING_STEPS), 8)


def continuing_steps(rows: int, batch_size: int) -> int:
    """A small corpus is read several times, each time with other masks."""
    return min(math.ceil(MOST_CONTINUING_EPOCHS * rows / batch_size), CONTINUING_STEPS)


def continuing_rate(model: ModelConfig, weight_size: float | None, lora: bool) -> float:
    return rounded(CONTINUING_FACTOR * _rate(model, weight_size, lora))


def _rate(model: ModelConfig, weight_size: float | None, lora: bool) -> float:
    """Adam moves each weight by about the rate, so the rate follows their size, and falls as more of them add up."""
    if weight_size is None:  # Random weights have nothing to lose.
        weight_size = RANDOM_START_FACTOR / math.sqrt(model.width)
    rate = RELATIVE_RATE * weight_size / math.sqrt(model.width * model.layers)
    return rate * LORA_FACTOR if lora else rate


def rounded(rate: float) -> float:
    return float(f"{rate:.2g}")
