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

DOCUMENT_CHUNK, QUERY_CHUNK = 2048, 1024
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
    vectors, numbers = model.embed(queries.values(), role="query"), {key: n for n, key in enumerate(queries)}
    scores, ids = np.full((len(queries), depth), -np.inf, np.float32), np.empty((len(queries), depth), object)
    stream, done = iter(documents), 0
    while chunk := list(islice(stream, DOCUMENT_CHUNK)):
        embedded = model.embed([text for _, text in chunk], role="document")
        names = np.array([key for key, _ in chunk], object)
        selves = [(numbers[key], n) for n, (key, text) in enumerate(chunk) if _is_copy(key, text, queries, judged)]
        for first in range(0, len(queries), QUERY_CHUNK):
            rows = slice(first, first + QUERY_CHUNK)
            both = np.hstack([scores[rows], similarities(vectors[rows], embedded, model.similarity)])
            for query, document in selves:
                if 0 <= query - first < QUERY_CHUNK:
                    both[query - first, depth + document] = -np.inf
            best = np.argpartition(-both, depth - 1)[:, :depth]
            old = np.take_along_axis(ids[rows], np.minimum(best, depth - 1), 1)
            ids[rows] = np.where(best < depth, old, names[np.maximum(best - depth, 0)])
            scores[rows] = np.take_along_axis(both, best, 1)
        done += len(chunk)
        monitor.progress("Searching", done, 0, f"{done:,} documents")
    require(done, "the corpus has no document")
    return {query: _ordered(zip(ids[n], scores[n].tolist(), strict=True)) for query, n in numbers.items()}


def keyword_search(
    queries: Mapping[str, str],
    documents: Iterable[tuple[str, str]],
    depth: int,
    monitor: Monitor,
    judged: Judged | None = None,
    language: str | None = None,
) -> Results:
    """Like `search`, by BM25. A document that shares no term with a query is not among its results."""
    ids, copies, results = list[str](), dict[str, int](), {}
    documents, sample = tee(documents)
    language = language or detected_language(text for _, text in sample)
    del sample  # It would keep all the documents in memory.

    def texts() -> Iterator[str]:
        for number, (key, text) in enumerate(documents):
            monitor.progress("Counting terms", number, 0, f"{number:,} documents")
            ids.append(key)
            if _is_copy(key, text, queries, judged):
                copies[key] = number
            yield text

    for query, scores in zip(queries, bm25_scores(queries.values(), texts(), language), strict=True):
        if query in copies:
            scores[copies[query]] = 0
        results[query] = _ordered((ids[n], float(scores[n])) for n in highest(scores, depth) if scores[n] > 0)
    return results


def hybrid(by_model: Results, by_keywords: Results) -> Results:
    """As in an index, each side puts forward its best `FUSION_DEPTH`."""

    def best(found: dict[str, float]) -> dict[str, float]:
        return dict(islice(found.items(), FUSION_DEPTH))

    return {query: _ordered(fused(best(found), best(by_keywords[query])).items()) for query, found in by_model.items()}


def as_passages(documents: Iterable[tuple[str, str]], model: Pretrained) -> Iterator[tuple[str, str]]:
    """The passages that an index would hold. A passage's id is its document's, and its place if there are several."""
    passages = passages_of((Document("", key, text) for key, text in documents), model)
    for key, group in groupby(passages, lambda passage: str(passage.record)):
        own = list(group)
        yield from ((f"{key}\t{x.start}\t{x.end}" if len(own) > 1 else key, x.text) for x in own)


def best_passages(results: Results, depth: int) -> Results:
    """The best passage of each of a query's best `depth` documents."""
    kept = {}
    for query, found in results.items():
        firsts = dict[str, str]()
        for key in found:
            firsts.setdefault(_document_of(key), key)
        kept[query] = {key: found[key] for key in islice(firsts.values(), depth)}
    return kept


def by_document(results: Results) -> Results:
    """The result of `best_passages` under the documents' ids."""
    return {query: {_document_of(key): score for key, score in found.items()} for query, found in results.items()}


def _document_of(key: str) -> str:
    return key.partition("\t")[0]


def _passage_of(key: str, documents: Mapping[str, str]) -> str:
    document, *place = key.split("\t")
    return documents[document][int(place[0]) : int(place[1])] if place else documents[document]


def _is_copy(key: str, text: str, queries: Mapping[str, str], judged: Judged | None) -> bool:
    """Some sets have each query among the documents, with the same id and text, and perhaps a title before it.

    Such a copy is left out of the query's results, unless it is `judged` for that query.
    """
    same = key in queries and text.endswith(queries[key]) and 2 * len(queries[key]) > len(text)
    return same and key not in (judged or {}).get(key, ())


def _ordered(scored: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Ties go to the greater id, as in trec_eval."""
    found = [(score, key) for key, score in scored if score > -np.inf]
    return {key: score for score, key in sorted(found, reverse=True)}


def rerank(model: Model, beir: Beir, results: Results, depth: int, windows: bool, monitor: Monitor) -> Results:
    """Reorders each query's first `depth` results. The others follow as they were."""
    documents = beir.texts({_document_of(key) for found in results.values() for key in islice(found, depth)})
    reordered = {}
    for done, (query, found) in enumerate(results.items()):
        monitor.progress("Reranking", done, len(results))
        keys = list(found)
        texts = [_passage_of(key, documents) for key in keys[:depth]]
        ranked = model.rerank(beir.queries[query], texts, windows=windows)
        top = _ordered((keys[item.index], item.score) for item in ranked)
        reordered[query] = top | {key: ranked[-1].score - rank for rank, key in enumerate(keys[depth:], 1)}
    return reordered


def mining_from(name: str, count: int, monitor: Monitor) -> Mining:
    """`name` is `bm25`, a TREC run or a model."""

    def rank_by_keywords(queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int) -> Rankings:
        monitor.note("Mining negatives with BM25.")
        return {query: list(found) for query, found in keyword_search(queries, documents, depth, monitor).items()}

    if names_bm25(name):
        return Mining(rank_by_keywords, BM25, count)
    if (path := as_path(name)).is_file():
        return Mining(path, [str(path), size_and_version(path)], count)
    identity = identity_of(name, "data.negatives_from")

    def rank(queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int) -> Rankings:
        monitor.note(f"Mining negatives with {name}.")
        model = load(name, dtype=deterministic_dtype())
        with reporting_truncation(model, monitor):
            return {query: list(found) for query, found in search(model, queries, documents, depth, monitor).items()}

    return Mining(rank, identity, count)


def identity_of(name: str, key: str) -> object:
    """What tells a cache that the model `name`, which the setting `key` gave, has changed."""
    try:
        Repository(name)
    except InputError as error:
        raise MissingSourceError(f"{key}: {error}", name) from error
    path = as_path(name)
    return (
        [(str(file), size_and_version(file)) for file in walk(path, 1) if file.name[0] != "."]
        if path.exists()
        else name
    )


def deterministic_dtype() -> str:
    """Rounding can change a ranking, and a run must find the same rankings on every kind of CPU."""
    return "float32" if jax.default_backend() == "cpu" else "auto"
