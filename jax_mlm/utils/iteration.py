"""Iterating over work that runs on the devices."""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any


def one_behind(launched: Iterable[Any]) -> Iterator[Any]:
    """Yields each item once the next has been started, so that the devices work while the host reads a result."""
    return (item for item, _ in pairwise(chain(launched, [None])))
