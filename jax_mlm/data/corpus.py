"""All of a run's cached text, as training rows, validation rows and statistics."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_mlm.data.cache.format import Cache, Tokens
from jax_mlm.data.config import DataConfig, shares_by_size
from jax_mlm.data.held_out import HELD_OUT
from jax_mlm.data.pipeline.rows import CachedBlock, MixedRows, Rows, ShuffledRows, block_rows, packing_efficiency
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.removals import Removals, merged_removals
from jax_mlm.text.batch import RowLayout
from jax_mlm.text.examples import DatasetStats, Example
from jax_mlm.utils import InputError

SAMPLED_BLOCKS = 32  # Frequencies and lengths are counted in at most so many blocks.
SOURCE_WINDOW = 16  # Blocks. A small window keeps the memory small when many sources are validated.
MAX_UNKNOWN_SHARE = 0.01
MIN_BYTES_PER_TOKEN = 1.8
_UNSAFE_IN_NAME = re.compile(r"[^\w.-]+|^\.+")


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
    def _training_caches(self) -> Sequence[Cache]:
        return self.caches[: len(self.config.train)]

    @property
    def _validation_caches(self) -> Sequence[Cache]:
        return self.caches[len(self.config.train) :]

    @property
    def training_blocks(self) -> list[CachedBlock]:
        return _blocks_of(self._training_caches, held_out=False)

    @property
    def validation_blocks(self) -> list[CachedBlock]:
        """What is held out of the training sources, and all of the validation sources."""
        return _blocks_of(self._training_caches, held_out=True) + _blocks_of(self._validation_caches, held_out=False)

    @property
    def _blocks_by_source(self) -> list[list[CachedBlock]]:
        return [_blocks_of([cache], held_out=False) for cache in self._training_caches]

    @property
    def mixture(self) -> list[tuple[list[CachedBlock], float]]:
        """Each source's blocks and its share of the rows. Sources that are not mixed are shuffled as one group."""
        by_source = self._blocks_by_source
        tokens = [sum(block.tokens for _, block in blocks) for blocks in by_source]
        shares = self.config.shares(tokens)
        if shares is None:
            return [(self.training_blocks, 1.0)]
        return list(zip(by_source, shares, strict=True))

    def source_statistics(self, layout: RowLayout | None) -> list[dict[str, Any]]:
        """For each training source: its `path`, `documents`, `tokens`, `rows`, and `share` of the rows of a run."""
        by_source = [_statistics(blocks, layout) for blocks in self._blocks_by_source]
        shares = self.config.shares([counts["tokens"] for counts in by_source])
        if shares is None:
            shares = shares_by_size([counts["rows"] for counts in by_source], temperature=1)
        statistics = []
        for source, counts, share in zip(self.config.train, by_source, shares, strict=True):
            sizes = {name: counts[name] for name in ("documents", "tokens", "rows")}
            statistics.append({"path": source.path, "share": share, **sizes})
        return statistics

    def training_rows(self, layout: RowLayout | None, seed: int) -> Rows:
        """Rows of packed documents or, with no `layout`, of one example each."""
        mixture = self.mixture
        window = self.config.shuffle_blocks
        sources = [ShuffledRows(blocks, layout, (seed, number), window) for number, (blocks, _) in enumerate(mixture)]
        if len(sources) == 1:
            return sources[0]
        return MixedRows(sources, [share for _, share in mixture])

    def training_examples(self) -> list[Example]:
        """In fine-tuning, all of them, in the sources' order."""
        blocks = [cache.read_examples(block) for cache, block in self.training_blocks]
        return [block[number] for block in blocks for number in range(len(block))]

    def validation_rows(self, layout: RowLayout | None) -> Rows | None:
        """The held-out rows, in an order that does not depend on the run's seed."""
        blocks = self.validation_blocks
        return ShuffledRows(blocks, layout, (0,), self.config.shuffle_blocks) if blocks else None

    def validation_rows_by_source(self, layout: RowLayout) -> dict[str, Rows]:
        """The held-out rows of each source by a short name, if more than one source has any."""
        if self.config.validation:
            sources = self.config.validation
            by_source = [_blocks_of([cache], held_out=False) for cache in self._validation_caches]
        else:
            sources = self.config.train
            by_source = [_blocks_of([cache], held_out=True) for cache in self._training_caches]
        names = _short_names([source.path for source in sources])
        rows: dict[str, Rows] = {}
        for name, blocks in zip(names, by_source, strict=True):
            if blocks:
                rows[name] = ShuffledRows(blocks, layout, (0,), SOURCE_WINDOW)
        return rows if len(rows) > 1 else {}

    def document_lengths(self) -> np.ndarray:
        """The tokens of each training document in a sample of the blocks."""
        return np.concatenate([cache.read(block).lengths for cache, block in _sampled(self.training_blocks)])

    def sample(self, tokens: int) -> list[Tokens]:
        """Evenly spaced training blocks with about so many `tokens`, of which each source has its share."""
        chosen = []
        for blocks, share in self.mixture:
            wanted = share * tokens / sum(block.tokens for _, block in blocks)
            chosen += _sampled(blocks, min(math.ceil(wanted * len(blocks)), math.ceil(share * SAMPLED_BLOCKS)))
        return [cache.read(block) for cache, block in chosen]

    def unigram_losses(self, vocab_size: int) -> np.ndarray:
        """Each token's loss `[vocab_size]` under the training frequencies, with add-one smoothing."""

        def count_tokens(cached: CachedBlock) -> np.ndarray:
            cache, block = cached
            return np.bincount(cache.read(block).tokens, minlength=vocab_size)

        probs = np.zeros(vocab_size)
        with ThreadPoolExecutor(8) as pool:
            for blocks, share in self.mixture:
                counts = 1 + sum(pool.map(count_tokens, _sampled(blocks)))
                probs += share * counts / np.sum(counts)
        return -np.log(probs).astype(np.float32)

    def statistics(self, layout: RowLayout | None) -> dict[str, Any]:
        """The sizes of the training and the validation text, and what was skipped or removed."""
        removed = merged_removals(cache.removed for cache in self.caches)
        removed_counts = dict.fromkeys(self.config.cleaning_stages, 0) | _removed_counts(removed)
        return {
            **_statistics(self.training_blocks, layout),
            "empty": sum(cache.empty for cache in self.caches),
            "broken": sum(cache.broken for cache in self.caches),
            "validation": _statistics(self.validation_blocks, layout) if self.validation_blocks else None,
            "removed": removed_counts,
            "removed_examples": {stage: entry["examples"] for stage, entry in removed.items()},
        }

    def notes(self, character_level: bool) -> list[str]:
        """What the readers guessed or skipped, what was removed, and whether the tokenizer fits the text."""
        notes = []
        for source, cache in zip(self.config.sources, self.caches, strict=True):
            for note in (*_reading_notes(cache), *_tokenizer_notes(cache, character_level), *_removal_notes(cache)):
                notes.append(f"{source.path}: {note}")
        return notes


