"""Attaches adapting to the trainer: ranked lists in place of labelled examples, and a search in place of validation."""

import json
from collections.abc import Sequence

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import BUILTIN, Beir, CacheBuilder, OpenSource, ReadStats, Source, open_source
from jax_mlm.intervals import Metrics
from jax_mlm.metrics import BM25_NDCG, CUTOFF, HYBRID_NDCG, NDCG
from jax_mlm.models import Params
from jax_mlm.runs import Line, Progress
from jax_mlm.search.adapt.collection import Collection
from jax_mlm.search.adapt.lists import open_lists, read_collection
from jax_mlm.search.probe import DISTRACTORS, RetrievalProbe
from jax_mlm.search.terms import check_language, require_keyword_search
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.hooks import Validator
from jax_mlm.training.live_model import LiveModel
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.training.setup.job import Job
from jax_mlm.utils import InputError, Monitor, Silent, require

JUDGED_SPLITS = ("dev", "validation", "test", "train")


class AdaptHooks(SetupHooks):
    holds_out_data = False

    def __init__(self, config: RunConfig, monitor: Monitor) -> None:
        super().__init__(config, monitor)
        assert config.example_format and config.rankers
        self.example_format = config.example_format
        self.language = config.rankers.language
        require_keyword_search()
        check_language(self.language)
        require(len(config.data.train) == 1, "adapting takes one source. Name a folder or a glob that holds all")
        require(config.data.train[0].path != BUILTIN, "adapting needs your documents: set data.train")
        self.judged_queries = self._find_judged_queries() if config.data.validation else None

    def _find_judged_queries(self) -> Beir:
        data = self.config.data
        source = data.with_defaults(data.validation[0])
        beir = Beir.find(source.path, source, JUDGED_SPLITS)
        if beir is None or len(data.validation) > 1:
            layout = "corpus.jsonl, queries.jsonl and qrels/"
            raise InputError(f"to adapt, data.validation must be one BEIR folder: {layout}")
        require(beir.queries, "data.validation has no query")
        return beir

    def open(self, builder: CacheBuilder, source: Source, splits: tuple[str, ...], mine: bool) -> OpenSource:
        return builder.open(source)

    def to_train_on(self, source: OpenSource, tokenizer: Tokenizer) -> OpenSource:
        start = (self.config.init_from, self.config.init_step)
        return open_lists(source, self.example_format, tokenizer, self.config.data.length, start, self.monitor)

    def validator(self, job: Job) -> Validator:
        if not job.hosts.is_main:
            return SearchValidator(job, None)
        if self.judged_queries:
            probe = RetrievalProbe.of(self.judged_queries, self.language)
        else:
            probe = _held_out_sentences(self._collection(job), self.language)
        self.monitor.note(f"Validating on {probe.description}.")
        return SearchValidator(job, probe)

    def _collection(self, job: Job) -> Collection:
        """The passages that the run's lists are made from."""
        data = self.config.data
        text = open_source(data.with_defaults(data.train[0]), Silent())
        return read_collection(text, self.example_format, job.tokenizer, data.length, ReadStats())


def _held_out_sentences(collection: Collection, language: str | None) -> RetrievalProbe:
    """Each sentence that the lists leave out must find the passage that it was taken from."""
    require(collection.held_out, "no passage has a sentence to spare, so set data.validation to judged queries")
    queries = {f"q{number}": text for number, text in collection.held_out.items()}
    grades = {f"q{number}": {str(number): 1.0} for number in collection.held_out}
    texts = collection.texts[: max(collection.held_out) + 1 + DISTRACTORS]
    documents = {str(number): text for number, text in enumerate(texts)}
    return RetrievalProbe(queries, documents, grades, "that were held out", language)


class SearchValidator(Validator):
    """The first host searches, and every host gets the result. The others have no `probe`."""

    def __init__(self, job: Job, probe: RetrievalProbe | None) -> None:
        self.hosts = job.hosts
        self.model = LiveModel(job)
        self.probe = probe

    def metrics(self, params: Params) -> Metrics:
        metrics = {}
        with self.model.with_weights(params) as live:
            if live and self.probe:
                dense, hybrid = self.probe.in_both_modes(live[0])
                scores = dense.with_intervals()
                metrics = {key: scores[key] for key in ("examples", NDCG, f"{NDCG}_low", f"{NDCG}_high")}
                metrics[HYBRID_NDCG] = hybrid.metrics[NDCG]
                metrics[BM25_NDCG] = self.probe.baseline
        return json.loads(self.hosts.barrier("validation", json.dumps(metrics))[0])

    def conclusion(self, lines: Sequence[Line], progress: Progress) -> str:
        """The scores of the start, of the trained model and of BM25, and which of the first two is kept."""
        by_step = {line["step"]: line for line in lines}
        if 0 not in by_step or progress.loaded_step not in by_step:
            return ""
        start = by_step[0]
        if progress.loaded_step:
            kept, trained = "result", by_step[progress.loaded_step]
        else:
            kept, trained = "start", lines[-1]
        scores = f"the start {start[NDCG]:.4f}, the result {trained[NDCG]:.4f}, BM25 {start[BM25_NDCG]:.4f}"
        sentences = [f"nDCG@{CUTOFF} on {start['examples']:,} queries: {scores}.", f"The {kept} is kept."]
        if HYBRID_NDCG in start and HYBRID_NDCG in trained:
            gain = trained[HYBRID_NDCG] - start[HYBRID_NDCG]
            sentences.append(f"In hybrid search, the default, training adds {gain:+.4f} to {start[HYBRID_NDCG]:.4f}.")
        return " ".join(sentences)
