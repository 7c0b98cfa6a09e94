"""The token cache's format: blocks of documents, and a manifest that is written last.

A block is a safetensors file with `tokens` (no special ones) and `lengths` (one per text). A block of documents
adds `word_starts` (one packed bit per token). A block of examples adds `counts` (texts in each) and `labels` (JSON).
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jax_mlm.data.removals import Removals
from jax_mlm.text.examples import Example
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, check_format, digest, read_json, write_bytes, write_json

FORMAT = 1
MANIFEST = "manifest.json"


class Tokens(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    word_starts: np.ndarray

    def documents(self) -> list[np.ndarray]:
        """Each document's tokens."""
        return np.split(self.tokens, np.cumsum(self.lengths)[:-1])


@dataclass(frozen=True)
class Block:
    """A block's entry in the manifest. From its counts, the number of rows is known without reading the block.

    In a block of examples, `documents` counts the examples, and the last three fields describe them.
    """

    file: str
    held_out: bool
    documents: int
    tokens: int
    text_bytes: int
    unknown: int
    crc32: int
    labels: Sequence[str] = ()
    fewest_texts: int = 1
    most_texts: int = 1


def write_block(path: Path, records: Sequence[Any], held_out: bool, text_bytes: int, unknown_id: int | None) -> Block:
    """Stores documents, each a pair of ids and word starts, or tokenized examples."""
    stats: tuple[Any, ...] = ()
    arrays: dict[str, np.ndarray]
    if isinstance(records[0], Example):
        texts, counts = [text for record in records for text in record.texts], [len(r.texts) for r in records]
        labels = json.dumps([record.labels for record in records]).encode()
        arrays = {"counts": np.array(counts, np.uint32), "labels": np.frombuffer(labels, np.uint8)}
        stats = sorted({label for record in records for label in record.labels}), min(counts), max(counts)
    else:
        texts, starts = map(list, zip(*records, strict=True))
        arrays = {"word_starts": np.packbits(np.concatenate(starts))}
    tokens = np.concatenate(texts)
    arrays["tokens"] = tokens.astype(np.uint16 if tokens.max(initial=0) < 1 << 16 else np.uint32)
    data = safetensors.numpy.save(arrays | {"lengths": np.array(list(map(len, texts)), np.uint32)})
    write_bytes(path, data)
    unknown = 0 if unknown_id is None else int((tokens == unknown_id).sum())
    return Block(path.name, held_out, len(records), len(tokens), text_bytes, unknown, zlib.crc32(data), *stats)


class StoredExamples:
    """A block's examples. Each is sliced from the block's arrays when it is indexed."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._tokens, self.labels = arrays["tokens"], json.loads(arrays["labels"].tobytes())
        self._texts = np.append(0, arrays["counts"].cumsum(dtype=np.int64))
        self._bounds = np.append(0, arrays["lengths"].cumsum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> Example:
        bounds = self._bounds[self._texts[number] : self._texts[number + 1] + 1].tolist()
        return Example([self._tokens[start:stop] for start, stop in pairwise(bounds)], self.labels[number])


@dataclass(frozen=True)
class Cache:
    """One source's tokens. `empty` and `broken` count the records that were skipped. `removed` is from cleaning."""

    folder: Path
    blocks: tuple[Block, ...]
    empty: int
    broken: int
    notes: dict[str, int]
    removed: Removals = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> "Cache | None":
        if not (folder / MANIFEST).exists():
            return None
        manifest = read_json(folder / MANIFEST)
        check_format(folder / MANIFEST, manifest.get("format"), FORMAT)
        blocks = tuple(Block(**block) for block in manifest["blocks"])
        return cls(
            folder, blocks, manifest["empty"], manifest["broken"], manifest["notes"], manifest.get("removed", {})
        )

    def write_manifest(self, source: str) -> None:
        counts = {"empty": self.empty, "broken": self.broken, "notes": self.notes, "removed": self.removed}
        blocks = [asdict(block) for block in self.blocks]
        write_json(self.folder / MANIFEST, {"format": FORMAT, "source": source, **counts, "blocks": blocks})

    @property
    def content(self) -> str:
        """A hash of the tokens. It does not depend on the paths or the dates of the source files."""
        return digest([(block.held_out, block.tokens, block.crc32) for block in self.blocks])

    def read(self, block: Block) -> Tokens:
        arrays = self._arrays(block)
        starts = np.unpackbits(arrays["word_starts"], count=block.tokens).view(bool)
        return Tokens(arrays["tokens"], arrays["lengths"].astype(np.int64), starts)

    def read_examples(self, block: Block) -> StoredExamples:
        return StoredExamples(self._arrays(block))

    def is_whole(self, block: Block) -> bool:
        return self._bytes(block) is not None

    def _bytes(self, block: Block) -> bytes | None:
        try:
            data = (self.folder / block.file).read_bytes()
        except FileNotFoundError:
            return None
        return data if zlib.crc32(data) == block.crc32 else None

    def _arrays(self, block: Block) -> dict[str, np.ndarray]:
        if (data := self._bytes(block)) is None:
            advice = "Run `jax-mlm prepare` with the same settings, which makes it again"
            raise InputError(f"{self.folder / block.file} is missing or damaged. {advice}")
        return safetensors.numpy.load(data)
