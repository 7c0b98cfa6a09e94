"""Packs sequences into rows. Only one that is longer than a row is cut.

An epoch takes one random sequence of each cluster. The rows are laid out for each cluster's longest one, so their
number is the same in every epoch. Without clusters, each sequence is one of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_mlm.data.cache.format import Block, Cache, Tokens
from jax_mlm.data.pipeline.packing import empty_rows
from jax_mlm.text.batch import Batch, RowLayout
from jax_mlm.text.examples import RowFiller


class Piece(NamedTuple):
    cluster: int
    start: int  # Within the cluster's sequence.


class Size(NamedTuple):
    rows: int
    filled_positions: float  # About so many are not padding.


_SIZES: dict[tuple[int, int, RowLayout], Size] = {}


def size_of(cache: Cache, block: Block, layout: RowLayout) -> Size:
    """It depends on the sequences' lengths, so the block is read, though only once."""
    key = (block.crc32, block.tokens, layout)
    if key not in _SIZES:
        stored = cache.read(block)
        clusters = _clusters(stored)
        rows = _rows_of(stored, layout)
        mean_lengths = np.bincount(clusters, stored.lengths) / np.bincount(clusters)
        frames = sum(map(len, rows)) * (layout.length - _capacity(layout))
        _SIZES[key] = Size(len(rows), mean_lengths.sum() + frames)
    return _SIZES[key]


class WholeBuffer:
    """Like `ShuffleBuffer`, for sequences."""

    def __init__(self, blocks: Sequence[Tokens], layout: RowLayout, random: np.random.RandomState) -> None:
        self.layout = layout
        self.contents: list[tuple[Tokens, list[slice]]] = []  # For each row, its block and its parts of that.
        for block in blocks:
            order = random.permutation(len(block.lengths))
            _, first_in_order = np.unique(_clusters(block)[order], return_index=True)
            drawn = order[first_in_order]  # For each cluster.
            ends = np.cumsum(block.lengths)[drawn]
            starts = ends - block.lengths[drawn]
            for row in _rows_of(block, layout):
                rests = [(starts[piece.cluster] + piece.start, ends[piece.cluster]) for piece in row]
                parts = [slice(first, min(first + _capacity(layout), end)) for first, end in rests if first < end]
                self.contents.append((block, parts))
        self.order = random.permutation(len(self.contents))

    def rows(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers, as `[len(numbers), length]` arrays."""
        layout = self.layout
        batch = empty_rows(layout, len(numbers))
        for row, number in enumerate(self.order[numbers]):
            block, parts = self.contents[number]
            start = 0
            for segment, part in enumerate(parts, 1):
                framed = np.concatenate([layout.prefix, block.tokens[part], _ending(layout)])
                stop = start + len(framed)
                batch["tokens"][row, start:stop] = framed
                batch["segments"][row, start:stop] = segment if layout.separator is None else 1
                word_starts = batch["word_starts"][row, start + len(layout.prefix) :]
                word_starts[: part.stop - part.start] = block.word_starts[part]
                word_starts[0] = True  # A piece begins a word, even if the cut fell inside one.
                start = stop
        return batch


def _ending(layout: RowLayout) -> tuple[int, ...]:
    return layout.suffix if layout.separator is None else (layout.separator, *layout.suffix)


def _capacity(layout: RowLayout) -> int:
    """The length of the longest sequence that fits into a row."""
    return layout.length - len(layout.prefix) - len(_ending(layout))


def _clusters(block: Tokens) -> np.ndarray:
    """Each sequence's cluster, numbered from 0."""
    return (
        np.arange(len(block.lengths)) if block.clusters is None else np.unique(block.clusters, return_inverse=True)[1]
    )


def _rows_of(block: Tokens, layout: RowLayout) -> list[list[Piece]]:
    clusters = _clusters(block)
    longest = np.zeros(clusters.max() + 1, int)
    np.maximum.at(longest, clusters, block.lengths)
    capacity = _capacity(layout)
    frame = layout.length - capacity
    pieces = []
    sizes = []
    for cluster, length in enumerate(longest.tolist()):
        for start in range(0, length, capacity):
            pieces.append(Piece(cluster, start))
            sizes.append(min(length - start, capacity) + frame)
    return [[pieces[number] for number in row] for row in RowFiller(sizes).take_all(layout.length, slots=layout.length)]
