"""Rows as a pure function of (seed, row number), so that resuming is a seek on any number of hosts.

Each epoch shuffles the blocks, then the documents and rows within a window of blocks. A global shuffle would need one
bucket request per row. The shuffles use RandomState, whose stream NumPy keeps the same in every version.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from jax_mlm.data.cache.format import Block, Cache, StoredExamples
from jax_mlm.data.pipeline.packing import ShuffleBuffer, empty_rows, filled_positions, row_count
from jax_mlm.data.pipeline.whole_packing import Size, WholeBuffer, size_of
from jax_mlm.text.batch import Batch, RowLayout
from jax_mlm.text.examples import Example

CachedBlock = tuple[Cache, Block]
MIXTURE_PERIOD = 1 << 16  # The order in which a mixture takes from its sources repeats after about so many rows.
PREFETCH = 8  # Batches.


class Rows(Protocol):
    per_epoch: int

    def take(self, numbers: np.ndarray) -> Batch:
        """These rows, as `[len(numbers), ...]` arrays. Numbers past `per_epoch` lie in later epochs."""

    def empty(self, count: int) -> Batch:
        """Rows of padding."""


def take_grouped(rows: Rows, groups: np.ndarray, take: Callable[[int, np.ndarray], Batch]) -> Batch:
    """Fills rows from `take(group, which rows)`, once per group; a negative group leaves them empty."""
    batch = rows.empty(len(groups))
    for group in np.unique(groups[groups >= 0]):
        chosen = groups == group
        for name, taken in take(int(group), chosen).items():
            batch[name][chosen] = taken
    return batch


def block_rows(blocks: Sequence[CachedBlock], layout: RowLayout | None) -> np.ndarray:
    """How many rows each block gives."""
    if layout is None:
        return np.array([block.documents for _, block in blocks])
    return np.array([size.rows for size in _sizes(blocks, layout)])


def packing_efficiency(blocks: Sequence[CachedBlock], layout: RowLayout) -> float:
    """The share of the rows' positions that are not padding."""
    rows, filled = np.sum(_sizes(blocks, layout), 0)
    return float(filled / (rows * layout.length))


def _are_whole(blocks: Sequence[CachedBlock]) -> bool:
    """Blocks that are shuffled together are packed alike."""
    return any(block.whole for _, block in blocks)


def _sizes(blocks: Sequence[CachedBlock], layout: RowLayout) -> list[Size]:
    if _are_whole(blocks):
        return [size_of(cache, block, layout) for cache, block in blocks]
    tokens, documents = np.array([(block.tokens, block.documents) for _, block in blocks]).T
    return list(map(Size, row_count(layout, tokens, documents), filled_positions(layout, tokens, documents)))


class ExampleBuffer:
    """Blocks of examples in an order drawn from `random`."""

    def __init__(self, blocks: Sequence[StoredExamples], random: np.random.RandomState) -> None:
        self.blocks = blocks
        self.starts = np.cumsum([0, *map(len, blocks)])
        self.order = random.permutation(self.starts[-1])

    def rows(self, numbers: np.ndarray) -> Batch:
        places = self.order[numbers]
        blocks = np.searchsorted(self.starts, places, "right") - 1
        within = places - self.starts[blocks]
        examples = (self.blocks[block][number] for block, number in zip(blocks, within, strict=True))
        return {"examples": np.fromiter(examples, object, len(numbers))}


