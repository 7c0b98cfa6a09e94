"""Trains tokenizers and fills caches."""

import hashlib
import heapq
import math
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NoReturn

from jax_mlm.data.cache.format import FORMAT, MANIFEST, Block, Cache, write_block
from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.base import OpenSource, Part, open_source
from jax_mlm.data.sources.hub_datasets import HubUnreachableError
from jax_mlm.text.examples import Example
from jax_mlm.text.new_tokens import with_new_tokens
from jax_mlm.text.tokenizer import Tokenizer, train_tokenizer
from jax_mlm.utils import Hosts, InputError, Monitor, require
from jax_mlm.utils.storage import Path, digest, read_json, walk, write_json

SAMPLE_PER_ENTRY = 2000  # Characters of text for each entry of a trained vocabulary.
MAX_SAMPLE = 200_000_000
SHARD_CHARACTERS = 4 << 20
ENCODE_DOCUMENTS = 1024
SAMPLE_PARTS = 64
HUB_SAMPLE_PARTS = 16  # Fewer, because each part is an extra download, often of gigabytes.
SAMPLE_PIECE = 8192
_FIRST_OPTIONS = ("format", "field", "label", "documents", "encoding", "skip_broken", "weight")
CHECKED_TOKENS = 100_000_000  # Training checks a cache of up to this size when it starts. `prepare` checks any.


