"""Lists of passages and queries, ranked by teachers: BM25, latent semantic analysis, and perhaps trained models."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from jax_mlm.data import OpenSource, ReadStats
from jax_mlm.data.sources.base import Part
from jax_mlm.inference.load import load
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.search.adapt.collection import Collection
from jax_mlm.search.adapt.topics import main_axes
from jax_mlm.search.keywords import TermWeights
from jax_mlm.search.mining import deterministic_dtype, identity_of
from jax_mlm.search.scores import highest, similarities, unit
from jax_mlm.search.terms import detected_language
from jax_mlm.text.examples import LOGIT_STEP, QUERIES_PER_PASSAGE, Example, ExampleFormat
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import Monitor, Silent
from jax_mlm.utils.storage import digest

# A list is made of clusters, each drawn from the neighbours of one passage.
LIST_PASSAGES = 32
CLUSTER = 8
NEIGHBOURS = 24
TOPICS = 256  # The size of latent semantic analysis.
TOPIC_SHARE = 0.4  # Of the weight that the starting model leaves, this goes to the topics, and the rest to BM25.
SPREAD = 2.5  # The standard deviation of the teachers' logits for a query.
CALIBRATION_LISTS = 4  # Each teacher's own spread is measured on these.
RERANKED = 4  # A reranker puts a query's best few passages into its own order.
RULES = 2  # Raise it when the same text would give other lists.


def read_collection(
    source: OpenSource, example_format: ExampleFormat, tokenizer: Tokenizer, length: int, stats: ReadStats
) -> Collection:
    """It has no more passages than the lists have room for."""
    assert example_format.rankers
    documents = (text for part in source.parts for text in part.documents(stats))
    _, document_prefix = example_format.prefixes
    room = length - tokenizer.prompt_length(document_prefix) - 2  # Two special tokens frame a text.
    return Collection.of(documents, tokenizer, room, example_format.rankers.lists * LIST_PASSAGES)


def open_lists(
    source: OpenSource,
    example_format: ExampleFormat,
    tokenizer: Tokenizer,
    length: int,
    start: tuple[str | None, int | None],
    monitor: Monitor,
) -> OpenSource:
    """The lists for the text of `source`, as a source of examples. `start` is the starting model and its step."""
    rankers = example_format.rankers
    assert rankers
    start_name, start_step = start
    if not rankers.start_weight:
        start_name = None
    query_prefix, document_prefix = example_format.prefixes

    def lists(stats: ReadStats) -> Iterator[Example]:
        dtype = deterministic_dtype()
        with ExitStack() as stack:
            reranker = None
            if rankers.reranker:
                reranker = load(rankers.reranker, dtype=dtype)
                reranker.rerank("", [])  # It refuses a model of another kind before the long wait.
                stack.enter_context(reporting_truncation(reranker, Silent()))
            collection = read_collection(source, example_format, tokenizer, length, stats)
            model = None
            if start_name:
                model = load(start_name, step=start_step, dtype=dtype)
                model.max_length = min(model.max_length, length)
                stack.enter_context(reporting_truncation(model, Silent()))

            monitor.note(f"Ranking {rankers.lists:,} lists from {len(collection.passages):,} passages.")
            maker = ListMaker(collection, model, rankers.start_weight if model else 0.0, rankers.language, reranker)
            for number, (queries, passages, logits) in enumerate(maker.lists(rankers.lists)):
                monitor.progress("Ranking", number, rankers.lists)
                texts = [query_prefix + query for query in queries] + [document_prefix + text for text in passages]
                quantised = np.rint(logits / LOGIT_STEP).astype(int)
                yield Example(texts, [str(logit) for logit in quantised.ravel().tolist()])

    models = []
    if start_name:
        models.append(identity_of(start_name, "init_from"))
    if rankers.reranker:
        models.append(identity_of(rankers.reranker, "objective.reranker"))
    fingerprint = digest([source.fingerprint, RULES, rankers, example_format.prefixes, length, models, start_step])
    size = sum(part.size for part in source.parts)
    return replace(source, parts=[Part(size, lists)], fingerprint=fingerprint)


class ListMaker:
    """Draws lists, and scores them by each teacher. `weight` is the share of `model` among the teachers."""

    def __init__(
        self, collection: Collection, model: Model | None, weight: float, language: str | None, reranker: Model | None
    ) -> None:
        self.collection = collection
        self.texts = collection.texts
        self.model = model
        self.reranker = reranker
        self.draws = np.random.default_rng(0)
        self.uses = np.zeros(len(self.texts))  # How many lists each passage is in so far.
        self.terms = TermWeights(self.texts, language or detected_language(self.texts))
        self.axes = main_axes(self.terms.matrix, TOPICS)
        self.topics = unit(self.terms.matrix @ self.axes)
        self.vectors = model.embed(self.texts, role="document") if model else None
        self.directions = None if self.vectors is None else unit(self.vectors)
        lexical = [(1 - weight) * (1 - TOPIC_SHARE), (1 - weight) * TOPIC_SHARE]
        self.weights = np.array([*lexical, weight] if model else lexical)

    def lists(self, count: int) -> Iterator[tuple[list[str], list[str], np.ndarray]]:
        """Each list's queries, its passages, and the logits `[queries, passages]`."""
        first = [self._drawn() for _ in range(min(CALIBRATION_LISTS, count))]
        scores = np.concatenate([scores for _, _, scores in first], 1)
        weights = self.weights / np.maximum(scores.std((1, 2)), 1e-9)
        weights *= SPREAD / max(np.tensordot(weights, scores, 1).std(), 1e-9)
        for number in range(count):
            queries, passages, scores = first[number] if number < len(first) else self._drawn()
            logits = np.tensordot(weights, scores, 1)
            if self.reranker:
                _reorder(self.reranker, queries, passages, logits)
            yield queries, passages, logits

    def _drawn(self) -> tuple[list[str], list[str], np.ndarray]:
        """A new list, with centred scores `[teachers, queries, passages]`. A query's own passage gets 0."""
        numbers = self._passages()
        queries = [self.collection.query(number, self.draws) for number in np.repeat(numbers, QUERIES_PER_PASSAGE)]
        scores = self.scores(queries, numbers)
        others = np.arange(len(queries))[:, None] // QUERIES_PER_PASSAGE != np.arange(len(numbers))
        centred = others * (scores - scores.mean(-1, where=others, keepdims=True))
        return queries, [self.texts[number] for number in numbers], centred

    def scores(self, queries: list[str], numbers: np.ndarray) -> np.ndarray:
        """`[teachers, queries, passages]`."""
        counts = self.terms.counts(queries)
        weighted = counts.multiply(self.terms.idf).tocsr()
        # As a share of the most that the query could earn, BM25 does not grow with the query's length.
        by_terms = (counts @ self.terms.matrix[numbers].T).toarray() / np.maximum(weighted.sum(1), 1e-9)[:, None]
        by_topics = unit(weighted @ self.axes) @ self.topics[numbers].T
        if self.model is None or self.vectors is None:
            return np.stack([by_terms, by_topics])
        query_vectors = self.model.embed(queries, role="query")
        by_model = similarities(query_vectors, self.vectors[numbers], self.model.similarity)
        return np.stack([by_terms, by_topics, by_model])

    def _passages(self) -> np.ndarray:
        """Each cluster forms around a passage that has been used least, and prefers such neighbours."""
        chosen: list[int] = []
        size = min(LIST_PASSAGES, len(self.texts))
        while len(chosen) < size:
            uses = self.uses + 2 * self.draws.random(len(self.uses))  # The noise mixes counts that differ by 0 or 1.
            uses[chosen] = np.inf
            centre = uses.argmin()
            nearness = self.topics @ self.topics[centre]
            if self.directions is not None:
                nearness += self.directions @ self.directions[centre]
            nearness[chosen] = -np.inf
            near = highest(nearness, min(NEIGHBOURS, len(nearness) - len(chosen)))
            chosen += near[np.argsort(uses[near])[: min(CLUSTER, size - len(chosen))]].tolist()
        self.uses[chosen] += 1
        return np.array(chosen)


def _reorder(reranker: Model, queries: list[str], passages: list[str], logits: np.ndarray) -> None:
    """Hands each query's highest logits out again, in the reranker's order."""
    for number, (query, row) in enumerate(zip(queries, logits, strict=True)):
        own_passage = number // QUERIES_PER_PASSAGE
        best = [passage for passage in np.argsort(-row) if passage != own_passage][:RERANKED]
        ranking = reranker.rerank(query, [passages[passage] for passage in best])
        reordered = [best[item.index] for item in ranking]
        row[reordered] = row[best]
