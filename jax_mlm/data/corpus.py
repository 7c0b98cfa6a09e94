"""All of a run's cached text, as training rows, validation rows and statistics."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_mlm.data.cache.format import Cache
from jax_mlm.data.config import DataConfig, shares_by_size
from jax_mlm.data.held_out import HELD_OUT
from jax_mlm.data.pipeline.packing import filled_positions
from jax_mlm.data.pipeline.rows import CachedBlock, MixedRows, Rows, ShuffledRows, block_rows
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.removals import merged_removals
from jax_mlm.text.batch import RowLayout
from jax_mlm.text.examples import DatasetStats
from jax_mlm.utils import InputError

UNIGRAM_BLOCKS = 32
SOURCE_WINDOW = 16
MAX_UNKNOWN_SHARE = 0.01
MIN_BYTES_PER_TOKEN = 1.8


@dataclass(frozen=True)
class Corpus:
    """`caches` has one entry for each of `config.sources`."""

    config: DataConfig
    caches: Sequence[Cache]

    def __post_init__(self) -> None:
        for source, cache in zip(self.config.sources, self.caches, strict=True):
            if not _blocks_of([cache], held_out=False):
                raise InputError(_why_empty(source.path, cache))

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
        """Each source's blocks and its share of the rows. Sources that are not mixed are shuffled as one group."""
        each = [_blocks_of([cache], held_out=False) for cache in self._training]
        shares = self.config.shares([sum(block.tokens for _, block in blocks) for blocks in each])
        return list(zip(each, shares, strict=True)) if shares else [(self.training_blocks, 1.0)]

    def source_statistics(self, layout: RowLayout | None) -> list[dict[str, Any]]:
        """For each training source: its `path`, `documents`, `tokens`, `rows`, and `share` of the rows of a run."""
        each = [_statistics(_blocks_of([cache], held_out=False), layout) for cache in self._training]
        shares = self.config.shares([own["tokens"] for own in each]) or shares_by_size([x["rows"] for x in each], 1)
        return [
            {"path": source.path, "share": share} | {name: own[name] for name in ("documents", "tokens", "rows")}
            for source, own, share in zip(self.config.train, each, shares, strict=True)
        ]

    def training_rows(self, layout: RowLayout | None, seed: int) -> Rows:
        window = self.config.shuffle_blocks
        rows = [ShuffledRows(blocks, layout, (seed, n), window) for n, (blocks, _) in enumerate(self.mixture)]
        return rows[0] if len(rows) == 1 else MixedRows(rows, [share for _, share in self.mixture])

    def validation_rows(self, layout: RowLayout | None) -> Rows | None:
        """The held-out rows, in an order that does not depend on the run's seed."""
        blocks = self.validation_blocks
        return ShuffledRows(blocks, layout, (0,), self.config.shuffle_blocks) if blocks else None

    def validation_rows_by_source(self, layout: RowLayout) -> dict[str, Rows]:
        """The held-out rows of each source by a short name, if more than one source has any."""
        sources, caches = self.config.validation or self.config.train, self.caches[len(self._training) :]
        each = [_blocks_of([cache], held_out=not caches) for cache in caches or self._training]
        named = zip(_short_names([source.path for source in sources]), each, strict=True)
        # A window of few blocks keeps the memory small when there are many sources.
        rows: dict[str, Rows] = {name: ShuffledRows(own, layout, (0,), SOURCE_WINDOW) for name, own in named if own}
        return rows if len(rows) > 1 else {}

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
        removed = merged_removals(cache.removed for cache in self.caches)
        cleaning = {
            "removed": dict.fromkeys(self.config.cleaning_stages, 0)
            | {x: own["documents"] for x, own in removed.items()},
            "removed_examples": {stage: own["examples"] for stage, own in removed.items()},
        }
        return _statistics(self.training_blocks, layout) | skipped | {"validation": validation} | cleaning

    def notes(self, character_level: bool) -> list[str]:
        """What the readers guessed or skipped, and whether the tokenizer fits, unless it is meant to spell."""
        notes = []
        for source, cache in zip(self.config.sources, self.caches, strict=True):
            own = _remarks(cache)
            tokens, unknown, size = (_total(cache.blocks, name) for name in ("tokens", "unknown", "text_bytes"))
            too_fine = size < MIN_BYTES_PER_TOKEN * tokens and not character_level
            if unknown > MAX_UNKNOWN_SHARE * tokens or too_fine:
                figures = f"{unknown / tokens:.1%} unknown tokens, {size / tokens:.1f} bytes a token"
                own.append(f"Warning: the tokenizer fits this text badly ({figures}). Train a new or larger one on it")
            removed = {stage: counted["documents"] for stage, counted in cache.removed.items()}
            if copies := removed.pop(HELD_OUT, 0):
                own.append(f"{copies:,} record(s) are left out of training, because the held-out text has them too")
            kept, cleaned = _total(cache.blocks, "documents"), sum(removed.values())
            if cleaned > kept:
                own.append(f"Warning: cleaning removed {cleaned / (cleaned + kept):.0%} of its documents")
            notes += [f"{source.path}: {note}" for note in own]
        return notes


def _remarks(cache: Cache) -> list[str]:
    return ReadStats(Counter(cache.notes), cache.empty, cache.broken).remarks()


def _why_empty(path: str, cache: Cache) -> str:
    if HELD_OUT in cache.removed:
        advice = "Name other text as data.validation, or leave that key out to have a part held out"
        return f"all of {path} is also held out, so nothing is left to train on. {advice}"
    removed = [f"{own['documents']:,} removed by {stage}" for stage, own in cache.removed.items()]
    return f"{path} has no text ({'; '.join([*_remarks(cache), *removed]) or 'it is empty'})"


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


def _short_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folders and names that all of them share, in characters that every tracker accepts."""
    parts = [path.rstrip("/").split("/") for path in paths]
    for end in (0, -1):
        while all(len(own) > 1 and own[end] == parts[0][end] for own in parts):
            parts = [own[1:] if end == 0 else own[:-1] for own in parts]
    names = ["/".join(re.sub(r"[^\w.-]+|^\.+", "_", name) for name in own if name) for own in parts]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]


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
