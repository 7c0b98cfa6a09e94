"""Tokenizes a source into a cache, as tasks that any worker can run."""

import math
import re
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from jax_mlm.cluster import Report, Task
from jax_mlm.data.cache.format import MANIFEST, Block, Cache, write_block
from jax_mlm.data.held_out import are_held_out, record_texts, shards
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.removals import merged_removals
from jax_mlm.data.sources.base import OpenSource
from jax_mlm.text.examples import Example
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import Monitor
from jax_mlm.utils.storage import Path, exists, read_json, walk, write_json

ENCODE_DOCUMENTS = 1024


@dataclass(frozen=True)
class TokenizeJob:
    """Tokenizes one source. An interrupted job keeps its finished shards.

    A part is cut into shards by character count, so the result does not depend on the workers. A receipt marks work as
    done: a shard's is written after its blocks, and a part's says how many shards it has. The manifest is written last.
    """

    source: OpenSource
    tokenizer: Tokenizer
    holdout: float
    folder: Path

    def tasks(self, slots: int, threads: int) -> list[Task]:
        """A task for each part. A part that is too large for one of the `slots` has several lanes: each of them reads
        the whole part, and tokenizes every nth shard."""
        tasks, total = [], sum(part.size for part in self.source.parts)
        for number, part in enumerate(self.source.parts):
            lanes = max(math.ceil(part.size * slots / max(total, 1)), 1)
            for lane in range(lanes):
                run = partial(self._tokenize, number, lane, lanes, threads)
                tasks.append(Task(part.size / lanes, run, partial(self._finished, number, lane, lanes)))
        return tasks

    def drop_damaged(self, most_tokens: float, monitor: Monitor) -> None:
        """Marks each shard whose blocks do not match their checksums as not done, so that it is made again."""
        cache = Cache.open(self.folder) or self._unfinished()
        blocks = cache.blocks if sum(block.tokens for block in cache.blocks) <= most_tokens else ()
        with ThreadPoolExecutor(8) as pool:
            whole = list(pool.map(cache.is_whole, blocks))
        for block in (block for block, intact in zip(blocks, whole, strict=True) if not intact):
            monitor.note(f"{self.folder / block.file} is missing or damaged, so it is made again.")
            self._receipt(*map(int, re.findall(r"\d+", block.file))).unlink(missing_ok=True)
            (self.folder / MANIFEST).unlink(missing_ok=True)

    def _unfinished(self) -> Cache:
        """The blocks that an interrupted job has left."""
        receipts = walk(self.folder / "receipts") if (self.folder / "receipts").exists() else []
        done = [read_json(path) for path in receipts if re.fullmatch(r"\d+-\d+\.json", path.name)]
        return Cache(self.folder, tuple(Block(**block) for shard in done for block in shard["blocks"]), 0, 0, {})

    def _receipt(self, *numbers: int) -> Path:
        return self.folder / "receipts" / ("-".join(f"{number:05d}" for number in numbers) + ".json")

    def _tokenize(self, number: int, lane: int, lanes: int, threads: int, report: Report) -> None:
        part, stats, pending = self.source.parts[number], ReadStats(), deque[Future[int]]()
        shard, tokens = -1, 0
        with ThreadPoolExecutor(threads) as pool:
            for shard, records in enumerate(shards(part, stats)):
                if shard % lanes == lane and not exists(self._receipt(number, shard)):
                    pending.append(pool.submit(self._write_shard, number, shard, records))
                if len(pending) > threads:
                    tokens += pending.popleft().result()
                report(stats.bytes_read / max(part.size, 1), tokens)
            tokens += sum(future.result() for future in pending)
        counts = {"empty": stats.empty, "broken": stats.broken, "notes": stats.notes, "removed": stats.removed}
        write_json(self._receipt(number), {"shards": shard + 1, **counts})
        report(1, tokens)

    def _finished(self, part: int, lane: int, lanes: int) -> bool:
        if not exists(receipt := self._receipt(part)):
            return False
        return all(exists(self._receipt(part, shard)) for shard in range(lane, read_json(receipt)["shards"], lanes))

    def _encode(self, records: list[Any]) -> list[Any]:
        """Each record with its texts as ids; None for a document that has no token."""
        if isinstance(records[0], str):
            return [document if len(document[0]) else None for document in self.tokenizer.encode_documents(records)]
        ids = iter(self.tokenizer.encode([text for record in records for text in record.texts], words=True))
        return [Example([next(ids) for _ in record.texts], record.labels) for record in records]

    def _write_shard(self, part: int, shard: int, records: list[Any]) -> int:
        """Returns the number of tokens."""
        encoded = []
        for start in range(0, len(records), ENCODE_DOCUMENTS):
            encoded += self._encode(records[start : start + ENCODE_DOCUMENTS])
        held = are_held_out(records, self.holdout, self.source.rules, first=part == shard == 0)
        blocks = []
        for held_out in (False, True):
            if chosen := [i for i, record in enumerate(encoded) if held[i] == held_out and record]:
                path = self.folder / f"{part:05d}-{shard:05d}{'-held' * held_out}.safetensors"
                size = sum(len(text.encode()) for i in chosen for text in record_texts(records[i]))
                kept = [encoded[i] for i in chosen]
                blocks.append(write_block(path, kept, held_out, size, self.tokenizer.unknown_id))
        empty = len(records) - sum(block.documents for block in blocks)
        write_json(self._receipt(part, shard), {"empty": empty, "blocks": [asdict(block) for block in blocks]})
        return sum(block.tokens for block in blocks)

    def collect(self) -> Cache:
        """The cache that the receipts describe, once all tasks are finished."""
        with ThreadPoolExecutor(32) as pool:
            parts = list(pool.map(read_json, map(self._receipt, range(len(self.source.parts)))))
            paths = [self._receipt(n, shard) for n, part in enumerate(parts) for shard in range(part["shards"])]
            done = list(pool.map(read_json, paths))
        notes = sum((Counter(part["notes"]) for part in parts), Counter(self.source.notes))
        blocks = tuple(Block(**block) for shard in done for block in shard["blocks"])
        empty, broken = sum(receipt["empty"] for receipt in parts + done), sum(part["broken"] for part in parts)
        removed = merged_removals(part.get("removed", {}) for part in parts)
        return Cache(self.folder, blocks, empty, broken, dict(notes), removed)
