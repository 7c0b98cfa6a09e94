"""Searching a corpus for many queries at once, with a model, with BM25 or with both, and reranking the results."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import groupby, islice, tee
from typing import Any

import numpy as np

from jax_mlm.data import Beir
from jax_mlm.inference.model import Model
from jax_mlm.models import Pretrained
from jax_mlm.search.keywords import bm25_scores
from jax_mlm.search.passages import Document, passages_of
from jax_mlm.search.rescoring import Query, TokenCounts, hybrid_scores
from jax_mlm.search.scores import FUSION_DEPTH, fused, highest, similarities
from jax_mlm.search.terms import detected_language
from jax_mlm.search.vectors import Vector, passage_vectors
from jax_mlm.utils import Monitor, require

DOCUMENT_CHUNK = 2048
QUERY_CHUNK = 1024
Results = dict[str, dict[str, float]]  # Each query's documents with their scores, best first.
Judged = Mapping[str, Container[str]]  # Each query's judged documents.


def search(
    model: Model,
    queries: Mapping[str, str],
    documents: Iterable[tuple[str, str]],
    depth: int,
    monitor: Monitor,
    judged: Judged | None = None,
) -> Results:
    """The `depth` nearest of (id, text) `documents`. Only one chunk of them is in memory at a time."""
    nearest = _Nearest(queries, model.embed(queries.values(), role="query"), model.similarity, depth, judged)
    for chunk in _chunks(documents, monitor):
        nearest.add(chunk, model.embed(chunk.values(), role="document"))
    return nearest.results()


def dense_and_hybrid(
    model: Model,
    queries: Mapping[str, str],
    documents: Iterable[tuple[str, str]],
    by_keywords: Results,
    depth: int,
    monitor: Monitor,
    judged: Judged | None = None,
) -> tuple[Results, Results]:
    """The result of `search`, and the ranking that an index of these documents gives by default."""
    by_keywords = {query: _first(ranking, FUSION_DEPTH) for query, ranking in by_keywords.items()}
    depth = max(depth, FUSION_DEPTH)

    if model.form != "dense":
        by_model = search(model, queries, documents, depth, monitor, judged)
        hybrid = {key: fused(_first(by_model[key], FUSION_DEPTH), by_keywords[key]) for key in queries}
        return by_model, {key: _ordered(scores.items()) for key, scores in hybrid.items()}

    embedded = dict(model._with_states(queries.values(), "query"))
    query_vectors = np.stack([embedded[number].vector for number in range(len(queries))])
    nearest = _Nearest(queries, query_vectors, model.similarity, depth, judged)
    counts = TokenCounts(model.pretrained.config.vocab_size)
    found_by_keywords = set().union(*by_keywords.values())
    candidates: dict[str, Vector] = {}  # Only the documents that may still be rescored are kept.
    for chunk in _chunks(documents, monitor):
        vectors = passage_vectors(model, list(chunk.values()), with_tokens=True)
        nearest.add(chunk, np.stack([vector.values for vector in vectors]))
        counts.add(np.concatenate([vector.tokens for vector in vectors]), len(vectors))
        candidates.update(zip(chunk, vectors, strict=True))
        kept = found_by_keywords | nearest.leading(FUSION_DEPTH)
        candidates = {key: vector for key, vector in candidates.items() if key in kept}

    by_model = nearest.results()
    hybrid = {}
    for number, (key, text) in enumerate(queries.items()):
        sides = _first(by_model[key], FUSION_DEPTH), by_keywords[key]
        scores = hybrid_scores(Query(text, embedded[number]), *sides, candidates.__getitem__, counts)
        hybrid[key] = _ordered(scores.items())
    return by_model, hybrid


def _chunks(documents: Iterable[tuple[str, str]], monitor: Monitor) -> Iterator[dict[str, str]]:
    stream = iter(documents)
    done = 0
    while chunk := dict(islice(stream, DOCUMENT_CHUNK)):
        yield chunk
        done += len(chunk)
        monitor.progress("Searching", done, 0, f"{done:,} documents")
    require(done, "the corpus has no document")


class _Nearest:
    """The `depth` nearest documents of each query, among those that have been added."""

    def __init__(
        self, queries: Mapping[str, str], vectors: Any, similarity: str, depth: int, judged: Judged | None
    ) -> None:
        self._queries = queries
        self._vectors = vectors
        self._similarity = similarity
        self._judged = judged
        self._rows = {key: row for row, key in enumerate(queries)}
        self._scores = np.full((len(queries), depth), -np.inf, np.float32)
        self._ids = np.empty((len(queries), depth), object)

    def add(self, documents: Mapping[str, str], vectors: Any) -> None:
        ids = np.array(list(documents), object)
        copies = []  # The query's row and the document's column, for each copy of a query.
        for column, (key, text) in enumerate(documents.items()):
            if _is_copy(key, text, self._queries, self._judged):
                copies.append((self._rows[key], column))
        for start in range(0, len(self._rows), QUERY_CHUNK):
            rows = slice(start, start + QUERY_CHUNK)
            scores = similarities(self._vectors[rows], vectors, self._similarity)
            for row, column in copies:
                if rows.start <= row < rows.stop:
                    scores[row - start, column] = -np.inf
            self._scores[rows], self._ids[rows] = _merged(self._scores[rows], self._ids[rows], scores, ids)

    def leading(self, count: int) -> set[str]:
        """The documents that are among some query's first `count`, or are tied with one that is."""
        lowest = np.partition(self._scores, -count)[:, [-count]]
        return set(self._ids[self._scores >= lowest])

    def results(self) -> Results:
        results = {}
        for query, row in self._rows.items():
            results[query] = _ordered(zip(self._ids[row], self._scores[row].tolist(), strict=True))
        return results


