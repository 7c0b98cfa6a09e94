"""Draws the text that a tokenizer is trained on."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle

from jax_mlm.data.config import shares_by_size
from jax_mlm.data.held_out import Record, hash_fraction, identity, record_texts, split_fraction, whole_texts
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.base import OpenSource, Part
from jax_mlm.text.new_tokenizer import Piece
from jax_mlm.utils import Monitor, require

SAMPLE_PARTS = 64
HUB_SAMPLE_PARTS = 16  # Fewer, because each part is an extra download, often of gigabytes.
SAMPLE_PIECE = 8192  # A long text is drawn in pieces of so many characters.
MEASURED_BYTES = 16 << 20  # A source's size is estimated from this much of its text.


def sampled_parts(sources: Sequence[OpenSource]) -> list[list[Part]]:
    """For each source, the evenly spaced parts from which a tokenizer's text is drawn."""
    most = HUB_SAMPLE_PARTS if any(source.pinned for source in sources) else SAMPLE_PARTS
    part_count = sum(len(source.parts) for source in sources)
    stride = max(math.ceil(part_count / most), 1)
    return [source.parts[::stride] for source in sources]


def sample_text(sources: Sequence[OpenSource], characters: int, holdout: float, monitor: Monitor) -> list[Piece]:
    """About `characters` of training text, drawn evenly from parts across the corpus."""
    parts = []
    for source, chosen in zip(sources, sampled_parts(sources), strict=True):
        parts += [(part, source.rules) for part in chosen]
    part_count = sum(len(source.parts) for source in sources)
    if len(parts) < part_count:
        monitor.note(
            f"The tokenizer's text comes from {len(parts)} evenly spaced parts of the corpus's {part_count:,}."
        )

    # Reservoir sampling: each piece gets a hash, and those with the lowest hashes make room for the others.
    kept: list[tuple[float, Piece]] = []
    size = 0
    bytes_done = 0
    total_bytes = sum(part.size for part, _ in parts)
    for part, rules in parts:
        stats = ReadStats()
        for record in part.documents(stats):
            monitor.progress("Sampling text", bytes_done + stats.bytes_read, total_bytes)
            # Held-out text is skipped, but not while the sample is empty, so that a tiny corpus still gives one.
            if kept and split_fraction(record, rules) < holdout:
                continue
            for piece in _pieces(record, rules):
                # The running size is hashed too, so that copies of a text are sampled independently.
                heapq.heappush(kept, (hash_fraction(f"{size} {piece.text}"), piece))
                size += len(piece.text)
                while size > characters:
                    _, dropped = heapq.heappop(kept)
                    size -= len(dropped.text)
        bytes_done += part.size
    require(kept, f"{', '.join(source.name for source in sources)}: there is no text to train on")
    return [piece for _, piece in sorted(kept)]


def _pieces(record: Record, rules: int) -> Iterator[Piece]:
    """Each text of an example is a document of its own, so that one which many examples share counts once."""
    for text in whole_texts(record, rules):
        document = identity(text, rules)
        for start in range(0, len(text), SAMPLE_PIECE):
            yield Piece(text[start : start + SAMPLE_PIECE], document)


def sample_mixture(
    sources: Sequence[OpenSource], characters: int, temperature: float, holdout: float, monitor: Monitor
) -> list[Piece]:
    """About `characters` of text, in which each source has its share of the bytes. A small source is repeated.

    Training measures a source in tokens. There are none yet, so here it is measured in bytes of text.
    """
    sample = []
    shares = shares_by_size([_text_bytes(source) for source in sources], temperature)
    for source, parts, share in zip(sources, sampled_parts(sources), shares, strict=True):
        bytes_left = share * characters
        pieces = sample_text([replace(source, parts=parts)], round(bytes_left) + SAMPLE_PIECE, holdout, monitor)
        for piece in cycle(pieces):
            sample.append(piece)
            bytes_left -= len(piece.text.encode())
            if bytes_left <= 0:
                break
    return sample


def _text_bytes(source: OpenSource) -> float:
    """The size of a source's text in UTF-8. That of a large source is estimated from how its first text is stored."""
    stored_total = sum(part.size for part in source.parts)
    stored_done = 0
    text_bytes = 0
    for part in source.parts:
        stats = ReadStats()
        for record in part.documents(stats):
            text_bytes += sum(len(text.encode()) for text in record_texts(record))
            if text_bytes >= MEASURED_BYTES and stats.bytes_read:
                return text_bytes * stored_total / (stored_done + stats.bytes_read)
        stored_done += part.size
    require(text_bytes, f"{source.name}: there is no text to train on")
    return text_bytes
