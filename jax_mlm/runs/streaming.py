"""Texts from files, and vectors to a file, without holding either whole."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import Tally
from jax_mlm.data.sources import open_source
from jax_mlm.errors import require
from jax_mlm.monitor import Monitor
from jax_mlm.storage import as_path

CHUNK = 1024


def text_chunks(source: Source, monitor: Monitor) -> Iterator[list[str]]:
    """One text per record, empty ones too, so that results line up with the file. Blank lines are no records."""
    opened = open_source(source, monitor, default_unit="line")

    def chunks() -> Iterator[list[str]]:
        tally, total, count = Tally(), sum(part.size for part in opened.parts), 0
        texts = (text for part in opened.parts for text in part.read(tally))
        while chunk := list(itertools.islice(texts, CHUNK)):
            monitor.progress("Reading", tally.bytes_read, total, f"{count:,} texts done")
            yield chunk
            count += len(chunk)
        require(count, f"{source.path} has no text")
        for note in (*opened.notes, *tally.notes):
            monitor.note(f"{source.path}: {note}")
        if tally.broken:
            monitor.note(f"{source.path}: {tally.broken:,} broken record(s) skipped")

    return chunks()


def write_vectors(name: str, chunks: Iterable[np.ndarray]) -> tuple[int, int]:
    """Writes float32 `[texts, width]` chunks as one new `.npy` file, whose header needs the final shape."""
    path, shape = as_path(name), (0, 0)
    require(not path.exists(), f"{name} exists; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent if os.path.isdir(path.parent) else None) as body:
        for chunk in chunks:
            body.write(chunk.astype("<f4").tobytes())
            shape = (shape[0] + len(chunk), chunk.shape[1])
        body.seek(0)
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            shutil.copyfileobj(body, file)
    return shape
