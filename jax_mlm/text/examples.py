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
QUERIES_PER_PASSAGE = 4  # In a list that teachers have ranked.
LOGIT_STEP = 0.1  # The labels of such a list are the teachers' logits, as whole numbers of these steps.


def is_valid_unicode(text: str) -> bool:
    return text.isascii() or not SURROGATE.search(text)


class Example(NamedTuple):
    """`texts` are strings, or token ids once they come from the cache. A tagger's texts are words."""

    texts: Sequence[Any]
    labels: Sequence[str] = ()


class TaggedSentence(Example):
    """An example whose texts are the words of one sentence. A pair with two labels would look the same."""


class Question(Example):
    """An example whose texts are a context, a question and its answers, if it has any.

    Each answer's label is its start in the context: in characters, or in tokens once it comes from the cache.
    """


def token_key(texts: Sequence[np.ndarray]) -> tuple[bytes, ...]:
    """It is equal for examples with the same token ids, whatever type those are stored in."""
    return tuple(ids.astype(np.uint32).tobytes() for ids in texts)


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
    answers: bool = False  # An example is a `Question`.
    ranked: bool = False  # The first text is a query and the others are documents, as in BEIR or with mined negatives.
    multi_label: bool = False  # An example may have any number of labels.
    graded: bool = False  # A label says how well the texts match, so a field named "score" holds it.
    matching: bool = False  # The texts must match: pairs labelled 0 are left out, and plain text is cut into pairs.
    for_teacher: bool = False  # A teacher gives the targets: labels are dropped, and plain text is cut into pairs.
    prefixes: tuple[str, ...] = ()  # Text to put before an example's first text, and before its other texts.
    rankers: Rankers | None = None  # The examples are lists that these rank, and a search validates the model.

    @property
    def per_token(self) -> bool:
        """Whether the task's head reads each token, and not each text."""
        return self.words or self.answers

    @property
    def example_class(self) -> type[Example]:
        if self.answers:
            return Question
        return TaggedSentence if self.words else Example


@dataclass(frozen=True)
class DatasetStats:
    """What a set of examples holds: its distinct labels, and the fewest and most texts in one example."""

    labels: tuple[str, ...] = ()
    fewest: int = 1
    most: int = 1
    multi_label: bool = False  # Whether some example has no label or several, in a task with labels for whole texts.
    longest_answer: int = 0  # In tokens, if the examples are questions.


class EncodedSequence(NamedTuple):
    """One sequence for the model, special tokens included. Token type 1 begins at the index `second`."""

    ids: np.ndarray
    second: int
    truncated: bool = False
    skip: int = 0  # How many of its first tokens a pooling leaves out.


