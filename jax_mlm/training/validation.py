"""Validation on held-out data: it runs the evaluation step, and turns the step's totals into metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import jax
import numpy as np

from jax_mlm.decisions import Decisions
from jax_mlm.intervals import GroupOutcomes, Metrics, Outcomes
from jax_mlm.metrics import ratio
from jax_mlm.models import Params
from jax_mlm.objectives import Objective, Task, Totals, terms_of
from jax_mlm.runs import BY_SOURCE, CONTINUED, LOSS_CHANGE, Line, Progress, conclusion
from jax_mlm.training.best_step import check_metric
from jax_mlm.training.held_out import HeldOutSet
from jax_mlm.training.hooks import Validator
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import one_behind

DIVERGED_LOSS = 10  # A model with this many times the loss of another is not behind it by chance.
USUAL_GAIN = 0.03  # Of training over the frozen model.


@dataclass(frozen=True)
class Evaluated:
    """What the evaluation step gave on some held-out data."""

    objective: Objective
    size: int  # The number of examples, or in pre-training of rows.
    totals_by_group: list[Totals]
    outcomes: Outcomes | None  # For a task: how it did on each example.

    @classmethod
    def joined(cls, parts: "Sequence[Evaluated]") -> "Evaluated":
        groups = [totals for part in parts for totals in part.totals_by_group]
        outcomes = _joined([part.outcomes for part in parts])
        return cls(parts[0].objective, sum(part.size for part in parts), groups, outcomes)

    @property
    def decisions(self) -> Decisions | None:
        return self.outcomes.decisions if self.outcomes else None

    @cached_property
    def _totals(self) -> Totals:
        return reduce(add_totals, self.totals_by_group)

    @cached_property
    def by_group(self) -> GroupOutcomes:
        """The step gives only sums. So its metrics' intervals come from their values with each group left out."""
        means = summarise(self.objective, self._totals)
        means.pop("scored_per_sequence", None)
        means_without_each = []
        for group in self.totals_by_group:
            rest = {name: self._totals[name] - value for name, value in group.items()}
            means_without_each.append(summarise(self.objective, rest))
        return GroupOutcomes(means, means_without_each)

    @cached_property
    def metrics(self) -> Metrics:
        """The number of examples, and each metric with its interval."""
        totals = self._totals
        metrics = {"examples": self.size} | self.by_group.with_intervals()
        if not isinstance(self.objective, Task):
            metrics["scored_per_sequence"] = summarise(self.objective, totals)["scored_per_sequence"]
        if "unigram_loss" in totals:
            metrics["unigram_loss"] = ratio(totals["unigram_loss"], totals["unigram_tokens"])
        return metrics | self.outcomes.with_intervals() if self.outcomes else metrics

    def gain_over(self, other: "Evaluated", metric: str) -> float:
        """How much better its `metric` is than that of `other`. A model that has diverged is infinitely worse."""
        check_metric(metric, self.metrics)
        if not math.isfinite(self.metrics["loss"]):
            return -math.inf
        difference = self.metrics[metric] - other.metrics[metric]
        return -difference if metric == "loss" else difference

    def is_clearly_worse(self, other: "Evaluated", metric: str) -> bool:
        """Whether it is behind `other` on the same examples, by enough to outweigh that training usually helps.

        A gain is expected to be `USUAL_GAIN`, give or take as much. The margin is where the measured one tips that.
        """
        gain = self.gain_over(other, metric)
        has_diverged = self.metrics["loss"] > DIVERGED_LOSS * other.metrics["loss"]
        if math.isinf(gain) or (gain < 0 and has_diverged):
            return True
        if self.outcomes and other.outcomes and metric in self.outcomes.metrics:
            low, high = self.outcomes.gain_over(other.outcomes, metric)
        else:
            low, high = self.by_group.gain_over(other.by_group, metric)
        standard_error = (high - low) / 4
        return gain < -min(standard_error**2 / USUAL_GAIN, 2 * standard_error)


class HeldOutValidator(Validator):
    def __init__(self, job: Job, pipeline: InputPipeline, step: TrainStep, progress: Progress) -> None:
        self.job = job
        self.pipeline = pipeline
        self.step = step
        self.progress = progress
        self._start: GroupOutcomes | None = None  # A resumed run does not have it.

    def metrics(self, params: Params) -> Metrics | None:
        if self.pipeline.held_out is None:
            return None
        evaluated = run_batches(self.step, params, self.pipeline.held_out)
        metrics = evaluated.metrics | self._change_since_the_start(evaluated.by_group)
        loss = self.step.objective.text_loss
        for source, held_out in self.pipeline.held_out_by_source.items():
            scores = run_batches(self.step, params, held_out).metrics
            for key in (loss, f"{loss}_low", f"{loss}_high"):
                if key in scores:
                    metrics[f"{BY_SOURCE}{source}/{key}"] = scores[key]
        return metrics

    def _change_since_the_start(self, scores: GroupOutcomes) -> Metrics:
        """In continued pre-training. The masks stay the same, so the change is far surer than either loss."""
        if not self.job.record.get(CONTINUED) or len(scores.without_each) < 2:
            return {}
        if self.progress.step == 0:
            self._start = scores
        if self.progress.step == 0 or self._start is None:
            return {}
        loss = self.step.objective.text_loss
        low, high = scores.gain_over(self._start, loss)
        change = scores.metrics[loss] - self._start.metrics[loss]
        return {LOSS_CHANGE: change, f"{LOSS_CHANGE}_low": low, f"{LOSS_CHANGE}_high": high}

    def conclusion(self, lines: Sequence[Line], progress: Progress) -> str:
        return conclusion(lines, self.job.record, progress.loaded_step)


def run_batches(step: TrainStep, params: Params, held_out: HeldOutSet) -> Evaluated:
    groups: dict[int, Totals] = {}
    outcomes = []
    launched = (
        (part, step.evaluate(params, held_out.place(part.batch), held_out.unigram_losses))
        for part in held_out.batches()
    )
    for part, result in one_behind(launched):  # The devices run the next batch while the host scores this one.
        totals = jax.device_get(result)
        if isinstance(step.objective, Task):
            outcomes.append(step.objective.score(part.examples, part.batch, totals))
        totals.pop("predictions", None)
        groups[part.group] = add_totals(groups.get(part.group, {}), totals)
    return Evaluated(step.objective, held_out.size, list(groups.values()), _joined(outcomes))


def _joined(parts: Sequence[Outcomes | None]) -> Outcomes | None:
    scored = [part for part in parts if part]
    return scored[0].joined(scored[1:]) if scored else None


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
