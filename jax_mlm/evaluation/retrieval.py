"""Scoring a search on a retrieval set, beside BM25."""

from collections.abc import Iterator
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
from jax_mlm.search.reading import Literacy
from jax_mlm.search.retrieval import (
    Results,
    as_passages,
    best_passages,
    by_document,
    hybrid,
    keyword_search,
    rerank,
    search,
)
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import as_path, digest, write_bytes

BASELINE = f"bm25_ndcg@{CUTOFF}"
PASSAGES_PER_DOCUMENT = 4  # For each wanted document, so many passages are fetched, as some are of the same one.


@dataclass
class Searches:
    """Results that are filled when they are first needed. Two evaluations that are compared can share them."""

    baseline: Results = field(default_factory=dict)  # BM25 on whole documents.
    by_mode: dict[str, Results] = field(default_factory=dict)  # Each document is there as its best passage.


class KeywordEvaluation:
    """The evaluation of `bm25`, which has no weights and only one task."""

    task = "retrieval"

    def __init__(self, changes: dict[str, Any], monitor: Monitor) -> None:
        self.config, self.monitor, self.searches = configured(RunDir(BM25), changes), monitor, Searches()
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
        _searched(model, beir, config, monitor, searches)
        passages = searches.by_mode[config.search.mode if model else "bm25"]
        results = by_document(passages)
        outcomes = ranking_outcomes(results, beir.grades)
        metrics: dict[str, Any] = {"queries": len(results)} | outcomes.with_intervals()
        metrics |= {} if config.search.mode == "dense" else {"mode": config.search.mode}
        if config.reranker:
            candidates = results if config.windows else passages
            results = by_document(rerank(second, beir, candidates, config.rerank_depth, config.windows, monitor))
            outcomes = ranking_outcomes(results, beir.grades)
            metrics |= {f"reranked_{name}": x for name, x in outcomes.with_intervals().items() if name != "examples"}
    if model and config.search.mode == "dense":  # The default mode of `search`.
        metrics |= _ndcg(f"hybrid_ndcg@{CUTOFF}", by_document(searches.by_mode["hybrid"]), beir)
    if model:
        metrics |= _ndcg(BASELINE, searches.baseline, beir)
    for note in beir.stats.remarks():
        monitor.note(f"{source.path}: {note}")
    if config.run_file:
        ranked = [(query, rank, *hit) for query, found in results.items() for rank, hit in enumerate(found.items(), 1)]
        lines = (f"{query} Q0 {key} {rank} {score:.8g} jax_mlm\n" for query, rank, key, score in ranked)
        write_bytes(as_path(config.run_file), "".join(lines).encode())
    return Scores(metrics, outcomes, len(results), digest(beir.grades))


def _ndcg(name: str, results: Results, beir: Beir) -> dict[str, float]:
    metrics = ranking_outcomes(results, beir.grades).with_intervals()
    return {name + ending: metrics[f"ndcg@{CUTOFF}{ending}"] for ending in ("", "_low", "_high")}


def _searched(model: Model | None, beir: Beir, config: EvaluateConfig, monitor: Monitor, known: Searches) -> None:
    """Fills `known`. A model searches the passages that its index would hold, unless `max_length` cuts texts off."""
    depth, language = max(RECALL_CUTOFF, config.rerank_depth), config.search.language
    if not known.baseline:
        known.baseline |= keyword_search(beir.queries, beir.documents(), depth, monitor, beir.grades, language)
    if known.by_mode:
        return
    if model is None:
        known.by_mode["bm25"] = known.baseline
        return

    def texts() -> Iterator[tuple[str, str]]:
        documents = beir.uncounted().documents()
        return documents if config.max_length else as_passages(documents, model._pretrained)

    deeper = PASSAGES_PER_DOCUMENT * depth
    found = {"bm25": keyword_search(beir.queries, texts(), deeper, monitor, beir.grades, language)}
    if config.search.mode != "bm25":
        found["dense"] = search(model, beir.queries, texts(), deeper, monitor, beir.grades)
        literacy = Literacy(model._pretrained.tokenizer)
        foreign = literacy.unread_language(text for _, text in texts())
        unread = {key: found["bm25"][key] for key, query in beir.queries.items() if literacy.unread(query, foreign)}
        if unread:
            monitor.note(f"Warning: the model cannot read the language of {len(unread):,} of the queries.")
        found["hybrid"] = hybrid(found["dense"], found["bm25"]) | unread
    known.by_mode |= {mode: best_passages(results, depth) for mode, results in found.items()}
