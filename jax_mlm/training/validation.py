"""Validation on held-out data: it runs the evaluation step, and turns the step's totals into metrics."""

from collections.abc import Sequence
from functools import reduce

import jax
import numpy as np

from jax_mlm.intervals import GroupOutcomes, Metrics, Outcomes
from jax_mlm.metrics import ratio
from jax_mlm.models import Params
from jax_mlm.objectives import Objective, Task, Totals, terms_of
from jax_mlm.runs import BY_SOURCE, Line, Progress, verdict
from jax_mlm.training.held_out import HeldOutSet
from jax_mlm.training.hooks import Validator
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import one_behind


class HeldOutValidator(Validator):
    """`metric` is the one that chooses the best step, if the run chooses one."""

    def __init__(self, pipeline: InputPipeline, step: TrainStep, metric: str | None) -> None:
        self.pipeline = pipeline
        self.step = step
        self.metric = metric

    def metrics(self, params: Params) -> Metrics | None:
        if self.pipeline.held_out is None:
            return None
        metrics = evaluate(self.step, params, self.pipeline.held_out)
        loss = self.step.objective.text_loss
        for source, held_out in self.pipeline.held_out_by_source.items():
            scores = evaluate(self.step, params, held_out)
            for key in (loss, f"{loss}_low", f"{loss}_high"):
                if key in scores:
                    metrics[f"{BY_SOURCE}{source}/{key}"] = scores[key]
        return metrics

    def conclusion(self, lines: Sequence[Line], progress: Progress) -> str:
        warning = verdict(lines, self.metric, progress.best_step) if self.metric else ""
        return f"Warning: {warning}" if warning else ""


def evaluate(step: TrainStep, params: Params, held_out: HeldOutSet) -> Metrics:
    """The number of examples, and each metric with its interval."""
    metrics, _ = evaluate_groups(step, params, held_out)
    return metrics


def evaluate_groups(step: TrainStep, params: Params, held_out: HeldOutSet) -> tuple[Metrics, GroupOutcomes]:
    """The result of `evaluate`, and what the loss's interval was made from."""
    objective = step.objective
    totals_by_group, outcomes = _run_batches(step, params, held_out)
    totals = reduce(add_totals, totals_by_group)
    means = summarise(objective, totals)

    without_interval = {}
    if "scored_per_sequence" in means:
        without_interval["scored_per_sequence"] = means.pop("scored_per_sequence")
    if "unigram_loss" in totals:
        without_interval["unigram_loss"] = ratio(totals["unigram_loss"], totals["unigram_tokens"])

    # The step gives only sums. So the intervals come from a jackknife: the means with each group left out in turn.
    means_without_each = []
    for group in totals_by_group:
        rest = {name: totals[name] - value for name, value in group.items()}
        means_without_each.append(summarise(objective, rest))
    by_group = GroupOutcomes(means, means_without_each)

    metrics = {"examples": held_out.size} | by_group.with_intervals() | without_interval
    if outcomes:
        metrics |= outcomes[0].joined(outcomes[1:]).with_intervals()
    return metrics, by_group


def _run_batches(step: TrainStep, params: Params, held_out: HeldOutSet) -> tuple[list[Totals], list[Outcomes]]:
    """Each group's totals, and for a task how it did on each batch's examples."""
    groups: dict[int, Totals] = {}
    outcomes = []
    launched = (
        (part, step.evaluate(params, held_out.place(part.batch), held_out.unigram_losses))
        for part in held_out.batches()
    )
    for part, result in one_behind(launched):  # The devices run the next batch while the host scores this one.
        totals = jax.device_get(result)
        if isinstance(step.objective, Task):
            batch_outcomes = step.objective.score(part.examples, part.batch, totals)
            if batch_outcomes:
                outcomes.append(batch_outcomes)
        totals.pop("predictions", None)
        groups[part.group] = add_totals(groups.get(part.group, {}), totals)
    return list(groups.values()), outcomes


def add_totals(totals: Totals, more: Totals) -> Totals:
    """Adds in float64 on the host, so that sums over many steps stay exact."""
    return {name: totals.get(name, 0.0) + np.asarray(value, np.float64) for name, value in more.items()}


def summarise(objective: Objective, totals: Totals) -> dict[str, float]:
    """The loss and the objective's other metrics."""
    loss = 0.0
    for term in terms_of(totals):
        loss += objective.coefficients.get(term, 1.0) * ratio(totals[f"loss/{term}"], totals[f"weight/{term}"])
    metrics = {"loss": loss} | objective.metrics(totals)
    if not isinstance(objective, Task):
        metrics["scored_per_sequence"] = ratio(objective.scored_count(totals), totals["rows"])
    return metrics
