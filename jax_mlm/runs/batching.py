"""Packing texts of any lengths into a few fixed shapes, for inference."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

SHORTEST_ROW = 64
TOKENS_PER_TEXT = 4  # A batch has one output slot for this many places.


class Packed(NamedTuple):
    """`owners [rows, length]` numbers each position's text within the batch, -1 in padding."""

    tokens: np.ndarray
    types: np.ndarray
    owners: np.ndarray


def bucket(length: int, limit: int | None = None) -> int:
    """The power of two that holds `length`, but no more than `limit`."""
    size = max(SHORTEST_ROW, 1 << (length - 1).bit_length())
    return size if limit is None else min(size, limit)


def pack(encodings: Sequence[Any], budget: int, limit: int, pad_id: int) -> Iterator[tuple[list[int], Packed]]:
    """Batches of about `budget` places, or of one row, with the numbers of the texts in each.

    The longest text left sets a batch's length, and each row takes the longest texts that still fit.
    """
    order = sorted(range(len(encodings)), key=lambda i: len(encodings[i]))
    lengths = [len(encodings[i]) for i in order]
    left = sum(lengths)
    while order:
        length = bucket(lengths[-1], limit)
        rows = max(1, budget // length) if left > budget // 4 else 1
        batch = Packed(*(np.full((rows, length), fill, np.int32) for fill in (pad_id, 0, -1)))
        texts: list[int] = []
        for row in range(rows):
            used = 0
            while len(texts) < slots(batch) and (fitting := bisect_right(lengths, length - used)):
                text, size = order.pop(fitting - 1), lengths.pop(fitting - 1)
                for array, values in zip(
                    batch, (encodings[text].ids, encodings[text].type_ids, len(texts)), strict=True
                ):
                    array[row, used : used + size] = values
                texts.append(text)
                used, left = used + size, left - size
        yield texts, batch


def slots(batch: Packed) -> int:
    return max(1, batch.tokens.size // TOKENS_PER_TEXT)
