"""One self-contained HTML page that compares runs."""

import json
import os
import statistics
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any

from jax_mlm.config.checking import by_key
from jax_mlm.config.settings import SOURCE_KEYS
from jax_mlm.data.cache.format import MANIFEST
from jax_mlm.reports import markup
from jax_mlm.reports.charts import loss_chart, score_chart, throughput_chart
from jax_mlm.reports.reported_run import ReportedRun, read_runs
from jax_mlm.reports.results import mistakes, results
from jax_mlm.reports.samples import held_out_examples
from jax_mlm.runs import BY_SOURCE, CROSS_VALIDATION, RunDir
from jax_mlm.training.logger import format_metrics
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.privacy import are_private, make_private
from jax_mlm.utils.storage import Path, as_path, write_bytes


def report(
    runs: str | os.PathLike | Iterable[str | os.PathLike], output: str | os.PathLike = "report.html"
) -> dict[str, list[str]]:
    """Writes one HTML page that compares runs, and returns each run's warnings by its name.

    Args:
        runs: one run or several, each as its folder or as what `train` returned. A run may still be going.
        output: a new file, or an earlier report, which is replaced.
    """
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    return write_report([os.fspath(run) for run in runs], os.fspath(output), Monitor())


def write_report(names: Sequence[str], output: str, monitor: Monitor) -> dict[str, list[str]]:
    """Like `report`, with its notes going to `monitor`."""
    require(names, "name at least one run to report on")
    path = as_path(output)
    require(not path.exists() or _is_report(path), f"{output} exists and is not a report; name another output file")
    runs = read_runs(names)
    warnings = {run.name: run.warnings() for run in runs}
    page = markup.page(
        [
            results(runs),
            _warnings(runs, warnings),
            _summary(runs),
            mistakes(runs, monitor),
            _loss_and_throughput(runs),
            _loss_by_source(runs),
            _probes(runs),
            _differing_settings(runs),
            _predictions(runs, monitor),
        ]
    )
    write_bytes(path, page.encode("utf-8", "replace"))
    caches = [Path(source["cache"]) / MANIFEST for run in runs for source in run.folder.record["sources"]]
    if are_private(caches, path):
        make_private(path)  # It quotes held-out text.
    return warnings


