"""Reads a command's input texts and writes its vectors, without holding either in memory."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jax_mlm.data import WORD_NAMES, File, ReadStats, Source, is_conll, lookup, open_files, open_source
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.data.readers.files import format_of, read_records, read_texts
from jax_mlm.data.sources.examples import STRUCTURED, read_examples
from jax_mlm.inference.model import Model
from jax_mlm.text.examples import ExampleFormat
from jax_mlm.utils import Monitor, require
from jax_mlm.utils.storage import as_path, naming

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
    """
    if kind in ("pairs", "words"):
        opened = open_files(UnconvertedSource.of(source), lambda _: _pairs if kind == "pairs" else _sentences)
    else:
        opened = open_source(source, monitor, default_unit="line")

    def chunks() -> Iterator[list[Any]]:
        stats, total, count = ReadStats(), sum(part.size for part in opened.parts), 0
        texts = (text for part in opened.parts for text in part.read(stats))
        while chunk := list(itertools.islice(texts, CHUNK)):
            monitor.progress("Reading", stats.bytes_read, total, f"{count:,} texts done")
            yield chunk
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


def write_vectors(name: str, chunks: Iterable[np.ndarray]) -> tuple[int, int]:
    """Writes float32 `[texts, width]` chunks as one new `.npy` file, whose header needs the final shape."""
    path, shape = as_path(name), (0, 0)
    require(not path.exists(), f"{name} exists; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), tempfile.TemporaryFile(dir=path.parent if os.path.isdir(path.parent) else None) as body:
        for chunk in chunks:
            body.write(chunk.astype("<f4").tobytes())
            shape = (shape[0] + len(chunk), chunk.shape[1])
        body.seek(0)
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            shutil.copyfileobj(body, file)
    return shape