def _sampled(blocks: list[CachedBlock], most: int = SAMPLED_BLOCKS) -> list[CachedBlock]:
    return blocks[:: math.ceil(len(blocks) / max(most, 1))]


def _reading_notes(cache: Cache) -> list[str]:
    return ReadStats(Counter(cache.notes), cache.empty, cache.broken).remarks()


def _tokenizer_notes(cache: Cache, character_level: bool) -> Iterator[str]:
    tokens = sum(block.tokens for block in cache.blocks)
    unknown = sum(block.unknown for block in cache.blocks)
    text_bytes = sum(block.text_bytes for block in cache.blocks)
    too_fine = text_bytes < MIN_BYTES_PER_TOKEN * tokens and not character_level
    if unknown > MAX_UNKNOWN_SHARE * tokens or too_fine:
        figures = f"{unknown / tokens:.1%} unknown tokens, {text_bytes / tokens:.1f} bytes a token"
        yield f"Warning: the tokenizer fits this text badly ({figures}). Train a new or larger one on it"


def _removal_notes(cache: Cache) -> Iterator[str]:
    removed = _removed_counts(cache.removed)
    copies = removed.pop(HELD_OUT, 0)
    if copies:
        yield f"{copies:,} record(s) are left out of training, because the held-out text has them too"
    cleaned = sum(removed.values())
    kept = sum(block.documents for block in cache.blocks)
    if cleaned > kept:
        yield f"Warning: cleaning removed {cleaned / (cleaned + kept):.0%} of its documents"


def _removed_counts(removals: Removals) -> dict[str, int]:
    return {stage: entry["documents"] for stage, entry in removals.items()}


def _why_empty(path: str, cache: Cache) -> str:
    if HELD_OUT in cache.removed:
        advice = "Name other text as data.validation, or leave that key out to have a part held out"
        return f"all of {path} is also held out, so nothing is left to train on. {advice}"
    reasons = _reading_notes(cache)
    reasons += [f"{count:,} removed by {stage}" for stage, count in _removed_counts(cache.removed).items()]
    return f"{path} has no text ({'; '.join(reasons) or 'it is empty'})"


def stats_of(caches: Sequence[Cache]) -> DatasetStats:
    blocks = [block for cache in caches for block in cache.blocks]
    labels = tuple(sorted({label for block in blocks for label in block.labels}))
    return DatasetStats(
        labels,
        fewest=min(block.fewest_texts for block in blocks),
        most=max(block.most_texts for block in blocks),
        longest_answer=max(block.longest_answer for block in blocks),
    )


def label_counts(caches: Sequence[Cache]) -> tuple[Counter[str], bool]:
    """How often each label occurs in the examples, held out or not, and whether any has other than one label."""
    counts: Counter[str] = Counter()
    multi_label = False
    for cache in caches:
        for block in cache.blocks:
            if not block.labels:
                continue
            for labels in cache.read_examples(block).labels:
                counts.update(labels)
                if len(labels) != 1:
                    multi_label = True
    return counts, multi_label


def _short_names(paths: Sequence[str]) -> list[str]:
    """The paths without the folders and names that all of them share, in characters that every tracker accepts."""
    split_paths = [path.rstrip("/").split("/") for path in paths]
    for end in (0, -1):
        while all(len(parts) > 1 and parts[end] == split_paths[0][end] for parts in split_paths):
            for parts in split_paths:
                del parts[end]
    names = ["/".join(_UNSAFE_IN_NAME.sub("_", part) for part in parts if part) for parts in split_paths]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]


def _blocks_of(caches: Sequence[Cache], held_out: bool) -> list[CachedBlock]:
    return [(cache, block) for cache in caches for block in cache.blocks if block.held_out == held_out]


def _statistics(blocks: Sequence[CachedBlock], layout: RowLayout | None) -> dict[str, Any]:
    entries = [block for _, block in blocks]
    tokens = sum(block.tokens for block in entries)
    return {
        "documents": sum(block.documents for block in entries),
        "tokens": tokens,
        "rows": int(block_rows(blocks, layout).sum()),
        "packing_efficiency": None if layout is None else packing_efficiency(blocks, layout),
        "bytes_per_token": sum(block.text_bytes for block in entries) / tokens,
        "unknown_share": sum(block.unknown for block in entries) / tokens,
    }