def make_sequence(vocabulary: Vocabulary, length: int, *texts: np.ndarray) -> EncodedSequence:
    """Adds the special tokens to a text or a pair. If that passes `length`, the longer text is truncated."""
    is_pair = len(texts) > 1
    first = texts[0]
    second = texts[1] if is_pair else first[:0]
    middle = vocabulary.middle if is_pair else ()
    room = length - len(vocabulary.prefix) - len(middle) - len(vocabulary.suffix)
    # The shorter text gets up to half of the room, and the longer one gets the rest.
    shorter = min(len(first), len(second), room // 2)
    first_room = room - shorter if len(first) > len(second) else shorter
    second_room = room - min(first_room, len(first))

    def cut(ids: np.ndarray, count: int) -> np.ndarray:
        return ids[max(len(ids) - count, 0) :] if vocabulary.cut_left else ids[:count]

    head = np.concatenate([vocabulary.prefix, cut(first, first_room), middle])
    ids = np.concatenate([head, cut(second, second_room), vocabulary.suffix]).astype(np.int32)
    second_type_start = len(head) if is_pair and vocabulary.pair_type else len(ids)
    return EncodedSequence(ids, second_type_start, truncated=len(first) + len(second) > room)


def padded_query(vocabulary: Vocabulary, sequence: EncodedSequence, length: int) -> EncodedSequence:
    """A single text, filled up with mask tokens if it is shorter than `length`."""
    if len(sequence.ids) >= length:
        return sequence
    masks = np.full(length - len(sequence.ids), vocabulary.mask, np.int32)
    return sequence._replace(ids=np.append(sequence.ids, masks), second=length)


def word_windows(
    vocabulary: Vocabulary, length: int, words: Sequence[np.ndarray]
) -> Iterator[tuple[EncodedSequence, np.ndarray]]:
    """Splits a sentence between words. Yields each sequence, and the positions of its words' first tokens."""
    room = length - len(vocabulary.prefix) - len(vocabulary.suffix)
    words = [word[:room] for word in words]
    bounds = np.cumsum([0, *map(len, words)])
    first = 0
    while first < len(words):
        stop = int(np.searchsorted(bounds, bounds[first] + room, "right")) - 1
        starts = bounds[first:stop] - bounds[first] + len(vocabulary.prefix)
        yield make_sequence(vocabulary, length, np.concatenate(words[first:stop])), starts
        first = stop


class PairWindow(NamedTuple):
    """A query with `size` tokens of a text. They begin at `start` in the text, and at `position` in the sequence."""

    sequence: EncodedSequence
    start: int
    size: int
    position: int


def pair_windows(vocabulary: Vocabulary, length: int, query: np.ndarray, text: np.ndarray) -> list[PairWindow]:
    """Pairs the query with each of the text's windows, which overlap by half. A long query gets half of the room."""
    room = length - len(vocabulary.prefix) - len(vocabulary.middle) - len(vocabulary.suffix)
    size = min(len(text), room - min(len(query), room // 2))
    kept = query[: room - size]
    position = len(vocabulary.prefix) + len(kept) + len(vocabulary.middle)
    last_start = len(text) - size
    windows = []
    for start in [*range(0, last_start, max(size // 2, 1)), last_start]:
        sequence = make_sequence(vocabulary, length, kept, text[start : start + size])
        windows.append(PairWindow(sequence._replace(truncated=len(kept) < len(query)), start, size, position))
    return windows


class RowFiller:
    """Deals sequences of these `lengths` out to rows. Each row takes the longest that still fit."""

    def __init__(self, lengths: Sequence[int]) -> None:
        # The numbers and the lengths of the sequences that are not packed yet, from the shortest to the longest.
        self._order = sorted(range(len(lengths)), key=lengths.__getitem__)
        self.lengths = [lengths[number] for number in self._order]

    def take_row(self, length: int, slots: int) -> list[int]:
        """The numbers of the sequences in the next row."""
        numbers: list[int] = []
        room = length
        while len(numbers) < slots and self.lengths and self.lengths[0] <= room:
            longest_fitting = bisect_right(self.lengths, room) - 1
            numbers.append(self._order.pop(longest_fitting))
            room -= self.lengths.pop(longest_fitting)
        assert numbers or not self.lengths, "a sequence is longer than a row"
        return numbers

    def take_all(self, length: int, slots: int) -> list[list[int]]:
        rows = []
        while self.lengths:
            rows.append(self.take_row(length, slots))
        return rows


class SequencePacker(RowFiller):
    """Packs sequences into batches."""

    def __init__(self, sequences: Sequence[EncodedSequence]) -> None:
        super().__init__([len(sequence.ids) for sequence in sequences])
        self.sequences = sequences

    def pack(self, length: int, slots: int, pad: int, rows: int | None = None) -> Batch:
        """Packs the next `rows` rows, or by default all that is left. A row holds at most `slots` sequences."""
        taken = self.take_all(length, slots) if rows is None else [self.take_row(length, slots) for _ in range(rows)]
        tokens = np.full((len(taken), length), pad, np.int32)
        types = np.zeros_like(tokens)
        segments = np.zeros_like(tokens)
        numbers = np.full((len(taken), slots), -1, np.int32)
        skip = np.zeros_like(numbers)
        for row, row_numbers in enumerate(taken):
            start = 0
            for slot, number in enumerate(row_numbers):
                sequence = self.sequences[number]
                stop = start + len(sequence.ids)
                tokens[row, start:stop] = sequence.ids
                types[row, start + sequence.second : stop] = 1
                segments[row, start:stop] = slot + 1
                numbers[row, slot] = number
                skip[row, slot] = sequence.skip
                start = stop
        return {"tokens": tokens, "types": types, "segments": segments, "sequence": numbers, "skip": skip}


def slot_order(batch: Batch) -> np.ndarray:
    """The flat indices of the slots that hold a sequence, in the sequences' order."""
    sequences = batch["sequence"].ravel()
    empty_slots = (sequences < 0).sum()  # They hold -1, so they sort first.
    return np.argsort(sequences, kind="stable")[empty_slots:]


def token_positions(batch: Batch, within: Sequence[np.ndarray]) -> np.ndarray:
    """Flat indices into `tokens` of the positions `within` each sequence, in the sequences' order."""
    segments = batch["segments"].reshape(-1, batch["segments"].shape[-1])
    begins = np.flatnonzero((np.diff(segments, axis=-1, prepend=0) != 0) & (segments > 0))
    sequences = batch["sequence"][batch["sequence"] >= 0]
    begins_in_order = begins[np.argsort(sequences)]
    counts = [len(positions) for positions in within]
    return np.repeat(begins_in_order, counts) + np.concatenate(within)
