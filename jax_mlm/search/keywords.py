"""Keyword search: BM25 (Robertson and Zaragoza, 2009), as the bm25s library scores it."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import scipy

from jax_mlm.search.terms import Analyser, bm25s, length_of
from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path

BM25 = "bm25"  # The name that stands for keyword search where a model is expected.
K1, B = 1.5, 0.75  # The defaults of bm25s.


def names_bm25(name: str) -> bool:
    """A file or folder of that name wins, so that a run which is called bm25 still opens."""
    return name == BM25 and not as_path(name).exists()


class TermWeights:
    """A corpus as `matrix [documents, terms]`, which holds what each term adds to a document's BM25 score."""

    def __init__(self, documents: Sequence[str], language: str) -> None:
        self._analyser, index = Analyser(language), bm25s().BM25(k1=K1, b=B)
        terms = [self._analyser.content_terms(text) for text in documents]
        self._numbers = {term: n for n, term in enumerate(dict.fromkeys(term for own in terms for term in own))}
        require(len(self._numbers) > 1, "the text has too few different words")
        corpus = bm25s().tokenization.Tokenized([[self._numbers[term] for term in own] for own in terms], self._numbers)
        index.index(corpus, create_empty_token=False, show_progress=False)
        columns = scipy.sparse.csc_array(
            tuple(index.scores[name] for name in ("data", "indices", "indptr")), (len(terms), len(self._numbers))
        )
        self.matrix, self.idf = columns.tocsr(), idf(np.diff(columns.indptr), len(documents)).astype(np.float32)

    def counts(self, queries: Sequence[str]) -> "scipy.sparse.csr_array":
        """`[queries, terms]`."""
        terms = ((row, term) for row, query in enumerate(queries) for term in self._analyser.content_terms(query))
        places = np.array([(row, self._numbers[term]) for row, term in terms if term in self._numbers], int).reshape(
            -1, 2
        )
        return scipy.sparse.csr_array((np.ones(len(places), np.float32), places.T), (len(queries), len(self._numbers)))


def idf(frequencies: np.ndarray, documents: int) -> np.ndarray:
    """Lucene's inverse document frequency, for terms that occur in so many of the `documents`."""
    return np.log1p((documents - frequencies + 0.5) / (frequencies + 0.5))


def half_saturation(lengths: np.ndarray) -> np.ndarray:
    """For documents of these `lengths`: how often a term must occur to earn half of the most that it can."""
    return K1 * (1 - B + B * lengths / (lengths.mean() or 1))


def bm25_scores(queries: Iterable[str], documents: Iterable[str], language: str) -> Iterator[np.ndarray]:
    """Reads all the documents, and then gives each query's scores `[documents]`. Only the queries' terms are kept."""
    analyser = Analyser(language)
    wanted = [analyser.query_terms(query) for query in queries]
    postings = {term: (array("i"), array("i")) for own in wanted for term in own}  # Documents, and counts in them.
    lengths = array("i")
    for number, terms in enumerate(map(analyser.terms, documents)):
        lengths.append(length_of(terms))
        for term, count in Counter(filter(postings.__contains__, terms)).items():
            postings[term][0].append(number)
            postings[term][1].append(count)
    require(lengths, "the corpus has no document")
    halves = half_saturation(np.asarray(lengths))

    def scores_of(terms: list[str]) -> np.ndarray:
        scores = np.zeros(len(lengths), np.float32)
        for rows, counts in (map(np.asarray, postings[term]) for term in terms):
            scores[rows] += idf(np.array(len(rows)), len(lengths)) * counts / (counts + halves[rows])
        return scores

    return map(scores_of, wanted)
