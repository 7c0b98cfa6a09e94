"""One self-contained HTML page that compares runs. Users' text is escaped, and never reaches a chart."""

import io
import json
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jax_mlm.config.checking import as_settings
from jax_mlm.config.settings import SOURCE_KEYS, flattened
from jax_mlm.data.cache.format import MANIFEST
from jax_mlm.reports.samples import held_out_examples
from jax_mlm.runs import BY_SOURCE, Line, RunDir, diagnose, never_found, read_metrics, read_progress, verdict
from jax_mlm.runs.stages import StagedRun
from jax_mlm.training.logger import format_metrics
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.privacy import are_private, make_private
from jax_mlm.utils.storage import Path, as_path, write_bytes

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b")
MOST_POINTS = 500
_TOO_LONG = re.compile(r"^(.{240}).+", re.DOTALL)
_MARK = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="jax-mlm">'
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1"><title>Run report</title><style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c;
  background: #fff }
h2 { margin-top: 2.2rem } h3 { margin: 1.4rem 0 .3rem; font-size: 1rem }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .35rem .8rem .35rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
th, .note { color: #555 } th { font-size: .85rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem }
svg { width: 100%; height: auto }
.warning { background: #fff4dc; border-left: 4px solid #e69f00; padding: .5rem .8rem }
.name { font-weight: 600; white-space: nowrap; margin-right: .6rem }
.name i { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .4em }
</style></head><body><h1>Run report</h1>"""


class _Html(str):
    """Markup of ours, which is not to be escaped again."""


@dataclass(frozen=True)
class _Shown:
    name: str
    colour: str
    folder: RunDir
    lines: list[Line]

    @property
    def label(self) -> _Html:
        return _Html(f'<span class="name"><i style="background:{self.colour}"></i>{escape(self.name)}</span>')

    @property
    def loss(self) -> str:
        """The name of the loss that is plotted."""
        return self.folder.config.objective_class.text_loss_name(self.folder.config.objective)

    @property
    def result(self) -> Line | None:
        """The validation line of the step that `load` gives, or the newest before it."""
        progress, lines = read_progress(self.folder.checkpoints), self.split("validation")
        step = progress.loaded_step if progress else math.inf
        return next((line for line in reversed(lines) if line["step"] <= step), None)

    def split(self, name: str) -> list[Line]:
        return [line for line in self.lines if line["split"] == name]


def write_report(names: Sequence[str], output: str, monitor: Monitor) -> dict[str, list[str]]:
    """Writes the page, and returns each run's warnings. It overwrites an earlier report, but no other file."""
    stages = [[str(run.path) for run in StagedRun(name).stages if run.is_run] or [name] for name in names]
    names = [name for own in stages for name in own]
    path, folders = as_path(output), list(map(RunDir, names))
    ours = not path.exists() or (path.is_file() and path.read_bytes().startswith(_MARK.encode()))
    require(ours, f"{output} exists and is not a report; name another file with --output")
    for name, folder in zip(names, folders, strict=True):
        require(folder.is_run, f"{name} is not a run: it has no run.json")
    short = [folder.path.name for folder in folders]
    titles = [own if short.count(own) == 1 else name for name, own in zip(names, short, strict=True)]
    runs = [_Shown(*run, read_metrics(run[2].path)) for run in zip(titles, cycle(COLOURS), folders, strict=False)]
    warnings = {run.name: _warnings(run) for run in runs}
    alerts = [f'<p class="warning">{run.label} {escape(text)}</p>' for run in runs for text in warnings[run.name]]
    page = [
        _MARK + _HEAD,
        _table(("Run", "Objective", "Steps", "Tokens", "FLOPs", "Time", "Tokens/s", "Validation"), map(_summary, runs)),
        *(alerts or ['<p class="note">The metrics so far show no plateau, divergence, overfitting or waiting.</p>']),
        f"<h2>Loss and throughput</h2><p>{' '.join(run.label for run in runs)}</p>",
        '<p class="note">Dots are the held-out loss, and faint lines the training loss, which is higher where more is '
        "masked. A dashed line is the unigram loss: a model below it uses context. Compare losses only under "
        "one tokenizer and objective; the one shown is the loss of predicting the hidden text. "
        "Time leaves out compilation, evaluation and saving.</p>",
        f'<div class="charts">{"".join(_chart(runs, *axes) for axes in _CHARTS)}</div>',
        _sources(runs),
        _probes(runs),
        _differences(runs),
        '<h2>Predictions on held-out text</h2><p class="note">They come from the best or newest checkpoint.</p>',
        *(_predictions(run, monitor) for run in runs),
        "</body></html>\n",
    ]
    write_bytes(path, "\n".join(page).encode("utf-8", "replace"))
    caches = (Path(source["cache"]) / MANIFEST for folder in folders for source in folder.record["sources"])
    if are_private(caches, path):
        make_private(path)  # It quotes held-out text.
    return warnings


def _warnings(run: _Shown) -> list[str]:
    warnings, progress = list(diagnose(run.lines, run.loss).values()), read_progress(run.folder.checkpoints)
    if progress and progress.step == run.folder.record["steps"] and (metric := run.folder.record.get("metric")):
        warnings.append(verdict(run.lines, metric, progress.best_step))
    return list(filter(None, [*warnings, never_found(run.result or {})]))


def _table(header: Sequence[Any], rows: Any) -> str:
    def row(cells: Sequence[Any], tag: str) -> str:
        texts = (cell if isinstance(cell, _Html) else escape(_TOO_LONG.sub(r"\1…", str(cell))) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"

    return f'<div class="table"><table>{row(header, "th")}{"".join(row(cells, "td") for cells in rows)}</table></div>'


def _summary(run: _Shown) -> list[Any]:
    last = run.lines[-1] if run.lines else dict.fromkeys(("step", "tokens", "flops", "seconds"), 0)
    result = run.result
    speeds = [line["tokens_per_second"] for line in run.split("train")] or [0]
    return [
        run.label,
        run.folder.config.objective.kind,
        f"{last['step']:,}\u00a0of\u00a0{run.folder.record['steps']:,}",
        f"{last['tokens']:,}",
        f"{last['flops']:.2g}",
        timedelta(seconds=round(last["seconds"])),
        f"{statistics.median(speeds):,.0f}",
        f"Step {result['step']:,}: {format_metrics(result)}" if result else "none",
    ]


_CHARTS = (("step", "Steps", True), ("flops", "FLOPs", True), ("seconds", "Seconds", True), ("step", "Steps", False))


def _chart(runs: Sequence[_Shown], across: str, label: str, losses: bool) -> str:
    figure = Figure((5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        train, held_out = run.split("train"), [line for line in run.split("validation") if "loss" in line]
        train = train[:: -(-len(train) // MOST_POINTS) or 1]
        values = [line.get(run.loss if losses else "tokens_per_second") for line in train]
        style: dict[str, Any] = {"alpha": 0.35} if losses and held_out else {"marker": "." if len(train) < 30 else ""}
        axes.plot([line[across] for line in train], values, color=run.colour, **style)  # type: ignore[arg-type]
        if losses and held_out:
            points = [line[across] for line in held_out], [line[run.loss] for line in held_out]
            axes.plot(*points, "o-", color=run.colour, markersize=4)  # type: ignore[arg-type]
            if unigram := held_out[-1].get("unigram_loss"):
                axes.axhline(unigram, color=run.colour, linestyle="--", linewidth=1)
    axes.set(xlabel=label, ylabel="Loss" if losses else "Tokens per second", ylim=None if losses else (0, None))
    return _svg(figure)


def _sources(runs: Sequence[_Shown]) -> str:
    held_out = (line for run in runs for line in run.split("validation"))
    keys = (
        key for line in held_out for key in line if key.startswith(BY_SOURCE) and not key.endswith(("_low", "_high"))
    )
    note = (
        "Each source's held-out loss, with its 95% interval. If a curve turns upward, that source may be repeated too "
        "often. Sources differ in how much text a token holds, so their curves' heights cannot be compared."
    )
    charts = [_curve(runs, "validation", key, start_line=False) for key in dict.fromkeys(keys)]
    return _section("Loss by source", note, charts)


def _probes(runs: Sequence[_Shown]) -> str:
    """A chart for each probe. A probe's lines hold its score under a key of the form NAME/METRIC."""
    keys = dict.fromkeys(key for run in runs for line in run.split("probe") for key in line if f"{key}_low" in line)
    note = (
        "Each probe scores the frozen model on a labelled set. A band is the 95% interval, and a dashed line the score "
        "before the first step. If a curve does not rise above that line, training has not helped this task."
    )
    return _section("Probes", note, [_curve(runs, "probe", key, start_line=True) for key in keys])


def _section(title: str, note: str, charts: Sequence[str]) -> str:
    return f'<h2>{title}</h2><p class="note">{note}</p><div class="charts">{"".join(charts)}</div>' if charts else ""


def _curve(runs: Sequence[_Shown], split: str, key: str, start_line: bool) -> str:
    """A chart of one score, with its interval as a band."""
    axes = (figure := Figure((5.2, 3.1), layout="constrained")).subplots()
    for run in runs:
        lines = [line for line in run.split(split) if line.get(key) is not None]
        columns = ("step", key, f"{key}_low", f"{key}_high")
        steps, scores, low, high = (np.array([line.get(name) for line in lines], float) for name in columns)
        axes.plot(steps, scores, "o-", color=run.colour, markersize=4)
        axes.fill_between(steps, low, high, color=run.colour, alpha=0.15, linewidth=0)
        if start_line and 0 in steps:
            axes.axhline(scores[0], color=run.colour, linestyle="--", linewidth=1)
    axes.set_xlabel("Steps")
    axes.set_ylabel(key.removeprefix(BY_SOURCE), parse_math=False)
    return _svg(figure)


def _svg(figure: Figure) -> str:
    [axes] = figure.axes
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    with rc_context({"svg.fonttype": "none"}), io.StringIO() as text:
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return text.getvalue()[text.getvalue().index("<svg") :]


def _differences(runs: Sequence[_Shown]) -> str:
    settings = [dict(flattened(as_settings(run.folder.config))) for run in runs]
    for own in settings:
        own |= {key: ", ".join(map(_described, own[key])) for key in SOURCE_KEYS}
    keys = dict.fromkeys(key for own in settings for key in own if key != "run_dir")
    differing = [key for key in keys if len({_written(own[key]) for own in settings if key in own}) > 1]
    rows = [[key, *(_written(own[key]) if key in own else "" for own in settings)] for key in differing]
    return "<h2>Settings that differ</h2>" + _table(["Key", *(run.label for run in runs)], rows) if rows else ""


def _written(value: Any) -> str:
    """Formats a value as it is written on the command line."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _described(source: dict[str, Any]) -> str:
    options = (f"{key}={value}" for key, value in source.items() if key != "path" and value is not None)
    return " ".join([source["path"], *options])


def _predictions(run: _Shown, monitor: Monitor) -> str:
    try:
        examples = held_out_examples(run.folder)
        reason = "" if examples else _why_no_predictions(run.folder)
    except InputError as error:
        examples, reason = [], str(error)
        monitor.note(f"{run.name}: {error}")
    rows = [(example["text"], example["answer"], ", ".join(example["guesses"])) for example in examples]
    body = _table(["Text", "Answer", "Model"], rows) if rows else f'<p class="note">None: {escape(reason)}.</p>'
    return f"<h3>{run.label}</h3>{body}"


def _why_no_predictions(folder: RunDir) -> str:
    """Why a run would have no predictions to show."""
    if not folder.started:
        return "it has no checkpoint yet"
    gone = [source["cache"] for source in folder.record["sources"] if not as_path(source["cache"]).exists()]
    return f"its cache, {gone[0]}, is gone" if gone else "it has no held-out text with masks or labels to predict"
