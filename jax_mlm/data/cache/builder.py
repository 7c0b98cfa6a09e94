"""Trains tokenizers and fills caches."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NoReturn

from jax_mlm.data.cache.format import FORMAT, Cache
from jax_mlm.data.cache.prepare import Preparation, not_shared, sample_text
from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.base import OpenSource, Part, open_source
from jax_mlm.data.sources.hub_datasets import HubUnreachableError
from jax_mlm.text.tokenizer import Tokenizer, read_tokenizer, train_tokenizer
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.progress import Monitor
from jax_mlm.utils.storage import Path, as_path, digest, read_json, write_json

SAMPLE_PER_ENTRY = 2000  # Characters of text for each entry of a trained vocabulary.
MAX_SAMPLE = 200_000_000


def default_cache_dir() -> Path:
    return as_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "jax_mlm"


@dataclass(frozen=True)
class CacheBuilder:
    """Makes tokenizers and caches under `root`, each only once. A folder's name is a hash of its inputs."""

    root: Path
    hosts: Hosts
    monitor: Monitor

    def open(self, source: Source) -> OpenSource:
        """Like `open_source`. A listing from the Hub is also stored, so that the cache can be found offline."""
        listing = self.root / "listings" / f"{digest(asdict(replace(source, weight=None)))}.json"
        try:
            opened = open_source(source, self.monitor)
        except HubUnreachableError as error:
            if not listing.exists():
                raise
            kept = read_json(listing)
            self.monitor.note(f"The Hub cannot be reached, so what was prepared from {kept['pinned']} is used.")
            parts = [Part(size, partial(_unreadable, error)) for size in kept["sizes"]]
            return OpenSource(source.path, parts, kept["fingerprint"], kept["extent"], pinned=kept["pinned"])
        if opened.pinned and self.hosts.leads:
            known = {name: getattr(opened, name) for name in ("fingerprint", "extent", "pinned")}
            write_json(listing, known | {"sizes": [part.size for part in opened.parts]})
        return opened

    def tokenizer(self, sources: Sequence[OpenSource], size: int, holdout: float) -> Tokenizer:
        folder = self.root / "tokenizers" / digest([FORMAT, [source.fingerprint for source in sources], size, holdout])
        if self.hosts.leads and not (folder / "tokenizer.json").exists():
            sample = sample_text(sources, min(size * SAMPLE_PER_ENTRY, MAX_SAMPLE), holdout, self.monitor)
            self.monitor.note(f"Training a tokenizer on {sum(map(len, sample)):,} characters.")
            train_tokenizer(sample, size).save(folder)
        self.hosts.barrier("tokenizer")
        if not folder.exists():
            raise not_shared(self.root)
        return read_tokenizer(folder)

    def folder(self, key: str) -> Path:
        return self.root / "tokens" / key

    def cache(self, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> Cache:
        folder = self.folder(digest([FORMAT, source.fingerprint, tokenizer.fingerprint, holdout]))
        return Preparation(source, tokenizer, holdout, folder, self.hosts, self.monitor).run()


def _unreadable(error: Exception, stats: ReadStats) -> NoReturn:
    raise error
