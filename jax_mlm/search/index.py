"""`jax-mlm search`: answering a query from an index."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import get_args

import numpy as np

from jax_mlm.hub.repository import cached_commit
from jax_mlm.inference.load import load, read_model, with_prefixes
from jax_mlm.inference.model import Model
from jax_mlm.search import upgrade
from jax_mlm.search.codes import Codes
from jax_mlm.search.config import Mode
from jax_mlm.search.keywords import half_saturation, score_postings
from jax_mlm.search.parts import Manifest, Part, Postings, hashes_of, model_digest
from jax_mlm.search.passages import Passage
from jax_mlm.search.reading import Literacy
from jax_mlm.search.rescoring import Query, TokenCounts, hybrid_scores
from jax_mlm.search.scores import FUSION_DEPTH, fused, highest, max_similarities, similarities, unit
from jax_mlm.search.terms import Analyser
from jax_mlm.search.vectors import Vector
from jax_mlm.text.examples import SURROGATE
from jax_mlm.utils import InputError, Monitor, require, require_extra
from jax_mlm.utils.storage import as_path

RERANK_DEPTH = 50
CANDIDATES = 4  # For each passage that a search needs, this many are picked by their codes and then scored exactly.
Scores = dict[int, float]  # By the passages' numbers, which are counted through all the parts.


@dataclass(frozen=True)
class Hit:
    """A passage: the characters from `start` to `end` of the file `source`, or of its `record` if it holds many."""

    source: str
    record: str | None
    start: int
    end: int
    text: str
    score: float


def open_index(folder: str | os.PathLike, *, dtype: str = "float32") -> "Index":
    """Opens what `build_index` or `jax-mlm index` wrote. The model is loaded by the first search that needs it."""
    return Index(folder, dtype=dtype)


class Index:
    """What `open_index` returns. Its `len` is its number of passages."""

    def __init__(self, folder: str | os.PathLike, *, dtype: str = "float32") -> None:
        self._folder = as_path(folder)
        self._dtype = dtype
        self._manifest = Manifest.read(self._folder)
        require(self._manifest.parts, f"{folder} is not finished. Run the same `jax-mlm index` again")
        self._parts = [Part(self._folder / "parts" / name) for name in self._manifest.parts]
        # The number of each part's first passage. A list is quicker than an array to search for one number.
        self._starts = list(accumulate((part.size for part in self._parts), initial=0))
        self._codes = None
        if self._manifest.codes:  # They are read at once, because an update of the index removes the file.
            require_extra("search", "a large index", "faiss")
            self._codes = Codes(self._folder / "parts" / self._manifest.codes)
        self._rerankers: dict[str, Model] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def search(
        self, query: str, top_k: int = 10, *, mode: str | None = None, rerank: str | os.PathLike | None = None
    ) -> list[Hit]:
        """The best passages, best first.

        Args:
            mode: "dense" for the model alone, "bm25" for keywords alone, or "hybrid", which is the default.
            rerank: a cross-encoder, as for `load`. It reorders the first 50 passages, and gives the scores.
        """
        require(isinstance(query, str) and query.strip(), "the query must be a text that is not empty")
        require(not SURROGATE.search(query), "the query is not valid Unicode")
        require(top_k >= 1, f"top_k must be at least 1, got {top_k}")
        scores = self._scores(query, self._mode_for(query, mode), depth=max(top_k, FUSION_DEPTH))
        ranking = sorted(scores, key=lambda number: (-scores[number], number))
        if rerank is None:
            return [Hit(*self._passage(number), score=scores[number]) for number in ranking[:top_k]]

        passages = [self._passage(number) for number in ranking[: max(top_k, RERANK_DEPTH)]]
        reranked = self._reranker(os.fspath(rerank)).rerank(query, [passage.text for passage in passages])
        return [Hit(*passages[ranked.index], score=ranked.score) for ranked in reranked[:top_k]]

    def _mode_for(self, query: str, mode: str | None) -> str:
        """The mode that was asked for, except that a hybrid search drops a model which cannot read the query."""
        has_model = self._manifest.weights != model_digest(None)
        if not mode:
            mode = "hybrid" if has_model else "bm25"
        require(mode in get_args(Mode), f"mode must be one of {', '.join(get_args(Mode))}, got {mode!r}")
        require(has_model or mode == "bm25", f"{self._folder} was made without a model, so its only mode is bm25")
        if mode == "bm25":
            return mode
        unread = self._literacy.unread(query, self._unread_language)
        if not unread:
            return mode
        effect = "so only keywords are matched" if mode == "hybrid" else "so its ranking means little"
        Monitor().note(f"{self._manifest.model} cannot read {unread}, {effect}. Use a multilingual model.")
        return "bm25" if mode == "hybrid" else mode

    def _scores(self, query: str, mode: str, depth: int) -> Scores:
        """The model and the keywords each put forward their best `depth` passages."""
        if mode == "bm25":
            return self._by_keywords(query, depth)
        if mode == "dense":
            return self._by_model(query, depth)
        by_keywords = self._by_keywords(query, depth)
        if self._model.form != "dense":
            return fused(self._by_model(query, depth), by_keywords)
        [(_, embedded)] = self._model._with_states([query], "query")
        by_model = self._by_dense_vector(embedded.vector[None], depth)
        return hybrid_scores(Query(query, embedded), by_model, by_keywords, self._vector, self._token_counts)

    def _by_model(self, query: str, depth: int) -> Scores:
        embedded = self._model.embed([query], role="query")
        if self._model.form == "sparse":
            return self._by_sparse_vector(Vector(embedded.data, embedded.indices.astype(np.uint32)), depth)
        if self._model.form == "tokens":
            return self._by_token_vectors(embedded[0], depth)
        return self._by_dense_vector(embedded, depth)

    def _by_sparse_vector(self, query: Vector, depth: int) -> Scores:
        scores = [postings.dot(query, part.size) for postings, part in zip(self._sparse, self._parts, strict=True)]
        return _best_matches(np.concatenate(scores), depth)

    def _by_token_vectors(self, query: np.ndarray, depth: int) -> Scores:
        """`query` is `[its tokens, size]`."""
        scores = [max_similarities(query, *part.token_vectors(query.shape[1])) for part in self._parts]
        return _best(np.concatenate(scores), depth)

    def _by_dense_vector(self, query: np.ndarray, depth: int) -> Scores:
        """`query` is `[1, size]`."""
        similarity = self._model.similarity
        if similarity == "cosine":  # The stored vectors have length 1.
            query = unit(query)
            similarity = "dot"
        if self._codes is None:
            scores = [similarities(query, part.vectors, similarity)[0] for part in self._parts]
            return _best(np.concatenate(scores), depth)

        candidates = self._codes.nearest(query, min(CANDIDATES * depth, len(self))).tolist()
        vectors = np.array([part.vectors[row] for part, row in map(self._locate, candidates)])
        best = _best(similarities(query, vectors, similarity)[0], depth)
        return {candidates[place]: score for place, score in best.items()}

    def _by_keywords(self, query: str, depth: int) -> Scores:
        """Lucene's BM25, as in bm25s. That library's index holds finished scores, so it could not be updated."""
        terms = hashes_of(self._analyser.query_terms(query))
        by_part = [postings.lookup(terms) for postings in self._keywords]
        by_term = zip(*by_part, strict=True)
        scores = score_postings(map(self._through_all_parts, by_term), self._half_saturations)
        return _best_matches(scores, depth)

    def _through_all_parts(self, by_part: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """From one term's rows and counts in each part: the numbers of its passages, and its counts in them."""
        rows, counts = zip(*by_part, strict=True)
        numbers = np.repeat(self._starts[:-1], list(map(len, rows))) + np.concatenate(rows)
        return numbers, np.concatenate(counts, dtype=np.float32)

    def _locate(self, number: int) -> tuple[Part, int]:
        """The part that holds a passage, and the passage's row in it."""
        place = bisect_right(self._starts, number) - 1
        return self._parts[place], number - self._starts[place]

    def _vector(self, number: int) -> Vector:
        part, row = self._locate(number)
        return part.vector(row)

    def _passage(self, number: int) -> Passage:
        part, row = self._locate(number)
        return part.passage(row)

    def _reranker(self, name: str) -> Model:
        if name not in self._rerankers:
            self._rerankers[name] = load(name, dtype=self._dtype)
        return self._rerankers[name]

    @cached_property
    def _model(self) -> Model:
        if commit := cached_commit(self._manifest.model):  # If the cache has the right weights, the Hub is not asked.
            with suppress(InputError):
                return self._read_model(commit)
        return self._read_model(None)

    def _read_model(self, commit: str | None) -> Model:
        manifest = self._manifest
        origin = f"{self._folder} was made with {manifest.model}"
        try:
            model = read_model(manifest.model, manifest.step, Monitor(), commit)
        except InputError as error:
            raise InputError(f"{origin}: {error}. If it has moved, index again with its new place") from error
        model = with_prefixes(model, manifest.prefixes)
        require(model_digest(model) == manifest.weights, f"{origin}, which has changed. Index into a new folder")
        return Model(model, self._dtype)

    @cached_property
    def _token_counts(self) -> TokenCounts | None:
        if not self._manifest.token_vectors:
            Monitor().note(f"{self._folder} has no token vectors. For a better ranking, index into a new folder.")
            return None
        counts = TokenCounts(self._model.pretrained.config.vocab_size)
        for part in self._parts:
            counts.add(part["tokens"], part.size)
        return counts

    @cached_property
    def _literacy(self) -> Literacy:
        return Literacy(self._model.pretrained.tokenizer)

    @cached_property
    def _unread_language(self) -> str | None:
        return upgrade.unread_language(self._manifest, self._parts, self._literacy)

    @cached_property
    def _analyser(self) -> Analyser:
        return Analyser(self._manifest.language)

    @cached_property
    def _keyword_parts(self) -> Sequence[Part]:
        return upgrade.keyword_parts(self._folder, self._manifest, self._parts)

    @cached_property
    def _half_saturations(self) -> np.ndarray:
        return half_saturation(np.concatenate([part["length"] for part in self._keyword_parts]))

    @cached_property
    def _keywords(self) -> list[Postings]:
        return [part.postings("keyword") for part in self._keyword_parts]

    @cached_property
    def _sparse(self) -> list[Postings]:
        return [part.postings("sparse") for part in self._parts]


def _best(scores: np.ndarray, depth: int) -> Scores:
    """The `depth` highest of `scores [n]`, by their places."""
    places = highest(scores, depth)
    return dict(zip(places.tolist(), scores[places].tolist(), strict=True))


def _best_matches(scores: np.ndarray, depth: int) -> Scores:
    """Like `_best`, without the passages that score 0 because they share no term with the query."""
    matching = np.flatnonzero(scores > 0)
    places = matching[highest(scores[matching], depth)]
    return dict(zip(places.tolist(), scores[places].tolist(), strict=True))
