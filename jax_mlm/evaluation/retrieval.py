"""Scoring a search on a retrieval set, beside BM25."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jax_mlm.data import Beir
from jax_mlm.evaluation.config import SPLITS, EvaluateConfig, Scores, evaluate_config
from jax_mlm.inference.load import load
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.metrics import BM25_NDCG, HYBRID_NDCG, NDCG, RECALL_CUTOFF, ranking_outcomes
from jax_mlm.runs import RunDir
from jax_mlm.search.keywords import BM25
from jax_mlm.search.reading import Literacy
from jax_mlm.search.retrieval import (
    Results,
    as_passages,
    best_passages,
    by_document,
    dense_and_hybrid,
    keyword_search,
    rerank,
)
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import as_path, digest, write_bytes

PASSAGES_PER_DOCUMENT = 4  # For each wanted document, so many passages are fetched, as some are of the same one.


@dataclass
class Searches:
    """Results that are filled when they are first needed. Two evaluations that are compared can share them."""

    baseline: Results = field(default_factory=dict)  # BM25 on whole documents.
    # The results of "bm25", "dense" and "hybrid", in which each document is there as its best passage.
    by_mode: dict[str, Results] = field(default_factory=dict)


class KeywordEvaluation:
    """The evaluation of `bm25`, which has no weights and only one task."""

    task = "retrieval"

    def __init__(self, changes: dict[str, Any], monitor: Monitor) -> None:
        self.config = evaluate_config(RunDir(BM25), changes)
        self.monitor = monitor
        self.searches = Searches()
        require(self.config.task in (None, self.task), f"{BM25} can only search, so it has no task={self.config.task}")
        require(self.config.data.validation, f"name the data to score {BM25} on: data.validation=PATH")
        self.config.check_keys_for(self.task)
        require(not any(self.config.search.prefixes.values()), f"{BM25} matches keywords, so it takes no prefix")

    def trained_share(self) -> float:
        return 0.0

    def scores(self) -> Scores:
        return retrieval_scores(None, self.config, self.monitor, self.searches)


def retrieval_scores(model: Model | None, config: EvaluateConfig, monitor: Monitor, searches: Searches) -> Scores:
    """Without a `model`, BM25 searches alone."""
    source = config.data.with_defaults(config.data.validation[0])
    beir = Beir.find(source.path, source, SPLITS)
    if beir is None or len(config.data.validation) > 1:
        raise InputError("retrieval needs one BEIR folder: corpus.jsonl, queries.jsonl and qrels/")
    advice = "name an embedding model as MODEL, and this one as reranker"
    require(not (model and model.labels), f"a classifier cannot search: {advice}")
    require(not config.run_file or not as_path(config.run_file).exists(), f"{config.run_file} exists; name a new file")
    reranker = None
    if config.reranker:  # It is loaded and tried before the search, so that a wrong name is reported at once.
        reranker = load(config.reranker, dtype=config.dtype)
        reranker.rerank("", [])

    monitor.note(f"{len(beir.queries):,} queries, judged by {beir.qrels}.")
    _search(model, beir, config, monitor, searches)
    passages = searches.by_mode[config.search.mode if model else "bm25"]
    results = by_document(passages)
    outcomes = ranking_outcomes(results, beir.grades)
    metrics: dict[str, Any] = {"queries": len(results)} | outcomes.with_intervals()
    if config.search.mode != "dense":
        metrics["mode"] = config.search.mode
    if reranker:
        candidates = results if config.windows else passages
        with reporting_truncation(reranker, monitor):
            results = by_document(rerank(reranker, beir, candidates, config.rerank_depth, config.windows, monitor))
        outcomes = ranking_outcomes(results, beir.grades)
        reranked = outcomes.with_intervals()
        metrics |= {f"reranked_{name}": value for name, value in reranked.items() if name != "examples"}
    if model and config.search.mode == "dense":  # Hybrid is the default mode of `search`, so it is shown too.
        metrics |= _ndcg(HYBRID_NDCG, by_document(searches.by_mode["hybrid"]), beir)
    if model:
        metrics |= _ndcg(BM25_NDCG, searches.baseline, beir)

    for note in beir.stats.remarks():
        monitor.note(f"{source.path}: {note}")
    if config.run_file:
        _write_trec_run(config.run_file, results)
    return Scores(metrics, outcomes, len(results), digest(beir.grades))


def _write_trec_run(path: str, results: Results) -> None:
    lines = []
    for query, scores in results.items():
        for rank, (document, score) in enumerate(scores.items(), 1):
            lines.append(f"{query} Q0 {document} {rank} {score:.8g} jax_mlm\n")
    write_bytes(as_path(path), "".join(lines).encode())


def _ndcg(name: str, results: Results, beir: Beir) -> dict[str, float]:
    metrics = ranking_outcomes(results, beir.grades).with_intervals()
    return {name + ending: metrics[NDCG + ending] for ending in ("", "_low", "_high")}


def _search(model: Model | None, beir: Beir, config: EvaluateConfig, monitor: Monitor, searches: Searches) -> None:
    """Fills `searches`. A model searches the passages that its index would hold, unless `max_length` cuts texts off."""
    depth = max(RECALL_CUTOFF, config.rerank_depth)
    language = config.search.language
    if not searches.baseline:
        searches.baseline |= keyword_search(beir.queries, beir.documents(), depth, monitor, beir.grades, language)
    if searches.by_mode:
        return
    if model is None:
        searches.by_mode["bm25"] = searches.baseline
        return

    def texts() -> Iterator[tuple[str, str]]:
        """They are read again for each use, because a large corpus need not fit into memory."""
        documents = beir.uncounted().documents()
        return documents if config.max_length else as_passages(documents, model.pretrained)

    passage_depth = PASSAGES_PER_DOCUMENT * depth
    by_keywords = keyword_search(beir.queries, texts(), passage_depth, monitor, beir.grades, language)
    by_mode = {"bm25": by_keywords}
    if config.search.mode != "bm25":
        by_mode["dense"], by_mode["hybrid"] = dense_and_hybrid(
            model, beir.queries, texts(), by_keywords, passage_depth, monitor, beir.grades
        )
        # As in an index, keywords alone answer a query that the model cannot read.
        literacy = Literacy(model.pretrained.tokenizer)
        foreign_language = literacy.unread_language(text for _, text in texts())
        unread = [key for key, query in beir.queries.items() if literacy.unread(query, foreign_language)]
        if unread:
            monitor.note(f"Warning: the model cannot read the language of {len(unread):,} of the queries.")
        by_mode["hybrid"] |= {key: by_keywords[key] for key in unread}
    searches.by_mode |= {mode: best_passages(results, depth) for mode, results in by_mode.items()}
