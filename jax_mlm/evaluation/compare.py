"""`jax-mlm compare`: two models on the same examples, and whether one of them is better."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax_mlm.config.overrides import Overrides, parse_overrides
from jax_mlm.config.settings import Settings, as_text, without_keys
from jax_mlm.evaluation.config import Scores
from jax_mlm.evaluation.evaluate import Evaluation, evaluation_of
from jax_mlm.evaluation.held_out_loss import default_length
from jax_mlm.evaluation.held_out_part import held_out_settings
from jax_mlm.evaluation.retrieval import KeywordEvaluation
from jax_mlm.evaluation.training_data import LARGE_SHARE
from jax_mlm.inference.load import load
from jax_mlm.metrics import BM25_NDCG
from jax_mlm.runs import RunDir
from jax_mlm.runs.stages import stage_at
from jax_mlm.utils import Monitor, require
from jax_mlm.utils.storage import Path

Side = Evaluation | KeywordEvaluation


def compare(
    a: str | os.PathLike,
    b: str | os.PathLike,
    overrides: Overrides = None,
    *,
    step_a: int | None = None,
    step_b: int | None = None,
) -> dict[str, Any]:
    """Scores two models as `evaluate` does, and returns what `jax-mlm compare --json` prints.

    The result has B less A as "difference", with a paired 95% interval. Without `data.validation`, the models are
    scored on what B held out, or on what A did if only that is a run.
    """
    return compare_models([os.fspath(a), os.fspath(b)], [step_a, step_b], overrides, Monitor())


def compare_models(
    names: Sequence[str], steps: Sequence[int | None], overrides: Overrides, monitor: Monitor
) -> dict[str, Any]:
    changes = parse_overrides(overrides)
    if changes.get("data.validation"):
        return _compare(names, steps, changes, monitor)
    folders = [RunDir(stage_at(name, step)[0]) for name, step in zip(names, steps, strict=True)]
    runs = [folder for folder in folders if folder.is_run]
    require(runs, "name the data to compare the models on: data.validation=PATH")
    monitor.note(f"Comparing on the data that {runs[-1].path} held out.")
    with tempfile.TemporaryDirectory() as scratch:
        return _compare(names, steps, changes | held_out_settings(runs[-1], Path(scratch)), monitor)


def _compare(names: Sequence[str], steps: Sequence[int | None], changes: Settings, monitor: Monitor) -> dict[str, Any]:
    chosen_metric = changes.get("metric")
    changes = without_keys(changes, "metric")
    require("run_file" not in changes, "run_file holds one model's ranking, so write it with evaluate")
    # Both models are opened and checked before either is scored, so that a mistake is reported at once.
    if changes.get("retriever"):
        side_a, side_b = _rerankers(names, steps, changes, monitor)
    else:
        side_a, side_b = _models(names, steps, without_keys(changes, "retriever"), monitor)

    a, metric = _score(side_a, f"A, {names[0]}", chosen_metric, monitor)
    b, metric_of_b = _score(side_b, f"B, {names[1]}", chosen_metric, monitor)
    metrics = f"{names[0]} is scored by {metric} and {names[1]} by {metric_of_b}"
    require(metric == metric_of_b, f"{metrics}, which cannot be compared")
    _check_comparable(a, b, side_a.task, metric)

    score_a = a.outcomes.metrics[metric]
    score_b = b.outcomes.metrics[metric]
    low, high = b.outcomes.gain_over(a.outcomes, metric)
    result = {
        "task": side_a.task,
        "metric": metric,
        "a": score_a,
        "b": score_b,
        "difference": score_b - score_a,
        "low": low,
        "high": high,
        "examples": a.count,
        "better": _better(low, high, metric),
    }
    for letter, side in (("a", side_a), ("b", side_b)):
        if share := side.trained_share():
            result[f"{letter}_trained_share"] = share
            if share > LARGE_SHARE:  # A score on training data cannot show which model is better.
                result["better"] = None
    if BM25_NDCG in a.metrics and BM25_NDCG in b.metrics:  # A side that is BM25 itself has none.
        result[BM25_NDCG] = a.metrics[BM25_NDCG]
    return result


def _rerankers(names: Sequence[str], steps: Sequence[int | None], changes: Settings, monitor: Monitor) -> list[Side]:
    """Two rerankers of the same results of one `retriever`."""
    require("reranker" not in changes, "with retriever, A and B are the rerankers, so leave reranker out")
    require(all(step is None for step in steps), "to compare rerankers at chosen steps, export those steps first")
    load(names[1]).rerank("", [])  # This refuses a model of another kind.
    retriever = as_text(changes["retriever"])
    changes = without_keys(changes, "retriever")
    a, b = (evaluation_of(retriever, None, changes | {"reranker": name}, monitor) for name in names)
    b.searches = a.searches
    return [a, b]


def _models(names: Sequence[str], steps: Sequence[int | None], changes: Settings, monitor: Monitor) -> list[Side]:
    a, b = (evaluation_of(name, step, changes, monitor) for name, step in zip(names, steps, strict=True))
    tasks = f"{names[0]} would be scored on task={a.task}, and {names[1]} on task={b.task}"
    require(a.task == b.task, f"{tasks}. If both can do one task, name it with task=")
    models = [side.model for side in (a, b) if isinstance(side, Evaluation)]
    if a.task == "retrieval":
        advice = "To compare two rerankers, add retriever=EMBEDDING_MODEL"
        require(not any(model.heads.classifier for model in models), f"a classifier cannot search. {advice}")
        # Both get the same BM25, in the language of either.
        search = replace(a.config.search, language=a.config.search.language or b.config.search.language)
        for side in (a, b):
            side.config = replace(side.config, search=search)
        b.searches.baseline = a.searches.baseline
    if a.task == "language":  # Both must read the same rows.
        length = a.config.max_length or min(default_length(model) for model in models)
        for side in (a, b):
            side.config = replace(side.config, max_length=length)
    return [a, b]


def _score(side: Side, label: str, chosen_metric: str | None, monitor: Monitor) -> tuple[Scores, str]:
    """The scores, and the metric to compare by."""
    monitor.note(f"Scoring {label}.")
    scores = side.scores()
    known = list(scores.outcomes.metrics)
    require(chosen_metric in (None, *known), f"metric must be one of {', '.join(known)}, got {chosen_metric!r}")
    return scores, chosen_metric or known[0]


def _check_comparable(a: Scores, b: Scores, task: str, metric: str) -> None:
    if task == "language":
        reason = (
            "the two models split or corrupt the text in different ways, so their losses cannot be compared. "
            "Fine-tune both on one task, and compare the results"
        )
    else:
        reason = "the two runs read different examples from this file. Name its columns with data.field and data.label"
    require(a.inputs == b.inputs, reason)
    require(a.count > 1, "one example is too few to compare two models on")
    if metric == "f1":
        is_same_class = a.metrics.get("f1_class") == b.metrics.get("f1_class")
        require(is_same_class, "the two models' F1 is that of different classes. Use metric=matthews")


def _better(low: float, high: float, metric: str) -> str | None:
    """Which model is better, given the interval of B less A."""
    if low <= 0 <= high:
        return None
    higher, lower = ("b", "a") if low > 0 else ("a", "b")
    return lower if metric.endswith(("loss", "perplexity")) else higher
