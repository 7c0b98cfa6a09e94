"""Tokenizes a source into a cache, as tasks that any worker can run."""

import math
import re
from collections import Counter, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from jax_mlm.cluster import Report, Task
from jax_mlm.data.cache.format import MANIFEST, Block, Cache, write_block
from jax_mlm.data.held_out import are_held_out, record_texts, shards
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.removals import merged_removals
from jax_mlm.data.sources.base import OpenSource
from jax_mlm.text.examples import Example, Question
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import Monitor
from jax_mlm.utils.storage import Path, exists, read_json, walk, write_json

ENCODE_DOCUMENTS = 1024  # So many documents go to the tokenizer at once.
MARKERS = "receipts"  # The folder of the completion markers.


@dataclass(frozen=True)
class TokenizeJob:
    """Tokenizes one source. An interrupted job keeps its finished shards.

    A part is cut into shards by character count, so the result does not depend on the workers. A small JSON file, its
    completion marker, says that some work is done. A shard's marker lists its blocks, and is written after them. A
    part's marker says how many shards it has. The manifest is written last.
    """

    source: OpenSource
    tokenizer: Tokenizer
    holdout: float
    folder: Path

    def tasks(self, slots: int, threads: int) -> list[Task]:
        """A task for each part.

        A part that is too large for one of the `slots` has several tasks, its lanes. Each of them reads the whole
        part, and tokenizes every nth shard.
        """
        tasks = []
        total_size = sum(part.size for part in self.source.parts)
        for number, part in enumerate(self.source.parts):
            lanes = max(math.ceil(part.size * slots / max(total_size, 1)), 1)
            for lane in range(lanes):
                run = partial(self._tokenize, number, lane, lanes, threads)
                finished = partial(self._finished, number, lane, lanes)
                tasks.append(Task(part.size / lanes, run, finished))
        return tasks

    def collect(self) -> Cache:
        """The cache that the markers describe, once all tasks are finished."""
        with ThreadPoolExecutor(32) as pool:
            part_files = [self._marker(number) for number in range(len(self.source.parts))]
            part_markers = list(pool.map(read_json, part_files))
            shard_files = []
            for number, marker in enumerate(part_markers):
                shard_files += [self._marker(number, shard) for shard in range(marker["shards"])]
            shard_markers = list(pool.map(read_json, shard_files))
        notes = Counter(self.source.notes)
        for marker in part_markers:
            notes += Counter(marker["notes"])
        return Cache(
            folder=self.folder,
            blocks=_blocks_in(shard_markers),
            empty=sum(marker["empty"] for marker in part_markers + shard_markers),
            broken=sum(marker["broken"] for marker in part_markers),
            notes=dict(notes),
            removed=merged_removals(marker.get("removed", {}) for marker in part_markers),
        )

    def drop_damaged(self, most_tokens: float, monitor: Monitor) -> None:
        """Marks each shard whose blocks do not match their checksums as not done, so that it is made again.

        A cache of more than `most_tokens` is not checked.
        """
        cache = Cache.open(self.folder) or self._unfinished_cache()
        if sum(block.tokens for block in cache.blocks) > most_tokens:
            return
        with ThreadPoolExecutor(8) as pool:
            are_whole = list(pool.map(cache.is_whole, cache.blocks))
        for block, is_whole in zip(cache.blocks, are_whole, strict=True):
            if not is_whole:
                monitor.note(f"{self.folder / block.file} is missing or damaged, so it is made again.")
                part, shard = map(int, re.findall(r"\d+", block.file))
                self._marker(part, shard).unlink(missing_ok=True)
                (self.folder / MANIFEST).unlink(missing_ok=True)

    def _unfinished_cache(self) -> Cache:
        """The blocks that an interrupted job has left."""
        files = walk(self.folder / MARKERS) if (self.folder / MARKERS).exists() else []
        shard_markers = [read_json(file) for file in files if re.fullmatch(r"\d+-\d+\.json", file.name)]
        return Cache(self.folder, _blocks_in(shard_markers), empty=0, broken=0, notes={})

    def _marker(self, part: int, shard: int | None = None) -> Path:
        """The completion marker of a part, or of one of its shards."""
        name = f"{part:05d}" if shard is None else f"{part:05d}-{shard:05d}"
        return self.folder / MARKERS / f"{name}.json"

    def _finished(self, part: int, lane: int, lanes: int) -> bool:
        if not exists(self._marker(part)):
            return False
        shard_count = read_json(self._marker(part))["shards"]
        return all(exists(self._marker(part, shard)) for shard in range(lane, shard_count, lanes))

    def _tokenize(self, number: int, lane: int, lanes: int, threads: int, report: Report) -> None:
        part = self.source.parts[number]
        stats = ReadStats()
        pending: deque[Future[int]] = deque()
        shard_count = 0
        tokens = 0
        with ThreadPoolExecutor(threads) as pool:
            for shard, records in enumerate(shards(part, stats)):
                shard_count += 1
                if shard % lanes == lane and not exists(self._marker(number, shard)):
                    pending.append(pool.submit(self._write_shard, number, shard, records))
                if len(pending) > threads:  # Reading waits for tokenizing, which bounds the memory.
                    tokens += pending.popleft().result()
                report(stats.bytes_read / max(part.size, 1), tokens)
            tokens += sum(future.result() for future in pending)
        counts = {"empty": stats.empty, "broken": stats.broken, "notes": stats.notes, "removed": stats.removed}
        write_json(self._marker(number), {"shards": shard_count, **counts})
        report(1, tokens)

    def _write_shard(self, part: int, shard: int, records: list[Any]) -> int:
        """Writes a block of the records to train on, and one of those held out. It returns the number of tokens."""
        encoded = []
        for start in range(0, len(records), ENCODE_DOCUMENTS):
            encoded += self._encode(records[start : start + ENCODE_DOCUMENTS])
        held = are_held_out(records, self.holdout, self.source.rules, first=part == 0 and shard == 0)
        blocks = []
        for held_out, suffix in ((False, ""), (True, "-held")):
            chosen = [i for i in range(len(records)) if held[i] == held_out and encoded[i] is not None]
            if chosen:
                path = self.folder / f"{part:05d}-{shard:05d}{suffix}.safetensors"
                text_bytes = sum(len(text.encode()) for i in chosen for text in record_texts(records[i]))
                kept = [encoded[i] for i in chosen]
                block = write_block(path, kept, held_out, text_bytes, self.tokenizer.unknown_id)
                blocks.append(replace(block, whole=self.source.whole))
        empty = len(records) - sum(block.documents for block in blocks)
        write_json(self._marker(part, shard), {"empty": empty, "blocks": [block.entry() for block in blocks]})
        return sum(block.tokens for block in blocks)

    def _encode(self, records: list[Any]) -> list[Any]:
        """Each record with its texts as ids; None for a document that has no token."""
        if isinstance(records[0], str):
            return [(ids, starts) if len(ids) else None for ids, starts in self.tokenizer.encode_documents(records)]
        if isinstance(records[0], Question):
            contexts = self.tokenizer.encode_with_offsets([record.texts[0] for record in records])
            questions = self.tokenizer.encode([record.texts[1] for record in records], words=True)
            return list(map(_in_tokens, records, contexts, questions))
        texts = [text for example in records for text in example.texts]
        encoded = iter(self.tokenizer.encode(texts, words=True))
        return [Example([next(encoded) for _ in example.texts], example.labels) for example in records]


def _in_tokens(record: Question, context: tuple[np.ndarray, np.ndarray], question: np.ndarray) -> Question | None:
    """An answer becomes the context's tokens that it touches. If one touches none, the question is left out."""
    ids, offsets = context
    answers = []
    starts = []
    for answer, start in zip(record.texts[2:], map(int, record.labels), strict=True):
        touched = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(answer)))
        if not len(touched):
            return None
        answers.append(ids[touched[0] : touched[-1] + 1])
        starts.append(str(touched[0]))
    return Question([ids, question, *answers], starts)


def _blocks_in(shard_markers: list[Any]) -> tuple[Block, ...]:
    return tuple(Block(**block) for marker in shard_markers for block in marker["blocks"])
