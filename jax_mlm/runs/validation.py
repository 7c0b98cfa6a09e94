"""From the step's sums to metrics, and the pass over held-out rows."""

from typing import Any

import jax
import numpy as np

from jax_mlm.data.loader import assemble
from jax_mlm.data.rows import Rows
from jax_mlm.models.params import Params
from jax_mlm.objectives.base import Objective
from jax_mlm.objectives.task import Task
from jax_mlm.scoring import ratio
from jax_mlm.training.sharding import BatchPlacement
from jax_mlm.training.step import Stepper

Totals = dict[str, Any]


def added(totals: Totals, more: Totals) -> Totals:
    """Sums on the host, in float64, so that long windows lose nothing."""
    return {name: totals.get(name, 0.0) + np.asarray(value, np.float64) for name, value in more.items()}


def summarise(objective: Objective, totals: Totals) -> dict[str, float]:
    terms = objective.coefficients.items()
    loss = sum(c * ratio(totals[f"loss/{term}"], totals[f"weight/{term}"]) for term, c in terms)
    metrics = {"loss": loss, **objective.summarise(totals)}
    if not isinstance(objective, Task):
        metrics["scored_per_sequence"] = ratio(totals[f"weight/{objective.scored_term}"], totals["rows"])
    return metrics


def evaluate(
    stepper: Stepper, placement: BatchPlacement, params: Params, rows: Rows, limit: int, surprisal: np.ndarray
) -> dict[str, float]:
    """Scores the first `limit` rows, each once and with the same masks at any batch size."""
    count, results = min(limit, rows.per_epoch), []
    for first in range(0, count, int(np.prod(placement.shape))):
        numbers = first + placement.local_rows
        batch = placement.place(assemble(rows, np.where(numbers < count, numbers, -1)))
        results.append(stepper.evaluate(params, batch, surprisal))
        jax.block_until_ready(results[-2:-1])  # One batch in flight behind the one that runs.
    totals: Totals = {}
    for result in jax.device_get(results):
        totals = added(totals, result)
    unigram = ratio(totals["unigram_loss"], totals["unigram_tokens"])
    return summarise(stepper.objective, totals) | {"unigram_loss": unigram}
