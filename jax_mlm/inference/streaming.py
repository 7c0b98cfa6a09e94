"""Reads a command's input texts, without holding them in memory."""

import itertools
from collections.abc import Iterator
from typing import Any

from jax_mlm.data import WORD_NAMES, File, ReadStats, Source, is_conll, lookup, open_files
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.data.readers.files import format_of, read_records, read_texts
from jax_mlm.data.sources.base import open_texts_with_ids
from jax_mlm.data.sources.examples import STRUCTURED, read_examples
from jax_mlm.inference.model import Model
from jax_mlm.text.examples import ExampleFormat
from jax_mlm.utils import Monitor, require

CHUNK = 1024
PAIRS = ExampleFormat("pairs", range(2, 3), labelled=False)
WORDS = ExampleFormat("words", labelled=False, words=True)


def _pairs(file: File) -> Iterator[Any]:
    return (example.texts for example in read_examples(file, PAIRS))


def _sentences(file: File) -> Iterator[Any]:
    if (form := format_of(file)) in STRUCTURED:
        first = next(read_records(file.preview(), form, ()), (0, None))[1]
        split = any(isinstance(lookup(first, name), list) for name in file.options.field_names or WORD_NAMES)
    else:
        split = form == "text" and not file.options.documents and is_conll(file)
    return (example.texts for example in read_examples(file, WORDS)) if split else read_texts(file, "line")


def input_chunks(source: Source, monitor: Monitor, kind: str = "text") -> Iterator[list[Any]]:
    """One input per record, empty ones too, so that results line up with the file. Blank lines are not records.

    An input is a text. With `kind="pairs"` it is two texts. With "words" it is a list of words, if the file has those.
    With "identified" it is a `Text`, which also has its record's id.
    """
    if kind in ("pairs", "words"):
        opened = open_files(UnconvertedSource.of(source), lambda _: _pairs if kind == "pairs" else _sentences)
    else:
        opened = open_texts_with_ids(source, monitor, "line", lenient=False)

    def chunks() -> Iterator[list[Any]]:
        stats, total, count = ReadStats(), sum(part.size for part in opened.parts), 0
        texts = (text for part in opened.parts for text in part.read(stats))
        while chunk := list(itertools.islice(texts, CHUNK)):
            monitor.progress("Reading", stats.bytes_read, total, f"{count:,} texts done")
            yield [own.text for own in chunk] if kind == "text" else chunk
            count += len(chunk)
        require(count, f"{source.path} has no text")
        for note in (*opened.notes, *stats.remarks()):
            monitor.note(f"{source.path}: {note}")

    return chunks()


def plain_rows(model: Model, embedded: Any) -> Iterator[Any]:
    """For each text, the list of its tokens' vectors, or a sparse model's weights by token, highest first."""
    if model.form == "tokens":
        yield from (vectors.tolist() for vectors in embedded)
        return
    for start, stop in itertools.pairwise(embedded.indptr):
        terms = sorted(zip(embedded.data[start:stop].tolist(), embedded.indices[start:stop], strict=True), reverse=True)
        yield {model.tokenizer.id_to_token(number) or str(number): weight for weight, number in terms}
