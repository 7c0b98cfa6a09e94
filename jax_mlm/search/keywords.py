"""Keyword search: a text's terms, and BM25 (Robertson and Zaragoza, 2009) as the bm25s library scores it."""

import logging
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from types import ModuleType

import numpy as np
import scipy
import Stemmer

from jax_mlm.text.tokenizer import UNSPACED
from jax_mlm.utils import require
from jax_mlm.utils.storage import as_path

BM25 = "bm25"  # The name that stands for keyword search where a model is expected.
K1, B = 1.5, 0.75  # The defaults of bm25s.
NO_LANGUAGE = "none"


def names_bm25(name: str) -> bool:
    """A file or folder of that name wins, so that a run which is called bm25 still opens."""
    return name == BM25 and not as_path(name).exists()


def check_language(language: str) -> None:
    known = [*Stemmer.algorithms(), NO_LANGUAGE]
    require(language in known, f"language must be one of {', '.join(known)}, got {language!r}")


class Analyser:
    """Turns a text into its terms: the stems of its words, without stop words and words of one letter.

    A script that has no spaces gives its characters, and each pair of neighbours.
    """

    def __init__(self, language: str) -> None:
        check_language(language)
        self._stem = list if language == NO_LANGUAGE else Stemmer.Stemmer(language).stemWords
        name = "EN" if language == "english" else language.upper()
        self._stop_words = {_folded(word) for word in getattr(_bm25s().stopwords, f"STOPWORDS_{name}", ())}

    def terms(self, text: str) -> list[str]:
        text = _folded(text)
        runs = [] if text.isascii() else re.findall(f"[{UNSPACED}]+", text)
        words = (re.compile(r"\w\w+") if text.isascii() else _word_pattern()).findall(text)
        stems = self._stem([word for word in words if word not in self._stop_words])
        return stems + [term for run in runs for term in (*run, *map("".join, pairwise(run)))]


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


@cache
def _word_pattern() -> re.Pattern:
    """Python's `\\w` leaves out combining marks, which are the vowels of the Indic scripts."""
    marks = "".join(chr(code) for code in range(0x300, 0x10000) if unicodedata.category(chr(code))[0] == "M")
    return re.compile(rf"(?:(?![{UNSPACED}])[\w{marks}]){{2,}}")


def _bm25s() -> ModuleType:
    """Importing bm25s starts JAX, which must wait until the hosts of a run have found each other."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)
    return bm25s


class TermWeights:
    """A corpus as `matrix [documents, terms]`, which holds what each term adds to a document's BM25 score."""

    def __init__(self, documents: Sequence[str], language: str) -> None:
        self._analyser, index = Analyser(language), _bm25s().BM25(k1=K1, b=B)
        terms = [self._analyser.terms(text) for text in documents]
        self._numbers = {term: n for n, term in enumerate(dict.fromkeys(term for own in terms for term in own))}
        require(len(self._numbers) > 1, "the text has too few different words")
        corpus = _bm25s().tokenization.Tokenized(
            [[self._numbers[term] for term in own] for own in terms], self._numbers
        )
        index.index(corpus, create_empty_token=False, show_progress=False)
        columns = scipy.sparse.csc_array(
            tuple(index.scores[name] for name in ("data", "indices", "indptr")), (len(terms), len(self._numbers))
        )
        self.matrix, self.idf = columns.tocsr(), idf(np.diff(columns.indptr), len(documents)).astype(np.float32)

    def counts(self, queries: Sequence[str]) -> "scipy.sparse.csr_array":
        """`[queries, terms]`."""
        terms = ((row, term) for row, query in enumerate(queries) for term in self._analyser.terms(query))
        places = np.array([(row, self._numbers[term]) for row, term in terms if term in self._numbers], int).reshape(
            -1, 2
        )
        return scipy.sparse.csr_array((np.ones(len(places), np.float32), places.T), (len(queries), len(self._numbers)))


def idf(frequencies: np.ndarray, documents: int) -> np.ndarray:
    """Lucene's inverse document frequency, for terms that occur in so many of the `documents`."""
    return np.log1p((documents - frequencies + 0.5) / (frequencies + 0.5))


def bm25_scores(queries: Iterable[str], documents: Iterable[str], language: str) -> Iterator[np.ndarray]:
    """Reads all the documents, and then gives each query's scores `[documents]`."""
    analyser = Analyser(language)
    wanted = [analyser.terms(query) for query in queries]
    # A term that no query has counts only towards a document's length, so all such terms share the number 0.
    numbers = {term: n for n, term in enumerate(dict.fromkeys(["", *(term for own in wanted for term in own)]))}
    corpus = [array("i", (numbers.get(term, 0) for term in analyser.terms(text))) for text in documents]
    require(corpus, "the corpus has no document")
    if not any(corpus):
        return (np.zeros(len(corpus), np.float32) for _ in wanted)
    index = _bm25s().BM25(k1=K1, b=B)
    index.index(_bm25s().tokenization.Tokenized(corpus, numbers), show_progress=False)
    return (index.get_scores_from_ids([numbers[term] for term in own]) for own in wanted)
