"""Cuts a stream of passages into parts, and writes them. Only a passage with no stored vector is embedded."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from jax_mlm.inference.model import Model
from jax_mlm.search import codes
from jax_mlm.search.parts import FORMAT, MOST_PASSAGES, Manifest, Part, hashes_of, write_part, write_vectors
from jax_mlm.search.passages import Passage
from jax_mlm.search.vectors import Vector, passage_vectors
from jax_mlm.utils import InputError, Monitor
from jax_mlm.utils.storage import Path, digest

# The average number of passages in a part, by the model's `form`. With "tokens", each token has a vector.
PART_PASSAGES = {"dense": 16_384, "sparse": 16_384, "tokens": 512}
SAVE_EVERY = 256  # Passages that are embedded before their vectors are saved.


def in_parts(passages: Iterator[Passage], form: str) -> Iterator[list[Passage]]:
    """The text decides where a part ends, so a changed document leaves the other parts as they are."""
    shortest = PART_PASSAGES[form] // 2
    longest = min(2 * PART_PASSAGES[form], MOST_PASSAGES)
    part = []
    for passage in passages:
        part.append(passage)
        # One passage in `shortest` has such a hash, so an average part is about twice as long as the shortest.
        ends_here = len(part) >= shortest and hashes_of([passage.text])[0] % shortest == 0
        if ends_here or len(part) == longest:
            yield part
            part = []
    if part:
        yield part


class PartWriter:
    """Writes parts. A passage whose text is in any file of the folder takes its vector from there."""

    def __init__(self, folder: Path, model: Model | None, manifest: Manifest, monitor: Monitor) -> None:
        self.folder = folder
        self.model = model
        self.language = manifest.language
        self.with_tokens = manifest.token_vectors
        self.monitor = monitor
        self.form = model.form if model else "dense"
        self.passages = 0  # In all the parts so far.
        self.embedded = 0  # Those of them whose vectors were not stored yet.
        self.stored: dict[Path, np.ndarray] = {}  # The hashes of each earlier file's texts.
        for path in sorted(folder.glob("*.arrow")):
            with suppress(InputError):  # A damaged part is written again.
                self.stored[path] = Part(path)["hash"].copy()

    def write(self, passages: Sequence[Passage]) -> str:
        """Gives the part's name. That follows from its content, so a part that is there already is kept."""
        texts = [passage.text for passage in passages]
        places = [(passage.source, passage.record, passage.start, passage.end) for passage in passages]
        identity = [FORMAT, self.language, places, hashes_of(texts).tolist()]
        path = self.folder / f"{digest(identity)}.arrow"
        if path not in self.stored:
            vectors, drafts = self._vectors(texts)
            write_part(path, passages, vectors, self.language, sparse=self.form == "sparse")
            for draft in drafts:
                draft.unlink()
        self.passages += len(passages)
        self._report(self.passages)
        return path.name

    def write_codes(self, parts: list[str]) -> str | None:
        """Gives the file's name, if the index needs one."""
        if self.model is None or self.form != "dense" or self.passages <= codes.EXACT_UP_TO:
            return None
        path = self.folder / f"{digest(parts)}.faiss"
        try:
            codes.Codes(path)  # A file that opens is kept.
        except InputError:
            self.monitor.note("Compressing the vectors.")
            codes.write_codes(path, [self.folder / name for name in parts], self.model.similarity)
        return path.name

    def _vectors(self, texts: list[str]) -> tuple[list[Vector], list[Path]]:
        """Each text's vector, and the files that keep the new ones safe until their part is written."""
        if self.model is None:
            return [Vector(np.zeros(0, np.float32))] * len(texts), []
        known = self._stored_vectors(texts)
        missing = [text for text in dict.fromkeys(texts) if text not in known]
        drafts = []
        for start in range(0, len(missing), SAVE_EVERY):
            self._report(self.passages + len(known))
            chunk = missing[start : start + SAVE_EVERY]
            vectors = passage_vectors(self.model, chunk, self.with_tokens)
            draft = self.folder / f"draft-{digest(chunk)}.arrow"
            write_vectors(draft, chunk, vectors)
            drafts.append(draft)
            known.update(zip(chunk, vectors, strict=True))
            self.embedded += len(chunk)
        return [known[text] for text in texts], drafts

    def _stored_vectors(self, texts: list[str]) -> dict[str, Vector]:
        """The vectors of those texts that an earlier file holds."""
        hashes = hashes_of(texts)
        vectors: dict[str, Vector] = {}
        for path, stored_hashes in self.stored.items():
            if rows := np.flatnonzero(np.isin(stored_hashes, hashes)).tolist():
                part = Part(path)
                vectors.update((part.text(row), part.vector(row)) for row in rows)
        return vectors

    def _report(self, done: int) -> None:
        self.monitor.progress("Indexing", done, 0, f"{done:,} passages")