def _is_report(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(markup.MARK.encode())


def _summary(runs: Sequence[ReportedRun]) -> str:
    header = ("Run", "Objective", "Steps", "Tokens", "FLOPs", "Time", "Tokens/s", "Validation")
    return markup.table(header, map(_summary_row, runs))


def _summary_row(run: ReportedRun) -> list[Any]:
    last = run.lines[-1] if run.lines else {"step": 0, "tokens": 0, "flops": 0, "seconds": 0}
    result = run.result
    speeds = [line["tokens_per_second"] for line in run.split("train")] or [0]
    return [
        run.label,
        run.folder.config.objective.kind,
        f"{last['step']:,}\N{NO-BREAK SPACE}of\N{NO-BREAK SPACE}{run.folder.record['steps']:,}",
        f"{last['tokens']:,}",
        f"{last['flops']:.2g}",
        timedelta(seconds=round(last["seconds"])),
        f"{statistics.median(speeds):,.0f}",
        f"Step {result['step']:,}: {format_metrics(result)}" if result else "none",
    ]


def _warnings(runs: Sequence[ReportedRun], warnings: dict[str, list[str]]) -> str:
    paragraphs = [markup.warning(run.label, text) for run in runs for text in warnings[run.name]]
    if not paragraphs:
        return markup.note("The metrics so far show no plateau, divergence, overfitting or waiting.")
    return "\n".join(paragraphs)


def _loss_and_throughput(runs: Sequence[ReportedRun]) -> str:
    legend = " ".join(run.label for run in runs)
    explanation = (
        "Dots are the held-out loss, and faint lines the training loss, which is higher where more is masked. "
        "A dashed line is the unigram loss: a model below it uses context. Compare losses only under one tokenizer and "
        "objective; the one shown is the loss of predicting the hidden text. "
        "Time leaves out compilation, evaluation and saving."
    )
    charts = [
        loss_chart(runs, "step", "Steps"),
        loss_chart(runs, "flops", "FLOPs"),
        loss_chart(runs, "seconds", "Seconds"),
        throughput_chart(runs),
    ]
    return f"<h2>Loss and throughput</h2><p>{legend}</p>\n{markup.note(explanation)}\n{markup.grid(charts)}"


def _loss_by_source(runs: Sequence[ReportedRun]) -> str:
    charts = []
    for key in _metric_keys(runs, "validation"):
        if key.startswith(BY_SOURCE) and not key.endswith(("_low", "_high")):
            charts.append(score_chart(runs, "validation", key, mark_start=False))
    explanation = (
        "Each source's held-out loss, with its 95% interval. If a curve turns upward, that source may be repeated too "
        "often. Sources differ in how much text a token holds, so their curves' heights cannot be compared."
    )
    return _chart_section("Loss by source", explanation, charts)


def _probes(runs: Sequence[ReportedRun]) -> str:
    """A chart for each probe. Its score has a key of the form NAME/METRIC, and an interval."""
    keys = _metric_keys(runs, "probe")
    charts = [score_chart(runs, "probe", key, mark_start=True) for key in keys if f"{key}_low" in keys]
    explanation = (
        "Each probe scores the frozen model on a labelled set. A band is the 95% interval, and a dashed line the score "
        "before the first step. If a curve does not rise above that line, training has not helped this task."
    )
    return _chart_section("Probes", explanation, charts)


def _metric_keys(runs: Sequence[ReportedRun], split: str) -> list[str]:
    """The keys that any line of this split has, in the order in which they first occur."""
    lines = [line for run in runs for line in run.split(split)]
    return list(dict.fromkeys(key for line in lines for key in line))


def _chart_section(title: str, explanation: str, charts: Sequence[str]) -> str:
    if not charts:
        return ""
    return f"<h2>{title}</h2>{markup.note(explanation)}{markup.grid(charts)}"


def _differing_settings(runs: Sequence[ReportedRun]) -> str:
    all_settings = [_written_settings(run.folder) for run in runs]
    rows = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        values = {settings[key] for settings in all_settings if key in settings}
        if len(values) > 1 and key != "run_dir":
            rows.append([key, *(settings.get(key, "") for settings in all_settings)])
    if not rows:
        return ""
    return "<h2>Settings that differ</h2>" + markup.table(["Key", *(run.label for run in runs)], rows)


def _written_settings(folder: RunDir) -> dict[str, str]:
    """Each key of a run's config, with its value as text."""
    settings = by_key(folder.config)
    for key in SOURCE_KEYS:
        settings[key] = ", ".join(map(_written_source, settings[key]))
    return {key: _written_value(value) for key, value in settings.items()}


def _written_value(value: Any) -> str:
    """Formats a value as it is written on the command line."""
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _written_source(source: dict[str, Any]) -> str:
    options = [f"{key}={value}" for key, value in source.items() if key != "path" and value is not None]
    return " ".join([source["path"], *options])


def _predictions(runs: Sequence[ReportedRun], monitor: Monitor) -> str:
    runs = [run for run in runs if CROSS_VALIDATION not in run.folder.record]  # Those have no held-out text.
    if not runs:
        return ""
    blocks = ["<h2>Predictions on held-out text</h2>" + markup.note("They come from the best or newest checkpoint.")]
    for run in runs:
        blocks.append(f"<h3>{run.label}</h3>{_predictions_of(run, monitor)}")
    return "\n".join(blocks)


def _predictions_of(run: ReportedRun, monitor: Monitor) -> str:
    try:
        examples = held_out_examples(run.folder)
    except InputError as error:
        monitor.note(f"{run.name}: {error}")
        return markup.note(f"None: {error}.")
    if not examples:
        return markup.note(f"None: {_why_no_predictions(run.folder)}.")
    rows = [(example["text"], example["answer"], ", ".join(example["guesses"])) for example in examples]
    return markup.table(["Text", "Answer", "Model"], rows)


def _why_no_predictions(folder: RunDir) -> str:
    if not folder.started:
        return "it has no checkpoint yet"
    for source in folder.record["sources"]:
        if not as_path(source["cache"]).exists():
            return f"its cache, {source['cache']}, is gone"
    return "it has no held-out text with masks or labels to predict"
