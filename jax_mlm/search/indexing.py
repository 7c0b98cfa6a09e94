"""`jax-mlm index`: building an index, or bringing it up to date."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import filelock

from jax_mlm.data.readers.listing import INDEX_FILE
from jax_mlm.inference.load import implied_prefixes, read_model, with_prefixes
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.models import Pooling, Pretrained
from jax_mlm.search.index import Index
from jax_mlm.search.keywords import names_bm25
from jax_mlm.search.languages import SAMPLED_TEXTS, excerpts_of
from jax_mlm.search.part_writer import PartWriter, in_parts
from jax_mlm.search.parts import Manifest, Part, model_digest, sampled_texts
from jax_mlm.search.passages import Documents, IndexedSource, passages_of
from jax_mlm.search.reading import Literacy
from jax_mlm.search.terms import KEYWORD_MODULES, check_language, detected_language
from jax_mlm.utils import InputError, Monitor, require, require_extra
from jax_mlm.utils.privacy import protect
from jax_mlm.utils.storage import Path, as_path, is_remote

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
    require(isinstance(source, str | os.PathLike), "an index points to its files, so source must be a path")
    prefixes = {"query_prefix": query_prefix, "document_prefix": document_prefix}
    settings = IndexSettings(os.fspath(model), os.fspath(source), step, language, dtype, prefixes, read_options)
    update_index(settings, os.fspath(output), Monitor())
    return Index(output, dtype=dtype)


def update_index(settings: IndexSettings, output: str, monitor: Monitor) -> Indexed:
    """Builds the index in the folder `output`, or brings it up to date."""
    require_extra("search", "an index", "faiss", "pathspec", "semantic_text_splitter", *KEYWORD_MODULES)
    require(not is_remote(output), f"{output}: an index is mapped into memory, so it must be on a disk")
    check_language(settings.language)
    folder = as_path(output)
    if not folder.exists():  # The lock makes the folder, and a mistyped source must not leave that behind.
        Documents(IndexedSource(settings.source, **_given(settings.options)))
    model = _read_model(settings, monitor)
    with _locked(folder):
        return _update_locked(settings, folder, model, monitor)


def _update_locked(settings: IndexSettings, folder: Path, model: Pretrained | None, monitor: Monitor) -> Indexed:
    """All that reads or writes the folder happens here, so no other process changes it in between."""
    earlier = _earlier_manifest(folder)
    options = _given(settings.options)
    if earlier:
        options = earlier.options | options
    source = IndexedSource(settings.source, **options)
    documents = Documents(source)
    prefixes = {}
    if model:
        prefixes = earlier.prefixes if earlier else implied_prefixes(model)
        prefixes = prefixes | _given(settings.prefixes)
        model = with_prefixes(model, prefixes)

    protect(folder, documents.files)
    passages = passages_of(documents.read(monitor), model)
    first_passages = list(islice(passages, SAMPLED_TEXTS))
    first_texts = [passage.text for passage in first_passages]
    require(first_passages, f"{source.path} has no text")
    manifest = Manifest(
        model=_located(settings.model),
        step=settings.step,
        weights=model_digest(model),
        language=settings.language or _default_language(earlier, model, first_texts),
        source=_located(source.path),
        options=options,
        prefixes=prefixes,
        # An index without them stays so, because adding them would mean embedding everything again.
        token_vectors=earlier.token_vectors if earlier else _is_dense(model),
    )
    if earlier:
        _check_same_model(folder, earlier, manifest)
        _check_nothing_is_dropped(folder, earlier, source, documents)
    else:
        manifest.write(folder)  # From here on, the folder refuses another model's vectors.
    literacy = Literacy(model.tokenizer) if model else None
    if model and literacy:
        _warn_if_unread(model.name, literacy, first_texts, monitor)

    embedder = Model(model, settings.dtype) if model else None
    writer = PartWriter(folder / "parts", embedder, manifest, monitor)
    with reporting_truncation(embedder, monitor) if embedder else nullcontext():
        names = [writer.write(part) for part in in_parts(chain(first_passages, passages), writer.form)]
    manifest = replace(manifest, parts=names, codes=writer.write_codes(names))
    if literacy:
        sample = sampled_texts([Part(writer.folder / name) for name in names])
        manifest = replace(manifest, unread_language=literacy.unread_language(sample))
    manifest.write(folder)
    _remove_unused_files(folder, manifest)
    protect(folder, documents.files)
    return Indexed(len(documents.files), writer.passages, writer.embedded)


def _is_dense(model: Pretrained | None) -> bool:
    return model is not None and (model.pooling or Pooling()).form == "dense"


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _read_model(settings: IndexSettings, monitor: Monitor) -> Pretrained | None:
    """It is None for an index of keywords alone."""
    if names_bm25(settings.model):
        require(not _given(settings.prefixes), f"{settings.model} matches keywords, so it takes no prefix")
        return None
    model = read_model(settings.model, settings.step, monitor)
    require(not model.heads.classifier, f"{settings.model} is a classifier, so it cannot search")
    return model


def _earlier_manifest(folder: Path) -> Manifest | None:
    """That of the index in `folder`, unless it has stored nothing yet."""
    if not (folder / INDEX_FILE).exists():
        return None
    manifest = Manifest.read(folder)
    has_stored = manifest.parts or any(folder.glob("parts/*"))
    return manifest if has_stored else None


def _default_language(earlier: Manifest | None, model: Pretrained | None, texts: Sequence[str]) -> str:
    """The index's own language, or else the one that the model was adapted in, or else that of the `texts`."""
    if earlier:
        return earlier.language
    if model and model.objective.get("language"):
        return model.objective["language"]
    return detected_language(texts)


def _warn_if_unread(name: str, literacy: Literacy, texts: Sequence[str], monitor: Monitor) -> None:
    """It goes by the first passages, so that the user hears of it before the long wait."""
    sample = "".join(excerpts_of(texts) or texts)
    if unread := literacy.unread(sample, literacy.unread_language(texts)):
        advice = "A search will match only keywords. For more, use a multilingual model"
        monitor.note(f"Warning: {name} cannot read {unread}. {advice}.")


def _remove_unused_files(folder: Path, manifest: Manifest) -> None:
    used = {*manifest.parts, manifest.codes}
    for path in (folder / "parts").iterdir():
        if path.name not in used:
            path.unlink()


def _located(name: str) -> str:
    """A name that means the same from any folder."""
    if "://" in name:
        return name
    is_glob = any(mark in name for mark in "*?[")
    return str(as_path(name)) if is_glob or as_path(name).exists() else name


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder if it is new, and keeps other writers out of it."""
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


def _check_same_model(folder: Path, earlier: Manifest, new: Manifest) -> None:
    if earlier.weights == new.weights:
        return
    if earlier.prefixes != new.prefixes:
        problem = "other prefixes, so its vectors do not fit these"
    else:
        problem = f"{earlier.model}, and {new.model} gives other vectors"
    raise InputError(f"{folder} was made with {problem}. Index into a new folder")


def _check_nothing_is_dropped(folder: Path, earlier: Manifest, source: IndexedSource, documents: Documents) -> None:
    """An index holds one source. Another may replace it only if that loses no file which still exists."""
    new_path = _located(source.path)
    if not earlier.parts or earlier.source == new_path:
        return
    try:
        earlier_files = Documents(replace(source, path=earlier.source)).files
    except InputError:  # The documents have moved.
        return
    dropped = set(earlier_files) - set(documents.files)
    advice = "Name a folder or a glob that holds both, or index into a new folder"
    require(not dropped, f"{folder} holds {earlier.source}, which indexing {new_path} would drop. {advice}")
