"""`jax-mlm index`: building an index, or bringing it up to date."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import filelock
import numpy as np

from jax_mlm.data.readers.listing import INDEX_FILE
from jax_mlm.inference.load import implied_prefixes, read_model, with_prefixes
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.models import Pretrained
from jax_mlm.search import codes
from jax_mlm.search.index import Index
from jax_mlm.search.keywords import names_bm25
from jax_mlm.search.languages import SAMPLED_TEXTS, excerpts_of
from jax_mlm.search.parts import (
    FORMAT,
    MOST_PASSAGES,
    Manifest,
    Part,
    Vector,
    hashes_of,
    model_digest,
    sampled_texts,
    write_part,
    write_vectors,
)
from jax_mlm.search.passages import Documents, IndexedSource, Passage, passages_of
from jax_mlm.search.reading import Literacy
from jax_mlm.search.scores import unit
from jax_mlm.search.terms import check_language, detected_language
from jax_mlm.utils import InputError, Monitor, require, require_extra
from jax_mlm.utils.privacy import protect
from jax_mlm.utils.storage import Path, as_path, digest, is_remote

PART_PASSAGES = {"dense": 16_384, "sparse": 16_384, "tokens": 512}  # About so many, by the model's form.
SAVE_EVERY = 256  # Passages that are embedded before their vectors are saved.
LOCK = ".lock"


@dataclass(frozen=True)
class IndexSettings:
    """The arguments of `build_index`. What is None is taken from the index, if it exists."""

    model: str
    source: str
    step: int | None = None
    language: str | None = None
    dtype: str = "float32"
    prefixes: Mapping[str, str | None] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Indexed:
    """What one call did."""

    files: int
    passages: int
    embedded: int


def build_index(
    model: str | os.PathLike,
    source: str | os.PathLike,
    output: str | os.PathLike,
    *,
    step: int | None = None,
    language: str | None = None,
    dtype: str = "float32",
    query_prefix: str | None = None,
    document_prefix: str | None = None,
    **read_options: Any,
) -> Index:
    """Splits the documents into passages, embeds those that `output` does not hold yet, and opens the index.

    An index keeps its language, its prefixes and its read options, so an update need not repeat them.

    Args:
        model: as for `load`, or "bm25" for an index of keywords alone.
        source: a file, a folder, a glob or a BEIR folder.
        output: a new folder, or an index that was made with the same model.
        language: for stemming and stop words. By default it is an adapted model's, or else it is detected.
        query_prefix, document_prefix: for a model whose files do not name the prefixes that it needs.
        read_options: `field`, `documents`, `encoding` and `skip_broken`, as in a config's `data` section.
    """
    prefixes = {"query_prefix": query_prefix, "document_prefix": document_prefix}
    settings = IndexSettings(os.fspath(model), os.fspath(source), step, language, dtype, prefixes, read_options)
    update_index(settings, os.fspath(output), Monitor())
    return Index(output, dtype=dtype)


def update_index(settings: IndexSettings, output: str, monitor: Monitor) -> Indexed:
    require_extra("search", "an index", "faiss", "pathspec")
    require(not is_remote(output), f"{output}: an index is mapped into memory, so it must be on a disk")
    check_language(settings.language)
    folder = as_path(output)
    earlier = _earlier_manifest(folder)
    options = (earlier.options if earlier else {}) | _given(settings.options)
    documents = Documents(source := IndexedSource(settings.source, **options))
    pretrained, prefixes = _read_model(settings, earlier, monitor)
    model = Model(pretrained, settings.dtype) if pretrained else None
    literacy = Literacy(pretrained.tokenizer) if pretrained else None

    with _locked(folder), ExitStack() as stack:
        protect(folder, documents.files)
        passages = passages_of(documents.read(monitor), pretrained)
        first = list(islice(passages, SAMPLED_TEXTS))
        require(first, f"{source.path} has no text")
        language = settings.language or (earlier and earlier.language) or _language_for(pretrained, first)
        manifest = Manifest(
            model=_located(settings.model),
            step=settings.step,
            weights=model_digest(pretrained),
            language=language,
            source=_located(source.path),
            options=options,
            prefixes=prefixes,
        )
        if earlier:
            _check_update(folder, earlier, manifest, source, documents)
        else:
            manifest.write(folder)  # From here on, the folder refuses another model's vectors.
        if model and literacy:
            stack.enter_context(reporting_truncation(model, monitor))
            _warn_if_unread(model.pretrained.name, literacy, [passage.text for passage in first], monitor)

        writer = PartWriter(folder / "parts", model, language, monitor)
        names = [writer.write(own) for own in _in_parts(chain(first, passages), writer.form)]
        manifest = replace(manifest, parts=names, codes=writer.write_codes(names))
        if literacy:
            sample = sampled_texts([Part(writer.folder / name) for name in names])
            manifest = replace(manifest, unread_language=literacy.unread_language(sample))
        manifest.write(folder)
        for path in (folder / "parts").iterdir():
            if path.name not in (*names, manifest.codes):
                path.unlink()
        protect(folder, documents.files)
    return Indexed(len(documents.files), writer.passages, writer.embedded)


def _warn_if_unread(name: str, literacy: Literacy, texts: Sequence[str], monitor: Monitor) -> None:
    """It goes by the first passages, so that the user hears of it before the long wait."""
    sample = "".join(excerpts_of(texts) or texts)
    if unread := literacy.unread(sample, literacy.unread_language(texts)):
        advice = "A search will match only keywords. For more, use a multilingual model"
        monitor.note(f"Warning: {name} cannot read {unread}. {advice}.")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _earlier_manifest(folder: Path) -> Manifest | None:
    """That of the index in `folder`, unless it has stored nothing yet."""
    manifest = Manifest.read(folder) if (folder / INDEX_FILE).exists() else None
    return manifest if manifest and (manifest.parts or any(folder.glob("parts/*"))) else None


def _read_model(
    settings: IndexSettings, earlier: Manifest | None, monitor: Monitor
) -> tuple[Pretrained | None, dict[str, str]]:
    """The model, and the prefixes that it has in place of its own."""
    given = _given(settings.prefixes)
    if names_bm25(settings.model):
        require(not given, f"{settings.model} matches keywords, so it takes no prefix")
        return None, {}
    model = read_model(settings.model, settings.step, monitor)
    require(not model.heads.classifier, f"{settings.model} is a classifier, so it cannot search")
    prefixes = (earlier.prefixes if earlier else implied_prefixes(model)) | given
    return with_prefixes(model, prefixes), prefixes


def _language_for(model: Pretrained | None, passages: Sequence[Passage]) -> str:
    adapted_in = model.objective.get("language") if model else None
    return adapted_in or detected_language(passage.text for passage in passages)


def _located(name: str) -> str:
    """A name that means the same from any folder."""
    local = "://" not in name and (as_path(name).exists() or any(mark in name for mark in "*?["))
    return str(as_path(name)) if local else name


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if folder.exists() and not (folder / INDEX_FILE).exists():
        empty = folder.is_dir() and all(path.name.startswith(".") for path in folder.iterdir())
        require(empty, f"{folder} is neither empty nor an index. Name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(os.fspath(folder / LOCK), timeout=0).acquire()
    except filelock.Timeout:
        raise InputError(f"another process is writing the index {folder}") from None
    with lock:
        yield


def _check_update(folder: Path, earlier: Manifest, new: Manifest, source: IndexedSource, documents: Documents) -> None:
    other = f"{folder} was made with {earlier.model}, and {new.model} gives other vectors. Index into a new folder"
    if earlier.prefixes != new.prefixes:
        other = f"{folder} was made with other prefixes, so its vectors do not fit these. Index into a new folder"
    require(earlier.weights == new.weights, other)
    dropped = set()
    if earlier.parts and earlier.source != new.source:
        with suppress(InputError):  # The documents have moved.
            dropped = set(Documents(replace(source, path=earlier.source)).files) - set(documents.files)
    advice = "Name a folder or a glob that holds both, or index into a new folder"
    require(not dropped, f"{folder} holds {earlier.source}, which indexing {new.source} would drop. {advice}")


def _in_parts(passages: Iterator[Passage], form: str) -> Iterator[list[Passage]]:
    """The text decides where a part ends, so a changed document leaves the other parts as they are."""
    size, held = PART_PASSAGES[form], list[Passage]()
    for passage in passages:
        held.append(passage)
        ends = len(held) >= size // 2 and hashes_of([passage.text])[0] % (size // 2) == 0
        if ends or len(held) == min(2 * size, MOST_PASSAGES):
            yield held
            held = []
    if held:
        yield held


class PartWriter:
    """Writes parts. A passage whose text is in any file of the folder takes its vector from there."""

    def __init__(self, folder: Path, model: Model | None, language: str, monitor: Monitor) -> None:
        self.folder, self.model, self.language, self.monitor = folder, model, language, monitor
        self.form, self.passages, self.embedded = model.form if model else "dense", 0, 0
        self.stored: dict[Path, np.ndarray] = {}  # The hashes of each earlier file's texts.
        for path in sorted(folder.glob("*.arrow")):
            with suppress(InputError):  # A damaged part is written again.
                self.stored[path] = Part(path)["hash"].copy()

    def write(self, passages: Sequence[Passage]) -> str:
        """Gives the part's name."""
        texts = [passage.text for passage in passages]
        identity = [FORMAT, self.language, [passage[:-1] for passage in passages], hashes_of(texts).tolist()]
        path = self.folder / f"{digest(identity)}.arrow"
        if path not in self.stored:
            vectors, drafts = self._vectors(texts)
            write_part(path, passages, vectors, self.language, self.form == "sparse")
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
            codes.Codes(path)
        except InputError:
            self.monitor.note("Compressing the vectors.")
            codes.write_codes(path, [self.folder / name for name in parts], self.model.similarity)
        return path.name

    def _vectors(self, texts: list[str]) -> tuple[list[Vector], list[Path]]:
        """Each text's vector, and the files that keep the new ones safe until their part is written."""
        if self.model is None:
            return [Vector(np.zeros(0, np.float32))] * len(texts), []
        known, drafts = self._known(texts), []
        missing = [text for text in dict.fromkeys(texts) if text not in known]
        for at in range(0, len(missing), SAVE_EVERY):
            self._report(self.passages + len(known))
            vectors = _embedded(self.model, chunk := missing[at : at + SAVE_EVERY])
            drafts.append(self.folder / f"draft-{digest(chunk)}.arrow")
            write_vectors(drafts[-1], chunk, vectors)
            known.update(zip(chunk, vectors, strict=True))
            self.embedded += len(chunk)
        return [known[text] for text in texts], drafts

    def _known(self, texts: list[str]) -> dict[str, Vector]:
        wanted, known = hashes_of(texts), dict[str, Vector]()
        for path, hashes in self.stored.items():
            if rows := np.flatnonzero(np.isin(hashes, wanted)).tolist():
                part = Part(path)
                known.update((part.text(row), part.vector(row)) for row in rows)
        return known

    def _report(self, done: int) -> None:
        self.monitor.progress("Indexing", done, 0, f"{done:,} passages")


def _embedded(model: Model, texts: list[str]) -> list[Vector]:
    found = model.embed(texts, role="document")
    if model.form == "sparse":
        rows = map(slice, found.indptr[:-1], found.indptr[1:])
        return [Vector(found.data[own], found.indices[own].astype(np.uint32)) for own in rows]
    return [Vector(own.ravel()) for own in (unit(found) if model.similarity == "cosine" else found)]
