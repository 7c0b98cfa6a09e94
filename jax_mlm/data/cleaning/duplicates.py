"""Finds duplicates with datatrove's stages.

Each stage writes into a temporary folder. Whole files are then moved into the job's folder, so that a lost worker
leaves no half of a file.
"""

import io
import resource
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress

import numpy as np
from datatrove.data import Document
from datatrove.pipeline import dedup
from datatrove.utils.text import TextNormConfig

from jax_mlm.data.cleaning.words import MatchedWords
from jax_mlm.utils.storage import Path, walk, write_bytes

# 14 buckets of 8 hashes over 5-grams, as in FineWeb. Marks on letters stay, because in many scripts they are vowels.
MINHASH = dedup.MinhashConfig(norm_config=TextNormConfig(norm_unicode_diacritics=False))
SHINGLES_AT_ONCE = 2048
HIGHEST_PRIORITY = 65535  # datatrove's limit.
BUFFERED_SIGNATURES = 4096  # For each part. In a bucket, each refill is a request.


class Deduplicator(ABC):
    """Parts are numbered from 0. Of several duplicates, the first in the part with the lowest number is kept."""

    buckets = 0  # How many tasks call `match` between `sign` and `duplicates`.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # A stage opens a file for each part at once.
        with suppress(ValueError):
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    @abstractmethod
    def sign(self, part: int, texts: Iterable[str]) -> None:
        """Stores the signatures of a part's documents."""

    @abstractmethod
    def duplicates(self) -> dict[int, list[int]]:
        """For each part that has any, the numbers of the documents that repeat one which is kept."""

    @contextmanager
    def _output(self, name: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as scratch:
            yield scratch
            for file in walk(Path(scratch)):
                write_bytes(self.folder / name / file.relative_to(scratch), file.read_bytes())


class Exact(Deduplicator):
    def _config(self, part: int) -> dedup.ExactDedupConfig:
        def content(document: Document) -> bytes:
            return document.text.encode()

        return dedup.ExactDedupConfig(content, document_priority=lambda _: max(HIGHEST_PRIORITY - part, 1))

    def sign(self, part: int, texts: Iterable[str]) -> None:
        with self._output("signatures") as output:
            dedup.ExactDedupSignature(output, self._config(part)).run((Document(text, "") for text in texts), part)

    def duplicates(self) -> dict[int, list[int]]:
        signatures = str(self.folder / "signatures")
        with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):  # It draws a progress bar.
            dedup.ExactFindDedups(signatures, scratch, self._config(0), lines_to_buffer=BUFFERED_SIGNATURES).run()
            # datatrove names each file after a part, and fills it with the numbers of documents as uint32.
            return {int(file.stem): np.fromfile(file, "<u4").tolist() for file in Path(scratch).glob("*/*.c4_dup")}


class _Signatures(dedup.MinhashDedupSignature):
    def get_signature(self, shingles: np.ndarray) -> list[list[int]]:
        """The same result in pieces, because at once it would take 3 KB of memory for each word of a document."""
        signatures = []
        for start in range(0, len(shingles), SHINGLES_AT_ONCE):
            signatures.append(super().get_signature(shingles[start : start + SHINGLES_AT_ONCE]))
        return np.min(signatures, axis=0).tolist()


class Near(Deduplicator):
    buckets = MINHASH.num_buckets

    def sign(self, part: int, texts: Iterable[str]) -> None:
        with self._output("signatures") as output:
            stage = _Signatures(output, MINHASH, MatchedWords(MINHASH.n_grams))
            stage.run((Document(text, "") for text in texts), part)

    def match(self, bucket: int) -> None:
        """Stores the pairs of documents whose signatures are the same in this bucket."""
        signatures = str(self.folder / "signatures")
        with self._output("pairs") as output:
            stage = dedup.MinhashDedupBuckets(signatures, output, config=MINHASH, lines_to_buffer=BUFFERED_SIGNATURES)
            stage.run(rank=bucket, world_size=self.buckets)

    def duplicates(self) -> dict[int, list[int]]:
        """datatrove would keep any one document of a cluster. Here the first is kept, so that validation text wins."""
        pairs = str(self.folder / "pairs")
        duplicates: dict[int, list[int]] = {}
        seen = set()
        with tempfile.TemporaryDirectory() as scratch, redirect_stderr(io.StringIO()):  # It draws a progress bar.
            dedup.MinhashDedupCluster(
                pairs, scratch, MINHASH, save_cluster_id=True, lines_to_buffer=BUFFERED_SIGNATURES
            ).run()
            for file in sorted(Path(scratch).glob("*.clusters")):
                for document, cluster in np.fromfile(file, "<u4").reshape(-1, 2).tolist():
                    if cluster in seen:
                        duplicates.setdefault(int(file.stem), []).append(document)
                    seen.add(cluster)
        return duplicates
