"""Scoring a search on a retrieval set, beside BM25."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from jax_mlm.data import Beir
from jax_mlm.evaluation.config import SPLITS, EvaluateConfig, Scores, configured
from jax_mlm.inference.load import load
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.metrics import CUTOFF, RECALL_CUTOFF, ranking_outcomes
from jax_mlm.runs import RunDir
from jax_mlm.search.keywords import BM25
from jax_mlm.search.retrieval import Results, hybrid, keyword_search, rerank, search
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import as_path, digest, write_bytes

BASELINE = f"bm25_ndcg@{CUTOFF}"


@dataclass
class Searches:
    """Results that are filled when they are first needed. Two evaluations that are compared can share them."""

    by_model: Results = field(default_factory=dict)
    by_keywords: Results = field(default_factory=dict)


class KeywordEvaluation:
    """The evaluation of `bm25`, which has no weights and only one task."""

    task = "retrieval"

    def __init__(self, changes: dict[str, Any], monitor: Monitor) -> None:
        self.config, self.monitor, self.searches = configured(RunDir(BM25), changes), monitor, Searches()
        require(self.config.task in (None, self.task), f"{BM25} can only search, so it has no task={self.config.task}")
        require(self.config.data.validation, f"name the data to score {BM25} on: data.validation=PATH")
        self.config.check_keys_for(self.task)

    def scores(self) -> Scores:
        return retrieval_scores(None, self.config, self.monitor, self.searches)


def retrieval_scores(model: Model | None, config: EvaluateConfig, monitor: Monitor, searches: Searches) -> Scores:
    """Without a `model`, BM25 searches alone."""
    source, *others = map(config.data.with_defaults, config.data.validation)
    if others or (beir := Beir.find(source.path, source, SPLITS)) is None:
        raise InputError("retrieval needs one BEIR folder: corpus.jsonl, queries.jsonl and qrels/")
    advice = "name an embedding model as MODEL, and this one as reranker"
    require(not (model and model.labels), f"a classifier cannot search: {advice}")
    require(not config.run_file or not as_path(config.run_file).exists(), f"{config.run_file} exists; name a new file")
    with ExitStack() as stack:
        if config.reranker:  # It is loaded before the search, so that a wrong name is reported at once.
            second = load(config.reranker, dtype=config.dtype)
            second.rerank("", [])
            stack.enter_context(reporting_truncation(second, monitor))
        monitor.note(f"{len(beir.queries):,} queries, judged by {beir.qrels}.")
        results = _searched(model, beir, config, monitor, searches)
        outcomes = ranking_outcomes(results, beir.grades)
        metrics: dict[str, Any] = {"queries": len(results)} | outcomes.with_intervals()
        metrics |= {} if config.search.mode == "dense" else {"mode": config.search.mode}
        if config.reranker:
            results = rerank(second, beir, results, config.rerank_depth, config.windows, monitor)
            outcomes = ranking_outcomes(results, beir.grades)
            metrics |= {f"reranked_{name}": x for name, x in outcomes.with_intervals().items() if name != "examples"}
    if model:
        baseline = ranking_outcomes(searches.by_keywords, beir.grades).with_intervals()
        metrics |= {BASELINE + end: baseline[f"ndcg@{CUTOFF}{end}"] for end in ("", "_low", "_high")}
    for note in beir.stats.remarks():
        monitor.note(f"{source.path}: {note}")
    if config.run_file:
        ranked = [(query, rank, *hit) for query, found in results.items() for rank, hit in enumerate(found.items(), 1)]
        lines = (f"{query} Q0 {key} {rank} {score:.8g} jax_mlm\n" for query, rank, key, score in ranked)
        write_bytes(as_path(config.run_file), "".join(lines).encode())
    return Scores(metrics, outcomes, len(results), digest(beir.grades))


def _searched(model: Model | None, beir: Beir, config: EvaluateConfig, monitor: Monitor, known: Searches) -> Results:
    depth, mode = max(RECALL_CUTOFF, config.rerank_depth), config.search.mode
    if not known.by_keywords:
        language = config.search.language
        known.by_keywords |= keyword_search(beir.queries, beir.documents(), depth, monitor, beir.grades, language)
    if model is None or mode == "bm25":
        return known.by_keywords
    if not known.by_model:
        documents = beir.uncounted().documents()
        known.by_model |= search(model, beir.queries, documents, depth, monitor, beir.grades)
    return hybrid(known.by_model, known.by_keywords, depth) if mode == "hybrid" else known.by_model
