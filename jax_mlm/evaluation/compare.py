"""`jax-mlm compare`: two models on the same examples, and whether one of them is better."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax_mlm.config.settings import Overrides, parse_overrides
from jax_mlm.evaluation.evaluate import Evaluation, default_length, evaluation_of
from jax_mlm.evaluation.retrieval import BASELINE, KeywordEvaluation
from jax_mlm.evaluation.training_data import LARGE_SHARE, held_out_settings
from jax_mlm.inference.load import load
from jax_mlm.runs import RunDir
from jax_mlm.runs.stages import stage_at
from jax_mlm.utils import Monitor, require
from jax_mlm.utils.storage import Path


def compare_models(
    names: Sequence[str], steps: Sequence[int | None], overrides: Overrides, monitor: Monitor
) -> dict[str, Any]:
    """Scores A and B as `evaluate` does, and gives B less A with a paired 95% interval.

    Without `data.validation`, they are scored on what B held out, or on what A did if only that is a run.
    """
    changes = parse_overrides(overrides)
    if changes.get("data.validation"):
        return _compared(names, steps, changes, monitor)
    runs = [run for name, step in zip(names, steps, strict=True) if (run := RunDir(stage_at(name, step)[0])).is_run]
    require(runs, "name the data to compare the models on: data.validation=PATH")
    monitor.note(f"Comparing on the data that {runs[-1].path} held out.")
    with tempfile.TemporaryDirectory() as scratch:
        return _compared(names, steps, changes | held_out_settings(runs[-1], Path(scratch)), monitor)


def _compared(
    names: Sequence[str], steps: Sequence[int | None], changes: dict[str, Any], monitor: Monitor
) -> dict[str, Any]:
    chosen = changes.pop("metric", None)
    evaluations = _evaluations(names, steps, changes, monitor)
    scores = []
    for letter, name, evaluation in zip("AB", names, evaluations, strict=True):
        monitor.note(f"Scoring {letter}, {name}.")
        scores.append(evaluation.scores())
        known = list(scores[-1].outcomes.metrics)
        require(chosen in (None, *known), f"metric must be one of {', '.join(known)}, got {chosen!r}")
    (a, b), task = scores, evaluations[0].task
    metric, other = (chosen or next(iter(side.outcomes.metrics)) for side in scores)
    require(metric == other, f"{names[0]} is scored by {metric} and {names[1]} by {other}, which cannot be compared")
    require(a.inputs == b.inputs, _why_inputs_differ(task))
    require(a.count > 1, "one example is too few to compare two models on")
    if metric == "f1":
        same_class = a.metrics.get("f1_class") == b.metrics.get("f1_class")
        require(same_class, "the two models' F1 is that of different classes. Use metric=matthews")
    low, high = b.outcomes.gain_over(a.outcomes, metric)
    first, second = (side.outcomes.metrics[metric] for side in scores)
    result = {"task": task, "metric": metric, "a": first, "b": second, "difference": second - first}
    better = None if low <= 0 <= high else "b" if (low > 0) != _lower_is_better(metric) else "a"
    result |= {"low": low, "high": high, "examples": a.count, "better": better}
    for letter, evaluation in zip("ab", evaluations, strict=True):
        if share := evaluation.trained_share():
            result[f"{letter}_trained_share"] = share
            result["better"] = None if share > LARGE_SHARE else result["better"]
    baselines = [side.metrics.get(BASELINE) for side in scores]  # A side that is BM25 itself has none.
    return result | ({} if None in baselines else {BASELINE: baselines[0]})


def _evaluations(
    names: Sequence[str], steps: Sequence[int | None], changes: dict[str, Any], monitor: Monitor
) -> list[Evaluation | KeywordEvaluation]:
    """Opens both models and settles their task before either is scored, so that a mistake is reported at once."""
    require("run_file" not in changes, "run_file holds one model's ranking, so write it with evaluate")
    if retriever := changes.pop("retriever", None):
        require("reranker" not in changes, "with retriever, A and B are the rerankers, so leave reranker out")
        require(all(step is None for step in steps), "to compare rerankers at chosen steps, export those steps first")
        load(names[1]).rerank("", [])
        a, b = (evaluation_of(str(retriever), None, changes | {"reranker": name}, monitor) for name in names)
        b.searches = a.searches
        return [a, b]
    a, b = (evaluation_of(name, step, changes, monitor) for name, step in zip(names, steps, strict=True))
    tasks = f"{names[0]} would be scored on task={a.task}, and {names[1]} on task={b.task}"
    require(a.task == b.task, f"{tasks}. If both can do one task, name it with task=")
    models = [side for side in (a, b) if isinstance(side, Evaluation)]
    searches = a.task != "retrieval" or not any(side.model.heads.classifier for side in models)
    require(searches, "a classifier cannot search. To compare two rerankers, add retriever=EMBEDDING_MODEL")
    if a.task == "retrieval":  # Both get the same BM25, in the language of either.
        search = replace(a.config.search, language=a.config.search.language or b.config.search.language)
        a.config, b.config = replace(a.config, search=search), replace(b.config, search=search)
        b.searches.baseline = a.searches.baseline
    if a.task == "language":  # Both must read the same rows.
        length = a.config.max_length or min(default_length(side.model) for side in models)
        a.config, b.config = replace(a.config, max_length=length), replace(b.config, max_length=length)
    return [a, b]


def _why_inputs_differ(task: str) -> str:
    if task == "language":
        return (
            "the two models split or corrupt the text in different ways, so their losses cannot be compared. "
            "Fine-tune both on one task, and compare the results"
        )
    return "the two runs read different examples from this file. Name its columns with data.field and data.label"


def _lower_is_better(metric: str) -> bool:
    return metric.endswith(("loss", "perplexity"))
