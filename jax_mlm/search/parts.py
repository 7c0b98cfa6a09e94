"""The files of an index. docs/formats.md describes the folder.

A part is an Arrow file that never changes. It holds some thousand passages with their vectors and postings.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jax_mlm.data.readers.listing import INDEX_FILE
from jax_mlm.models import Pooling, Pretrained
from jax_mlm.search.languages import spread
from jax_mlm.search.passages import Passage
from jax_mlm.search.terms import Analyser, length_of
from jax_mlm.search.vectors import Vector
from jax_mlm.utils import InputError, one_line, require
from jax_mlm.utils.storage import Path, check_format, read_json, write_bytes, write_json

FORMAT = 2
OLDEST_FORMAT = 1  # `upgrade.py` makes up for what an older format lacks.
SAMPLED_PASSAGES = 1024
MOST_PASSAGES = 1 << 15  # In a part, so that a passage's number fits into 16 bits.


@dataclass(frozen=True)
class Manifest:
    """What an index holds. It is replaced only once all the files that it names are there."""

    model: str
    step: int | None
    weights: str  # The `model_digest`.
    language: str
    source: str
    parts: list[str] = field(default_factory=list)
    codes: str | None = None  # The file of compressed vectors, which only a large index has.
    options: dict[str, Any] = field(default_factory=dict)  # The read options that were given.
    prefixes: dict[str, str] = field(default_factory=dict)  # Those that were given in place of the model's own.
    unread_language: str | None = None  # The passages' language, if the model cannot read it.
    token_vectors: bool = False  # Whether the parts hold their signs.
    format: int = FORMAT

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        require((folder / INDEX_FILE).exists(), f"{folder} is not an index: it has no {INDEX_FILE}")
        stored = read_json(folder / INDEX_FILE)
        require(isinstance(stored, dict), f"{folder / INDEX_FILE} is damaged")
        if stored.get("format") != OLDEST_FORMAT:
            check_format(folder, stored.get("format"), FORMAT)
        try:
            return cls(**stored)
        except TypeError as error:
            raise InputError(f"{folder / INDEX_FILE} is damaged ({one_line(error)})") from error

    def write(self, folder: Path) -> None:
        write_json(folder / INDEX_FILE, asdict(self))


def model_digest(model: Pretrained | None) -> str:
    """It changes with whatever would change a vector, and not with the model's place."""
    if model is None:
        return "none"
    pooling = model.pooling or Pooling()
    settings = (pooling.form, pooling.mode, pooling.normalize, pooling.similarity, pooling.truncate_dim)
    vocabulary = sorted(model.tokenizer.backend.get_vocab().items())
    hasher = hashlib.sha256(repr((settings, pooling.query_prefix, pooling.document_prefix, vocabulary)).encode())
    for name, values in sorted(model.params.items()):
        if name in ("embeddings.tokens", "token_head.bias"):  # An export loses the rows past the vocabulary.
            values = values[: model.config.vocab_size]
        hasher.update(np.ascontiguousarray(values, np.float32).data)
    return hasher.hexdigest()[:20]


def hashes_of(texts: Iterable[str]) -> np.ndarray:
    """64 bits for each text."""
    digests = [hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts]
    return np.frombuffer(b"".join(digests), "<u8")


