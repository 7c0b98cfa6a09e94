"""Keyword search: BM25 (Robertson and Zaragoza, 2009), as the bm25s library scores it."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import scipy

from jax_mlm.search.terms import Analyser, length_of
from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path

BM25 = "bm25"  # The name that stands for keyword search where a model is expected.
# The defaults of bm25s.
K1 = 1.5
B = 0.75


def names_bm25(name: str) -> bool:
    """A file or folder of that name wins, so that a run which is called bm25 still opens."""
    return name == BM25 and not as_path(name).exists()


def idf(frequencies: np.ndarray, documents: int) -> np.ndarray:
    """Lucene's inverse document frequency, for terms that occur in so many of the `documents`."""
    return np.log1p((documents - frequencies + 0.5) / (frequencies + 0.5))


def half_saturation(lengths: np.ndarray) -> np.ndarray:
    """For documents of these `lengths`: how often a term must occur to earn half of the most that it can."""
    return K1 * (1 - B + B * lengths / (lengths.mean() or 1))


def score_postings(postings: Iterable[tuple[np.ndarray, np.ndarray]], half_saturations: np.ndarray) -> np.ndarray:
    """A query's BM25 scores `[documents]`, given each document's `half_saturation`.

    For each term of the query, `postings` has the numbers of the documents that hold it, and its count in each.
    """
    scores = np.zeros(len(half_saturations), np.float32)
    for documents, counts in postings:
        weight = idf(np.array(len(documents)), len(scores))
        gains = weight * counts / (counts + half_saturations.take(documents))
        np.add.at(scores, documents, gains.astype(np.float32))  # With one type, this is faster than indexing.
    return scores


def bm25_scores(queries: Iterable[str], documents: Iterable[str], language: str) -> Iterator[np.ndarray]:
    """Reads all the documents, and then gives each query's scores `[documents]`. Only the queries' terms are kept."""
    analyser = Analyser(language)
    terms_by_query = [analyser.query_terms(query) for query in queries]
    # For each term, the numbers of its documents and its counts in them. An `array` is far smaller than a list.
    postings = {term: (array("i"), array("i")) for terms in terms_by_query for term in terms}
    lengths = array("i")
    for number, document in enumerate(documents):
        terms = analyser.terms(document)
        lengths.append(length_of(terms))
        for term, count in Counter(filter(postings.__contains__, terms)).items():
            numbers, counts = postings[term]
            numbers.append(number)
            counts.append(count)
    require(lengths, "the corpus has no document")

    half_saturations = half_saturation(np.asarray(lengths))
    arrays = {term: (np.asarray(numbers), np.asarray(counts)) for term, (numbers, counts) in postings.items()}
    return (score_postings([arrays[term] for term in terms], half_saturations) for terms in terms_by_query)


class TermWeights:
    """A corpus as `matrix [documents, terms]`, which holds what each term adds to a document's BM25 score."""

    def __init__(self, documents: Sequence[str], language: str) -> None:
        self._analyser = Analyser(language)
        self._term_ids: dict[str, int] = {}
        corpus = []
        for document in documents:
            terms = self._analyser.content_terms(document)
            corpus.append([self._term_ids.setdefault(term, len(self._term_ids)) for term in terms])
        require(len(self._term_ids) > 1, "the text has too few different words")
        by_term = _bm25s_weights(corpus, self._term_ids)
        self.matrix = by_term.tocsr()
        self.idf = idf(np.diff(by_term.indptr), len(documents)).astype(np.float32)

    def counts(self, queries: Sequence[str]) -> "scipy.sparse.csr_array":
        """`[queries, terms]`: how often each query has each term of the corpus."""
        rows = []
        columns = []
        for row, query in enumerate(queries):
            for term in self._analyser.content_terms(query):
                if term in self._term_ids:
                    rows.append(row)
                    columns.append(self._term_ids[term])
        ones = np.ones(len(rows), np.float32)
        return scipy.sparse.csr_array((ones, np.array([rows, columns], int)), (len(queries), len(self._term_ids)))


def _bm25s_weights(corpus: list[list[int]], term_ids: dict[str, int]) -> "scipy.sparse.csc_array":
    """`[documents, terms]`, for documents that are lists of term ids."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # The library turns its own debug messages on.
    index = bm25s.BM25(k1=K1, b=B)
    index.index(bm25s.tokenization.Tokenized(corpus, term_ids), create_empty_token=False, show_progress=False)
    arrays = (index.scores["data"], index.scores["indices"], index.scores["indptr"])
    return scipy.sparse.csc_array(arrays, (len(corpus), len(term_ids)))
