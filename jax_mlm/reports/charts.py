"""The report's charts, each as the text of an SVG image. A run's name never reaches a chart."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, ScalarFormatter

from jax_mlm.intervals import MAJORITY
from jax_mlm.reports.reported_run import ReportedRun
from jax_mlm.runs import BY_SOURCE, CONTINUED, Line

MOST_POINTS = 500  # Of a training curve.
FAINT = 0.35
FEW_POINTS = 30  # A curve with fewer points marks each of them.


def loss_chart(runs: Sequence[ReportedRun], x_key: str, x_label: str) -> str:
    """Each run's training, held-out and unigram losses. `x_key` is a key of the metrics, such as "step"."""
    figure, axes = _new_chart()
    for run in runs:
        held_out = [line for line in run.split("validation") if "loss" in line]
        _plot_training(axes, run, x_key, run.loss_name, faint=bool(held_out))
        if not held_out:
            continue
        axes.plot(_column(held_out, x_key), _column(held_out, run.loss_name), "o-", color=run.colour, markersize=4)
        unigram_loss = held_out[-1].get("unigram_loss")
        # A trained start is far below the unigram loss, and a line up there would flatten its curve.
        if unigram_loss and not run.folder.record.get(CONTINUED):
            _dashed_line(axes, unigram_loss, run.colour)
    axes.set(xlabel=x_label, ylabel="Loss")
    return _as_svg(figure)


def throughput_chart(runs: Sequence[ReportedRun]) -> str:
    figure, axes = _new_chart()
    for run in runs:
        _plot_training(axes, run, "step", "tokens_per_second", faint=False)
    axes.set(xlabel="Steps", ylabel="Tokens per second", ylim=(0, None))
    return _as_svg(figure)


def score_chart(runs: Sequence[ReportedRun], split: str, key: str, mark_start: bool) -> str:
    """One score, with its interval as a band. `mark_start` draws a line at the score of step 0."""
    figure, axes = _new_chart()
    for run in runs:
        lines = [line for line in run.split(split) if line.get(key) is not None]
        steps = _column(lines, "step")
        scores = _column(lines, key)
        low = _column(lines, f"{key}_low")
        high = _column(lines, f"{key}_high")
        axes.plot(steps, scores, "o-", color=run.colour, markersize=4)
        axes.fill_between(steps, low, high, color=run.colour, alpha=0.15, linewidth=0)
        if mark_start and 0 in steps:
            _dashed_line(axes, scores[0], run.colour)
    axes.set_xlabel("Steps")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set_ylabel(key.removeprefix(BY_SOURCE), parse_math=False)
    return _as_svg(figure)


def result_chart(runs: Sequence[ReportedRun], metric: str) -> str:
    """Bars from 0 for each run's result and its baselines."""
    bars = []
    for run in runs:
        result = run.result or {}
        if metric == "accuracy" and MAJORITY in result:
            bars.append(("Majority class", result[MAJORITY], run.colour, FAINT))
        if run.frozen_score is not None:
            bars.append(("Frozen model", run.frozen_score, run.colour, FAINT))
        bars.append(("Result", result[metric], run.colour, 1.0))
    figure, axes = _new_chart()
    for place, (_, score, colour, alpha) in enumerate(bars):
        drawn = axes.barh(place, score, height=0.6, color=colour, alpha=alpha)
        axes.bar_label(drawn, fmt="%.3f", padding=3)
    axes.set_yticks(range(len(bars)), [name for name, *_ in bars])
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.yaxis.grid(False)
    axes.set_xlabel(metric, parse_math=False)
    return _as_svg(figure)


def _plot_training(axes: Axes, run: ReportedRun, x_key: str, y_key: str, faint: bool) -> None:
    lines = run.split("train")
    stride = max(math.ceil(len(lines) / MOST_POINTS), 1)
    lines = lines[::stride]
    points = (_column(lines, x_key), _column(lines, y_key))
    if faint:
        axes.plot(*points, color=run.colour, alpha=FAINT)
    else:
        axes.plot(*points, color=run.colour, marker="." if len(lines) < FEW_POINTS else "")


def _column(lines: Sequence[Line], key: str) -> np.ndarray:
    """A value that is missing becomes NaN, which leaves a gap in the curve."""
    return np.array([line.get(key) for line in lines], float)


def _dashed_line(axes: Axes, height: float, colour: str) -> None:
    axes.axhline(height, color=colour, linestyle="--", linewidth=1)


def _new_chart() -> tuple[Figure, Axes]:
    figure = Figure((5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _as_svg(figure: Figure) -> str:
    """The `<svg>` element alone, with its words as text and not as outlines."""
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    with rc_context({"svg.fonttype": "none"}), io.StringIO() as file:
        figure.savefig(file, format="svg", metadata=no_metadata)
        document = file.getvalue()
    return document[document.index("<svg") :]
