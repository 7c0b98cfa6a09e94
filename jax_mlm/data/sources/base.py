"""Opens a source: lists it as parts that can be read independently, and gives it a fingerprint."""

import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

from jax_mlm.cluster import Workers
from jax_mlm.data.config import BUILTIN, Source, UnconvertedSource
from jax_mlm.data.readers.beir import ANY_SPLIT, Beir
from jax_mlm.data.readers.columns import Records
from jax_mlm.data.readers.documents import INSTALL, can_convert
from jax_mlm.data.readers.documents import RULES as CONVERSION_RULES
from jax_mlm.data.readers.fields import Text, texts_of
from jax_mlm.data.readers.files import document_kind, format_by_name, is_converted, read_texts_with_ids
from jax_mlm.data.readers.ignored import IGNORED
from jax_mlm.data.readers.listing import Listing, data_files, find_files
from jax_mlm.data.readers.streams import File, ReadStats, UnreadableFileError
from jax_mlm.data.sources.builtin import python_documents
from jax_mlm.data.sources.hub_datasets import HUB_PREFIX, HubDataset
from jax_mlm.data.sources.tfds import TfdsSplit, names_tfds
from jax_mlm.utils import InputError, Monitor
from jax_mlm.utils.storage import Path, as_path, digest, size_and_version

PART_BYTES = 64 << 20
SMALL_FILE = 1 << 20  # Among several text files up to this size, each is one document. A larger file holds many.
Reader = Callable[[File], Iterator[Any]]
RecordReader = Callable[[File, Records], Iterator[Any]]


class MissingSourceError(InputError):
    """A source cannot be found. If something else that it needs is missing, `gone` names that."""

    def __init__(self, message: str, gone: str | None = None) -> None:
        super().__init__(message)
        self.gone = gone


@dataclass(frozen=True)
class Part:
    """A piece of a source. `read` yields its texts or examples. `size` is in the unit of `ReadStats.bytes_read`."""

    size: int
    read: Callable[[ReadStats], Iterator[Any]]

    def documents(self, stats: ReadStats) -> Iterator[Any]:
        """The records without the blank texts, which are counted."""
        for record in self.read(stats):
            if isinstance(record, str) and (not record or record.isspace()):
                stats.empty += 1
            else:
                yield record


@dataclass(frozen=True)
class OpenSource:
    """A source that has been listed but not read."""

    name: str
    parts: list[Part]
    fingerprint: str  # It changes whenever the text may have changed, for example when a file is touched or moved.
    size_label: str  # A description of its size. If this changes, the text has certainly changed.
    notes: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    pinned: str | None = None  # A path that will always give this same text, if the source has one.
    rules: int = 0  # The version of the rules that read it. A new one gets a new cache, unless a run is resumed.
    converted: bool = False  # Whether any of its files is converted to text.
    whole: bool = False  # Whether its documents are sequences, which are not cut if they fit into a row.
    is_test: bool = False  # Whether it is a test split, which must not choose among checkpoints.
    before_reading: Callable[[Workers], None] = lambda workers: None  # All hosts call it before any reads a part.


def open_source(source: Source, monitor: Monitor) -> OpenSource:
    """Lists a source of documents without reading its text."""
    opened = open_texts_with_ids(source, monitor, None, lenient=True)
    return replace(opened, parts=[Part(part.size, partial(_without_ids, part)) for part in opened.parts])


def _without_ids(part: Part, stats: ReadStats) -> Iterator[str]:
    return (record.text for record in part.read(stats))


def open_texts_with_ids(source: Source, monitor: Monitor, default_unit: str | None, lenient: bool) -> OpenSource:
    """A source of `Text`. `default_unit` replaces the guess for one plain text file. See `open_files` for `lenient`."""
    if source.path == BUILTIN:
        version = f"the documentation of Python {platform.python_version()}"
        return OpenSource(source.path, [Part(1, lambda stats: map(Text, python_documents()))], digest(version), version)
    if names_tfds(source.path):
        return open_tfds(source, TfdsSplit(source.path, monitor), lambda file, records: texts_of(file, records(file)))
    if beir := _beir_folder(source):
        return _open_beir_documents(source, beir)

    def reader(sizes: list[int]) -> Reader:
        many_small = len(sizes) > 1 and median(sizes) <= SMALL_FILE
        return partial(read_texts_with_ids, default_unit="file" if many_small else default_unit)

    return open_files(source, reader, lenient=lenient)


def _beir_folder(source: Source) -> Beir | None:
    """The BEIR set that the source names. If the user says how to read its files, they are ordinary files."""
    if source.path.startswith(HUB_PREFIX) or source.format or source.field:
        return None
    if not (as_path(source.path) / "qrels").is_dir():
        return None
    return Beir.find(source.path, source, ANY_SPLIT)


def _open_beir_documents(source: Source, beir: Beir) -> OpenSource:
    """A title becomes a paragraph of its own. The queries and the judgments are not read."""

    def read(stats: ReadStats) -> Iterator[Text]:
        return (Text(text, key) for key, text in replace(beir, stats=stats).documents("\n\n"))

    corpus = beir.files[2]  # The files are the qrels, the queries and the corpus.
    size, version = size_and_version(corpus)
    return OpenSource(
        name=source.path,
        parts=[Part(size, read)],
        fingerprint=digest([str(corpus), size, version, _options(source), "beir"]),
        size_label=f"{size:,} bytes",
        notes=["BEIR, without its queries"],
        files=[corpus],
    )


