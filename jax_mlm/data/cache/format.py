"""The token cache's format: blocks of documents, and a manifest that is written last.

A block is a safetensors file with `tokens` (no special ones) and `lengths` (one per text). A block of documents
adds `word_starts` (one packed bit per token), and may have `clusters` (a number for each). A block of examples adds
`counts` (texts in each) and `labels` (JSON).
"""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jax_mlm.data.removals import Removals
from jax_mlm.text.examples import Example, Question
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, check_format, digest, read_json, write_bytes, write_json

FORMAT = 1
MANIFEST = "manifest.json"


class Tokens(NamedTuple):
    """A block's documents, end to end: `tokens [tokens]`, `lengths [documents]` and `word_starts [tokens]`."""

    tokens: np.ndarray
    lengths: np.ndarray
    word_starts: np.ndarray
    clusters: np.ndarray | None = None  # `[documents]`. An epoch takes one document of each cluster.

    def documents(self) -> list[np.ndarray]:
        """Each document's tokens."""
        return np.split(self.tokens, np.cumsum(self.lengths)[:-1])


@dataclass(frozen=True)
class Block:
    """A block's entry in the manifest. From its counts, the number of rows is known without reading the block.

    In a block of examples, `documents` counts the examples, and `labels` and the counts of texts describe them.
    """

    file: str
    held_out: bool
    documents: int
    tokens: int
    text_bytes: int
    unknown: int  # How many of its tokens are the unknown token.
    crc32: int
    labels: Sequence[str] = ()
    fewest_texts: int = 1
    most_texts: int = 1
    whole: bool = False  # Whether its documents are sequences, which are not cut if they fit into a row.
    longest_answer: int = 0  # In tokens, if its examples are questions.

    def entry(self) -> dict[str, Any]:
        """The last two keys are left out where they say nothing, so a release without them can share the cache."""
        return {name: value for name, value in asdict(self).items() if value or name not in ("whole", "longest_answer")}


def write_block(
    path: Path,
    records: Sequence[Any],
    held_out: bool,
    text_bytes: int,
    unknown_id: int | None,
    clusters: np.ndarray | None = None,
) -> Block:
    """Stores documents, each a pair of ids and word starts, or tokenized examples."""
    arrays: dict[str, np.ndarray] = {}
    about_examples: dict[str, Any] = {}
    if isinstance(records[0], Example):
        texts = [text for example in records for text in example.texts]
        counts = [len(example.texts) for example in records]
        labels = [example.labels for example in records]
        arrays["counts"] = np.array(counts, np.uint32)
        arrays["labels"] = np.frombuffer(json.dumps(labels).encode(), np.uint8)
        about_examples = {"fewest_texts": min(counts), "most_texts": max(counts)}
        if isinstance(records[0], Question):  # Its labels are places, and not classes to be listed.
            answers = [answer for example in records for answer in example.texts[2:]]
            about_examples["longest_answer"] = max(map(len, answers), default=0)
        else:
            about_examples["labels"] = sorted(set(chain(*labels)))
    else:
        texts = [ids for ids, _ in records]
        arrays["word_starts"] = np.packbits(np.concatenate([starts for _, starts in records]))
    if clusters is not None:
        arrays["clusters"] = clusters.astype(np.uint32)
    tokens = np.concatenate(texts)
    arrays["tokens"] = tokens.astype(np.uint16 if tokens.max(initial=0) < 1 << 16 else np.uint32)
    arrays["lengths"] = np.array([len(ids) for ids in texts], np.uint32)
    data = safetensors.numpy.save(arrays)
    write_bytes(path, data)
    return Block(
        file=path.name,
        held_out=held_out,
        documents=len(records),
        tokens=len(tokens),
        text_bytes=text_bytes,
        unknown=0 if unknown_id is None else int((tokens == unknown_id).sum()),
        crc32=zlib.crc32(data),
        **about_examples,
    )


class StoredExamples:
    """A block's examples. Each is sliced from the block's arrays when it is indexed."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self.labels = json.loads(arrays["labels"].tobytes())
        self._tokens = arrays["tokens"]
        self._first_text = np.append(0, arrays["counts"].cumsum(dtype=np.int64))  # For each example.
        self._first_token = np.append(0, arrays["lengths"].cumsum(dtype=np.int64))  # For each text.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, number: int) -> Example:
        first_text = self._first_text[number]
        next_first_text = self._first_text[number + 1]
        bounds = self._first_token[first_text : next_first_text + 1].tolist()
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
        removed = manifest.get("removed", {})
        return cls(folder, blocks, manifest["empty"], manifest["broken"], manifest["notes"], removed)

    def write_manifest(self, source: str) -> None:
        counts = {"empty": self.empty, "broken": self.broken, "notes": self.notes, "removed": self.removed}
        blocks = [block.entry() for block in self.blocks]
        write_json(self.folder / MANIFEST, {"format": FORMAT, "source": source, **counts, "blocks": blocks})

    @property
    def content(self) -> str:
        """A hash of the tokens. It does not depend on the paths or the dates of the source files."""
        return digest([(block.held_out, block.tokens, block.crc32) for block in self.blocks])

    def read(self, block: Block) -> Tokens:
        arrays = self._arrays(block)
        starts = np.unpackbits(arrays["word_starts"], count=block.tokens).view(bool)
        return Tokens(arrays["tokens"], arrays["lengths"].astype(np.int64), starts, arrays.get("clusters"))

    def read_examples(self, block: Block) -> StoredExamples:
        return StoredExamples(self._arrays(block))

    def is_whole(self, block: Block) -> bool:
        return self._bytes(block) is not None

    def _bytes(self, block: Block) -> bytes | None:
        """The block's file, or None if it is missing or damaged."""
        try:
            data = (self.folder / block.file).read_bytes()
        except FileNotFoundError:
            return None
        return data if zlib.crc32(data) == block.crc32 else None

    def _arrays(self, block: Block) -> dict[str, np.ndarray]:
        data = self._bytes(block)
        if data is None:
            advice = "Run `jax-mlm prepare` with the same settings, which makes it again"
            raise InputError(f"{self.folder / block.file} is missing or damaged. {advice}")
        return safetensors.numpy.load(data)
