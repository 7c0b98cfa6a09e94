"""Turns a run's sources into a tokenizer and caches of tokens. A resumed run must find the text that it began with."""

import re
from collections.abc import Sequence
from dataclasses import replace

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import (
    HUB_PREFIX,
    TFDS_PREFIX,
    Cache,
    CacheBuilder,
    Corpus,
    DataConfig,
    MissingSourceError,
    OpenSource,
)
from jax_mlm.data.config import CHARACTERS
from jax_mlm.data.sources.memory import was_in_memory
from jax_mlm.runs import RunDir, migrations
from jax_mlm.runs.migrations import Record
from jax_mlm.text.new_tokenizer import FEWEST_DOCUMENTS
from jax_mlm.text.tokenizer import Tokenizer, read_tokenizer
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.training.setup.opening import SourceOpener
from jax_mlm.training.setup.removal import Removal
from jax_mlm.utils import Hosts, require
from jax_mlm.utils.storage import Path, as_path, is_remote, user_cache


def cache_root(config: RunConfig, hosts: Hosts) -> Path:
    """The folder of the caches. With a bucket or several hosts, the default is beside the shared run folder."""
    require(not re.fullmatch(r"\w+://[^/]*/?", config.run_dir), "run_dir must be a folder within the bucket")
    if config.data.cache_dir:
        return as_path(config.data.cache_dir)
    if hosts.count > 1 or is_remote(config.run_dir):
        return as_path(config.run_dir).parent / "jax_mlm_cache"
    return user_cache()


