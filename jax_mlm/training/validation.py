"""The evaluator: it runs the evaluation step over a held-out set, and turns the step's totals into metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mlm.data import Rows, assemble
from jax_mlm.metrics import ratio
from jax_mlm.models import Params
from jax_mlm.objectives import Objective, Task, Totals, terms_of
from jax_mlm.parallel.sharding import BatchPlacement
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import Example
from jax_mlm.training.step import TrainStep


@dataclass(frozen=True)
class HeldOutSet:
    """What the evaluator scores."""

    batches: Callable[[], Iterable[Batch]]  # It gives `[microbatches, rows, ...]` batches on the host.
    place: Callable[[Batch], Batch]  # It puts such a batch on the devices.
    unigram_losses: np.ndarray | None = None  # For documents: each token's loss `[vocabulary]` under the baseline.
    examples: Sequence[Example] = ()  # For a task: what the batches hold.


def held_out_rows(rows: Rows | None, limit: int, placement: BatchPlacement, unigram: Any) -> HeldOutSet | None:
    """The first `limit` rows, if there are any. Each is scored once, with the same mask at any batch size."""

    def batches(rows: Rows) -> Iterator[Batch]:
        count = min(limit, rows.per_epoch)
        for first in range(0, count, math.prod(placement.shape)):
            numbers = first + placement.local_rows
            yield assemble(rows, np.where(numbers < count, numbers, -1))

    return None if rows is None else HeldOutSet(partial(batches, rows), placement.place, unigram)


def evaluate(train_step: TrainStep, params: Params, held_out: HeldOutSet) -> dict[str, float]:
    objective, results = train_step.objective, []
    for batch in held_out.batches():
        results.append(train_step.evaluate(params, held_out.place(batch), held_out.unigram_losses))
        jax.block_until_ready(results[-2:-1])  # Wait for the previous batch, so that at most one batch is queued.
    totals, metrics = Totals(), {}
    for result in jax.device_get(results):
        predictions, totals = result.pop("predictions", None), add_totals(totals, result)
    if predictions is not None and isinstance(objective, Task):  # Such a task has all its examples in one batch.
        metrics = objective.score(held_out.examples, batch, predictions)
    if "unigram_loss" in totals:
        metrics["unigram_loss"] = ratio(totals["unigram_loss"], totals["unigram_tokens"])
    return summarise(objective, totals) | metrics


def add_totals(totals: Totals, more: Totals) -> Totals:
    """Adds in float64 on the host, so that sums over many steps stay exact."""
    return {name: totals.get(name, 0.0) + np.asarray(value, np.float64) for name, value in more.items()}


def summarise(objective: Objective, totals: Totals) -> dict[str, float]:
    means = {term: ratio(totals[f"loss/{term}"], totals[f"weight/{term}"]) for term in terms_of(totals)}
    metrics = {"loss": sum(objective.coefficients.get(term, 1.0) * mean for term, mean in means.items())}
    metrics |= objective.metrics(totals)
    if not isinstance(objective, Task):
        metrics["scored_per_sequence"] = ratio(objective.scored_count(totals), totals["rows"])
    return metrics
