"""Searching a corpus with an embedding model, and reordering the results with a reranker."""

from collections.abc import Container, Iterable, Mapping
from itertools import islice

import jax
import numpy as np
from scipy.spatial.distance import cdist

from jax_mlm.data import Beir, Mining, MissingSourceError
from jax_mlm.hub.repository import Repository
from jax_mlm.inference.load import load
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import as_path, stamp, walk

DOCUMENT_CHUNK, QUERY_CHUNK = 2048, 1024
Results = dict[str, dict[str, float]]  # Each query's documents with their scores, best first.


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def similarities(queries: np.ndarray, documents: np.ndarray, kind: str) -> np.ndarray:
    """`[queries, documents]` scores of one of the kinds in `SIMILARITIES`. A distance is negated."""
    if kind in ("cosine", "dot"):
        return queries @ documents.T if kind == "dot" else unit(queries) @ unit(documents).T
    return -cdist(queries, documents, "euclidean" if kind == "euclidean" else "cityblock").astype(np.float32)


def search(
    model: Model,
    queries: Mapping[str, str],
    documents: Iterable[tuple[str, str]],
    depth: int,
    monitor: Monitor,
    judged: Mapping[str, Container[str]] | None = None,
) -> Results:
    """The `depth` nearest of (id, text) `documents`. Only one chunk of them is in memory at a time.

    Some sets have each query among the documents, with the same id and text. Such a copy is left out of the query's
    results, unless it is `judged` for that query.
    """

    def is_copy(key: str, text: str) -> bool:
        same = (
            key in queries and text.endswith(queries[key]) and 2 * len(queries[key]) > len(text)
        )  # It may have a title.
        return same and key not in (judged or {}).get(key, ())

    vectors, numbers = model.embed(queries.values(), role="query"), {key: n for n, key in enumerate(queries)}
    scores, ids = np.full((len(queries), depth), -np.inf, np.float32), np.empty((len(queries), depth), object)
    stream, done = iter(documents), 0
    while chunk := list(islice(stream, DOCUMENT_CHUNK)):
        embedded = model.embed([text for _, text in chunk], role="document")
        names = np.array([key for key, _ in chunk], object)
        selves = [(numbers[key], n) for n, (key, text) in enumerate(chunk) if is_copy(key, text)]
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


def _ordered(scored: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Ties go to the greater id, as in trec_eval."""
    found = [(score, key) for key, score in scored if score > -np.inf]
    return {key: score for score, key in sorted(found, reverse=True)}


def rerank(model: Model, beir: Beir, results: Results, depth: int, windows: bool, monitor: Monitor) -> Results:
    """Reorders each query's first `depth` results. The others follow as they were."""
    texts, reordered = beir.texts({key for found in results.values() for key in islice(found, depth)}), {}
    for done, (query, found) in enumerate(results.items()):
        monitor.progress("Reranking", done, len(results))
        keys = list(found)
        ranked = model.rerank(beir.queries[query], [texts[key] for key in keys[:depth]], windows=windows)
        top = _ordered((keys[item.index], item.score) for item in ranked)
        reordered[query] = top | {key: ranked[-1].score - rank for rank, key in enumerate(keys[depth:], 1)}
    return reordered


def mining_from(name: str, count: int, monitor: Monitor) -> Mining:
    if (path := as_path(name)).is_file():
        return Mining(path, [str(path), stamp(path)], count)
    try:
        Repository(name)
    except InputError as error:
        raise MissingSourceError(f"data.negatives_from: {error}", name) from error

    def rank(queries: Mapping[str, str], documents: Iterable[tuple[str, str]], depth: int) -> dict[str, list[str]]:
        monitor.note(f"Mining negatives with {name}.")
        # Rounding can change the ranking, and a run must find the same negatives on every kind of CPU.
        model = load(name, dtype="float32" if jax.default_backend() == "cpu" else "auto")
        with reporting_truncation(model, monitor):
            return {query: list(found) for query, found in search(model, queries, documents, depth, monitor).items()}

    files = [(str(file), stamp(file)) for file in walk(path, 1) if file.name[0] != "."] if path.exists() else name
    return Mining(rank, files, count)
