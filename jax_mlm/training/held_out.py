"""The held-out data, as batches. They come in a few groups, from whose differences a loss gets its interval."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jax.sharding import Mesh

from jax_mlm.data import Rows, assemble
from jax_mlm.parallel.sharding import BatchPlacement, microbatch_count
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import Example

GROUPS = 8
SOURCE_ROWS = 64  # Each source's own loss is measured on at least this many rows, if it has them.
EMPTY_ROW = -1  # The row number that `assemble` fills with padding.


class HeldOutBatch(NamedTuple):
    group: int
    batch: Batch  # `[microbatches, rows, ...]` on the host.
    examples: Sequence[Example] = ()  # For a task: what the batch holds.


@dataclass(frozen=True)
class HeldOutSet:
    size: int  # The number of examples, or in pre-training of rows.
    batches: Callable[[], Iterable[HeldOutBatch]]
    place: Callable[[Batch], Batch]  # It puts a batch on the devices.
    unigram_losses: np.ndarray | None = None  # For documents: each token's loss `[vocabulary]` under the baseline.


def group_bounds(count: int) -> Iterable[tuple[int, int]]:
    """The start and stop of each group. They do not depend on the batch size, so neither do the intervals."""
    edges = np.linspace(0, count, min(count, GROUPS) + 1).astype(int)
    return pairwise(edges.tolist())


def held_out_rows(
    rows: Rows | None, limit: int, mesh: Mesh, device_rows: int, unigram_losses: np.ndarray | None
) -> HeldOutSet | None:
    """The first `limit` rows, if there are any. Each is scored once, with the same mask at any batch size.

    A batch holds one group, and a device takes at most `device_rows` of its rows at once.
    """
    if rows is None:
        return None
    count = min(limit, rows.per_epoch)
    group_size = math.ceil(count / GROUPS)
    placement = BatchPlacement(mesh, group_size, microbatch_count(group_size, mesh.size, device_rows))

    def batches() -> Iterator[HeldOutBatch]:
        for group, (start, stop) in enumerate(group_bounds(count)):
            numbers = start + placement.local_rows
            yield HeldOutBatch(group, assemble(rows, np.where(numbers < stop, numbers, EMPTY_ROW)))

    return HeldOutSet(count, batches, placement.place, unigram_losses)


def held_out_by_source(sources: Mapping[str, Rows], limit: int, mesh: Mesh, device_rows: int) -> dict[str, HeldOutSet]:
    """The sources share `limit` rows."""
    sets = {}
    for name, rows in sources.items():
        held_out = held_out_rows(rows, max(limit // len(sources), SOURCE_ROWS), mesh, device_rows, None)
        if held_out:
            sets[name] = held_out
    return sets
