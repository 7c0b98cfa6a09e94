"""Everything that comes before the first step: the config, the tokenizer, the objective and the corpus."""

import json
import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from jax_mlm.data.cache import Cache
from jax_mlm.data.config import Source
from jax_mlm.data.corpus import Corpus, Workshop, default_cache_dir, holdout_share
from jax_mlm.data.hub_datasets import PREFIX as HUB_PREFIX
from jax_mlm.data.sources import MissingSourceError, OpenSource
from jax_mlm.data.tfds import PREFIX as TFDS_PREFIX
from jax_mlm.errors import require
from jax_mlm.hub.pretrained import Pretrained
from jax_mlm.hub.repository import Repository
from jax_mlm.monitor import Hosts, Monitor, Silent
from jax_mlm.objectives.base import Objective
from jax_mlm.objectives.registry import make_objective
from jax_mlm.objectives.task import Task
from jax_mlm.runs.config import RunConfig
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.origin import inherited, read_origin, resolve, with_pooling
from jax_mlm.runs.parsing import Raw, as_settings, section, validate
from jax_mlm.runs.tasks import brief_of, check_examples, open_task_source, task_family, task_record
from jax_mlm.storage import as_path, is_remote
from jax_mlm.tokenizer import Tokenizer
from jax_mlm.training.distributed import join


def outline(settings: Raw) -> RunConfig:
    """The config as far as it can be known without reading `init_from`."""
    if not settings.get("init_from"):
        return validate(settings)
    kind = section(settings, "objective").get("kind", "masked")
    return validate({key: value for key, value in settings.items() if key != "model"} | {"objective": {"kind": kind}})


def join_hosts(settings: Raw, monitor: Monitor) -> tuple[Hosts, Monitor]:
    """This host's place in the job, and a monitor that speaks only on the first host."""
    hosts = join(outline(settings).distributed)
    return hosts, monitor if hosts.leads else Silent()


