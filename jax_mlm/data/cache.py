"""The token cache's format: blocks of documents, and a manifest that is written last.

A block is a safetensors file with `tokens` (no special ones), `lengths` (one per document) and
`word_starts` (one packed bit per token).
"""

import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from jax_mlm.errors import require
from jax_mlm.storage import Path, check_format, digest, read_json, write_bytes, write_json

FORMAT = 1
MANIFEST = "manifest.json"


class Tokens(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    word_starts: np.ndarray


@dataclass(frozen=True)
class Block:
    """A block's entry in the manifest. The counts alone give its rows at any length."""

    file: str
    held_out: bool
    documents: int
    tokens: int
    text_bytes: int
    unknown: int
    crc32: int


def write_block(
    path: Path,
    documents: Sequence[tuple[np.ndarray, np.ndarray]],
    held_out: bool,
    text_bytes: int,
    unknown_id: int | None,
) -> Block:
    """Stores `documents`, each a pair of ids and word starts."""
    tokens, starts = (np.concatenate(arrays) for arrays in zip(*documents, strict=True))
    data = safetensors.numpy.save(
        {
            "tokens": tokens.astype(np.uint16 if tokens.max() < 1 << 16 else np.uint32),
            "lengths": np.array([len(ids) for ids, _ in documents], np.uint32),
            "word_starts": np.packbits(starts),
        }
    )
    write_bytes(path, data)
    unknown = 0 if unknown_id is None else int((tokens == unknown_id).sum())
    return Block(path.name, held_out, len(documents), len(tokens), text_bytes, unknown, zlib.crc32(data))


@dataclass(frozen=True)
class Cache:
    """One source's tokens. `empty` and `broken` count the records that gave none."""

    folder: Path
    blocks: tuple[Block, ...]
    empty: int
    broken: int
    notes: dict[str, int]

    @classmethod
    def open(cls, folder: Path) -> "Cache | None":
        if not (folder / MANIFEST).exists():
            return None
        manifest = read_json(folder / MANIFEST)
        check_format(folder / MANIFEST, manifest.get("format"), FORMAT)
        blocks = tuple(Block(**block) for block in manifest["blocks"])
        return cls(folder, blocks, manifest["empty"], manifest["broken"], manifest["notes"])

    def write_manifest(self, source: str) -> None:
        counts = {"empty": self.empty, "broken": self.broken, "notes": self.notes}
        blocks = [asdict(block) for block in self.blocks]
        write_json(self.folder / MANIFEST, {"format": FORMAT, "source": source, **counts, "blocks": blocks})

    @property
    def content(self) -> str:
        """Equal for equal tokens, wherever the files lay and whenever they were written."""
        return digest([(block.held_out, block.tokens, block.crc32) for block in self.blocks])

    def read(self, block: Block) -> Tokens:
        path = self.folder / block.file
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            data = b""
        require(
            zlib.crc32(data) == block.crc32,
            f"{path} is missing or damaged: delete the folder {self.folder}, and it is prepared again",
        )
        arrays = safetensors.numpy.load(data)
        starts = np.unpackbits(arrays["word_starts"], count=block.tokens).view(bool)
        return Tokens(arrays["tokens"], arrays["lengths"].astype(np.int64), starts)
