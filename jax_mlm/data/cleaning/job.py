"""Cleans a corpus without copying it. Tasks store which documents to remove, and the readers then skip those.

The order is filters, exclusion, deduplication, so that the copy that is kept has passed the other stages.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

from jax_mlm.cluster import Report, Task, Workers
from jax_mlm.data.config import DataConfig, Source
from jax_mlm.data.held_out import hash_fraction, held_out_part
from jax_mlm.data.readers.beir import ANY_SPLIT, Beir
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.removals import count_removal
from jax_mlm.data.sources.base import OpenSource, Part
from jax_mlm.data.sources.tfds import names_tfds
from jax_mlm.utils import require_extra
from jax_mlm.utils.privacy import protect
from jax_mlm.utils.storage import Path, digest, exists, read_json, write_json

RULES = 2  # Raise it when the same text would be cleaned differently, as it may be by another version of datatrove.
LINE_FILTERS = ("c4_quality",)  # These drop lines from a document that they keep, so they run again when it is read.
MODULES = ("datatrove", "xxhash", "py3langid")
DONE = "done.json"
NOTES = "excluded.json"  # What the user should know about `data.exclude`.


def excluded_sources(config: DataConfig) -> Iterator[Source]:
    """The sources of `data.exclude`. A BEIR folder stands for its queries and its documents."""
    for source in map(config.with_defaults, config.exclude):
        beir = None if names_tfds(source.path) else Beir.find(source.path, source, ANY_SPLIT)
        if beir:
            yield from (replace(source, path=str(file), field="text") for file in beir.files[1:])
        else:
            yield source


def cleaning_jobs(
    config: DataConfig,
    sources: Sequence[OpenSource],
    excluded: Sequence[OpenSource],
    held_out_later: Sequence[OpenSource],
    root: Path,
) -> list["CleaningJob"]:
    """The jobs for `config.sources`, which are open as `sources`. Deduplication needs one job for all of them.

    `held_out_later` is the text on which the run's later stages are validated. No near-copy of it is trained on.
    """
    # The training sources come first, so this leaves the validation sources out.
    training = list(zip(sources, config.training_filters, strict=False))
    if not config.dedup:
        return [CleaningJob(root, [(source, filters)], (), excluded, None) for source, filters in training]
    validation = list(sources[len(training) :])
    share = 0.0
    if held_out_later and config.dedup == "near":
        # This stage's held-out documents may be among them. So they stay too, and their copies go.
        share = config.holdout_share
        validation += held_out_later
        if share:
            validation += [held_out_part(source, share) for source, _ in training]
    return [CleaningJob(root, training, validation, excluded, config.dedup, share)]


@dataclass(frozen=True)
class CleaningJob:
    """`training` holds each source with its filters. The `validation` sources are only compared with, never changed."""

    root: Path
    training: Sequence[tuple[OpenSource, tuple[str, ...]]]
    validation: Sequence[OpenSource]
    excluded: Sequence[OpenSource]
    dedup: str | None
    kept_share: float = 0.0  # The documents that this share holds out are not removed as duplicates.

    @cached_property
    def folder(self) -> Path:
        training = [(source.fingerprint, filters) for source, filters in self.training]
        validation = [source.fingerprint for source in self.validation]
        excluded = [source.fingerprint for source in self.excluded]
        return self.root / "cleaning" / digest([RULES, training, [validation, excluded], self.dedup, self.kept_share])

    @cached_property
    def _parts(self) -> list[tuple[Part, tuple[str, ...]]]:
        """Each part with its filters. The validation sources' parts come first."""
        sources = [*((source, ()) for source in self.validation), *self.training]
        return [(part, filters) for source, filters in sources for part in source.parts]

    @property
    def _validation_parts(self) -> int:
        return sum(len(source.parts) for source in self.validation)

    @property
    def _has_work(self) -> bool:
        return bool(self.dedup or self.excluded or any(filters for _, filters in self.training))

    def cleaned(self) -> list[OpenSource]:
        """The training sources without what is removed. Nothing is done until one of them has to be read."""
        if not self._has_work:
            return [source for source, _ in self.training]
        numbers = count(self._validation_parts)
        sources = []
        for place, (source, _) in enumerate(self.training):
            parts = [Part(part.size, partial(self._read, next(numbers))) for part in source.parts]
            fingerprint = digest([self.folder.name, place])
            name = f"{source.name}, after cleaning"
            sources.append(replace(source, name=name, parts=parts, fingerprint=fingerprint, before_reading=self._run))
        return sources

    def _run(self, workers: Workers) -> None:
        if workers.hosts.as_on_main("cleaned", self._is_done()):
            return
        require_extra("cluster", "cleaning", *MODULES)
        if workers.hosts.is_main:
            sources = (*(source for source, _ in self.training), *self.validation, *self.excluded)
            protect(self.folder, [file for source in sources for file in source.files])
        if self.excluded:
            workers.run("Reading data.exclude", [self._task(1, self._index, self.folder / NOTES)])
            for note in read_json(self.folder / NOTES):
                workers.monitor.note(note)
        tasks = [
            self._task(part.size, partial(self._filter_and_sign, number), self._file(number, "removed"))
            for number, (part, _) in enumerate(self._parts)
        ]
        workers.run("Cleaning", tasks)
        if self.dedup:
            self._find_duplicates(workers)
        if workers.hosts.is_main:
            write_json(self.folder / DONE, {"sources": [source.name for source, _ in self.training]})
            with suppress(FileNotFoundError):
                (self.folder / "work").rmtree()
        workers.hosts.barrier("cleaning")

    def _find_duplicates(self, workers: Workers) -> None:
        matching = []
        for bucket in range(self._deduplicator().buckets):
            pairs_file = self.folder / "work" / "pairs" / f"{bucket:05d}_00.dups"  # datatrove chooses this name.
            matching.append(self._task(1, partial(self._match, bucket), pairs_file))
        workers.run("Matching", matching)
        last_file = self._file(len(self._parts) - 1, "duplicates")
        workers.run("Finding duplicates", [self._task(1, self._write_duplicates, last_file)])

    def _is_done(self) -> bool:
        """Another command may finish the job at any time and delete `work/`, so a task asks before it writes."""
        return exists(self.folder / DONE)

    def _task(self, size: float, run: Callable[[Report], None], last_file: Path) -> Task:
        """A task that is finished once it has written `last_file`."""
        return Task(size, run, lambda: exists(last_file) or self._is_done())

    def _file(self, part: int, kind: str) -> Path:
        return self.folder / f"{part:05d}.{kind}.json"

    @property
    def _index_folder(self) -> Path:
        return self.folder / "work" / "excluded"

    def _deduplicator(self) -> Any:
        from jax_mlm.data.cleaning.duplicates import Exact, Near

        deduplicator = Near if self.dedup == "near" else Exact
        return deduplicator(self.folder / "work")

    def _index(self, report: Report) -> None:
        from jax_mlm.data.cleaning.overlap import write_overlap_index

        read = [(source, ReadStats()) for source in self.excluded]
        texts = (text for source, stats in read for part in source.parts for text in part.documents(stats))
        notes = write_overlap_index(texts, self._index_folder)
        for source, stats in read:
            notes += [f"{source.name}: {note}" for note in (*source.notes, *stats.remarks())]
        write_json(self.folder / NOTES, notes)

    def _filter_and_sign(self, number: int, report: Report) -> None:
        """Stores the documents of a part that a filter removes, and the signatures of the others."""
        from jax_mlm.data.cleaning.filters import Filters
        from jax_mlm.data.cleaning.overlap import Overlap

        part, filter_names = self._parts[number]
        is_validation = number < self._validation_parts
        filters = Filters(filter_names)
        overlap = Overlap(self._index_folder) if self.excluded and not is_validation else None
        # A training document is signed without the lines that a filter drops, so validation text is signed so as well.
        used = {name for _, names in self.training for name in names}
        line_filter_names = [name for name in LINE_FILTERS if name in used]
        line_filters = Filters(line_filter_names) if line_filter_names and is_validation else None
        removed = []
        stats = ReadStats()

        def kept_texts() -> Iterator[str]:
            for document, original in enumerate(part.documents(stats)):
                report(stats.bytes_read / max(part.size, 1), 0)
                text, verdict = filters.apply(original)
                if overlap and not verdict:
                    shared = overlap.shared(text)
                    if shared is not None:
                        verdict = ("exclude", f"has {shared!r}")
                if verdict:
                    removed.append([document, *verdict])
                else:
                    yield text
                if line_filters:
                    yield line_filters.apply(original)[0]

        if self.dedup:
            self._deduplicator().sign(number, kept_texts())
        else:
            for _ in kept_texts():  # Reading them fills `removed`.
                pass
        if not self._is_done():
            write_json(self._file(number, "removed"), removed)
        report(1, 0)

    def _match(self, bucket: int, report: Report) -> None:
        self._deduplicator().match(bucket)
        report(1, 0)

    def _write_duplicates(self, report: Report) -> None:
        duplicates = self._deduplicator().duplicates()
        if self._is_done():
            return
        for number in range(self._validation_parts, len(self._parts)):
            write_json(self._file(number, "duplicates"), duplicates.get(number, []))

    def _read(self, number: int, stats: ReadStats) -> Iterator[str]:
        """A part's clean text. Duplicates are numbered among the documents that have passed the filters."""
        part, filter_names = self._parts[number]
        removed = {document: (stage, reason) for document, stage, reason in read_json(self._file(number, "removed"))}
        duplicates = set(read_json(self._file(number, "duplicates"))) if self.dedup else set()
        line_filter_names = [name for name in filter_names if name in LINE_FILTERS]
        line_filters = None
        if line_filter_names:
            require_extra("cluster", f"data.filters={line_filter_names[0]}", *MODULES)
            from jax_mlm.data.cleaning.filters import Filters

            line_filters = Filters(line_filter_names)

        passed = count()
        for document, text in enumerate(part.documents(stats)):
            if document in removed:
                stage, reason = removed[document]
                count_removal(stats.removed, stage, reason, text)
            elif next(passed) in duplicates and hash_fraction(text) >= self.kept_share:
                count_removal(stats.removed, "dedup", f"{self.dedup} duplicate", text)
            elif line_filters:
                yield line_filters.apply(text)[0]
            else:
                yield text