@dataclass
class Job:
    """Each part is made when first asked for. With `resumed`, they come from that folder, or must match it."""

    settings: Raw
    hosts: Hosts
    monitor: Monitor
    resumed: RunFolder | None = None

    @cached_property
    def origin(self) -> Pretrained | None:
        config = outline(self.settings)
        return read_origin(config, self.monitor) if config.init_from and not self.resumed else None

    @cached_property
    def config(self) -> RunConfig:
        config = outline(self.settings)
        if self.origin is not None:
            config = resolve(with_pooling(self.settings, self.origin.pooling), inherited(self.origin))
        elif self.resumed and config.init_from:
            first = self.resumed.config.init_from
            require(
                config.init_from == first, self.resumed.refusal(f"init_from is {first} there, not {config.init_from}")
            )
            config = resolve(self.settings, as_settings(self.resumed.config))
        if self._named_tokenizer is not None:
            config = replace(config, model=replace(config.model, vocab_size=self._named_tokenizer.vocabulary.size))
        config = replace(config, optimizer=config.optimizer.at(config.model.width))
        if self.resumed:
            config = self.resumed.with_first_corpus(config, self.monitor.note)
            self.resumed.check_same_run(config)
        return config

    @cached_property
    def _named_tokenizer(self) -> Tokenizer | None:
        name = outline(self.settings).data.tokenizer
        if name is None or not self.resumed:
            return None if name is None else Repository(name).tokenizer()
        stored = self.resumed.tokenizer
        same = not as_path(name).exists() or Repository(name).tokenizer().fingerprint == stored.fingerprint
        require(same, self.resumed.refusal(f"the tokenizer {name} is not the one that it was trained with"))
        return stored

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.resumed:
            return self.resumed.tokenizer
        data = self.config.data
        tokenizer = self.origin.tokenizer if self.origin else self._named_tokenizer
        if tokenizer is None:
            # A mistyped validation path should not have to wait for the tokenizer.
            sources = [self._open(number) for number in range(len(data.train + data.validation))][: len(data.train)]
            tokenizer = self.workshop.tokenizer(sources, self.config.model.vocab_size, holdout_share(data))
        return tokenizer.for_words() if self.config.objective.kind == "tag" else tokenizer

    @cached_property
    def objective(self) -> Objective:
        config, brief = self.config, None
        if config.is_task:
            brief = brief_of(
                config, self.corpus.surveys()[0], self.origin, self.resumed.classifier if self.resumed else None
            )
        objective = make_objective(config.objective, config.model, self.tokenizer.vocabulary, config.data.length, brief)
        if isinstance(objective, Task):
            check_examples(config, self.corpus, objective)
        return objective

    @cached_property
    def workshop(self) -> Workshop:
        config = self.config
        # Hosts can be trusted to share only the place that holds their run folder.
        shared = self.hosts.count > 1 or is_remote(config.run_dir)
        default = as_path(config.run_dir).parent / "jax_mlm_cache" if shared else default_cache_dir()
        require(not re.fullmatch("gs://[^/]*/?", config.run_dir), "run_dir must be a folder within the bucket")
        return Workshop(as_path(config.data.cache_dir or default), self.hosts, self.monitor)

    @cached_property
    def _prepared(self) -> list[tuple[Cache, dict[str, str]]]:
        data = self.config.data
        shares = [holdout_share(data)] * len(data.train) + [0.0] * len(data.validation)
        return [
            self._prepare(n, *pair) for n, pair in enumerate(zip(data.train + data.validation, shares, strict=True))
        ]

    @cached_property
    def corpus(self) -> Corpus:
        corpus = Corpus(self.config.data, [cache for cache, _ in self._prepared])
        for note in corpus.notes():
            self.monitor.note(note)
        return corpus

    @property
    def record(self) -> dict[str, Any]:
        """What `run.json` keeps."""
        record: dict[str, Any] = {"family": None, "pooling": None, "max_length": self.config.data.length}
        if self.resumed:
            record = self.resumed.record
        elif origin := self.origin:
            pooling, length = origin.pooling and asdict(origin.pooling), max(origin.max_length, self.config.data.length)
            record = {"family": origin.family, "pooling": pooling, "max_length": length}
        if isinstance(self.objective, Task):
            record = record | task_record(self.config, self.objective, self.corpus.surveys()[0])
            record["family"] = record["family"] or task_family(self.config, self.origin)
        return record | {"sources": [entry for _, entry in self._prepared]}

    def _open(self, number: int, pinned: str | None = None) -> OpenSource:
        """The source as the first host sees it. That host goes first, since opening may prepare a dataset.

        `pinned` replaces its path, so that a resumed run reads the revision that it began with.
        """
        data, reports, opened = self.config.data, [], None
        source = data.completed((data.train + data.validation)[number])
        source = replace(source, path=pinned or source.path)
        for leaders_turn in (True, False):
            if self.hosts.leads == leaders_turn:
                try:
                    if self.config.is_task:
                        opened = open_task_source(self.config, source, number >= len(data.train), self.monitor)
                    else:
                        opened = self.workshop.open(source)
                    report: list[Any] = [opened.fingerprint, opened.extent]
                except MissingSourceError as error:
                    report = ["", [str(error), error.gone]]
            reports = self.hosts.barrier("source", json.dumps(report) if self.hosts.leads or not leaders_turn else "")
        fingerprints, extents = zip(*map(json.loads, reports), strict=True)
        if opened is None or "" in fingerprints:
            raise MissingSourceError(*extents[fingerprints.index("")])
        require(len(set(extents)) == 1, f"{source.path} differs between hosts: {' or '.join(set(extents))}")
        return replace(opened, fingerprint=fingerprints[0])

    def _prepare(self, number: int, source: Source, holdout: float) -> tuple[Cache, dict[str, str]]:
        stored = self.resumed.record["sources"][number] if self.resumed else {}
        kept = None
        if stored.get("path") == source.path:
            first = as_path(stored["cache"])
            kept = Cache.open(self.workshop.folder(first.name)) or Cache.open(first)
        if not all(self.hosts.barrier("kept", "yes" if kept else "")):
            kept = None
        if kept and source.path.startswith((TFDS_PREFIX, HUB_PREFIX)):  # A new machine need not download it again.
            return kept, stored
        try:
            opened = self._open(number, stored.get("pinned") if stored.get("path") == source.path else None)
        except MissingSourceError as error:
            if kept is None:
                raise
            self.monitor.note(f"{error.gone or source.path} is gone; its cached tokens are used.")
            return kept, stored
        if self.resumed and stored:
            change = (
                f"{source.path} has {opened.extent}, but it was trained on {stored['path']} with {stored['extent']}"
            )
            require(opened.extent == stored["extent"], self.resumed.refusal(change))
        cache = self.workshop.cache(opened, self.tokenizer, holdout)
        if self.resumed and stored:
            change = f"the text of {source.path} is not the text that it was trained on"
            require(cache.content == stored["content"], self.resumed.refusal(change))
        entry = {"path": source.path, "extent": opened.extent, "content": cache.content, "cache": str(cache.folder)}
        return cache, entry | ({"pinned": opened.pinned} if opened.pinned else {})


def prepare(settings: Raw, monitor: Monitor) -> dict[str, Any]:
    """Makes the tokenizer and the caches that training would, and describes them."""
    job = Job(settings, *join_hosts(settings, monitor))
    with job.hosts.sharing_errors():
        layout = None if isinstance(job.objective, Task) else job.objective.layout
        return job.corpus.statistics(layout) | {"caches": [str(cache.folder) for cache in job.corpus.caches]}
