"""Searching a corpus for many queries at once, with a model, with BM25 or with both, and reranking the results."""

from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import groupby, islice, tee

import jax
import numpy as np

from jax_mlm.data import Beir, Mining, MissingSourceError
from jax_mlm.data.sources.examples import Rankings
from jax_mlm.hub.repository import Repository
from jax_mlm.inference.load import load
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.models import Pretrained
from jax_mlm.search.keywords import BM25, bm25_scores, names_bm25
from jax_mlm.search.passages import Document, passages_of
from jax_mlm.search.scores import FUSION_DEPTH, fused, highest, similarities
from jax_mlm.search.terms import detected_language
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import as_path, size_and_version, walk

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
    query_vectors = model.embed(queries.values(), role="query")
    query_rows = {key: row for row, key in enumerate(queries)}
    best_scores = np.full((len(queries), depth), -np.inf, np.float32)
    best_ids = np.empty((len(queries), depth), object)

    stream = iter(documents)
    done = 0
    while chunk := list(islice(stream, DOCUMENT_CHUNK)):
        ids = np.array([key for key, _ in chunk], object)
        vectors = model.embed([text for _, text in chunk], role="document")
        copies = []  # The query's row and the document's column, for each copy of a query.
        for column, (key, text) in enumerate(chunk):
            if _is_copy(key, text, queries, judged):
                copies.append((query_rows[key], column))
        for start in range(0, len(queries), QUERY_CHUNK):
            rows = slice(start, start + QUERY_CHUNK)
            scores = similarities(query_vectors[rows], vectors, model.similarity)
            for row, column in copies:
                if rows.start <= row < rows.stop:
                    scores[row - start, column] = -np.inf
            best_scores[rows], best_ids[rows] = _merged(best_scores[rows], best_ids[rows], scores, ids)
        done += len(chunk)
        monitor.progress("Searching", done, 0, f"{done:,} documents")
    require(done, "the corpus has no document")

    results = {}
    for query, row in query_rows.items():
        results[query] = _ordered(zip(best_ids[row], best_scores[row].tolist(), strict=True))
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


def hybrid(by_model: Results, by_keywords: Results) -> Results:
    """As in an index, each side puts forward its best `FUSION_DEPTH`."""
    results = {}
    for query in by_model:
        scores = fused(_first(by_model[query], FUSION_DEPTH), _first(by_keywords[query], FUSION_DEPTH))
        results[query] = _ordered(scores.items())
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


def mining_from(name: str, count: int, monitor: Monitor) -> Mining:
    """How to find `count` hard negatives for each query. `name` is `bm25`, a TREC run or a model."""

    def rank_by_keywords(queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int) -> Rankings:
        monitor.note("Mining negatives with BM25.")
        return _without_scores(keyword_search(queries, documents, depth, monitor))

    def rank_by_model(queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int) -> Rankings:
        monitor.note(f"Mining negatives with {name}.")
        model = load(name, dtype=deterministic_dtype())
        with reporting_truncation(model, monitor):
            return _without_scores(search(model, queries, documents, depth, monitor))

    if names_bm25(name):
        return Mining(rank_by_keywords, BM25, count)
    path = as_path(name)
    if path.is_file():
        return Mining(path, [str(path), size_and_version(path)], count)
    return Mining(rank_by_model, identity_of(name, "data.negatives_from"), count)


def _without_scores(results: Results) -> Rankings:
    return {query: list(ranking) for query, ranking in results.items()}


def identity_of(name: str, key: str) -> object:
    """What tells a cache that the model `name`, which the setting `key` gave, has changed."""
    try:
        Repository(name)
    except InputError as error:
        raise MissingSourceError(f"{key}: {error}", name) from error
    path = as_path(name)
    if not path.exists():  # It is a model on the Hub.
        return name
    return [(str(file), size_and_version(file)) for file in walk(path, 1) if not file.name.startswith(".")]


def deterministic_dtype() -> str:
    """Rounding can change a ranking, and a run must find the same rankings on every kind of CPU."""
    return "float32" if jax.default_backend() == "cpu" else "auto"
