"""`jax-mlm search`: answering a query from an index."""

import os
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from jax_mlm.hub.repository import cached_commit
from jax_mlm.inference.load import load, read_model, with_prefixes
from jax_mlm.inference.model import Model
from jax_mlm.search.codes import Codes
from jax_mlm.search.config import Mode
from jax_mlm.search.keywords import half_saturation, idf
from jax_mlm.search.parts import FIRST_FORMAT, Manifest, Part, Postings, hashes_of, model_digest, sampled_texts
from jax_mlm.search.reading import Literacy
from jax_mlm.search.scores import FUSION_DEPTH, fused, highest, max_similarities, similarities, unit
from jax_mlm.search.terms import Analyser
from jax_mlm.search.upgrade import current_keywords
from jax_mlm.text.examples import SURROGATE
from jax_mlm.utils import InputError, Monitor, require, require_extra
from jax_mlm.utils.storage import as_path

RERANK_DEPTH = 50
CANDIDATES = 4  # For each wanted passage, this many are picked by their codes and then scored exactly.
Found = dict[int, float]  # Scores by the passages' numbers.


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
        self._folder, self._dtype = as_path(folder), dtype
        self._manifest = manifest = Manifest.read(self._folder)
        require(manifest.parts, f"{folder} is not finished. Run the same `jax-mlm index` again")
        self._parts = [Part(self._folder / "parts" / name) for name in manifest.parts]
        self._starts = np.cumsum([0, *(part.size for part in self._parts)])
        if manifest.codes:  # It is read now, because an update of the index removes the file.
            require_extra("search", "a large index", "faiss")
        self._codes = Codes(self._folder / "parts" / manifest.codes) if manifest.codes else None
        self._rerankers: dict[str, Model] = {}

    def __len__(self) -> int:
        return int(self._starts[-1])

    def search(
        self, query: str, top_k: int = 10, *, mode: str | None = None, rerank: str | os.PathLike | None = None
    ) -> list[Hit]:
        """The best passages, best first.

        Args:
            mode: "dense" for the model alone, "bm25" for keywords alone, or "hybrid", which is the default.
            rerank: a cross-encoder, as for `load`. It reorders the first 50 passages, and gives the scores.
        """
        has_model = self._manifest.weights != model_digest(None)
        mode = mode or ("hybrid" if has_model else "bm25")
        require(isinstance(query, str) and query.strip(), "the query must be a text that is not empty")
        require(not SURROGATE.search(query), "the query is not valid Unicode")
        require(top_k >= 1, f"top_k must be at least 1, got {top_k}")
        require(mode in get_args(Mode), f"mode must be one of {', '.join(get_args(Mode))}, got {mode!r}")
        require(has_model or mode == "bm25", f"{self._folder} was made without a model, so its only mode is bm25")
        depth = max(top_k, FUSION_DEPTH)
        if mode != "bm25" and (unread := self._literacy.unread(query, self._unread_language)):
            effect = "so only keywords are matched" if mode == "hybrid" else "so its ranking means little"
            Monitor().note(f"{self._manifest.model} cannot read {unread}, {effect}. Use a multilingual model.")
            mode = "bm25" if mode == "hybrid" else mode
        if mode == "hybrid":
            found = fused(self._by_model(query, depth), self._by_keywords(query, depth))
        else:
            found = (self._by_keywords if mode == "bm25" else self._by_model)(query, depth)
        best = sorted(found, key=lambda number: (-found[number], number))
        best = best[: top_k if rerank is None else max(top_k, RERANK_DEPTH)]
        passages = [
            self._parts[part].passage(row) for part, row in zip(*self._places(np.array(best, int)), strict=True)
        ]
        if rerank is None:
            return [
                Hit(**passage._asdict(), score=found[number]) for number, passage in zip(best, passages, strict=True)
            ]
        if (name := os.fspath(rerank)) not in self._rerankers:
            self._rerankers[name] = load(name, dtype=self._dtype)
        ranked = self._rerankers[name].rerank(query, [passage.text for passage in passages])
        return [Hit(**passages[item.index]._asdict(), score=item.score) for item in ranked[:top_k]]

    def _places(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part and the row of each of these passages."""
        parts = self._starts.searchsorted(numbers, "right") - 1
        return parts, numbers - self._starts[parts]

    @cached_property
    def _model(self) -> Model:
        manifest = self._manifest
        if commit := cached_commit(manifest.model):  # If the cache has the right weights, the Hub need not be asked.
            with suppress(InputError):
                return self._read_model(commit)
        return self._read_model(None)

    def _read_model(self, commit: str | None) -> Model:
        manifest, made = self._manifest, f"{self._folder} was made with {self._manifest.model}"
        try:
            model = read_model(manifest.model, manifest.step, Monitor(), commit)
        except InputError as error:
            raise InputError(f"{made}: {error}. If it has moved, index again with its new place") from error
        model = with_prefixes(model, manifest.prefixes)
        require(model_digest(model) == manifest.weights, f"{made}, which has changed. Index into a new folder")
        return Model(model, self._dtype)

    @cached_property
    def _literacy(self) -> Literacy:
        return Literacy(self._model.pretrained.tokenizer)

    @cached_property
    def _unread_language(self) -> str | None:
        if self._manifest.format != FIRST_FORMAT:
            return self._manifest.unread_language
        return self._literacy.unread_language(sampled_texts(self._parts))

    def _by_model(self, query: str, depth: int) -> Found:
        embedded, kind = self._model.embed([query], role="query"), self._model.similarity
        if self._model.form == "sparse":
            spans = [own.spans(embedded.indices.astype(np.uint32)) for own in self._sparse_postings]
            return self._summed(self._sparse_postings, spans, embedded.data, depth, saturate=False)
        if self._model.form == "tokens":
            size = embedded[0].shape[1]
            stored = ((part["values"].reshape(-1, size), part["value_starts"][:-1] // size) for part in self._parts)
            return _best(np.concatenate([max_similarities(embedded[0], *own) for own in stored]), depth)
        if kind == "cosine":  # The stored vectors have length 1.
            embedded, kind = unit(embedded), "dot"
        if self._codes is None:
            return _best(np.concatenate([similarities(embedded, part.vectors, kind)[0] for part in self._parts]), depth)
        numbers = self._codes.nearest(embedded, min(CANDIDATES * depth, len(self)))
        vectors = np.stack([self._parts[part].vectors[row] for part, row in zip(*self._places(numbers), strict=True)])
        return {int(numbers[n]): score for n, score in _best(similarities(embedded, vectors, kind)[0], depth).items()}

    def _by_keywords(self, query: str, depth: int) -> Found:
        """Lucene's BM25, as in bm25s. That library's index holds finished scores, so it could not be updated."""
        counts = Counter(self._analyser.query_terms(query))
        terms = hashes_of(counts)
        spans = [own.spans(terms) for own in self._keyword_postings]
        frequencies = sum(stops - starts for starts, stops in spans)
        weights = idf(np.asarray(frequencies), len(self)) * list(counts.values())
        return self._summed(self._keyword_postings, spans, weights, depth, saturate=True)

    def _summed(self, postings: list[Postings], spans: list[Any], weights: Any, depth: int, saturate: bool) -> Found:
        """The passages with the highest sums of stored weights times the query's `weights [terms]`."""
        scores, weights = np.zeros(len(self), np.float32), weights.astype(np.float32)
        for own, (starts, stops), first in zip(postings, spans, self._starts, strict=False):
            if slices := [slice(*span) for span in zip(starts.tolist(), stops.tolist(), strict=True)]:
                rows, stored = (np.concatenate([array[span] for span in slices]) for array in (own.rows, own.weights))
                rows = rows.astype(np.intp)
                if saturate:
                    stored = stored / (stored + self._half_saturation[first:][rows])
                np.add.at(scores[first:], rows, stored * np.repeat(weights, stops - starts))
        matching = np.flatnonzero(scores > 0)
        return {int(matching[n]): score for n, score in _best(scores[matching], depth).items()}

    @cached_property
    def _half_saturation(self) -> np.ndarray:
        return half_saturation(np.concatenate([part["length"] for part in self._keyword_parts]))

    @cached_property
    def _keyword_parts(self) -> list[Part]:
        manifest = self._manifest
        if manifest.format != FIRST_FORMAT:
            return self._parts
        return [current_keywords(self._folder / "parts" / name, manifest.language) for name in manifest.parts]

    @cached_property
    def _analyser(self) -> Analyser:
        return Analyser(self._manifest.language)

    @cached_property
    def _keyword_postings(self) -> list[Postings]:
        return [part.postings("keyword") for part in self._keyword_parts]

    @cached_property
    def _sparse_postings(self) -> list[Postings]:
        return [part.postings("sparse") for part in self._parts]


def _best(scores: np.ndarray, depth: int) -> Found:
    numbers = highest(scores, depth)
    return dict(zip(numbers.tolist(), scores[numbers].tolist(), strict=True))
