"""Finding hard negatives for training queries, with BM25, a TREC run or a model."""

from collections.abc import Iterable, Mapping

import jax

from jax_mlm.data import Mining, MissingSourceError
from jax_mlm.data.sources.examples import Rankings
from jax_mlm.hub.repository import Repository
from jax_mlm.inference.load import load
from jax_mlm.inference.model import reporting_truncation
from jax_mlm.search.keywords import BM25, names_bm25
from jax_mlm.search.retrieval import Results, keyword_search, search
from jax_mlm.utils import InputError, Monitor
from jax_mlm.utils.storage import as_path, size_and_version, walk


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