def hash_fraction(text: str) -> float:
    """A number in [0, 1) that depends only on the text, so that all copies of a document are held out or none."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / (1 << 48)


def _texts(record: str | Example) -> Sequence[str]:
    return [record] if isinstance(record, str) else record.texts


def sampled_parts(sources: Sequence[OpenSource]) -> list[list[Part]]:
    """For each source, the evenly spaced parts from which a tokenizer's text is drawn."""
    most = HUB_SAMPLE_PARTS if any(source.pinned for source in sources) else SAMPLE_PARTS
    stride = -(-sum(len(source.parts) for source in sources) // most) or 1
    return [source.parts[::stride] for source in sources]


def sample_text(sources: Sequence[OpenSource], characters: int, holdout: float, monitor: Monitor) -> list[str]:
    """About `characters` of training text, drawn evenly from parts across the corpus."""
    parts = [part for chosen in sampled_parts(sources) for part in chosen]
    if len(parts) < (count := sum(len(source.parts) for source in sources)):
        monitor.note(f"The tokenizer's text comes from {len(parts)} evenly spaced parts of the corpus's {count:,}.")
    kept: list[tuple[float, str]] = []
    size, done, total = 0, 0, sum(part.size for part in parts)
    for part in parts:
        stats = ReadStats()
        for text in (" ".join(_texts(record)) for record in part.documents(stats)):
            monitor.progress("Sampling text", done + stats.bytes_read, total)
            if kept and hash_fraction(text) < holdout:
                continue
            for start in range(0, len(text), SAMPLE_PIECE):
                piece = text[start : start + SAMPLE_PIECE]
                # The running size is hashed too, so that copies of a text are sampled independently.
                heapq.heappush(kept, (hash_fraction(f"{size + start} {piece}"), piece))
                size += len(piece)
                while size > characters:
                    size -= len(heapq.heappop(kept)[1])
        done += part.size
    require(kept, f"{', '.join(source.name for source in sources)}: there is no text to train on")
    return [piece for _, piece in sorted(kept)]


def not_shared(folder: Path) -> InputError:
    return InputError(f"{folder} is not shared by all hosts: set data.cache_dir to a bucket")


@dataclass(frozen=True)
class TokenizeJob:
    """Tokenizes one source. The hosts share the work, and an interrupted job keeps its finished shards.

    A part is cut into shards by character count, so the result does not depend on the hosts. A receipt marks work as
    done: a shard's is written after its blocks, and a part's after its shards. The manifest is written last.
    """

    source: OpenSource
    tokenizer: Tokenizer
    holdout: float
    folder: Path
    hosts: Hosts
    monitor: Monitor

    def run(self) -> Cache:
        """Every host calls this, and gets the finished cache."""
        if Cache.open(self.folder) is None:
            self._tokenize_share()
        self.hosts.barrier("shards")
        if self.hosts.is_main and Cache.open(self.folder) is None:
            self._collect().write_manifest(self.source.name)
        self.hosts.barrier("manifest")
        if (cache := Cache.open(self.folder)) is None:
            raise not_shared(self.folder)
        return cache

    def drop_damaged(self, most_tokens: float) -> None:
        """Marks each shard whose blocks do not match their checksums as not done, so that `run` makes it again."""
        if self.hosts.is_main:
            cache = Cache.open(self.folder) or self._unfinished()
            blocks = cache.blocks if sum(block.tokens for block in cache.blocks) <= most_tokens else ()
            with ThreadPoolExecutor(8) as pool:
                damaged = [
                    block for block, whole in zip(blocks, pool.map(cache.is_whole, blocks), strict=True) if not whole
                ]
            for block in damaged:
                self.monitor.note(f"{self.folder / block.file} is missing or damaged, so it is made again.")
                self._receipt(*map(int, re.findall(r"\d+", block.file))).unlink(missing_ok=True)
                (self.folder / MANIFEST).unlink(missing_ok=True)
        self.hosts.barrier("checked")

    def _unfinished(self) -> Cache:
        """The blocks that an interrupted job has left."""
        receipts = walk(self.folder / "receipts") if (self.folder / "receipts").exists() else []
        shards = [read_json(path) for path in receipts if re.fullmatch(r"\d+-\d+\.json", path.name)]
        return Cache(self.folder, tuple(Block(**block) for shard in shards for block in shard["blocks"]), 0, 0, {})

    def _receipt(self, *numbers: int) -> Path:
        return self.folder / "receipts" / ("-".join(f"{number:05d}" for number in numbers) + ".json")

    def _tokenize_share(self) -> None:
        parts, hosts = self.source.parts, self.hosts
        # With fewer parts than hosts, several hosts read the same part, and each tokenizes every nth shard.
        lanes = -(-hosts.count // max(len(parts), 1))
        share = [divmod(job, lanes) for job in range(hosts.index, len(parts) * lanes, hosts.count)]
        done, total = 0, sum(parts[number].size for number, _ in share)
        # The tokenizer uses every core itself; these threads keep it fed while Python reads and writes.
        workers = min(8, 1 + (os.cpu_count() or 1) // 2)
        with ThreadPoolExecutor(workers) as pool:
            for number, lane in share:
                if not self._finished(number):
                    stats, pending, count = ReadStats(), deque[Future](), 0
                    for count, records in enumerate(_shards(parts[number], stats), 1):
                        if count % lanes == lane and not self._receipt(number, count - 1).exists():
                            pending.append(pool.submit(self._write_shard, number, count - 1, records))
                        if len(pending) > workers:
                            pending.popleft().result()
                        self.monitor.progress("Tokenizing", done + stats.bytes_read, total, self.source.name)
                    for future in pending:
                        future.result()
                    if lane == 0:
                        counts = {"empty": stats.empty, "broken": stats.broken, "notes": stats.notes}
                        write_json(self._receipt(number), {"shards": count, **counts})
                done += parts[number].size

    def _finished(self, part: int) -> bool:
        if not self._receipt(part).exists():
            return False
        return all(self._receipt(part, shard).exists() for shard in range(read_json(self._receipt(part))["shards"]))

    def _encode(self, records: list[Any]) -> list[Any]:
        """Each record with its texts as ids; None for a document that has no token."""
        if isinstance(records[0], str):
            return [document if len(document[0]) else None for document in self.tokenizer.encode_documents(records)]
        ids = iter(self.tokenizer.encode([text for record in records for text in record.texts], words=True))
        return [Example([next(ids) for _ in record.texts], record.labels) for record in records]

    def _write_shard(self, part: int, shard: int, records: list[Any]) -> None:
        encoded = []
        for start in range(0, len(records), ENCODE_DOCUMENTS):
            encoded += self._encode(records[start : start + ENCODE_DOCUMENTS])
        held = _held_out(list(map(_key, records)), self.holdout, first=part == shard == 0)
        blocks = []
        for held_out in (False, True):
            if chosen := [i for i, record in enumerate(encoded) if held[i] == held_out and record]:
                path = self.folder / f"{part:05d}-{shard:05d}{'-held' * held_out}.safetensors"
                size = sum(len(text.encode()) for i in chosen for text in _texts(records[i]))
                kept = [encoded[i] for i in chosen]
                blocks.append(write_block(path, kept, held_out, size, self.tokenizer.unknown_id))
        empty = len(records) - sum(block.documents for block in blocks)
        write_json(self._receipt(part, shard), {"empty": empty, "blocks": [asdict(block) for block in blocks]})

    def _collect(self) -> Cache:
        try:
            with ThreadPoolExecutor(32) as pool:
                parts = list(pool.map(read_json, map(self._receipt, range(len(self.source.parts)))))
                paths = [self._receipt(n, shard) for n, part in enumerate(parts) for shard in range(part["shards"])]
                shards = list(pool.map(read_json, paths))
        except FileNotFoundError:
            raise not_shared(self.folder) from None
        notes = sum((Counter(part["notes"]) for part in parts), Counter(self.source.notes))
        blocks = tuple(Block(**block) for shard in shards for block in shard["blocks"])
        empty = sum(receipt["empty"] for receipt in parts + shards)
        return Cache(self.folder, blocks, empty, sum(part["broken"] for part in parts), dict(notes))


def _shards(part: Part, stats: ReadStats) -> Iterator[list[Any]]:
    records: list[Any] = []
    size = 0
    for record in part.documents(stats):
        records.append(record)
        if (size := size + sum(map(len, _texts(record)))) >= SHARD_CHARACTERS:
            yield records
            records, size = [], 0
    if records:
        yield records


def _key(record: str | Example) -> str:
    """The text that decides whether a record is held out. Examples with one query must be in the same split."""
    tagged = isinstance(record, Example) and len(record.labels) == len(record.texts)
    return " ".join(_texts(record)[: None if tagged else 1])


def _held_out(texts: list[str], share: float, first: bool) -> list[bool]:
    """Which texts to hold out. The `first` shard gives texts to both splits, so that neither split is empty."""
    if not share:
        return [False] * len(texts)
    fractions = [hash_fraction(text) for text in texts]
    if not first:
        return [value < share for value in fractions]
    low, high = min(fractions), max(fractions)
    return [value < high and (value < share or value == low) for value in fractions]


@dataclass(frozen=True)
class CacheBuilder:
    """Makes tokenizers and caches under `root`, each only once. A folder's name is a hash of its inputs."""

    root: Path
    hosts: Hosts
    monitor: Monitor
    check_all: bool = False  # Whether a cache of any size is read through, to find damaged blocks.

    def open(self, source: Source) -> OpenSource:
        """Like `open_source`. A listing from the Hub is also stored, so that the cache can be found offline."""
        # An option that a later release added counts only if it is set, so that stored listings keep their names.
        options = asdict(replace(source, weight=None))
        options = {name: x for name, x in options.items() if x is not None or name in _FIRST_OPTIONS}
        listing = self.root / "listings" / f"{digest(options)}.json"
        try:
            opened = open_source(source, self.monitor)
        except HubUnreachableError as error:
            if not listing.exists():
                raise
            kept = read_json(listing)
            self.monitor.note(f"The Hub cannot be reached, so what was prepared from {kept['pinned']} is used.")
            parts = [Part(size, partial(_unreadable, error)) for size in kept["sizes"]]
            return OpenSource(source.path, parts, kept["fingerprint"], kept["extent"], pinned=kept["pinned"])
        if opened.pinned and self.hosts.is_main:
            known = {name: getattr(opened, name) for name in ("fingerprint", "extent", "pinned")}
            write_json(listing, known | {"sizes": [part.size for part in opened.parts]})
        return opened

    def tokenizer(self, sources: Sequence[OpenSource], size: int, holdout: float, base: Tokenizer | None) -> Path:
        """The folder of a new tokenizer with `size` entries, or of the tokenizer `base` with `size` more."""
        inputs = [FORMAT, [source.fingerprint for source in sources], size, holdout]
        folder = self.root / "tokenizers" / digest(inputs + ([base.fingerprint, base.usage] if base else []))
        if self.hosts.is_main and not (folder / "tokenizer.json").exists():
            # Added tokens are rarer than the others, so each needs more text.
            characters = size * SAMPLE_PER_ENTRY * (10 if base else 1)
            sample = sample_text(sources, min(characters, MAX_SAMPLE), holdout, self.monitor)
            work = f"Learning {size:,} new tokens from" if base else "Training a tokenizer on"
            self.monitor.note(f"{work} {sum(map(len, sample)):,} characters.")
            (with_new_tokens(base, sample, size) if base else train_tokenizer(sample, size)).save(folder)
        self.hosts.barrier("tokenizer")
        if not folder.exists():
            raise not_shared(self.root)
        return folder

    def folder(self, key: str) -> Path:
        return self.root / "tokens" / key

    def key(self, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> str:
        return digest(
            [FORMAT, source.fingerprint, tokenizer.fingerprint, holdout, *[source.rules] * bool(source.rules)]
        )

    def cache(self, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> Cache:
        job = TokenizeJob(
            source, tokenizer, holdout, self.folder(self.key(source, tokenizer, holdout)), self.hosts, self.monitor
        )
        job.drop_damaged(math.inf if self.check_all else CHECKED_TOKENS)
        return job.run()


def _unreadable(error: Exception, stats: ReadStats) -> NoReturn:
    raise error
