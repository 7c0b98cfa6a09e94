"""A sample of texts that does not depend on their order."""

import heapq
import zlib
from collections.abc import Callable, Iterable
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def text_hash(text: str) -> int:
    return zlib.crc32(text.encode())


def sample_by_hash(items: Iterable[Item], count: int, text_of: Callable[[Item], str]) -> list[Item]:
    """The `count` items whose texts have the lowest hashes, in that order. Of equal texts, the last one counts."""
    sample: dict[str, Item] = {}
    stream = iter(items)
    while chunk := list(islice(stream, 10 * count)):  # Only a chunk is in memory at a time.
        candidates = sample | {text_of(item): item for item in chunk}
        sample = {text: candidates[text] for text in heapq.nsmallest(count, candidates, key=text_hash)}
    return list(sample.values())