class ShuffledRows:
    """Rows that are shuffled anew in each epoch. With no `layout`, a row is one example, under the key "examples"."""

    def __init__(
        self, blocks: Sequence[CachedBlock], layout: RowLayout | None, seed: Sequence[int], window: int
    ) -> None:
        self.blocks = blocks
        self.layout = layout
        self.seed = seed
        self._block_rows = block_rows(blocks, layout)
        self.per_epoch = int(self._block_rows.sum())
        self._windows_per_epoch = math.ceil(len(blocks) / window)
        self._pool = ThreadPoolExecutor(16, "jax_mlm_blocks")
        # The cache holds the blocks of two windows: the current one, and the next one, which is prefetched.
        self._read = lru_cache(2 * window)(self._start_reading)
        self._plan = lru_cache(2)(self._make_plan)
        self._buffer = lru_cache(1)(self._make_buffer)

    def take(self, numbers: np.ndarray) -> Batch:
        epochs, within_epoch = np.divmod(numbers, self.per_epoch)
        windows = np.empty_like(numbers)  # They are numbered through all epochs.
        within_window = np.empty_like(numbers)
        for epoch in np.unique(epochs):
            chosen = epochs == epoch
            _, first_rows = self._plan(int(epoch))
            window = np.searchsorted(first_rows, within_epoch[chosen], "right") - 1
            windows[chosen] = epoch * self._windows_per_epoch + window
            within_window[chosen] = within_epoch[chosen] - first_rows[window]
        return take_grouped(self, windows, lambda window, chosen: self._buffer(window).rows(within_window[chosen]))

    def empty(self, count: int) -> Batch:
        return {"examples": np.empty(count, object)} if self.layout is None else empty_rows(self.layout, count)

    def _make_plan(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Each window's blocks, and its first row."""
        order = np.random.RandomState([*self.seed, epoch]).permutation(len(self.blocks))
        windows = np.array_split(order, self._windows_per_epoch)
        window_rows = [self._block_rows[blocks].sum() for blocks in windows]
        return windows, np.cumsum([0, *window_rows[:-1]])

    def _start_reading(self, block: int) -> Future[Any]:
        cache, entry = self.blocks[block]
        return self._pool.submit(cache.read_examples if self.layout is None else cache.read, entry)

    def _read_window(self, number: int) -> list[Future[Any]]:
        epoch, window = divmod(number, self._windows_per_epoch)
        windows, _ = self._plan(epoch)
        return [self._read(int(block)) for block in windows[window]]

    def _make_buffer(self, number: int) -> ShuffleBuffer | WholeBuffer | ExampleBuffer:
        blocks = [future.result() for future in self._read_window(number)]
        self._read_window(number + 1)  # It is read in the background while this one is used.
        epoch, window = divmod(number, self._windows_per_epoch)
        random = np.random.RandomState([*self.seed, epoch, window])
        if self.layout is None:
            return ExampleBuffer(blocks, random)
        buffer = WholeBuffer if _are_whole(self.blocks) else ShuffleBuffer
        return buffer(blocks, self.layout, random)


class ListedExamples:
    """Examples that are in memory, as rows that are shuffled anew in each epoch."""

    def __init__(self, examples: Sequence[Example], seed: int) -> None:
        self.examples = examples
        self.per_epoch = len(examples)
        self._order = lru_cache(2)(lambda epoch: np.random.RandomState([seed, epoch]).permutation(len(examples)))

    def take(self, numbers: np.ndarray) -> Batch:
        places = (divmod(number, self.per_epoch) for number in numbers.tolist())
        examples = (self.examples[self._order(epoch)[within]] for epoch, within in places)
        return {"examples": np.fromiter(examples, object, len(numbers))}

    def empty(self, count: int) -> Batch:
        return {"examples": np.empty(count, object)}


class MixedRows:
    """Interleaves sources evenly, each taking its weight's share of the rows."""

    def __init__(self, sources: Sequence[Rows], weights: Sequence[float]) -> None:
        self.sources = sources
        self.per_epoch = sum(source.per_epoch for source in sources)
        shares = np.array(weights) / sum(weights)
        self._rows_per_period = np.maximum(1, np.round(shares * MIXTURE_PERIOD)).astype(np.int64)
        # For each slot of a period: its source, and its rank among that source's slots.
        owners = np.repeat(np.arange(len(sources)), self._rows_per_period)
        ranks = np.concatenate([np.arange(count) for count in self._rows_per_period])
        # Each source's slots are spread evenly from 0 to 1, and sorting by that position interleaves the sources.
        order = np.argsort((ranks + 0.5) / self._rows_per_period[owners], kind="stable")
        self._owners = owners[order]
        self._ranks = ranks[order]

    def take(self, numbers: np.ndarray) -> Batch:
        periods, slots = np.divmod(numbers, len(self._owners))
        owners = self._owners[slots]
        within_source = periods * self._rows_per_period[owners] + self._ranks[slots]
        return take_grouped(self, owners, lambda owner, chosen: self.sources[owner].take(within_source[chosen]))

    def empty(self, count: int) -> Batch:
        return self.sources[0].empty(count)


def assemble(rows: Rows, numbers: np.ndarray) -> Batch:
    """The rows with these numbers, in their shape `[microbatches, rows]`. -1 gives a row of padding."""
    flat = numbers.ravel().astype(np.int64)
    groups = np.where(flat < 0, -1, 0)
    batch = take_grouped(rows, groups, lambda _, chosen: rows.take(flat[chosen]))
    # A row's number seeds its randomness in `row_keys`. It is split, because JAX's integers have 32 bits by default.
    high_bits, low_bits = np.divmod(np.maximum(flat, 0), 1 << 32)
    batch["index"] = np.stack([high_bits, low_bits], -1).astype(np.uint32)
    return {name: array.reshape(*numbers.shape, -1) for name, array in batch.items()}


@contextmanager
def batches(steps: range, make: Callable[[int], Batch]) -> Iterator[Iterator[Batch]]:
    """An iterator over `make(step)` for each of `steps`. A background thread prefetches the batches."""
    import grain  # It takes a second to import, and only training needs it.

    dataset = grain.MapDataset.source(steps).map(make)
    # There is only one thread, because one window of blocks is in memory and the steps must read it in order.
    iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=PREFETCH)))
    try:
        yield iterator
    finally:
        iterator.close()
