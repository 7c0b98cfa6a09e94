"""Batches for this host, which Grain prefetches on a thread."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from jax_mlm.data.pipeline.rows import Rows, take_grouped
from jax_mlm.text.batch import Batch

PREFETCH = 8


def assemble(rows: Rows, numbers: np.ndarray) -> Batch:
    """The rows with these numbers, in their shape `[microbatches, rows]`. -1 gives a row of padding."""
    flat = numbers.ravel().astype(np.int64)
    batch = take_grouped(rows, np.minimum(flat, 0), lambda _, chosen: rows.take(flat[chosen]))
    batch["index"] = np.stack(np.divmod(np.maximum(flat, 0), 1 << 32), -1).astype(np.uint32)
    return {name: array.reshape(*numbers.shape, -1) for name, array in batch.items()}


@contextmanager
def batches(steps: range, make: Callable[[int], Batch]) -> Iterator[Iterator[Batch]]:
    """`make(step)` for each of `steps`."""
    import grain  # It takes a second to import, and only training needs it.

    dataset = grain.MapDataset.source(steps).map(make)
    # There is only one thread, because one window of blocks is in memory and the steps must read it in order.
    iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCH)))
    try:
        yield iterator
    finally:
        iterator.close()
