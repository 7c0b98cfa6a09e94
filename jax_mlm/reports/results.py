"""The parts of the report that say what a run from a trained model has gained, and where a classifier goes wrong."""

from collections.abc import Sequence
from html import escape

from jax_mlm.evaluation.breakdown_tables import breakdown_tables
from jax_mlm.evaluation.evaluate import Evaluation
from jax_mlm.reports import markup
from jax_mlm.reports.charts import result_chart, score_chart
from jax_mlm.reports.reported_run import ReportedRun
from jax_mlm.runs import CONTINUED, CROSS_VALIDATION
from jax_mlm.utils import InputError, Monitor, Silent

MOST_ROWS = 200
OPEN_ROWS = 10  # The rest of a table is folded away.


def results(runs: Sequence[ReportedRun]) -> str:
    """Each run's own metric. Pre-training from scratch has none but its loss, which the next section shows."""
    sentences = [f"<p>{run.label} {escape(run.comparison)}</p>" for run in runs if run.comparison]
    by_metric: dict[str, list[ReportedRun]] = {}
    for run in runs:
        name = run.metric or run.folder.record.get(CONTINUED)
        if name and run.result and run.result.get(name) is not None:
            by_metric.setdefault(name, []).append(run)
    if not by_metric:
        return ""

    charts = []
    explanation = ""
    for name, own_runs in by_metric.items():
        if tuned := [run for run in own_runs if run.metric]:
            charts.append(result_chart(tuned, name))
        # Cross-validation scores only the start and the end, which the bars show already.
        if with_curves := [run for run in own_runs if CROSS_VALIDATION not in run.folder.record]:
            charts.append(score_chart(with_curves, "validation", name, mark_start=True))
            explanation = markup.note("A curve's band is the 95% interval, and its dashed line the start's score.")
    return "\n".join(["<h2>Result</h2>", *sentences, markup.grid(charts), explanation])


def mistakes(runs: Sequence[ReportedRun], monitor: Monitor) -> str:
    """For each classifier and tagger, the lists that `evaluate` gives on its held-out examples."""
    blocks = []
    for run in runs:
        head = run.folder.classifier
        if not (head and len(head.labels) > 1 and not head.finds_answers and run.folder.started and run.result):
            continue
        try:
            breakdown = Evaluation(str(run.folder.path), None, {}, Silent()).scores().breakdown
        except InputError as error:
            monitor.note(f"{run.name}: {error}")
            continue
        for title, header, rows in breakdown_tables(breakdown, MOST_ROWS):
            blocks.append(f"<h3>{run.label} {escape(title)}</h3>{markup.folded_table(header, rows, OPEN_ROWS)}")
    if not blocks:
        return ""
    explanation = (
        "Each example was scored by a model that had not seen it. The likely mislabelled ones are where it was surest "
        "of another label. To look through all training examples, run jax-mlm evaluate RUN data.validation=FILE."
    )
    return "\n".join([f"<h2>Mistakes</h2>{markup.note(explanation)}", *blocks])