def _merged(
    best_scores: np.ndarray, best_ids: np.ndarray, scores: np.ndarray, ids: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The best scores and their ids `[queries, depth]`, after new `scores [queries, n]` for the documents `ids [n]`."""
    depth = best_scores.shape[1]
    all_scores = np.hstack([best_scores, scores])
    columns = np.argpartition(-all_scores, depth - 1)[:, :depth]
    # Only the chosen ids are looked up. An array of all of them would be slow to make, as they are Python objects.
    earlier_ids = np.take_along_axis(best_ids, np.minimum(columns, depth - 1), 1)
    new_ids = ids[np.maximum(columns - depth, 0)]
    return np.take_along_axis(all_scores, columns, 1), np.where(columns < depth, earlier_ids, new_ids)


def keyword_search(
    queries: Mapping[str, str],
    documents: Iterable[tuple[str, str]],
    depth: int,
    monitor: Monitor,
    judged: Judged | None = None,
    language: str | None = None,
) -> Results:
    """Like `search`, by BM25. A document that shares no term with a query is not among its results."""
    documents, sample = tee(documents)
    language = language or detected_language(text for _, text in sample)
    del sample  # It would keep all the documents in memory.
    ids = []
    copies = {}  # For a query that is among the documents, the number of that document.

    def texts() -> Iterator[str]:
        for number, (key, text) in enumerate(documents):
            monitor.progress("Counting terms", number, 0, f"{number:,} documents")
            ids.append(key)
            if _is_copy(key, text, queries, judged):
                copies[key] = number
            yield text

    results = {}
    for query, scores in zip(queries, bm25_scores(queries.values(), texts(), language), strict=True):
        if query in copies:
            scores[copies[query]] = 0
        matches = [number for number in highest(scores, depth) if scores[number] > 0]
        results[query] = _ordered((ids[number], float(scores[number])) for number in matches)
    return results


def _first(ranking: dict[str, float], count: int) -> dict[str, float]:
    return dict(islice(ranking.items(), count))


def as_passages(documents: Iterable[tuple[str, str]], model: Pretrained) -> Iterator[tuple[str, str]]:
    """The ids and texts of the passages that an index would hold.

    A document's only passage has the document's id. One of several has that id, its start and its end, between tabs.
    """
    all_passages = passages_of((Document("", key, text) for key, text in documents), model)
    for key, group in groupby(all_passages, lambda passage: str(passage.record)):
        passages = list(group)
        for passage in passages:
            passage_id = key if len(passages) == 1 else f"{key}\t{passage.start}\t{passage.end}"
            yield passage_id, passage.text


def best_passages(results: Results, depth: int) -> Results:
    """The best passage of each of a query's best `depth` documents."""
    kept = {}
    for query, ranking in results.items():
        best_by_document: dict[str, str] = {}
        for passage_id in ranking:
            best_by_document.setdefault(_document_of(passage_id), passage_id)
        kept[query] = {passage_id: ranking[passage_id] for passage_id in islice(best_by_document.values(), depth)}
    return kept


def by_document(results: Results) -> Results:
    """The result of `best_passages` under the documents' ids."""
    renamed = {}
    for query, ranking in results.items():
        renamed[query] = {_document_of(passage_id): score for passage_id, score in ranking.items()}
    return renamed


def _document_of(passage_id: str) -> str:
    return passage_id.partition("\t")[0]


def _text_of(passage_id: str, documents: Mapping[str, str]) -> str:
    document_id, *place = passage_id.split("\t")
    if not place:
        return documents[document_id]
    start, end = map(int, place)
    return documents[document_id][start:end]


def _is_copy(key: str, text: str, queries: Mapping[str, str], judged: Judged | None) -> bool:
    """Some sets have each query among the documents, with the same id and text, and perhaps a title before it.

    Such a copy is left out of the query's results, unless it is `judged` for that query.
    """
    if key not in queries:
        return False
    if judged and key in judged.get(key, ()):
        return False
    query = queries[key]
    return text.endswith(query) and 2 * len(query) > len(text)


def _ordered(scored: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Best first, without the places that no document has filled. Ties go to the greater id, as in trec_eval."""
    pairs = [(score, key) for key, score in scored if score > -np.inf]
    return {key: score for score, key in sorted(pairs, reverse=True)}


def rerank(model: Model, beir: Beir, results: Results, depth: int, windows: bool, monitor: Monitor) -> Results:
    """Reorders each query's first `depth` results. The others follow as they were."""
    documents = beir.texts({_document_of(key) for ranking in results.values() for key in islice(ranking, depth)})
    reordered = {}
    for done, (query, ranking) in enumerate(results.items()):
        monitor.progress("Reranking", done, len(results))
        keys = list(ranking)
        texts = [_text_of(key, documents) for key in keys[:depth]]
        reranked = model.rerank(beir.queries[query], texts, windows=windows)
        scores = _ordered((keys[ranked.index], ranked.score) for ranked in reranked)
        for places_below, key in enumerate(keys[depth:], 1):
            scores[key] = reranked[-1].score - places_below
        reordered[query] = scores
    return reordered
