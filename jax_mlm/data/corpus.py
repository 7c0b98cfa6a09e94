"""All of a job's text: the tokenizer and caches made from its sources, and what is derived from them."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from jax_mlm.batch import RowLayout
from jax_mlm.data.cache import FORMAT, Cache
from jax_mlm.data.config import DataConfig, Source
from jax_mlm.data.hub_datasets import HubUnreachableError
from jax_mlm.data.packing import filled_places
from jax_mlm.data.prepare import Preparation, sample_text
from jax_mlm.data.readers.streams import Tally
from jax_mlm.data.rows import MixedRows, Rows, Shelved, ShuffledRows, block_rows
from jax_mlm.data.sources import OpenSource, Part, open_source
from jax_mlm.errors import require
from jax_mlm.examples import Survey
from jax_mlm.monitor import Hosts, Monitor
from jax_mlm.storage import Path, as_path, digest, read_json, write_json
from jax_mlm.tokenizer import Tokenizer, read_tokenizer, train_tokenizer

SAMPLE_PER_ENTRY = 2000  # Characters of text for each entry of a trained vocabulary.
MAX_SAMPLE = 200_000_000
UNIGRAM_BLOCKS = 32
MAX_UNKNOWN_SHARE = 0.01
MIN_BYTES_PER_TOKEN = 1.8


def default_cache_dir() -> Path:
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jax_mlm"


def holdout_share(config: DataConfig) -> float:
    return 0.0 if config.validation else config.holdout


@dataclass(frozen=True)
class Workshop:
    """Makes tokenizers and caches under `root`, each once, named by everything that went into it."""

    root: Path
    hosts: Hosts
    monitor: Monitor

    def open(self, source: Source) -> OpenSource:
        """`open_source`, but a listing from the Hub is kept, so that what was prepared can be found with no network."""
        listing = self.root / "listings" / f"{digest(asdict(replace(source, weight=None)))}.json"
        try:
            opened = open_source(source, self.monitor)
        except HubUnreachableError as error:
            if not listing.exists():
                raise
            kept = read_json(listing)
            self.monitor.note(f"The Hub cannot be reached, so what was prepared from {kept['pinned']} is used.")
            parts = [Part(size, partial(_unreadable, error)) for size in kept["sizes"]]
            return OpenSource(source.path, parts, kept["fingerprint"], kept["extent"], pinned=kept["pinned"])
        if opened.pinned and self.hosts.leads:
            known = {name: getattr(opened, name) for name in ("fingerprint", "extent", "pinned")}
            write_json(listing, known | {"sizes": [part.size for part in opened.parts]})
        return opened

    def tokenizer(self, sources: Sequence[OpenSource], size: int, holdout: float) -> Tokenizer:
        folder = self.root / "tokenizers" / digest([FORMAT, [source.fingerprint for source in sources], size, holdout])
        if self.hosts.leads and not (folder / "tokenizer.json").exists():
            sample = sample_text(sources, min(size * SAMPLE_PER_ENTRY, MAX_SAMPLE), holdout, self.monitor)
            self.monitor.note(f"Training a tokenizer on {sum(map(len, sample)):,} characters.")
            train_tokenizer(sample, size).save(folder)
        self.hosts.barrier("tokenizer")
        require(folder.exists(), f"{self.root} is not shared by all hosts: set data.cache_dir to a bucket")
        return read_tokenizer(folder)

    def folder(self, key: str) -> Path:
        return self.root / "tokens" / key

    def cache(self, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> Cache:
        folder = self.folder(digest([FORMAT, source.fingerprint, tokenizer.fingerprint, holdout]))
        return Preparation(source, tokenizer, holdout, folder, self.hosts, self.monitor).run()


def _unreadable(error: Exception, tally: Tally) -> NoReturn:
    raise error


@dataclass(frozen=True)
class Corpus:
    """`caches` follows `config.train`, then `config.validation`."""

    config: DataConfig
    caches: Sequence[Cache]

    def __post_init__(self) -> None:
        for source, cache in zip(self.config.train + self.config.validation, self.caches, strict=True):
            passed_over = f"{cache.empty} empty and {cache.broken} broken records"
            require(_shelved([cache], held_out=False), f"{source.path} has no text ({passed_over})")

    @property
    def _training(self) -> Sequence[Cache]:
        return self.caches[: len(self.config.train)]

    @property
    def training_blocks(self) -> list[Shelved]:
        return _shelved(self._training, held_out=False)

    @property
    def validation_blocks(self) -> list[Shelved]:
        return _shelved(self._training, held_out=True) + _shelved(self.caches[len(self._training) :], held_out=False)

    @property
    def strands(self) -> list[tuple[list[Shelved], float]]:
        """The blocks that are shuffled together, and their share of the rows: one strand unless weighted."""
        weights = [source.weight for source in self.config.train if source.weight]
        if not weights:
            return [(self.training_blocks, 1.0)]
        return [(_shelved([cache], False), w / sum(weights)) for cache, w in zip(self._training, weights, strict=True)]

    def training_rows(self, layout: RowLayout | None, seed: int) -> Rows:
        window = self.config.shuffle_blocks
        rows = [ShuffledRows(blocks, layout, (seed, n), window) for n, (blocks, _) in enumerate(self.strands)]
        return rows[0] if len(rows) == 1 else MixedRows(rows, [share for _, share in self.strands])

    def validation_rows(self, layout: RowLayout | None) -> Rows | None:
        """The same for every seed."""
        blocks = self.validation_blocks
        return ShuffledRows(blocks, layout, (0,), self.config.shuffle_blocks) if blocks else None

    def surveys(self) -> list[Survey]:
        """Of all training examples, then of each validation source's."""
        groups = [self._training, *([cache] for cache in self.caches[len(self._training) :])]
        return [
            Survey(
                tuple(sorted({label for block in blocks for label in block.labels})),
                min(block.fewest_texts for block in blocks),
                max(block.most_texts for block in blocks),
            )
            for blocks in ([block for cache in group for block in cache.blocks] for group in groups)
        ]

    def surprisal(self, vocab_size: int) -> np.ndarray:
        """Each token's loss `[vocab_size]` for a model that knows only the training frequencies (add-one)."""

        def count(shelved: Shelved) -> np.ndarray:
            return np.bincount(shelved[0].read(shelved[1]).tokens, minlength=vocab_size)

        chances = np.zeros(vocab_size)
        with ThreadPoolExecutor(8) as pool:
            for blocks, share in self.strands:
                counts = 1 + sum(pool.map(count, blocks[:: -(-len(blocks) // UNIGRAM_BLOCKS)]))
                chances += share * counts / np.sum(counts)
        return -np.log(chances).astype(np.float32)

    def statistics(self, layout: RowLayout | None) -> dict[str, Any]:
        passed_over = {name: sum(getattr(cache, name) for cache in self.caches) for name in ("empty", "broken")}
        validation = _statistics(self.validation_blocks, layout) if self.validation_blocks else None
        return _statistics(self.training_blocks, layout) | passed_over | {"validation": validation}

    def notes(self) -> list[str]:
        """What the readers guessed or passed over, and whether the tokenizer fits."""
        notes = []
        for source, cache in zip(self.config.train + self.config.validation, self.caches, strict=True):
            own = [note + f" ({count} files)" * (count > 1) for note, count in cache.notes.items()]
            own += [
                f"{n:,} {kind} record(s) skipped" for kind, n in (("empty", cache.empty), ("broken", cache.broken)) if n
            ]
            tokens, unknown, size = (
                sum(getattr(b, n) for b in cache.blocks) for n in ("tokens", "unknown", "text_bytes")
            )
            if unknown > MAX_UNKNOWN_SHARE * tokens or size < MIN_BYTES_PER_TOKEN * tokens:
                own.append(
                    f"Warning: the tokenizer fits this text badly ({unknown / tokens:.1%} unknown tokens, "
                    f"{size / tokens:.1f} bytes a token); train one on it, or a larger one"
                )
            notes += [f"{source.path}: {note}" for note in own]
        return notes


def _shelved(caches: Sequence[Cache], held_out: bool) -> list[Shelved]:
    return [(cache, block) for cache in caches for block in cache.blocks if block.held_out == held_out]


def _statistics(blocks: Sequence[Shelved], layout: RowLayout | None) -> dict[str, Any]:
    documents, tokens, size, unknown = (
        sum(getattr(block, name) for _, block in blocks) for name in ("documents", "tokens", "text_bytes", "unknown")
    )
    counts = np.array([(block.tokens, block.documents) for _, block in blocks]).T
    rows = int(block_rows(blocks, layout).sum())
    filled = None if layout is None else float(filled_places(layout, *counts).sum()) / (rows * layout.length)
    return {
        "documents": documents,
        "tokens": tokens,
        "rows": rows,
        "packing_efficiency": filled,
        "bytes_per_token": size / tokens,
        "unknown_share": unknown / tokens,
    }
