"""A run that learns from teachers has no held-out examples. A search validates it, beside BM25."""

import json
from dataclasses import replace

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import Beir, DataConfig, ReadStats, open_source
from jax_mlm.evaluation.probes import DISTRACTORS, Prober, RetrievalProbe
from jax_mlm.intervals import Metrics
from jax_mlm.metrics import CUTOFF
from jax_mlm.models import Params
from jax_mlm.search.adapt.collection import Collection
from jax_mlm.search.adapt.lists import read_collection
from jax_mlm.training.builder import Job
from jax_mlm.utils import InputError, Silent, require


class SearchValidation:
    """It uses the user's judged queries, or else the sentences that the training lists leave out."""

    def __init__(self, job: Job, prober: Prober) -> None:
        self.hosts, self.prober, self.probe = job.hosts, prober, None
        if job.hosts.is_main and (teachers := job.config.rankers):
            data = job.config.data
            probe = RetrievalProbe.of(_judged_queries(data)) if data.validation else _held_out(collection_of(job))
            self.probe = replace(probe, language=teachers.language)
            job.monitor.note(f"Validating on {self.probe.description}.")

    def metrics(self, params: Params) -> Metrics:
        """The first host searches, and every host gets the result."""
        found = self.prober.score_on(params, {"": self.probe} if self.probe else {})
        metrics = found[0][1] | {f"bm25_ndcg@{CUTOFF}": self.probe.baseline} if self.probe else {}
        return json.loads(self.hosts.barrier("validation", json.dumps(metrics))[0])


def collection_of(job: Job) -> Collection:
    """The passages that a run's lists are made from."""
    data, wanted = job.config.data, job.config.example_format
    assert wanted
    text = open_source(data.with_defaults(data.train[0]), Silent())
    return read_collection(text, wanted, job.tokenizer, data.length, ReadStats())


def check_validation(config: RunConfig) -> None:
    """Reports a mistake in the judged queries before the long wait for the lists."""
    if config.rankers and config.data.validation:
        require(_judged_queries(config.data).queries, "data.validation has no query")


def _judged_queries(data: DataConfig) -> Beir:
    source, *others = map(data.with_defaults, data.validation)
    if others or (beir := Beir.find(source.path, source, ("dev", "validation", "test", "train"))) is None:
        raise InputError("to adapt, data.validation must be one BEIR folder: corpus.jsonl, queries.jsonl and qrels/")
    return beir


def _held_out(collection: Collection) -> RetrievalProbe:
    """Each held-out sentence must find the passage that it was taken from."""
    require(collection.held_out, "no passage has a sentence to spare, so set data.validation to judged queries")
    queries = {f"q{number}": text for number, text in collection.held_out.items()}
    texts = collection.texts[: max(collection.held_out) + 1 + DISTRACTORS]
    grades = {f"q{number}": {str(number): 1.0} for number in collection.held_out}
    return RetrievalProbe(queries, {str(n): text for n, text in enumerate(texts)}, grades, "that were held out")
