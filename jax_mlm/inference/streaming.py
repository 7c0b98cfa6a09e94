"""Runs a model over the texts of a source in chunks, so that the texts need not fit into memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from jax_mlm.data import WORD_NAMES, File, OpenSource, ReadStats, Source, is_conll, lookup, open_files
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.data.readers.files import format_of, read_records, read_texts_with_ids
from jax_mlm.data.readers.questions import read_questions
from jax_mlm.data.sources.base import open_texts_with_ids
from jax_mlm.data.sources.examples import STRUCTURED, read_inputs
from jax_mlm.inference.model import Model
from jax_mlm.text.examples import ExampleFormat
from jax_mlm.utils import Monitor, require

# What one input is:
#   "text"   a string
#   "pairs"  two strings
#   "words"  a list of words if the file has such lists, and otherwise a string
#   "questions"  a context and a question
#   "contexts"   a string, which is by default a whole file
InputKind = Literal["text", "pairs", "words", "questions", "contexts"]

CHUNK = 1024  # The inputs in one chunk.
EXCERPT_CHARACTERS = 100
PAIRS = ExampleFormat("pairs", range(2, 3), labelled=False)
WORDS = ExampleFormat("words", labelled=False, words=True)


class Chunk(NamedTuple):
    inputs: list[Any]
    ids: list[Any]  # Each record's own id, a whole file's path, or None.


def input_kind(model: Model, pairs: bool) -> InputKind:
    """What `model.predict` takes. `pairs` asks for pairs, for a classifier that does not say what it reads."""
    head = model.pretrained.heads.classifier
    if head is None:
        return "text"
    if head.tags_words:
        return "words"
    if pairs or model.pretrained.texts == 2:
        return "pairs"
    return "text"


def as_chunk(texts: list[str], kind: InputKind) -> Chunk:
    """Texts that are in memory already, in the form that `input_chunks` gives."""
    inputs = list(zip(texts[::2], texts[1::2], strict=True)) if kind == "pairs" else texts
    return Chunk(inputs, [None] * len(inputs))


def input_chunks(source: Source, monitor: Monitor, kind: InputKind = "text") -> Iterator[Chunk]:
    """One input per record, empty ones too, so that results line up with the file. Blank lines are not records."""
    readers: dict[str, Callable[[File], Iterator[Any]]] = {
        "pairs": partial(read_inputs, task=PAIRS),
        "words": _read_sentences,
        "questions": _read_questions,
    }
    if kind in readers:
        # These come from tables and tagging files, so no HTML or PDF is converted, and the files' sizes do not matter.
        opened = open_files(UnconvertedSource.of(source), lambda sizes: readers[kind])
    else:
        unit = "file" if kind == "contexts" else "line"
        opened = open_texts_with_ids(source, monitor, default_unit=unit, lenient=False)
    return _read_chunks(opened, source.path, monitor)


def _read_chunks(opened: OpenSource, name: str, monitor: Monitor) -> Iterator[Chunk]:
    stats = ReadStats()
    total_bytes = sum(part.size for part in opened.parts)
    inputs = itertools.chain.from_iterable(part.read(stats) for part in opened.parts)
    count = 0
    while chunk := list(itertools.islice(inputs, CHUNK)):
        monitor.progress("Reading", stats.bytes_read, total_bytes, f"{count:,} texts done")
        yield Chunk(*map(list, zip(*chunk, strict=True)))
        count += len(chunk)
    require(count, f"{name} has no text")
    for note in (*opened.notes, *stats.remarks()):
        monitor.note(f"{name}: {note}")


def _read_questions(file: File) -> Iterator[Any]:
    return ((question.texts, key) for question, key in read_questions(file, with_answers=False))


def _read_sentences(file: File) -> Iterator[Any]:
    if _is_split_into_words(file):
        return read_inputs(file, WORDS)
    return read_texts_with_ids(file, default_unit="line")


def _is_split_into_words(file: File) -> bool:
    """Whether the file is in CoNLL's format, or its first record has a list of words."""
    file_format = format_of(file)
    if file_format not in STRUCTURED:
        return file_format == "text" and not file.options.documents and is_conll(file)
    _, record = next(read_records(file.preview(), file_format, header_names=()), (0, None))
    field_names = file.options.field_names or WORD_NAMES
    return any(isinstance(lookup(record, name), list) for name in field_names)


def embedded_chunks(model: Model, chunks: Iterable[Chunk], **options: Any) -> Iterator[tuple[list[Any], Any]]:
    """For each chunk, its records' ids and what `model.embed` gives with these `options`."""
    for texts, ids in chunks:
        yield ids, model.embed(texts, **options)


def plain_rows(model: Model, embedded: Any) -> Iterator[Any]:
    """Each text's part of what `model.embed` gave, as JSON can hold it.

    That is a vector, a list of its tokens' vectors, or a sparse model's weights by token, highest first.
    """
    if model.form != "sparse":
        for vectors in embedded:
            yield vectors.tolist()
        return
    for start, stop in itertools.pairwise(embedded.indptr):  # It is a SciPy CSR array, with a row for each text.
        weights = embedded.data[start:stop].tolist()
        token_ids = embedded.indices[start:stop]
        row = {}
        for weight, token_id in sorted(zip(weights, token_ids, strict=True), reverse=True):
            token = model.tokenizer.id_to_token(token_id) or str(token_id)
            row[token] = weight
        yield row


class ScoredDocument(NamedTuple):
    position: int  # Among all the documents, from 0.
    score: float
    excerpt: str  # The document's start, on one line.


def best_documents(
    model: Model, query: str, chunks: Iterable[Chunk], top_k: int | None, **options: Any
) -> list[ScoredDocument]:
    """The `top_k` best documents, or all of them, as `model.rerank` scores them with these `options`."""
    best: list[ScoredDocument] = []
    seen = 0
    for documents, _ in chunks:
        for ranked in model.rerank(query, documents, **options):
            excerpt = " ".join(documents[ranked.index][:EXCERPT_CHARACTERS].split())
            best.append(ScoredDocument(seen + ranked.index, ranked.score, excerpt))
        best.sort(key=lambda document: (-document.score, document.position))
        best = best[:top_k]
        seen += len(documents)
    return best
