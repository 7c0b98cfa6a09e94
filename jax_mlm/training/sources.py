"""Turns a run's sources into caches, on all hosts together. A resumed run must find the text that it began with."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import (
    BUILTIN,
    HUB_PREFIX,
    TFDS_PREFIX,
    Cache,
    CacheBuilder,
    Corpus,
    DataConfig,
    Source,
    check_one_split,
    cleaning_jobs,
    excluded_sources,
    held_out_part,
    open_examples,
    without_copies,
)
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.data.held_out import as_whole_files
from jax_mlm.data.sources.base import MissingSourceError, OpenSource
from jax_mlm.runs import RunDir
from jax_mlm.search.adapt.lists import open_lists
from jax_mlm.search.retrieval import mining_from
from jax_mlm.search.terms import check_language
from jax_mlm.text.new_tokenizer import FEWEST_DOCUMENTS
from jax_mlm.text.tokenizer import Tokenizer, read_tokenizer
from jax_mlm.utils import Hosts, require
from jax_mlm.utils.storage import Path, as_path, digest, is_remote, user_cache

# A source of up to this size may hold out a document whose hash does not say so, to have any held-out text at all.
SMALL_SOURCE = 16 << 20


def cache_root(config: RunConfig, hosts: Hosts) -> Path:
    """The folder of the caches. With a bucket or several hosts, the default is beside the shared run folder."""
    require(not re.fullmatch(r"\w+://[^/]*/?", config.run_dir), "run_dir must be a folder within the bucket")
    shared = hosts.count > 1 or is_remote(config.run_dir)
    default = as_path(config.run_dir).parent / "jax_mlm_cache" if shared else user_cache()
    return as_path(config.data.cache_dir or default)


class SourcePreparer:
    """Opens and tokenizes a run's sources. Its methods identify a source by its index in `data.sources`.

    `later` has the data of the run's later stages, whose held-out text must not be trained on either.
    """

    def __init__(
        self, config: RunConfig, builder: CacheBuilder, resumed: RunDir | None, later: Sequence[DataConfig] = ()
    ) -> None:
        self.config, self.data, self.builder, self.resumed = config, config.data, builder, resumed
        self.hosts, self.monitor = builder.hosts, builder.monitor
        self.tokenizer_folder: str | None = None
        self._cleaned: list[OpenSource] = []
        self._later = [data for data in later if _split_of(data) != _split_of(self.data) and not config.rankers]
        # A run that an earlier release began goes on with the text that it had, copies of held-out text included.
        self._began_earlier = resumed is not None and "later_stages" not in resumed.record["sources"][0]
        if config.rankers:  # A search validates such a run.
            require(len(config.data.train) == 1, "adapting takes one source. Name a folder or a glob that holds all")
            require(config.data.train[0].path != BUILTIN, "adapting needs your documents: set data.train")
            check_language(config.rankers.language)
            self.data = replace(config.data, validation=(), holdout=0)

    def train_tokenizer(self) -> Tokenizer:
        wanted = self.config.model.vocab_size
        tokenizer = self._learned(wanted, None)
        if tokenizer.vocabulary.size < wanted:
            self.monitor.note(
                f"A token must occur in {FEWEST_DOCUMENTS} documents, so the tokenizer has "
                f"{tokenizer.vocabulary.size:,} entries and not {wanted:,}. If a file holds many, set data.documents."
            )
        return tokenizer

    def add_tokens(self, base: Tokenizer) -> Tokenizer:
        tokenizer, wanted = self._learned(self.data.add_tokens or 0, base), self.data.add_tokens
        if (added := tokenizer.vocabulary.size - base.vocabulary.size) != wanted:
            self.monitor.note(f"The text repeats too little for {wanted:,} new tokens, so only {added:,} are added.")
        return tokenizer

    def _learned(self, size: int, base: Tokenizer | None) -> Tokenizer:
        # The validation sources are opened too, so that a mistyped path is reported before the long wait.
        opened = [self._open(number) for number in range(len(self.data.sources))][: len(self.data.train)]
        opened = [self._trainable(number, source) for number, source in enumerate(opened)]
        self.tokenizer_folder = str(folder := self.builder.tokenizer(opened, size, self.data, base))
        return read_tokenizer(folder)

    def prepare(self, tokenizer: Tokenizer) -> tuple[Corpus, list[dict[str, str]]]:
        """The corpus, and what `run.json` keeps about each source."""
        caches, entries = zip(*(self._prepare(n, tokenizer) for n in range(len(self.data.sources))), strict=True)
        corpus = Corpus(self.data, caches)
        for note in corpus.notes(tokenizer.is_character_level):
            self.monitor.note(note)
        return corpus, list(entries)

    def _prepare(self, number: int, tokenizer: Tokenizer) -> tuple[Cache, dict[str, str]]:
        path, stored = self.data.sources[number].path, self.resumed.record["sources"][number] if self.resumed else {}
        kept, same_path = None, stored.get("path") == path
        if same_path:
            first = as_path(stored["cache"])
            kept = Cache.open(self.builder.folder(first.name)) or Cache.open(first)
        if not all(self.hosts.barrier("kept", "yes" if kept else "")):
            kept = None
        if kept and path.startswith((TFDS_PREFIX, HUB_PREFIX)):  # A new machine need not download it again.
            return kept, stored
        is_training, later_stages = number < len(self.data.train), digest(list(map(_split_of, self._later)))
        try:
            opened = self._open(number, tokenizer)
            if self.resumed:
                change = (
                    f"{path} has {opened.size_label}, but it was trained on {stored['path']} with {stored['extent']}"
                )
                require(opened.size_label == stored["extent"], self.resumed.mismatch(change))
                if kept and stored.get("later_stages") != later_stages:  # Today, the same files might give other text.
                    return kept, stored
                if stored.get("rules", 0) < opened.rules:  # The first release took all labels for classes.
                    opened = self._open(number, tokenizer, trusting="rules" not in stored)
                    opened = replace(opened, rules=stored.get("rules", 0))
            opened = self._trainable(number, opened) if is_training else opened
        except MissingSourceError as error:
            if kept is None:
                raise
            self.monitor.note(f"{error.gone or path} is gone, so the cached tokens of {path} are used.")
            return kept, stored
        holdout = self.data.holdout_share if is_training else 0.0
        cache = self.builder.cache(opened, tokenizer, holdout)
        if self.resumed and cache.content != stored["content"]:
            change = f"the text of {path} is not the text that it was trained on"
            require(self._is_read_differently(opened), self.resumed.mismatch(change))
            self.monitor.note(f"The cache of {path} is gone, and this release reads it a little differently.")
        entry: dict[str, Any] = {
            "path": path,
            "extent": opened.size_label,
            "content": cache.content,
            "cache": str(cache.folder),
        }
        entry |= {} if self._began_earlier else {"later_stages": later_stages}
        entry |= {"test_split": True} if opened.is_test else {}
        entry |= {"converted": True} if opened.converted else {}
        entry |= {"rules": opened.rules} if opened.rules else {}
        return cache, entry | ({"pinned": opened.pinned} if opened.pinned else {})

    def _is_read_differently(self, opened: OpenSource) -> bool:
        """Whether the release that began the run converted, cleaned or cut the same files into other text."""
        wanted = self.config.example_format
        is_cut = wanted and (wanted.matching or wanted.for_teacher or wanted.rankers or self.data.negatives_from)
        return self._began_earlier and bool(opened.converted or self.data.cleaning_stages or is_cut)

    def _trainable(self, number: int, opened: OpenSource) -> OpenSource:
        """A training source after cleaning, and without the copies of held-out text."""
        cleaned = self._clean(number, opened)
        return cleaned if self._began_earlier else without_copies(cleaned, self._held_out_elsewhere(number))

    def _held_out_elsewhere(self, number: int) -> set[int]:
        """The identities of the held-out records that a training source would not hold out by itself."""
        if not (self.data.validation or self._later or len(self.data.train) > 1):
            return set()
        return self._validated_on.union(*self._held_out_by_force) - self._held_out_by_force[number]

    @cached_property
    def _validated_on(self) -> set[int]:
        """The identities of the records of the validation sources, and of those that later stages hold out."""
        numbers = range(len(self.data.train), len(self.data.sources))
        sources = [self._open(number, mined=False) for number in numbers]
        sources += [source for data in self._later for source in self._held_out_by(data, self.data.holdout_share)]
        if self.config.example_format is None:
            named = [data.with_defaults(own) for data in (self.data, *self._later) for own in data.validation]
            sources += [self._agreed(whole, self.builder.open) for whole in as_whole_files(named)]
        return self._identities(sources)

    @cached_property
    def _held_out_by_force(self) -> list[set[int]]:
        """For each training source, those that it holds out against their hashes, to have any held-out text at all."""
        share = self.data.holdout_share
        sources = [self._open(number, mined=False) for number in range(len(self.data.train))]
        return [self._identities(_held_out_parts([source], share, share)) for source in sources]

    def _identities(self, sources: Sequence[OpenSource]) -> set[int]:
        return set[int]().union(*map(self.builder.identities, sources))

    def _held_out_by(self, data: DataConfig, least: float = 0.0) -> list[OpenSource]:
        """The held-out text of a later stage, without what the share `least` holds out in any case."""
        sources = map(data.with_defaults, data.validation or data.train)
        open_here = partial(self._open_here, None, bool(data.validation), False)
        opened = [self._agreed(source, open_here) for source in sources]
        return opened if data.validation else _held_out_parts(opened, data.holdout, least)

    def _clean(self, number: int, opened: OpenSource) -> OpenSource:
        """The source without what cleaning removes. That can depend on the other sources, so all are opened."""
        if self.config.example_format or not self.data.cleaning_stages:
            return opened
        if not self._cleaned:
            sources = [self._open(other) for other in range(len(self.data.sources))]
            excluded = [self._agreed(source, self.builder.open) for source in excluded_sources(self.data)]
            later = [own for data in self._later for own in self._held_out_by(data) if not self._began_earlier]
            jobs = cleaning_jobs(self.data, sources, excluded, later, self.builder.root)
            self._cleaned = [source for job in jobs for source in job.cleaned()]
        return self._cleaned[number]

    def _open(
        self, number: int, tokenizer: Tokenizer | None = None, trusting: bool = False, mined: bool = True
    ) -> OpenSource:
        """Without a `tokenizer`, a source that teachers rank gives plain text. If `trusting`, no label is doubted."""
        source = self.data.with_defaults(self.data.sources[number])
        source = replace(source, skip_labels=source.skip_labels or ()) if trusting else source
        if self.resumed:  # The run goes on with the revision and the text that it began with.
            stored = self.resumed.record["sources"][number]
            source = (
                replace(source, path=stored.get("pinned", source.path)) if stored["path"] == source.path else source
            )
            source = source if stored.get("converted") else UnconvertedSource.of(source)
        return self._agreed(source, partial(self._open_here, tokenizer, number >= len(self.data.train), mined))

    def _agreed(self, source: Source, open_here: Callable[[Source], OpenSource]) -> OpenSource:
        """The source as the first host sees it. That host goes first, because opening may prepare a TFDS dataset."""
        reports, opened = [], None
        for leaders_turn in (True, False):
            if self.hosts.is_main == leaders_turn:
                try:
                    opened = open_here(source)
                    report: list[Any] = [opened.fingerprint, opened.size_label]
                except MissingSourceError as error:
                    report = ["", [str(error), error.gone or source.path]]
            reports = self.hosts.barrier("source", json.dumps(report) if self.hosts.is_main or not leaders_turn else "")
        fingerprints, extents = zip(*map(json.loads, reports), strict=True)
        if opened is None or "" in fingerprints:
            raise MissingSourceError(*extents[fingerprints.index("")])
        require(len(set(extents)) == 1, f"{source.path} differs between hosts: {' or '.join(set(extents))}")
        return replace(opened, fingerprint=fingerprints[0])

    def _open_here(self, tokenizer: Tokenizer | None, validation: bool, mined: bool, source: Source) -> OpenSource:
        if (wanted := self.config.example_format) is None:
            opened = self.builder.open(source)
            if opened.pinned and not self.resumed:  # A repository on the Hub often holds its test set too.
                check_one_split(source.path, opened.files)
            return opened
        if wanted.rankers:
            text, start = self.builder.open(source), (self.config.init_from, self.config.init_step)
            return open_lists(text, wanted, tokenizer, self.data.length, start, self.monitor) if tokenizer else text
        name, count = self.data.negatives_from if mined else None, self.data.negatives
        splits = ("dev", "validation", "test") if validation else ("train",)
        return open_examples(source, wanted, splits, None if name is None else mining_from(name, count, self.monitor))


def _split_of(data: DataConfig) -> list[Any]:
    """The settings that decide which text a stage holds out."""
    names = [[source.path for source in own] for own in (data.train, data.validation, data.exclude)]
    return [names, data.holdout_share, data.training_filters, data.dedup]


def _held_out_parts(sources: Sequence[OpenSource], share: float, least: float) -> list[OpenSource]:
    """What `share` holds out of the `sources` beyond the share `least`. A source with nothing of that is not read."""
    small = [source for source in sources if sum(part.size for part in source.parts) <= SMALL_SOURCE]
    chosen = sources if share > least else small if share else []
    return [held_out_part(source, share, least) for source in chosen]
