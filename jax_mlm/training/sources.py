"""Turns a run's sources into caches, on all hosts together. A resumed run must find the text that it began with."""

import json
import os
import re
from dataclasses import replace
from typing import Any

from jax_mlm.adaptation.teachers import open_lists
from jax_mlm.data import BUILTIN, HUB_PREFIX, TFDS_PREFIX, Cache, CacheBuilder, Corpus, Source, open_examples
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.data.sources.base import MissingSourceError, OpenSource
from jax_mlm.runs import RunConfig, RunDir
from jax_mlm.search.keywords import check_language
from jax_mlm.search.retrieval import mining_from
from jax_mlm.text.tokenizer import Tokenizer, read_tokenizer
from jax_mlm.utils import Hosts, Monitor, require
from jax_mlm.utils.storage import Path, as_path, is_remote


def cache_root(config: RunConfig, hosts: Hosts) -> Path:
    """The folder of the caches. With a bucket or several hosts, the default is beside the shared run folder."""
    require(not re.fullmatch("gs://[^/]*/?", config.run_dir), "run_dir must be a folder within the bucket")
    shared = hosts.count > 1 or is_remote(config.run_dir)
    local = as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jax_mlm"
    return as_path(config.data.cache_dir or (as_path(config.run_dir).parent / "jax_mlm_cache" if shared else local))


class SourcePreparer:
    """Opens and tokenizes a run's sources. Its methods identify a source by its index in `data.sources`."""

    def __init__(
        self, config: RunConfig, hosts: Hosts, monitor: Monitor, resumed: RunDir | None, check_all: bool
    ) -> None:
        self.config, self.data, self.hosts, self.monitor, self.resumed = config, config.data, hosts, monitor, resumed
        self.builder = CacheBuilder(cache_root(config, hosts), hosts, monitor, check_all)
        self.tokenizer_folder: str | None = None
        self._tokenizer: Tokenizer | None = None  # `prepare` sets it.
        if config.teachers:  # A search validates such a run.
            require(len(config.data.train) == 1, "adapting takes one source. Name a folder or a glob that holds all")
            require(config.data.train[0].path != BUILTIN, "adapting needs your documents: set data.train")
            check_language(config.teachers.language)
            self.data = replace(config.data, validation=(), holdout=0)

    def train_tokenizer(self) -> Tokenizer:
        return self._learned(self.config.model.vocab_size, None)

    def add_tokens(self, base: Tokenizer) -> Tokenizer:
        tokenizer, wanted = self._learned(self.data.add_tokens or 0, base), self.data.add_tokens
        if (added := tokenizer.vocabulary.size - base.vocabulary.size) != wanted:
            self.monitor.note(f"The text repeats too little for {wanted:,} new tokens, so only {added:,} are added.")
        return tokenizer

    def _learned(self, size: int, base: Tokenizer | None) -> Tokenizer:
        # The validation sources are opened too, so that a mistyped path is reported before the long wait.
        opened = [self._open(number) for number in range(len(self.data.sources))][: len(self.data.train)]
        self.tokenizer_folder = str(folder := self.builder.tokenizer(opened, size, self.data.holdout_share, base))
        return read_tokenizer(folder)

    def prepare(self, tokenizer: Tokenizer) -> tuple[Corpus, list[dict[str, str]]]:
        """The corpus, and what `run.json` keeps about each source."""
        self._tokenizer = tokenizer
        caches, entries = zip(*(self._prepare(n, tokenizer) for n in range(len(self.data.sources))), strict=True)
        corpus = Corpus(self.data, caches)
        for note in corpus.notes():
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
        try:
            opened = self._open(number, stored.get("pinned") if same_path else None)
        except MissingSourceError as error:
            if kept is None:
                raise
            self.monitor.note(f"{error.gone or path} is gone; its cached tokens are used.")
            return kept, stored
        if self.resumed:
            change = f"{path} has {opened.extent}, but it was trained on {stored['path']} with {stored['extent']}"
            require(opened.extent == stored["extent"], self.resumed.mismatch(change))
        holdout = self.data.holdout_share if number < len(self.data.train) else 0.0
        earlier_keys = (self.builder.key(replace(opened, rules=n), tokenizer, holdout) for n in range(opened.rules))
        if (
            kept and kept.folder.name in earlier_keys
        ):  # The files are unchanged, and the run keeps what it read in them.
            return kept, stored
        if stored and stored.get("rules", 0) < opened.rules:  # The run took all labels for classes, and goes on so.
            opened = replace(self._open(number, stored.get("pinned") if same_path else None, trusting=True), rules=0)
        cache = self.builder.cache(opened, tokenizer, holdout)
        if self.resumed:
            change = f"the text of {path} is not the text that it was trained on"
            require(cache.content == stored["content"], self.resumed.mismatch(change))
        entry: dict[str, Any] = {
            "path": path,
            "extent": opened.extent,
            "content": cache.content,
            "cache": str(cache.folder),
        }
        entry |= {"converted": True} if opened.converted else {}
        entry |= {"rules": opened.rules} if opened.rules else {}
        return cache, entry | ({"pinned": opened.pinned} if opened.pinned else {})

    def _open(self, number: int, pinned: str | None = None, trusting: bool = False) -> OpenSource:
        """The source as the first host sees it. That host goes first, because opening may prepare a TFDS dataset.

        `pinned` replaces the source's path, so that a resumed run reads the revision that it began with. If
        `trusting`, no label is doubted.
        """
        source, reports, opened = self.data.with_defaults(self.data.sources[number]), [], None
        skip_labels = (source.skip_labels or ()) if trusting else source.skip_labels
        source = replace(source, path=pinned or source.path, skip_labels=skip_labels)
        if self.resumed and not self.resumed.record["sources"][number].get("converted"):
            source = UnconvertedSource.of(source)  # The run goes on with the text that it began with.
        for leaders_turn in (True, False):
            if self.hosts.is_main == leaders_turn:
                try:
                    opened = self._open_here(source, validation=number >= len(self.data.train))
                    report: list[Any] = [opened.fingerprint, opened.extent]
                except MissingSourceError as error:
                    report = ["", [str(error), error.gone]]
            reports = self.hosts.barrier("source", json.dumps(report) if self.hosts.is_main or not leaders_turn else "")
        fingerprints, extents = zip(*map(json.loads, reports), strict=True)
        if opened is None or "" in fingerprints:
            raise MissingSourceError(*extents[fingerprints.index("")])
        require(len(set(extents)) == 1, f"{source.path} differs between hosts: {' or '.join(set(extents))}")
        return replace(opened, fingerprint=fingerprints[0])

    def _open_here(self, source: Source, validation: bool) -> OpenSource:
        if (wanted := self.config.example_format) is None:
            return self.builder.open(source)
        if wanted.teachers:
            text, start = self.builder.open(source), (self.config.init_from, self.config.init_step)
            return (
                open_lists(text, wanted, self._tokenizer, self.data.length, start, self.monitor)
                if self._tokenizer
                else text
            )
        name, count = self.data.negatives_from, self.data.negatives
        splits = ("dev", "validation", "test") if validation else ("train",)
        return open_examples(source, wanted, splits, None if name is None else mining_from(name, count, self.monitor))
