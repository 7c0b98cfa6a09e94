"""Fine-tuning's examples, and how whole texts are packed into rows for training and inference alike.

Besides `tokens` and `segments` (see `batch`), packed texts have:

    types  [rows, length] int32   1 in the second text of a pair, where the tokenizer says so
    piece  [rows, slots] int32    the number of the text that is segment 1, 2, ... of the row; -1 for none
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_mlm.batch import Batch, Vocabulary


class Example(NamedTuple):
    """`texts` are strings, or token ids once they come from the cache. A tagger's texts are words."""

    texts: Sequence[Any]
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Survey:
    """What a set of examples holds: its distinct labels, and the fewest and most texts in one example."""

    labels: tuple[str, ...] = ()
    fewest: int = 1
    most: int = 1


class Piece(NamedTuple):
    """One sequence for the model, special tokens included. Token type 1 begins at `second`."""

    ids: np.ndarray
    second: int
    cut: bool = False


def framed(vocabulary: Vocabulary, length: int, *texts: np.ndarray) -> Piece:
    """One text or a pair in the tokenizer's template, cut to `length` at the end of the longer text."""
    between = vocabulary.middle * (len(texts) - 1)
    room = length - len(vocabulary.prefix) - len(between) - len(vocabulary.suffix)
    first, second = texts[0], texts[1] if len(texts) > 1 else texts[0][:0]
    shorter = min(len(first), len(second), room // 2)
    kept = room - shorter if len(first) > len(second) else shorter
    head = np.concatenate([vocabulary.prefix, first[:kept], between])
    ids = np.concatenate([head, second[: room - min(kept, len(first))], vocabulary.suffix]).astype(np.int32)
    typed = len(texts) > 1 and vocabulary.pair_type
    return Piece(ids, len(head) if typed else len(ids), len(first) + len(second) > room)


def word_windows(
    vocabulary: Vocabulary, length: int, words: Sequence[np.ndarray]
) -> Iterator[tuple[Piece, np.ndarray]]:
    """A sentence as pieces that end between words, each with the places of its words' first tokens."""
    room = length - len(vocabulary.prefix) - len(vocabulary.suffix)
    words = [word[:room] for word in words]
    bounds, first = np.cumsum([0, *map(len, words)]), 0
    while first < len(words):
        stop = int(np.searchsorted(bounds, bounds[first] + room, "right")) - 1
        starts = bounds[first:stop] - bounds[first] + len(vocabulary.prefix)
        yield framed(vocabulary, length, np.concatenate(words[first:stop])), starts
        first = stop


class Pile:
    """Pieces that wait to be packed. Each row takes the longest ones that still fit."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self._order = sorted(range(len(pieces)), key=lambda number: len(pieces[number].ids))
        self.lengths = [len(pieces[number].ids) for number in self._order]

    def pack(self, length: int, slots: int, pad: int, rows: int | None = None) -> Batch:
        """Takes `rows` rows off the pile, or as many as empty it."""
        taken: list[list[int]] = []
        while self.lengths if rows is None else len(taken) < rows:
            row, room = list[int](), length
            while len(row) < slots and (fitting := bisect_right(self.lengths, room)):
                row.append(self._order.pop(fitting - 1))
                room -= self.lengths.pop(fitting - 1)
            assert row or not self.lengths, "a piece is longer than a row"
            taken.append(row)
        tokens, types, segments = (np.full((len(taken), length), fill, np.int32) for fill in (pad, 0, 0))
        piece = np.full((len(taken), slots), -1, np.int32)
        for at, row in enumerate(taken):
            piece[at, : len(row)], start = row, 0
            for segment, number in enumerate(row, 1):
                ids, second, _ = self.pieces[number]
                stop = start + len(ids)
                tokens[at, start:stop], segments[at, start:stop] = ids, segment
                types[at, start + second : stop], start = 1, stop
        return {"tokens": tokens, "types": types, "segments": segments, "piece": piece}


def slot_order(batch: Batch) -> np.ndarray:
    """The flat indices of the slots that hold a piece, in the pieces' order."""
    pieces = batch["piece"].ravel()
    return np.argsort(pieces, kind="stable")[(pieces < 0).sum() :]


def token_places(batch: Batch, within: Sequence[np.ndarray]) -> np.ndarray:
    """Flat indices into `tokens` of the places `within` each of the batch's pieces, in the pieces' order."""
    segments = batch["segments"].reshape(-1, batch["segments"].shape[-1])
    begins = np.flatnonzero((np.diff(segments, axis=-1, prepend=0) != 0) & (segments > 0))
    pieces = batch["piece"][batch["piece"] >= 0]
    return np.repeat(begins[np.argsort(pieces)], list(map(len, within))) + np.concatenate(within)
