"""95% intervals for scores. A score's bounds are stored beside it, as NAME_low and NAME_high."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jax_mlm.decisions import Decisions

Metrics = dict[str, float]
MAJORITY = "majority_accuracy"  # What always answering with the most frequent class would score.
_Z_SQUARED = 1.96**2  # 95% of a standard normal distribution lies within 1.96 of 0.
_CORRELATIONS = ("matthews", "spearman", "pearson")  # These lie in [-1, 1].


@dataclass(frozen=True)
class Outcomes:
    """How a model did on each example: a row of `rows [examples, ...]`. `summarise` turns any rows into metrics."""

    rows: np.ndarray
    summarise: Callable[[np.ndarray], Metrics]
    # For a metric that rests on only some of the examples, such as the F1 of a rare class: how many those are.
    sizes: Callable[[np.ndarray], Metrics] = lambda rows: {}
    bounded: bool = True  # Whether the metrics cannot pass 1.
    details: Mapping[str, Any] = field(default_factory=dict)  # What the rows say in words, such as a class's name.
    # Makes the outcomes of other rows, if `summarise` or `details` depends on them.
    remake: "Callable[[np.ndarray], Outcomes] | None" = None
    decisions: Decisions | None = None  # For a classifier or a tagger.
    has_majority: bool = False  # Whether each decision is among the same classes, so that one is the most frequent.

    def joined(self, others: "Sequence[Outcomes]") -> "Outcomes":
        """The outcomes of our examples and those of `others` together."""
        parts = [self, *others]
        rows = np.concatenate([part.rows for part in parts])
        whole = self.remake(rows) if self.remake else replace(self, rows=rows)
        decisions = [part.decisions for part in parts if part.decisions]
        if not decisions:
            return whole
        sizes = [len(part.rows) for part in parts]
        return replace(whole, decisions=Decisions.joined(decisions, sizes), has_majority=self.has_majority)

    def with_classes(self, decisions: Decisions) -> "Outcomes":
        """For a model that gives one class to each example or word."""
        return replace(self, decisions=decisions, has_majority=True)

    @property
    def metrics(self) -> Metrics:
        return self.summarise(self.rows)

    @cached_property
    def resampled(self) -> list[Metrics]:
        """The metrics of bootstrap samples. The samples depend only on the number of examples."""
        count = len(self.rows)
        random = np.random.RandomState(0)
        resamples = int(np.clip(4_000_000 // count, 200, 1000))  # Many examples get fewer samples, to save time.
        return [self.summarise(self.rows[random.randint(count, size=count)]) for _ in range(resamples)]

    def with_intervals(self) -> Metrics:
        """The number of examples, and each metric with the percentiles of a bootstrap (Efron, 1979)."""
        result: Metrics = {"examples": len(self.rows)}
        for name, value in self.metrics.items():
            lowest = -1 if name in _CORRELATIONS else 0
            samples = [metrics[name] for metrics in self.resampled]
            low, high = self._bounds(name, value, samples, lowest, 1)
            result |= {name: value, f"{name}_low": low, f"{name}_high": high}
        if self.decisions and self.has_majority:
            truth = self.decisions.truth
            result[MAJORITY] = float(np.bincount(truth).max() / len(truth))
        return result | dict(self.details)

    def gain_over(self, other: "Outcomes", name: str) -> tuple[float, float]:
        """The bounds of our metric less that of `other`, on the same examples: a paired bootstrap (Koehn, 2004)."""
        gains = [ours[name] - theirs[name] for ours, theirs in zip(self.resampled, other.resampled, strict=True)]
        span = 2 if name in _CORRELATIONS else 1
        gain = self.metrics[name] - other.metrics[name]
        less_certain = other if other._size(name) < self._size(name) else self
        return less_certain._bounds(name, gain, gains, -span, span)

    def _size(self, name: str) -> float:
        """The number of examples on which a metric rests."""
        return self.sizes(self.rows).get(name, len(self.rows))

    def _bounds(
        self, name: str, value: float, samples: Sequence[float], lowest: int, highest: int
    ) -> tuple[float, float]:
        """The percentiles of the bootstrap's `samples`, for a metric that lies from `lowest` to `highest`.

        If nine answers out of nine are right, every sample agrees and the percentiles coincide. So the bounds get at
        least the room that Wilson's interval leaves after that many equal answers.
        """
        low, high = np.percentile(samples, [2.5, 97.5]).tolist()
        room = _Z_SQUARED / (self._size(name) + _Z_SQUARED) if self.bounded else 0
        low = min(low, value - room * (value - lowest))
        high = max(high, value + room * (highest - value))
        return low, high


@dataclass(frozen=True)
class GroupOutcomes:
    """Metrics that come from sums, and their values when each group of the examples in turn is left out."""

    metrics: Metrics
    without_each: Sequence[Metrics]

    def with_intervals(self) -> Metrics:
        """Each metric with the bounds of a jackknife (Tukey, 1958), if there are at least two groups."""
        result = {}
        for name, value in self.metrics.items():
            result[name] = value
            if len(self.without_each) > 1:
                values = np.array([other[name] for other in self.without_each])
                half = _half_width(values)
                is_share = "loss" not in name and ((values >= 0) & (values <= 1)).all()
                result[f"{name}_low"] = max(value - half, 0.0) if value >= 0 else value - half
                result[f"{name}_high"] = min(value + half, 1.0) if is_share else value + half
        return result

    def gain_over(self, other: "GroupOutcomes", name: str) -> tuple[float, float]:
        """The bounds of our metric less that of `other`, on the same groups."""
        pairs = zip(self.without_each, other.without_each, strict=True)
        half = _half_width(np.array([ours[name] - theirs[name] for ours, theirs in pairs]))
        gain = self.metrics[name] - other.metrics[name]
        return gain - half, gain + half


def _half_width(without_each: np.ndarray) -> float:
    """Half of the interval: Student's t times the jackknife's standard error."""
    from scipy.special import stdtrit

    freedom = len(without_each) - 1
    return float(stdtrit(freedom, 0.975) * np.sqrt(freedom) * without_each.std())


def means(names: Sequence[str], rows: Any) -> Outcomes:
    """Outcomes whose metrics are the means of the columns of `rows [examples, names]`."""
    table = np.asarray(rows, float).reshape(-1, len(names))
    return Outcomes(table, lambda rows: dict(zip(names, rows.mean(0).tolist(), strict=True)))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:.4f}" if isinstance(value, float) else str(value)


def with_bounds(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Each value as text. A score is followed by its interval, whose bounds get no entries of their own."""
    bounds = {f"{name}_{side}" for name in metrics for side in ("low", "high")}
    texts = {name: _as_text(value) for name, value in metrics.items() if value is not None}
    result = {}
    for name, text in texts.items():
        if name in bounds:
            continue
        result[name] = text
        if f"{name}_low" in texts:
            result[name] += f" ({texts[f'{name}_low']} to {texts[f'{name}_high']})"
    return result
