"""Makes tokenizers and caches, each only once."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NoReturn

from jax_mlm.cluster import Workers
from jax_mlm.data.cache.clustered import write_clustered
from jax_mlm.data.cache.format import FORMAT, MANIFEST, Cache
from jax_mlm.data.cache.sampling import sample_mixture, sample_text
from jax_mlm.data.cache.tokenizing import TokenizeJob
from jax_mlm.data.config import CHARACTERS, DataConfig, Source
from jax_mlm.data.held_out import identity
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.sources.base import OpenSource, Part, open_source
from jax_mlm.data.sources.hub_datasets import HubUnreachableError
from jax_mlm.text.new_tokenizer import FEWEST_DOCUMENTS, Piece, character_tokenizer, train_tokenizer
from jax_mlm.text.new_tokens import with_new_tokens
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import Hosts, InputError, Monitor
from jax_mlm.utils.privacy import protect
from jax_mlm.utils.storage import Path, digest, exists, read_json, write_json

SAMPLE_PER_ENTRY = 2000  # Characters of text for each entry of a trained vocabulary.
SAMPLE_PER_ADDED_ENTRY = 20_000  # Added tokens are rarer than the others, so each needs more text.
MAX_SAMPLE = 200_000_000
# A stored listing is named by these options and by any other that is set. So a new option changes no name.
_LISTING_OPTIONS = ("format", "field", "label", "documents", "encoding", "skip_broken", "weight")
CHECKED_TOKENS = 100_000_000  # Training checks a cache of up to this size when it starts. `prepare` checks any.


def not_shared(folder: Path) -> InputError:
    return InputError(f"{folder} is not shared by all hosts: set data.cache_dir to a bucket")


class NotPreparedError(Exception):
    """A tokenizer or a cache has not been made yet."""


@dataclass(frozen=True)
class CacheBuilder:
    """Makes tokenizers and caches under `root`, each only once. A folder's name is a hash of its inputs."""

    root: Path
    workers: Workers
    # The caches that have been checked for damage. If it is given, every other cache is checked, whatever its size.
    checked: set[Path] | None = None
    dry_run: bool = False  # If set, nothing is made or changed, and what is missing raises `NotPreparedError`.

    @property
    def hosts(self) -> Hosts:
        return self.workers.hosts

    @property
    def monitor(self) -> Monitor:
        return self.workers.monitor

    def open(self, source: Source) -> OpenSource:
        """Like `open_source`. A listing from the Hub is also stored, so that the cache can be found offline."""
        options = asdict(replace(source, weight=None, filters=None))
        options = {name: value for name, value in options.items() if value is not None or name in _LISTING_OPTIONS}
        listing_file = self.root / "listings" / f"{digest(options)}.json"
        try:
            opened = open_source(source, self.monitor)
        except HubUnreachableError as error:
            if not listing_file.exists():
                raise
            stored = read_json(listing_file)
            self.monitor.note(f"The Hub cannot be reached, so what was prepared from {stored['pinned']} is used.")
            # The stored listing is enough to find a finished cache. Reading any of its parts raises the error.
            parts = [Part(size, partial(_raise, error)) for size in stored["sizes"]]
            return OpenSource(source.path, parts, stored["fingerprint"], stored["extent"], pinned=stored["pinned"])
        if opened.pinned and self.hosts.is_main and not self.dry_run:
            listing = {
                "fingerprint": opened.fingerprint,
                "extent": opened.size_label,
                "pinned": opened.pinned,
                "sizes": [part.size for part in opened.parts],
            }
            write_json(listing_file, listing)
        return opened

    def tokenizer(self, sources: Sequence[OpenSource], size: int, data: DataConfig, base: Tokenizer | None) -> Path:
        """The folder of a new tokenizer with `size` entries, or of the tokenizer `base` with `size` more."""
        by_character = data.tokenizer == CHARACTERS
        holdout = 0.0 if by_character else data.holdout_share  # An alphabet gives no held-out text away.
        temperature = data.temperature if len(sources) > 1 else None
        inputs = [FORMAT, [source.fingerprint for source in sources], size, holdout, FEWEST_DOCUMENTS]
        if base:
            inputs += [base.fingerprint, base.usage]
        if temperature is not None:
            inputs.append(temperature)
        if by_character:
            inputs.append(CHARACTERS)
        folder = self.root / "tokenizers" / digest(inputs)

        if self._must_make(folder / "tokenizer.json", sources) and self.hosts.is_main:
            per_entry = SAMPLE_PER_ADDED_ENTRY if base else SAMPLE_PER_ENTRY
            sample = self._sample(sources, min(size * per_entry, MAX_SAMPLE), temperature, holdout)
            characters = sum(len(piece.text) for piece in sample)
            if base:
                self.monitor.note(f"Learning {size:,} new tokens from {characters:,} characters.")
                tokenizer = with_new_tokens(base, sample, size)
            else:
                names = ", ".join(source.name for source in sources)
                self.monitor.note(f"Training a tokenizer on {characters:,} characters of {names}.")
                tokenizer = character_tokenizer(sample) if by_character else train_tokenizer(sample, size)
            tokenizer.save(folder)
            protect(folder, [file for source in sources for file in source.files])
        self.hosts.barrier("tokenizer")
        if not folder.exists():
            raise not_shared(self.root)
        return folder

    def identities(self, source: OpenSource) -> set[int]:
        """The `identity` of each of a source's records. They are stored, so that the source is read only once."""
        file = self.root / "held_out" / f"{digest([source.fingerprint, source.rules])}.json"
        return set(self._summary(file, source, lambda records: sorted({identity(x, source.rules) for x in records})))

    def count(self, source: OpenSource, most: int) -> int:
        """The number of a source's records, or `most` if it has more."""
        file = self.root / "counts" / f"{digest([source.fingerprint, source.rules, most])}.json"
        return self._summary(file, source, lambda records: sum(1 for _ in islice(records, most)))

    def characters(self, source: OpenSource, most: int) -> int:
        """The number of characters in a source's documents. Counting stops once there are `most`."""

        def counted(texts: Iterator[str]) -> int:
            total = 0
            for text in texts:
                total += len(text)
                if total >= most:
                    break
            return total

        file = self.root / "counts" / f"{digest([source.fingerprint, source.rules, most, 'characters'])}.json"
        return self._summary(file, source, counted)

    def _summary(self, file: Path, source: OpenSource, summarise: Callable[[Iterator[Any]], Any]) -> Any:
        """What `summarise` makes of the source's records. The first host reads them, and keeps the result in `file`."""
        if self._must_make(file, [source]) and self.hosts.is_main:
            write_json(file, summarise(record for part in source.parts for record in part.documents(ReadStats())))
        self.hosts.barrier("summary")
        if not exists(file):
            raise not_shared(self.root)
        return read_json(file)

    def folder(self, key: str) -> Path:
        return self.root / "tokens" / key

    def key(self, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> str:
        inputs = [FORMAT, source.fingerprint, tokenizer.fingerprint, holdout]
        if source.rules:
            inputs.append(source.rules)
        if source.whole:
            inputs.append("whole")
        return digest(inputs)

    def cache(self, source: OpenSource, tokenizer: Tokenizer, holdout: float) -> Cache:
        """Every host calls this, and gets the finished cache."""
        folder = self.folder(self.key(source, tokenizer, holdout))
        job = TokenizeJob(source, tokenizer, holdout, folder)
        if self.hosts.is_main and not self.dry_run:
            protect(folder, source.files)
            first_time = self.checked is not None and folder not in self.checked
            job.drop_damaged(math.inf if first_time else CHECKED_TOKENS, self.monitor)
        if self.checked is not None:
            self.checked.add(folder)
        if self._must_make(folder / MANIFEST, [source]):
            self.workers.run("Tokenizing", job.tasks(self.workers.slots, self.workers.threads))
            try:
                if self.hosts.is_main:
                    job.collect().write_manifest(source.name)
                    protect(folder, source.files)
            except FileNotFoundError:
                raise not_shared(folder) from None
            self.hosts.barrier("manifest")
        return _opened(folder)

    def clustered(self, caches: Sequence[Cache], data: DataConfig) -> list[Cache]:
        """The training sources' caches, split and drawn by cluster. `caches` has one for each of `data.sources`."""
        inputs = [[cache.content for cache in caches], len(data.train), data.cluster_identity, data.holdout_share]
        folders = [self.folder(digest([FORMAT, *inputs, number])) for number in range(len(data.train))]
        is_made = self.hosts.is_main and all(map(_is_whole, folders))
        if not self.hosts.as_on_main("made", is_made):
            if self.dry_run:
                raise NotPreparedError(folders[0])
            if self.hosts.is_main:
                write_clustered(caches, data, folders, self.monitor)
            self.hosts.barrier("clusters")
        return [_opened(folder) for folder in folders]

    def _sample(
        self, sources: Sequence[OpenSource], characters: int, temperature: float | None, holdout: float
    ) -> list[Piece]:
        if temperature is None:
            return sample_text(sources, characters, holdout, self.monitor)
        return sample_mixture(sources, characters, temperature, holdout, self.monitor)

    def _must_make(self, file: Path, sources: Sequence[OpenSource]) -> bool:
        """Whether the first host finds `file` missing. If so, its `sources` are made ready to be read."""
        is_made = self.hosts.is_main and exists(file)
        if self.hosts.as_on_main("made", is_made):
            return False
        if self.dry_run:
            raise NotPreparedError(file)
        for source in sources:
            source.before_reading(self.workers)
        return True


def _opened(folder: Path) -> Cache:
    cache = Cache.open(folder)
    if cache is None:
        raise not_shared(folder)
    return cache


def _is_whole(folder: Path) -> bool:
    cache = Cache.open(folder)
    return cache is not None and all(map(cache.is_whole, cache.blocks))


def _raise(error: Exception, stats: ReadStats) -> NoReturn:
    raise error
