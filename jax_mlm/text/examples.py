"""Fine-tuning examples, and the packing of whole texts into rows, which training and inference share.

Besides `tokens` and `segments` (see `batch`), a packed batch has:

    types     [rows, length] int32   1 in the second text of a pair, if the tokenizer has token types
    sequence  [rows, slots] int32    which sequence is segment 1, 2, ... of the row; -1 for an empty slot
    skip      [rows, slots] int32    how many of that sequence's first tokens a pooling leaves out
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jax_mlm.text.batch import Batch, Vocabulary

SURROGATE = re.compile("[\ud800-\udfff]")  # A string that holds one of these is not valid Unicode.
MANY_TEXTS = range(2, 1000)  # A query, its positive document, and any number of negatives.
QUERIES_PER_PASSAGE, LOGIT_STEP = 4, 0.1  # In a list that teachers have ranked. Its labels count their logits in steps.


def is_valid_unicode(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


class Example(NamedTuple):
    """`texts` are strings, or token ids once they come from the cache. A tagger's texts are words."""

    texts: Sequence[Any]
    labels: Sequence[str] = ()


class Rankers(NamedTuple):
    """How many lists to make from plain text, and who ranks them."""

    lists: int
    start_weight: float  # The starting model's share of the weight.
    reranker: str | None
    language: str | None = None


@dataclass(frozen=True)
class ExampleFormat:
    """The examples that a task reads from a file."""

    name: str  # The examples are cached under this name, so two different formats need two names.
    texts: range = range(1, 3)  # How many text fields an example may have.
    labelled: bool | None = True  # With None, a label is optional.
    words: bool = False  # An example is a sentence as a list of words, with a label for each word.
    ranked: bool = False  # The first text is a query and the others are documents, as in BEIR or with mined negatives.
    multi_label: bool = False  # An example may have any number of labels.
    graded: bool = False  # A label says how well the texts match, so a field named "score" holds it.
    matching: bool = False  # The texts must match: pairs labelled 0 are left out, and plain text is cut into pairs.
    for_teacher: bool = False  # A teacher gives the targets: labels are dropped, and plain text is cut into pairs.
    prefixes: tuple[str, ...] = ()  # Text to put before an example's first text, and before its other texts.
    rankers: Rankers | None = None  # The examples are lists that these rank, and a search validates the model.


@dataclass(frozen=True)
class DatasetStats:
    """What a set of examples holds: its distinct labels, and the fewest and most texts in one example."""

    labels: tuple[str, ...] = ()
    fewest: int = 1
    most: int = 1
    multi_label: bool = False  # Whether some example has no label or several, in a task with labels for whole texts.


class EncodedSequence(NamedTuple):
    """One sequence for the model, special tokens included. Token type 1 begins at the index `second`."""

    ids: np.ndarray
    second: int
    truncated: bool = False
    skip: int = 0


def make_sequence(vocabulary: Vocabulary, length: int, *texts: np.ndarray) -> EncodedSequence:
    """Adds the special tokens to a text or a pair. If that passes `length`, the longer text is truncated."""
    between = vocabulary.middle * (len(texts) - 1)
    room = length - len(vocabulary.prefix) - len(between) - len(vocabulary.suffix)
    first, second = texts[0], texts[1] if len(texts) > 1 else texts[0][:0]
    shorter = min(len(first), len(second), room // 2)
    kept = room - shorter if len(first) > len(second) else shorter

    def cut(ids: np.ndarray, count: int) -> np.ndarray:
        return ids[max(len(ids) - count, 0) :] if vocabulary.cut_left else ids[:count]

    head = np.concatenate([vocabulary.prefix, cut(first, kept), between])
    ids = np.concatenate([head, cut(second, room - min(kept, len(first))), vocabulary.suffix]).astype(np.int32)
    typed = len(texts) > 1 and vocabulary.pair_type
    return EncodedSequence(ids, len(head) if typed else len(ids), len(first) + len(second) > room)


def padded_query(vocabulary: Vocabulary, sequence: EncodedSequence, length: int) -> EncodedSequence:
    """A single text, filled up with mask tokens if it is shorter than `length`."""
    if (spare := length - len(sequence.ids)) <= 0:
        return sequence
    return sequence._replace(ids=np.append(sequence.ids, np.full(spare, vocabulary.mask, np.int32)), second=length)


def word_windows(
    vocabulary: Vocabulary, length: int, words: Sequence[np.ndarray]
) -> Iterator[tuple[EncodedSequence, np.ndarray]]:
    """Splits a sentence between words. Yields each sequence, and the positions of its words' first tokens."""
    room = length - len(vocabulary.prefix) - len(vocabulary.suffix)
    words = [word[:room] for word in words]
    bounds, first = np.cumsum([0, *map(len, words)]), 0
    while first < len(words):
        stop = int(np.searchsorted(bounds, bounds[first] + room, "right")) - 1
        starts = bounds[first:stop] - bounds[first] + len(vocabulary.prefix)
        yield make_sequence(vocabulary, length, np.concatenate(words[first:stop])), starts
        first = stop


class SequencePacker:
    """Packs sequences into rows. Each row takes the longest sequences that still fit."""

    def __init__(self, sequences: Sequence[EncodedSequence]) -> None:
        self.sequences = sequences
        self._order = sorted(range(len(sequences)), key=lambda number: len(sequences[number].ids))
        self.lengths = [len(sequences[number].ids) for number in self._order]

    def pack(self, length: int, slots: int, pad: int, rows: int | None = None) -> Batch:
        """Packs the next `rows` rows, or by default all that is left. A row holds at most `slots` sequences."""
        taken: list[list[int]] = []
        while self.lengths if rows is None else len(taken) < rows:
            row, room = list[int](), length
            while len(row) < slots and (fitting := bisect_right(self.lengths, room)):
                row.append(self._order.pop(fitting - 1))
                room -= self.lengths.pop(fitting - 1)
            assert row or not self.lengths, "a sequence is longer than a row"
            taken.append(row)
        tokens, types, segments = (np.full((len(taken), length), fill, np.int32) for fill in (pad, 0, 0))
        sequence, skip = (np.full((len(taken), slots), fill, np.int32) for fill in (-1, 0))
        for at, row in enumerate(taken):
            sequence[at, : len(row)], start = row, 0
            for segment, number in enumerate(row, 1):
                ids, second, _, skip[at, segment - 1] = self.sequences[number]
                stop = start + len(ids)
                tokens[at, start:stop], segments[at, start:stop] = ids, segment
                types[at, start + second : stop], start = 1, stop
        return {"tokens": tokens, "types": types, "segments": segments, "sequence": sequence, "skip": skip}


def slot_order(batch: Batch) -> np.ndarray:
    """The flat indices of the slots that hold a sequence, in the sequences' order."""
    sequences = batch["sequence"].ravel()
    return np.argsort(sequences, kind="stable")[(sequences < 0).sum() :]


def token_positions(batch: Batch, within: Sequence[np.ndarray]) -> np.ndarray:
    """Flat indices into `tokens` of the positions `within` each sequence, in the sequences' order."""
    segments = batch["segments"].reshape(-1, batch["segments"].shape[-1])
    begins = np.flatnonzero((np.diff(segments, axis=-1, prepend=0) != 0) & (segments > 0))
    sequences = batch["sequence"][batch["sequence"] >= 0]
    return np.repeat(begins[np.argsort(sequences)], list(map(len, within))) + np.concatenate(within)
