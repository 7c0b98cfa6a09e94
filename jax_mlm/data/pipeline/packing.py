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


def row_count(layout: RowLayout, tokens: np.ndarray | int, documents: np.ndarray | int) -> np.ndarray:
    line = tokens + _frame(layout) * (documents - 1) + documents * (layout.separator is not None)
    return np.asarray(-(-line // (layout.length - _frame(layout))))


def filled_positions(layout: RowLayout, tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """How many positions in a block's rows are not padding, on average over all orders of its documents."""
    # A cut that falls inside a document makes one more piece, and so one more frame.
    inside = (tokens - documents) / (tokens + _frame(layout) * (documents - 1))
    pieces = documents + inside * (row_count(layout, tokens, documents) - 1)
    return tokens + _frame(layout) * pieces + documents * (layout.separator is not None)


def empty_rows(layout: RowLayout, count: int) -> Batch:
    shape = (count, layout.length)
    return {
        "tokens": np.full(shape, layout.pad, np.int32),
        "segments": np.zeros(shape, np.int32),
        "word_starts": np.zeros(shape, bool),
    }


def _ranges(counts: np.ndarray) -> np.ndarray:
    """Concatenates `arange(n)` for each n in `counts`: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


class ShuffleBuffer:
    """A shuffle buffer of blocks. It shuffles each block's documents, packs them, and then shuffles the rows."""

    def __init__(self, blocks: Sequence[Tokens], layout: RowLayout, random: np.random.RandomState) -> None:
        self.layout, self.capacity = layout, layout.length - _frame(layout)
        sources, lengths, places = [], [], []
        rows = stored = 0
        for block in blocks:
            order = random.permutation(len(block.lengths))
            sources.append(stored + (np.cumsum(block.lengths) - block.lengths)[order])
            lengths.append(block.lengths[order] + (layout.separator is not None))
            spans = lengths[-1] + _frame(layout)
            places.append(rows * self.capacity + np.cumsum(spans) - spans)
            rows += int(row_count(layout, len(block.tokens), len(order)))
            stored += len(block.tokens)
        # Per document: where its tokens are stored, and where it starts and ends on the line.
        self.sources, self.starts = np.concatenate(sources), np.concatenate(places)
        self.ends = self.starts + np.concatenate(lengths)
        self.tokens = np.concatenate([block.tokens for block in blocks])
        self.word_starts = np.concatenate([block.word_starts for block in blocks])
        self.order = random.permutation(rows)

    def rows(self, numbers: np.ndarray) -> Batch:
        """The rows with these numbers, as `[len(numbers), length]` arrays."""
        layout, frame = self.layout, _frame(self.layout)
        low = self.order[numbers] * self.capacity
        first = np.searchsorted(self.ends, low, "right")
        pieces = np.searchsorted(self.starts, low + self.capacity) - first

        # From here on, the arrays have one entry for each piece of a document.
        row, rank = np.repeat(np.arange(len(low)), pieces), _ranges(pieces)
        document = first[row] + rank
        begin = np.maximum(self.starts[document], low[row])
        end = np.minimum(self.ends[document], low[row] + self.capacity)
        size, framed = end - begin, end - begin + frame
        before = np.cumsum(framed) - framed
        at = row * layout.length + before - before[np.arange(len(row)) - rank]
        text_at = at + len(layout.prefix)

        batch = empty_rows(layout, len(low))
        tokens, segments, word_starts = (batch[name].reshape(-1) for name in ("tokens", "segments", "word_starts"))
        within = _ranges(size)
        source = np.repeat(self.sources[document] + begin - self.starts[document], size) + within
        target = np.repeat(text_at, size) + within
        tokens[target] = self.tokens.take(source, mode="clip")  # A separator's index may be past the end.
        word_starts[target] = self.word_starts.take(source, mode="clip")
        word_starts[text_at] = True
        for offset, token in enumerate(layout.prefix):
            tokens[at + offset] = token
        for offset, token in enumerate(layout.suffix):
            tokens[text_at + size + offset] = token
        if layout.separator is not None:
            tokens[(text_at + size - 1)[end == self.ends[document]]] = layout.separator
            rank = np.zeros_like(rank)
        segments[np.repeat(at, framed) + _ranges(framed)] = np.repeat(rank + 1, framed)
        return batch
