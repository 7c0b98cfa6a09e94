"""The evaluator: it runs the evaluation step over a held-out set, and turns the step's totals into metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jax_mlm.data import Rows, assemble
from jax_mlm.intervals import GroupOutcomes, Metrics, Outcomes
from jax_mlm.metrics import ratio
from jax_mlm.models import Params
from jax_mlm.objectives import Objective, Task, Totals, terms_of
from jax_mlm.parallel.sharding import BatchPlacement, microbatch_count
from jax_mlm.runs import BY_SOURCE
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import Example
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import one_behind

SOURCE_ROWS = 64  # Each source's own loss is measured on at least this many rows, if it has them.
GROUPS = 8  # The step gives only sums, so a loss's interval comes from how it differs between groups of examples.


class HeldOutBatch(NamedTuple):
    group: int
    batch: Batch  # `[microbatches, rows, ...]` on the host.
    examples: Sequence[Example] = ()  # For a task: what the batch holds.


@dataclass(frozen=True)
class HeldOutSet:
    """What the evaluator scores."""

    size: int  # The number of examples, or in pre-training of rows.
    batches: Callable[[], Iterable[HeldOutBatch]]
    place: Callable[[Batch], Batch]  # It puts a batch on the devices.
    unigram_losses: np.ndarray | None = None  # For documents: each token's loss `[vocabulary]` under the baseline.


def group_bounds(count: int) -> Iterable[tuple[int, int]]:
    """The start and stop of each group. They do not depend on the batch size, so neither do the intervals."""
    return pairwise(np.linspace(0, count, min(count, GROUPS) + 1).astype(int).tolist())


def held_out_rows(rows: Rows | None, limit: int, mesh: Mesh, device_rows: int, unigram: Any) -> HeldOutSet | None:
    """The first `limit` rows, if there are any. Each is scored once, with the same mask at any batch size.

    A batch holds one group, and a device takes at most `device_rows` of its rows at once.
    """
    if rows is None:
        return None
    count = min(limit, rows.per_epoch)
    size = math.ceil(count / GROUPS)
    placement = BatchPlacement(mesh, size, microbatch_count(size, mesh.size, device_rows))

    def batches() -> Iterator[HeldOutBatch]:
        for group, (start, stop) in enumerate(group_bounds(count)):
            numbers = start + placement.local_rows
            yield HeldOutBatch(group, assemble(rows, np.where(numbers < stop, numbers, -1)))

    return HeldOutSet(count, batches, placement.place, unigram)


def held_out_by_source(rows: Mapping[str, Rows], limit: int, mesh: Mesh, device_rows: int) -> dict[str, HeldOutSet]:
    """The sources share `limit` rows."""
    each = max(limit // max(len(rows), 1), SOURCE_ROWS)
    return {name: found for name, own in rows.items() if (found := held_out_rows(own, each, mesh, device_rows, None))}


def source_losses(train_step: TrainStep, params: Params, sets: Mapping[str, HeldOutSet]) -> Metrics:
    """Each source's loss of predicting the hidden text, with its interval."""
    keys = [train_step.objective.text_loss + ending for ending in ("", "_low", "_high")]
    found = {name: evaluate(train_step, params, own) for name, own in sets.items()}
    return {f"{BY_SOURCE}{name}/{key}": own[key] for name, own in found.items() for key in keys if key in own}


def evaluate(train_step: TrainStep, params: Params, held_out: HeldOutSet) -> Metrics:
    """The number of examples, and each metric with its interval."""
    return evaluate_groups(train_step, params, held_out)[0]


def evaluate_groups(train_step: TrainStep, params: Params, held_out: HeldOutSet) -> tuple[Metrics, GroupOutcomes]:
    """The result of `evaluate`, and what the loss's interval was made from."""
    objective, groups, outcomes = train_step.objective, dict[int, Totals](), list[Outcomes]()
    launched = (
        (part, train_step.evaluate(params, held_out.place(part.batch), held_out.unigram_losses))
        for part in held_out.batches()
    )
    for part, result in one_behind(launched):
        totals = jax.device_get(result)
        if isinstance(objective, Task) and (own := objective.score(part.examples, part.batch, totals)):
            outcomes.append(own)
        totals.pop("predictions", None)
        groups[part.group] = add_totals(groups.get(part.group, {}), totals)
    whole = reduce(add_totals, groups.values())
    rests = [summarise(objective, {name: whole[name] - x for name, x in own.items()}) for own in groups.values()]
    metrics = summarise(objective, whole)
    plain = {name: metrics.pop(name) for name in ("scored_per_sequence",) if name in metrics}
    if "unigram_loss" in whole:
        plain["unigram_loss"] = ratio(whole["unigram_loss"], whole["unigram_tokens"])
    by_group = GroupOutcomes(metrics, rests)
    metrics = {"examples": held_out.size} | by_group.with_intervals() | plain
    if outcomes:
        metrics |= outcomes[0].joined(outcomes[1:]).with_intervals()
    return metrics, by_group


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
