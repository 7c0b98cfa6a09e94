"""95% intervals for scores. A score's bounds are stored beside it, as NAME_low and NAME_high."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Metrics = dict[str, float]
_Z_SQUARED = 1.96**2
_CORRELATIONS = ("matthews", "spearman", "pearson")  # These lie in [-1, 1].


@dataclass(frozen=True)
class Outcomes:
    """How a model did on each example: a row of `rows [examples, ...]`. `summarise` turns any rows into metrics."""

    rows: np.ndarray
    summarise: Callable[[np.ndarray], Metrics]
    # For a metric that rests on only some of the examples, such as the F1 of a rare class: how many those are.
    sizes: Callable[[np.ndarray], Metrics] = lambda rows: {}

    @property
    def metrics(self) -> Metrics:
        return self.summarise(self.rows)

    def with_intervals(self, shares: bool = True) -> Metrics:
        """The number of examples, and each metric with the percentiles of a bootstrap (Efron, 1979).

        A bootstrap takes nine right answers out of nine for certainty. So `shares`, which are metrics that cannot
        pass 1, are given at least the room that Wilson's interval leaves after that many equal answers.
        """
        count, random = len(self.rows), np.random.RandomState(0)
        resamples = int(np.clip(4_000_000 // count, 200, 1000))
        drawn = [self.summarise(self.rows[random.randint(count, size=count)]) for _ in range(resamples)]
        result, sizes = Metrics(examples=count), self.sizes(self.rows)
        for name, value in self.metrics.items():
            low, high = np.percentile([metrics[name] for metrics in drawn], [2.5, 97.5]).tolist()
            if shares:
                floor, doubt = -1 if name in _CORRELATIONS else 0, _Z_SQUARED / (sizes.get(name, count) + _Z_SQUARED)
                low, high = min(low, value - doubt * (value - floor)), max(high, value + doubt * (1 - value))
            result |= {name: value, f"{name}_low": low, f"{name}_high": high}
        return result


def means(names: Sequence[str], rows: Any) -> Outcomes:
    """Outcomes whose metrics are the means of the columns of `rows [examples, names]`."""
    table = np.asarray(rows, float).reshape(-1, len(names))
    return Outcomes(table, lambda rows: dict(zip(names, rows.mean(0).tolist(), strict=True)))


def jackknife(metrics: Metrics, without_each: Sequence[Metrics]) -> Metrics:
    """`metrics` with bounds, from their values when each group of the examples in turn is left out (Tukey, 1958)."""
    from scipy.special import stdtrit

    count, result = len(without_each), {}
    for name, value in metrics.items():
        result[name] = value
        if count > 1:
            values = np.array([other[name] for other in without_each])
            half = float(stdtrit(count - 1, 0.975) * np.sqrt(count - 1) * values.std())
            low, share = value - half, "loss" not in name and ((values >= 0) & (values <= 1)).all()
            result[f"{name}_low"] = max(low, 0.0) if value >= 0 else low
            result[f"{name}_high"] = min(value + half, 1.0) if share else value + half
    return result


def with_bounds(metrics: Mapping[str, Any]) -> dict[str, str]:
    """Each value as text. A score is followed by its interval, whose bounds get no entries of their own."""
    bounds = {f"{name}_{side}" for name in metrics for side in ("low", "high")}
    texts = {name: f"{x:.4f}" if isinstance(x, float) else str(x) for name, x in metrics.items() if x is not None}
    spans = {name: f" ({texts[f'{name}_low']} to {texts[f'{name}_high']})" for name in texts if f"{name}_low" in texts}
    return {name: text + spans.get(name, "") for name, text in texts.items() if name not in bounds}