class Postings(NamedTuple):
    """An inverted index. Term `terms[n]` occurs in `rows[starts[n] : starts[n + 1]]`, with those `weights`."""

    terms: np.ndarray
    starts: np.ndarray
    rows: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, terms: Sequence[np.ndarray], weights: Sequence[np.ndarray]) -> "Postings":
        """From each passage's distinct terms and their weights."""
        all_terms = np.concatenate(terms)
        rows = np.repeat(np.arange(len(terms), dtype=np.uint16), list(map(len, terms)))
        order = np.argsort(all_terms, kind="stable")
        distinct, starts = np.unique(all_terms[order], return_index=True)
        return cls(distinct, np.append(starts, len(all_terms)), rows[order], np.concatenate(weights)[order])

    def lookup(self, terms: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each of these terms, its rows and its weights. A term that is absent has none."""
        starts = self.starts[self.terms.searchsorted(terms)].tolist()
        stops = self.starts[self.terms.searchsorted(terms, "right")].tolist()
        return [(self.rows[start:stop], self.weights[start:stop]) for start, stop in zip(starts, stops, strict=True)]

    def dot(self, query: Vector, passages: int) -> np.ndarray:
        """The dot products `[passages]` of a sparse query with the passages' sparse vectors."""
        scores = np.zeros(passages, np.float32)
        if len(query.terms):
            rows, weights = zip(*self.lookup(query.terms), strict=True)
            products = np.concatenate(weights) * np.repeat(query.values, list(map(len, rows)))
            np.add.at(scores, np.concatenate(rows, dtype=np.intp), products)
        return scores


class Part:
    """A part that is mapped into memory, so only what is used is read."""

    def __init__(self, path: Path) -> None:
        try:
            batch = pa.ipc.open_file(pa.memory_map(os.fspath(path))).get_batch(0)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is missing or damaged ({one_line(error)}). Run `jax-mlm index` again") from error
        self._arrays = {name: batch[name].values for name in batch.schema.names}
        self._views: dict[str, np.ndarray] = {}

    @property
    def size(self) -> int:
        return len(self._arrays["text"])

    def texts(self) -> list[str]:
        return self._arrays["text"].to_pylist()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._views:
            self._views[name] = self._arrays[name].to_numpy()
        return self._views[name]

    def text(self, row: int) -> str:
        return self._arrays["text"][row].as_py()

    def passage(self, row: int) -> Passage:
        return Passage(*(self._arrays[name][row].as_py() for name in Passage._fields))

    def vector(self, row: int) -> Vector:
        """A copy, which outlives the part's file."""
        start, stop = self["value_starts"][row : row + 2]
        vector = Vector(self["values"][start:stop].copy(), self["value_terms"][start:stop].copy())
        if "tokens" not in self._arrays:
            return vector
        tokens = slice(*self["token_starts"][row : row + 2])
        signs = self["token_signs"].reshape(len(self["tokens"]), -1)
        return vector._replace(tokens=self["tokens"][tokens].copy(), signs=signs[tokens].copy())

    @cached_property
    def vectors(self) -> np.ndarray:
        """`[passages, size]`, for a model that gives dense vectors."""
        return self["values"].reshape(self.size, -1)

    def token_vectors(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For a late-interaction model: `[all tokens, size]`, and where each passage's tokens begin in that."""
        return self["values"].reshape(-1, size), self["value_starts"][:-1] // size

    def postings(self, kind: str) -> Postings:
        """`kind` is "keyword", or "sparse" for the terms that a sparse model gave."""
        return Postings(*(self[f"{kind}_{name}"] for name in Postings._fields))


def write_vectors(path: Path, texts: Sequence[str], vectors: Sequence[Vector], **others: Any) -> None:
    """Writes the texts with their vectors, and any `others` arrays beside them."""
    arrays = {
        "text": pa.array(texts, pa.large_string()),
        "hash": hashes_of(texts),
        "value_starts": np.cumsum([0, *(len(vector.values) for vector in vectors)]),
        "values": np.concatenate([vector.values for vector in vectors]),
        "value_terms": np.concatenate([vector.terms for vector in vectors]),
    }
    if len(vectors[0].tokens):
        arrays["token_starts"] = np.cumsum([0, *(len(vector.tokens) for vector in vectors)])
        arrays["tokens"] = np.concatenate([vector.tokens for vector in vectors])
        arrays["token_signs"] = np.concatenate([vector.signs for vector in vectors]).ravel()
    write_arrays(path, arrays | others)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Each array is stored as a list in a table of one row, because the arrays differ in length."""
    table = pa.table({name: pa.LargeListArray.from_arrays([0, len(values)], values) for name, values in arrays.items()})
    buffer = pa.BufferOutputStream()
    with pa.ipc.new_file(buffer, table.schema) as writer:
        writer.write_table(table)
    write_bytes(path, buffer.getvalue())


def write_part(path: Path, passages: Sequence[Passage], vectors: Sequence[Vector], language: str, sparse: bool) -> None:
    sources, records, starts, ends, texts = zip(*passages, strict=True)
    arrays = {
        "source": pa.array(sources).dictionary_encode(),
        "record": pa.array(records, pa.string()),
        "start": starts,
        "end": ends,
        **keyword_arrays(texts, language),
    }
    if sparse:
        postings = Postings.of([vector.terms for vector in vectors], [vector.values for vector in vectors])
        arrays |= _named("sparse", postings)
    write_vectors(path, texts, vectors, **arrays)


def keyword_arrays(texts: Iterable[str], language: str) -> dict[str, np.ndarray]:
    """The postings of the texts' terms, and each text's `length` in terms."""
    analyser = Analyser(language)
    hashes = []
    counts = []
    lengths = []
    for text in texts:
        terms = analyser.terms(text)
        count_by_term = Counter(terms)
        hashes.append(hashes_of(count_by_term))
        counts.append(np.array(list(count_by_term.values()), np.uint16))
        lengths.append(length_of(terms))
    return {"length": np.array(lengths, np.float32), **_named("keyword", Postings.of(hashes, counts))}


def _named(kind: str, postings: Postings) -> Mapping[str, np.ndarray]:
    """The arrays of `postings`, under the names that `Part.postings` reads."""
    return {f"{kind}_{name}": array for name, array in postings._asdict().items()}


def sampled_texts(parts: Sequence[Part]) -> list[str]:
    """Some passages from all over an index."""
    rows_per_part = max(SAMPLED_PASSAGES // len(parts), 1)
    return [part.text(row) for part in parts for row in spread(part.size, rows_per_part)]
