"""All of a run's cached text, as training rows, validation rows and statistics."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_mlm.data.cache.format import Cache
from jax_mlm.data.config import DataConfig
from jax_mlm.data.pipeline.packing import filled_positions
from jax_mlm.data.pipeline.rows import CachedBlock, MixedRows, Rows, ShuffledRows, block_rows
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.text.batch import RowLayout
from jax_mlm.text.examples import DatasetStats
from jax_mlm.utils import require

UNIGRAM_BLOCKS = 32
MAX_UNKNOWN_SHARE = 0.01
MIN_BYTES_PER_TOKEN = 1.8


@dataclass(frozen=True)
class Corpus:
    """`caches` has one entry for each of `config.sources`."""

    config: DataConfig
    caches: Sequence[Cache]

    def __post_init__(self) -> None:
        for source, cache in zip(self.config.sources, self.caches, strict=True):
            skipped = f"{cache.empty} empty and {cache.broken} broken records"
            require(_blocks_of([cache], held_out=False), f"{source.path} has no text ({skipped})")

    @property
    def _training(self) -> Sequence[Cache]:
        return self.caches[: len(self.config.train)]

    @property
    def training_blocks(self) -> list[CachedBlock]:
        return _blocks_of(self._training, held_out=False)

    @property
    def validation_blocks(self) -> list[CachedBlock]:
        separate = self.caches[len(self._training) :]
        return _blocks_of(self._training, held_out=True) + _blocks_of(separate, held_out=False)

    @property
    def mixture(self) -> list[tuple[list[CachedBlock], float]]:
        """Each source's blocks and its share of the rows. Without weights, all sources are shuffled as one group."""
        weights = [source.weight for source in self.config.train if source.weight]
        if not weights:
            return [(self.training_blocks, 1.0)]
        return [(_blocks_of([self.caches[n]], False), weight / sum(weights)) for n, weight in enumerate(weights)]

    def training_rows(self, layout: RowLayout | None, seed: int) -> Rows:
        window = self.config.shuffle_blocks
        rows = [ShuffledRows(blocks, layout, (seed, n), window) for n, (blocks, _) in enumerate(self.mixture)]
        return rows[0] if len(rows) == 1 else MixedRows(rows, [share for _, share in self.mixture])

    def validation_rows(self, layout: RowLayout | None) -> Rows | None:
        """The held-out rows, in an order that does not depend on the run's seed."""
        blocks = self.validation_blocks
        return ShuffledRows(blocks, layout, (0,), self.config.shuffle_blocks) if blocks else None

    def unigram_losses(self, vocab_size: int) -> np.ndarray:
        """Each token's loss `[vocab_size]` under the training frequencies, with add-one smoothing."""

        def count(cached: CachedBlock) -> np.ndarray:
            return np.bincount(cached[0].read(cached[1]).tokens, minlength=vocab_size)

        probs = np.zeros(vocab_size)
        with ThreadPoolExecutor(8) as pool:
            for blocks, share in self.mixture:
                counts = 1 + sum(pool.map(count, blocks[:: -(-len(blocks) // UNIGRAM_BLOCKS)]))
                probs += share * counts / np.sum(counts)
        return -np.log(probs).astype(np.float32)

    def statistics(self, layout: RowLayout | None) -> dict[str, Any]:
        skipped = {name: sum(getattr(cache, name) for cache in self.caches) for name in ("empty", "broken")}
        validation = _statistics(self.validation_blocks, layout) if self.validation_blocks else None
        return _statistics(self.training_blocks, layout) | skipped | {"validation": validation}

    def notes(self) -> list[str]:
        """What the readers guessed or skipped, and whether the tokenizer fits."""
        notes = []
        for source, cache in zip(self.config.sources, self.caches, strict=True):
            own = ReadStats(Counter(cache.notes), cache.empty, cache.broken).remarks()
            tokens, unknown, size = (_total(cache.blocks, name) for name in ("tokens", "unknown", "text_bytes"))
            if unknown > MAX_UNKNOWN_SHARE * tokens or size < MIN_BYTES_PER_TOKEN * tokens:
                figures = f"{unknown / tokens:.1%} unknown tokens, {size / tokens:.1f} bytes a token"
                own.append(f"Warning: the tokenizer fits this text badly ({figures}). Train a new or larger one on it")
            notes += [f"{source.path}: {note}" for note in own]
        return notes


def stats_of(caches: Sequence[Cache]) -> DatasetStats:
    blocks = [block for cache in caches for block in cache.blocks]
    labels = tuple(sorted({label for block in blocks for label in block.labels}))
    return DatasetStats(labels, min(block.fewest_texts for block in blocks), max(block.most_texts for block in blocks))


def label_counts(caches: Sequence[Cache]) -> tuple[Counter[str], bool]:
    """How often each label occurs in the examples, held out or not, and whether any has other than one label."""
    counts, several = Counter[str](), False
    for stored in (cache.read_examples(block) for cache in caches for block in cache.blocks if block.labels):
        counts.update(label for labels in stored.labels for label in labels)
        several = several or any(len(labels) != 1 for labels in stored.labels)
    return counts, several


def _blocks_of(caches: Sequence[Cache], held_out: bool) -> list[CachedBlock]:
    return [(cache, block) for cache in caches for block in cache.blocks if block.held_out == held_out]


def _total(entries: Sequence[Any], name: str) -> int:
    return sum(getattr(entry, name) for entry in entries)


def _statistics(blocks: Sequence[CachedBlock], layout: RowLayout | None) -> dict[str, Any]:
    entries = [block for _, block in blocks]
    documents, tokens = _total(entries, "documents"), _total(entries, "tokens")
    counts = np.array([(block.tokens, block.documents) for _, block in blocks]).T
    rows = int(block_rows(blocks, layout).sum())
    filled = None if layout is None else float(filled_positions(layout, *counts).sum()) / (rows * layout.length)
    return {
        "documents": documents,
        "tokens": tokens,
        "rows": rows,
        "packing_efficiency": filled,
        "bytes_per_token": _total(entries, "text_bytes") / tokens,
        "unknown_share": _total(entries, "unknown") / tokens,
    }
