"""Packs documents into rows. No token is dropped, and the number of rows is known without reading the tokens.

A block's documents are laid end to end on a line, each separated from the next by a gap as wide as a frame
(the prefix plus the suffix). The line is cut every `length - frame` positions, and each piece of a document
gets its own frame. So a row never overflows, wastes at most one frame, and the number of rows follows from
the counts of tokens and documents, whatever their order.
"""

from collections.abc import Sequence

import numpy as np

from jax_mlm.data.cache.format import Tokens
from jax_mlm.text.batch import Batch, RowLayout


def _frame(layout: RowLayout) -> int:
    return len(layout.prefix) + len(layout.suffix)


def _separators(layout: RowLayout) -> int:
    """How many separators follow each document."""
    return 0 if layout.separator is None else 1


def row_count(layout: RowLayout, tokens: np.ndarray | int, documents: np.ndarray | int) -> np.ndarray:
    """How many rows a block gives. The counts are those of one block, or arrays `[blocks]`."""
    line = tokens + _frame(layout) * (documents - 1) + documents * _separators(layout)
    capacity = layout.length - _frame(layout)
    return np.asarray((line + capacity - 1) // capacity)


def filled_positions(layout: RowLayout, tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """How many positions in a block's rows are not padding, on average over all orders of its documents."""
    # A cut that falls inside a document makes one more piece, and so one more frame.
    share_inside = (tokens - documents) / (tokens + _frame(layout) * (documents - 1))
    pieces = documents + share_inside * (row_count(layout, tokens, documents) - 1)
    return tokens + _frame(layout) * pieces + documents * _separators(layout)


def empty_rows(layout: RowLayout, count: int) -> Batch:
    shape = (count, layout.length)
    return {
        "tokens": np.full(shape, layout.pad, np.int32),
        "segments": np.zeros(shape, np.int32),
        "word_starts": np.zeros(shape, bool),
    }


def _sums_before(counts: np.ndarray) -> np.ndarray:
    """The sum of the earlier entries: [2, 3, 4] gives [0, 2, 5]."""
    return np.cumsum(counts) - counts


def _ranges(counts: np.ndarray) -> np.ndarray:
    """Concatenates `arange(n)` for each n in `counts`: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(_sums_before(counts), counts)


class ShuffleBuffer:
    """A shuffle buffer of blocks. It shuffles each block's documents, packs them, and then shuffles the rows."""

    def __init__(self, blocks: Sequence[Tokens], layout: RowLayout, random: np.random.RandomState) -> None:
        self.layout = layout
        self.capacity = layout.length - _frame(layout)  # The positions of the line that one row covers.
        offsets = []
        lengths = []
        starts = []
        rows = 0
        stored_tokens = 0
        for block in blocks:
            order = random.permutation(len(block.lengths))
            shuffled_lengths = block.lengths[order] + _separators(layout)
            offsets.append(stored_tokens + _sums_before(block.lengths)[order])
            lengths.append(shuffled_lengths)
            starts.append(rows * self.capacity + _sums_before(shuffled_lengths + _frame(layout)))
            rows += int(row_count(layout, len(block.tokens), len(order)))
            stored_tokens += len(block.tokens)
        self.tokens = np.concatenate([block.tokens for block in blocks])
        self.word_starts = np.concatenate([block.word_starts for block in blocks])
        # For each document: where it is in `tokens`, and where it starts and ends on the line.
        self.offsets = np.concatenate(offsets)
        self.starts = np.concatenate(starts)
        self.ends = self.starts + np.concatenate(lengths)
        self.order = random.permutation(rows)

    def rows(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers, as `[len(numbers), length]` arrays."""
        layout = self.layout
        row_starts = self.order[numbers] * self.capacity  # On the line.
        first_document = np.searchsorted(self.ends, row_starts, "right")
        piece_counts = np.searchsorted(self.starts, row_starts + self.capacity) - first_document

        # These arrays have one entry for each piece of a document. `rank` counts the pieces within a row.
        row = np.repeat(np.arange(len(numbers)), piece_counts)
        rank = _ranges(piece_counts)
        document = first_document[row] + rank
        begin = np.maximum(self.starts[document], row_starts[row])
        end = np.minimum(self.ends[document], row_starts[row] + self.capacity)
        size = end - begin
        framed_size = size + _frame(layout)
        # Where each piece's frame and its text begin in the flattened batch.
        before = _sums_before(framed_size)
        first_piece_of_row = np.arange(len(row)) - rank
        frame_at = row * layout.length + before - before[first_piece_of_row]
        text_at = frame_at + len(layout.prefix)

        batch = empty_rows(layout, len(numbers))
        tokens = batch["tokens"].reshape(-1)  # These are views, so writing to them fills the batch.
        segments = batch["segments"].reshape(-1)
        word_starts = batch["word_starts"].reshape(-1)

        # These arrays have one entry for each token.
        within_piece = _ranges(size)
        source = np.repeat(self.offsets[document] + begin - self.starts[document], size) + within_piece
        target = np.repeat(text_at, size) + within_piece
        tokens[target] = self.tokens.take(source, mode="clip")  # A separator's index may be past the end.
        word_starts[target] = self.word_starts.take(source, mode="clip")
        word_starts[text_at] = True  # A piece begins a word, even if the cut fell inside one.

        for offset, token in enumerate(layout.prefix):
            tokens[frame_at + offset] = token
        for offset, token in enumerate(layout.suffix):
            tokens[text_at + size + offset] = token
        segment = rank + 1
        if layout.separator is not None:
            ends_document = end == self.ends[document]
            tokens[(text_at + size - 1)[ends_document]] = layout.separator
            segment = np.ones_like(rank)
        segments[np.repeat(frame_at, framed_size) + _ranges(framed_size)] = np.repeat(segment, framed_size)
        return batch