def _options(source: Source) -> dict[str, Any]:
    """The read options that are set, so that a new option leaves old caches valid."""
    not_options = ("path", "weight", "filters")
    return {name: value for name, value in asdict(source).items() if name not in not_options and value is not None}


def list_files(source: Source, any_extension: bool) -> tuple[Listing, HubDataset | None]:
    """The files that a source names, and their data set if they are on the Hub."""
    path = source.path
    if not path.startswith(HUB_PREFIX):
        return find_files(path, source, any_extension), None
    hub = HubDataset(path)
    if hub.is_folder and any(file.parent == hub.root / "qrels" for file in hub.versions):
        raise InputError(f"{path} is a BEIR folder, which cannot be read from the Hub. Download it, and name the copy")
    # A PDF or a web page in a data set's repository is about the data, and is not part of it.
    options = UnconvertedSource.of(source)
    return data_files(Listing(list(hub.versions), {}), hub.root, options, any_extension or not hub.is_folder), hub


def open_files(
    source: Source, reader: Callable[[list[int]], Reader], any_extension: bool = False, lenient: bool = False
) -> OpenSource:
    """`reader` chooses how to read the files, given their sizes.

    If `lenient`, one of several files that gives no text is left out with a warning. Otherwise it is an error.
    """
    listing, hub = list_files(source, any_extension or source.format is not None)
    files = listing.files
    notes = listing.notes
    has_markup = any(document_kind(file) not in (None, "Markdown") for file in (*files, *listing.left_out))
    if has_markup and source.converts and not (hub or source.format or can_convert()):
        notes.append(f"Warning: {INSTALL}")
    if not files:
        if IGNORED in listing.left_out.values():
            notes.append("to read what git ignores, put a file named .ignore with the line !* into the folder")
        raise MissingSourceError("; ".join([f"{source.path}: no such file, or no file to read there", *notes]))

    versions = _sizes_and_versions(files, hub)
    sizes = [size for size, _ in versions]
    read = partial(_read_files, source, reader(sizes), hub, lenient and len(files) > 1)
    converted = any(is_converted(file, source) for file in files)
    identity: list[Any] = [[str(file) for file in files], versions, _options(source)]
    if converted:
        identity.append(CONVERSION_RULES)
    return OpenSource(
        name=source.path,
        parts=[Part(size, partial(read, group)) for group, size in _groups_of(files, sizes)],
        fingerprint=digest(identity),
        size_label=f"{len(files):,} file(s) of {sum(sizes):,} bytes",
        notes=notes,
        files=files,
        pinned=hub.pinned if hub else None,
        converted=converted,
        whole=any((source.format or format_by_name(file, source)) == "fasta" for file in files),
    )


def _sizes_and_versions(files: list[Path], hub: HubDataset | None) -> list[tuple[int, str]]:
    if hub:
        return [hub.versions[file] for file in files]
    with ThreadPoolExecutor(16) as pool:  # In a bucket, each file takes a request.
        return list(pool.map(size_and_version, files))


def _groups_of(files: list[Path], sizes: list[int]) -> Iterator[tuple[list[Path], int]]:
    """Runs of files with their sizes in bytes. Each but the last has at least `PART_BYTES`."""
    group = []
    group_size = 0
    for file, size in zip(files, sizes, strict=True):
        group.append(file)
        group_size += size
        if group_size >= PART_BYTES:
            yield group, group_size
            group = []
            group_size = 0
    if group:
        yield group, group_size


def _read_files(
    source: Source, read: Reader, hub: HubDataset | None, lenient: bool, files: list[Path], stats: ReadStats
) -> Iterator[Any]:
    for path in files:
        with hub.downloaded(path) if hub else nullcontext() as copy:
            file = File(path, source, stats, copy=copy)
            try:
                file.check_expansion()
                yield from read(file)
            except UnreadableFileError as error:
                if not (lenient or source.skip_broken):
                    raise
                file.warn(f"left out {error}")


def open_tfds(source: Source, split: TfdsSplit, read: RecordReader) -> OpenSource:
    """`read` finds the texts or the examples in a shard's numbered records."""

    def read_shard(shard: Any, stats: ReadStats) -> Iterator[Any]:
        def counted(file: File) -> Iterator[tuple[int, Any]]:
            for record in split.records(shard):
                file.stats.bytes_read += 1  # A shard's size is in records, so its progress is too.
                yield record

        return read(File(Path(shard.filename), source, stats, "record"), counted)

    parts = [Part(shard.take, partial(read_shard, shard)) for shard in split.shards]
    folder = Path(split.builder.data_dir)
    identity = [str(folder), size_and_version(folder / "dataset_info.json"), split.split, _options(source)]
    return OpenSource(
        name=source.path,
        parts=parts,
        fingerprint=digest(identity),
        size_label=f"{sum(part.size for part in parts):,} records",
        files=[Path(shard.filename) for shard in split.shards],
    )