class SourcePreparer:
    """All hosts call its methods together. A source's `number` is its index in `data.sources`."""

    def __init__(
        self,
        config: RunConfig,
        hooks: SetupHooks,
        builder: CacheBuilder,
        resumed: RunDir | None,
        later_data: Sequence[DataConfig] = (),
    ) -> None:
        self.data = config.data
        if not hooks.holds_out_data:
            self.data = replace(config.data, validation=(), holdout=0)
            later_data = ()
        self.builder = builder
        self.monitor = builder.monitor
        self.resumed = resumed
        self.opener = SourceOpener(self.data, hooks, builder, resumed)
        self.removal = Removal(self.opener, later_data)
        self.vocab_size = config.model.vocab_size
        self.tokenizer_folder: str | None = None

    def train_tokenizer(self) -> Tokenizer:
        tokenizer = self._learn_tokens(self.vocab_size, base=None)
        size = tokenizer.vocabulary.size
        if size < self.vocab_size and self.data.tokenizer != CHARACTERS:
            self.monitor.note(
                f"A token must occur in {FEWEST_DOCUMENTS} documents, so the tokenizer has {size:,} entries and "
                f"not {self.vocab_size:,}. If a file holds many, set data.documents."
            )
        return tokenizer

    def add_tokens(self, base: Tokenizer) -> Tokenizer:
        wanted = self.data.add_tokens or 0
        tokenizer = self._learn_tokens(wanted, base)
        added = tokenizer.vocabulary.size - base.vocabulary.size
        if added != wanted:
            self.monitor.note(f"The text repeats too little for {wanted:,} new tokens, so only {added:,} are added.")
        return tokenizer

    def _learn_tokens(self, count: int, base: Tokenizer | None) -> Tokenizer:
        # The validation sources are opened too, so that a mistyped path is reported before the long wait.
        sources = [self.opener.open(number) for number in range(len(self.data.sources))]
        training = [self.removal.applied_to(number, sources[number]) for number in range(len(self.data.train))]
        folder = self.builder.tokenizer(training, count, self.data, base)
        self.tokenizer_folder = str(folder)
        return read_tokenizer(folder)

    def prepare(self, tokenizer: Tokenizer) -> tuple[Corpus, list[Record]]:
        """The corpus, and what `run.json` keeps about each source."""
        caches, records = [], []
        for number in range(len(self.data.sources)):
            if self.resumed:
                cache, record = self._resume(self.resumed, number, tokenizer)
            else:
                source = self.opener.open(number, tokenizer)
                cache, record = self._tokenize(number, source, tokenizer)
            caches.append(cache)
            records.append(record)
        corpus = Corpus(self.data, caches)
        for note in corpus.notes(tokenizer.is_character_level):
            self.monitor.note(note)
        return corpus, records

    def _tokenize(self, number: int, source: OpenSource, tokenizer: Tokenizer) -> tuple[Cache, Record]:
        if self.data.cluster_identity and self.opener.is_training(number):
            cache = self._clustered(tokenizer)[number]
        else:
            cache = self._cache(number, source, tokenizer, self.data.holdout_share)
        return cache, {
            "path": self.data.sources[number].path,
            "extent": source.size_label,
            "content": cache.content,
            "cache": str(cache.folder),
            "rules": source.rules,
            "converted": source.converted,
            "whole": source.whole,
            "test_split": source.is_test,
            "pinned": source.pinned,
            "later_stages": None if self.removal.keeps_copies else self.removal.later_stages_digest,
        }

    def _cache(self, number: int, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> Cache:
        if not self.opener.is_training(number):
            return self.builder.cache(source, tokenizer, holdout=0.0)
        return self.builder.cache(self.removal.applied_to(number, source), tokenizer, holdout)

    def _clustered(self, tokenizer: Tokenizer) -> list[Cache]:
        """A cluster can reach over several sources, so all of them are tokenized first, and split afterwards."""
        is_suitable = tokenizer.is_character_level
        require(is_suitable, f"data.cluster_identity needs one token a symbol, as data.tokenizer={CHARACTERS} gives")
        require(not self.removal.later_data, "data.cluster_identity needs the same data and holdout in all stages")
        numbers = range(len(self.data.sources))
        caches = [self._cache(number, self.opener.open(number, tokenizer), tokenizer, 0.0) for number in numbers]
        return self.builder.clustered(Corpus(self.data, caches).caches, self.data)

    def _resume(self, run: RunDir, number: int, tokenizer: Tokenizer) -> tuple[Cache, Record]:
        """The tokens that the run began with. The source may have moved, or be gone if its cache remains."""
        path = self.data.sources[number].path
        stored = run.record["sources"][number]
        old_cache = self._stored_cache(stored, path)
        if old_cache and path.startswith((TFDS_PREFIX, HUB_PREFIX)):  # A new machine need not download it again.
            return old_cache, stored
        try:
            source = self.opener.open(number, tokenizer)
            change = f"{path} has {source.size_label}, but it was trained on {stored['path']} with {stored['extent']}"
            # The file that holds data from memory has another size under another version of pandas.
            require(source.size_label == stored["extent"] or was_in_memory(path), run.mismatch(change))
            if old_cache and stored["later_stages"] != self.removal.later_stages_digest:
                return old_cache, stored  # Tokenizing again would leave other text out.
            cache, record = self._tokenize(number, source, tokenizer)
        except MissingSourceError as error:
            if old_cache is None:
                raise
            self.monitor.note(f"{error.gone or path} is gone, so the cached tokens of {path} are used.")
            return old_cache, stored

        if cache.content != stored["content"]:
            change = f"the text of {path} is not the text that it was trained on"
            require(migrations.may_read_other_text(run, source), run.mismatch(change))
            self.monitor.note(f"The cache of {path} is gone, and this version reads it a little differently.")
        return cache, record

    def _stored_cache(self, stored: Record, path: str) -> Cache | None:
        """The cache that the run made of the same `path`, if all hosts still find it."""
        cache = None
        if stored["path"] == path:
            first_folder = as_path(stored["cache"])
            # The folder of the caches may have moved, so the cache is first looked for in the current one.
            cache = Cache.open(self.builder.folder(first_folder.name)) or Cache.open(first_folder)
        is_found_by_all = all(self.builder.hosts.barrier("kept", "yes" if cache else ""))
        return cache if is_found_by_all else None
