"""Probes: labelled sets that score the frozen model at each evaluation, without fine-tuning it.

Classes, scores and tags get a linear model on the hidden states (Alain and Bengio, 2016, arXiv:1610.01644). A retrieval
set is searched by nearest neighbours.
"""

import heapq
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
from jax.experimental import multihost_utils

from jax_mlm.data import Beir, ReadStats, Source, open_examples
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.intervals import Metrics, Outcomes
from jax_mlm.metrics import CUTOFF, class_outcomes, ranking_outcomes, score_outcomes, tag_outcomes
from jax_mlm.models import TEACHER, Params, without
from jax_mlm.objectives import as_numbers
from jax_mlm.search.retrieval import keyword_search, search
from jax_mlm.text.examples import Example, ExampleFormat, word_windows
from jax_mlm.training.builder import Job
from jax_mlm.utils import InputError, Monitor, Silent, require

EXAMPLES, QUERIES, DISTRACTORS = 2000, 500, 1500  # A larger set is sampled down to these.
FOLDS, FEWEST_EXAMPLES, MOST_CLASSES = 5, 20, 1000
PENALTIES = np.logspace(-5, 2, 15)  # For each example, on standardised features.
SPLITS = ("dev", "validation", "train", "test")
TEXTS, WORDS = ExampleFormat("labelled texts", multi_label=True, graded=True), ExampleFormat("tagged words", words=True)


class Prober:
    """Scores a run's probes. Only the first host has any, but all hosts must help to gather the weights."""

    def __init__(self, job: Job, probes: dict[str, "Probe"]) -> None:
        self.job, self.probes = job, probes
        self._runner: InferenceRunner | None = None

    def score(self, params: Params) -> list[tuple[str, Metrics]]:
        """Each probe's name, and its main metric with the interval."""
        if not self.job.config.evaluation.probes:
            return []
        scores = self.score_on(params, self.probes)
        self.job.hosts.barrier("probes")
        return scores

    def score_on(self, params: Params, probes: dict[str, "Probe"]) -> list[tuple[str, Metrics]]:
        """Like `score`, for any `probes`. All hosts must call it, and only the first has any."""
        gathered = multihost_utils.process_allgather(without(params, TEACHER), tiled=True)
        return list(self._scores(gathered, probes)) if probes else []

    def _scores(self, params: Params, probes: dict[str, "Probe"]) -> Iterator[tuple[str, Metrics]]:
        config = self.job.config
        pretrained = replace(self.job.as_model(params), max_length=config.data.length)
        runner = self._runner = self._runner or InferenceRunner(replace(pretrained, params={}), config.compute.dtype)
        runner.hold(pretrained)
        with reporting_truncation(model := Model(pretrained, config.compute.dtype, runner), Silent()):
            for name, probe in probes.items():
                metrics = (outcomes := probe.outcomes(model, runner)).with_intervals()
                main = next(iter(outcomes.metrics))
                yield name, {key: metrics[key] for key in ("examples", main, f"{main}_low", f"{main}_high")}
        runner.hold(replace(pretrained, params={}))  # Training needs the memory back.


def read_probes(sources: Sequence[Source], monitor: Monitor) -> dict[str, "Probe"]:
    """Each probe by a short name that any tracker accepts."""
    probes: dict[str, Probe] = {}
    for name, source in zip(_names(sources), sources, strict=True):
        try:
            probes[name] = probe = _read(source, monitor)
        except InputError as error:
            advice = ". For a probe, write such a key as in {path: FILE, label: NAME}" * ("data." in str(error))
            raise InputError(f"evaluation.probes: {error}{advice}") from error
        monitor.note(f"Probe {name}, {source.path}: {probe.description}.")
    return probes


def _names(sources: Sequence[Source]) -> list[str]:
    """The files' names. If two are the same, their folders' names go before them, and then numbers."""
    paths = [[re.sub(r"[^\w-]", "_", part.partition(".")[0]) for part in PurePath(x.path).parts] for x in sources]
    for depth in (1, 2):
        if len(set(names := ["_".join(parts[-depth:]) for parts in paths])) == len(names):
            return names
    return [f"{name}_{number}" for number, name in enumerate(names, 1)]


def _read(source: Source, monitor: Monitor) -> "Probe":
    if beir := Beir.find(source.path, source, SPLITS):
        return RetrievalProbe.of(beir)
    with suppress(InputError):  # A table of texts can look like a tagging file, but its "words" then hold spaces.
        sentences = _sample(source, WORDS, Silent())
        if not any(" " in word for sentence in sentences for word in sentence.texts):
            return TagProbe(_sample(source, WORDS, monitor))
    return TextProbe.of(_sample(source, TEXTS, monitor), source.path)


def _sample(source: Source, wanted: ExampleFormat, monitor: Monitor) -> list[Example]:
    """The same examples in the same mixed order, whatever the file's order. Copies of an example count once."""
    opened, stats = open_examples(source, wanted, SPLITS), ReadStats()
    read = (example for part in opened.parts for example in part.read(stats))
    examples = _lowest(read, EXAMPLES, lambda example: " ".join(example.texts))
    for note in (*opened.notes, *stats.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(len(examples) >= FEWEST_EXAMPLES, f"{source.path} has fewer than {FEWEST_EXAMPLES} different examples")
    return examples


def _lowest(items: Iterable[Any], count: int, text_of: Callable[[Any], str]) -> list[Any]:
    """A sample of `count` items with different texts: those whose texts have the lowest hashes."""
    kept, stream = list[tuple[str, Any]](), iter(items)
    while chunk := [(text_of(item), item) for item in islice(stream, 10 * count)]:
        kept = heapq.nsmallest(count, dict(kept + chunk).items(), lambda entry: zlib.crc32(entry[0].encode()))
    return [item for _, item in kept]


@dataclass(frozen=True)
class TextProbe:
    """Predicts the class or the score of a text, or of a pair."""

    texts: list[Sequence[str]]
    targets: np.ndarray  # `[examples]`: class numbers, or scores.
    classes: int  # It is 0 for scores.
    description: str

    @classmethod
    def of(cls, examples: list[Example], path: str) -> "TextProbe":
        require(all(len(example.labels) == 1 for example in examples), f"{path} must have one label for each example")
        texts, labels = [example.texts for example in examples], [example.labels[0] for example in examples]
        require(len(set(map(len, texts))) == 1, f"{path} mixes single texts and pairs")
        names, targets = np.unique(labels, return_inverse=True)
        require(len(names) > 1, f"all examples of {path} have the same label")
        if (numbers := as_numbers(labels)) is not None and (numbers % 1).any():
            return cls(texts, numbers, 0, f"{len(texts):,} examples with scores")
        require(2 * len(names) <= min(len(texts), 2 * MOST_CLASSES), f"{path} has too many different labels to learn")
        return cls(texts, targets, len(names), f"{len(texts):,} examples in {len(names):,} classes")

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        if model.form != "dense":  # The regression needs one dense vector, so it gets the mean of the states.
            model = Model(replace(runner.model, pooling=None), "float32", runner)
        with reporting_truncation(model, Silent()):
            first, *others = (model.embed(column) for column in zip(*self.texts, strict=True))
        # A pair's features are those of Conneau et al., 2017 (arXiv:1705.02364).
        features = np.hstack([first, *(x for second in others for x in (second, abs(first - second), first * second))])
        folds = np.arange(len(features)) % FOLDS
        if not self.classes:
            return score_outcomes(self.targets, cross_validated(features, self.targets[:, None], folds)[:, 0])
        guesses = cross_validated(features, np.eye(self.classes)[self.targets], folds).argmax(1)
        return class_outcomes(self.targets, guesses, list(map(str, range(self.classes))))


class TagProbe:
    """Predicts each word's tag from the state of its first token."""

    def __init__(self, sentences: list[Example]) -> None:
        self.sentences = sentences
        self.tags, self.targets = np.unique([tag for x in sentences for tag in x.labels], return_inverse=True)
        require(1 < len(self.tags) <= MOST_CLASSES, f"a probe needs 2 to {MOST_CLASSES:,} tags")
        self.description = f"{len(sentences):,} sentences with {len(self.tags):,} tags"

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        tokenizer, length = runner.model.tokenizer.for_words(), model.max_length
        encoded = (tokenizer.encode(sentence.texts, words=True) for sentence in self.sentences)
        windows = [window for words in encoded for window in word_windows(tokenizer.vocabulary, length, words)]
        features = runner.states_at([sequence for sequence, _ in windows], [starts for _, starts in windows], length)
        folds = np.repeat(np.arange(len(self.sentences)) % FOLDS, [len(sentence.texts) for sentence in self.sentences])
        guesses = cross_validated(features, np.eye(len(self.tags))[self.targets], folds).argmax(1)
        return tag_outcomes([x.labels for x in self.sentences], self.tags[guesses].tolist(), self.tags.tolist())


@dataclass(frozen=True)
class RetrievalProbe:
    """Searches the queries' judged documents and a sample of the others, so it scores higher than `evaluate`."""

    queries: dict[str, str]
    documents: dict[str, str]
    grades: dict[str, dict[str, float]]
    origin: str  # Where the queries come from.
    language: str | None = None

    @classmethod
    def of(cls, beir: Beir) -> "RetrievalProbe":
        queries = dict(_lowest(beir.queries.items(), QUERIES, lambda query: query[1]))
        grades = {query: beir.grades[query] for query in queries}
        judged = beir.texts({key for own in grades.values() for key, grade in own.items() if grade > 0})
        others = _lowest((x for x in beir.documents() if x[0] not in judged), DISTRACTORS, lambda document: document[1])
        return cls(queries, judged | dict(others), grades, f"of {beir.qrels.name}")

    @cached_property
    def baseline(self) -> float:
        """BM25's nDCG."""
        found = keyword_search(self.queries, self.documents.items(), CUTOFF, Silent(), self.grades, self.language)
        return ranking_outcomes(found, self.grades).metrics[f"ndcg@{CUTOFF}"]

    @property
    def description(self) -> str:
        sizes = f"{len(self.queries):,} queries {self.origin}, among {len(self.documents):,} documents"
        return f"{sizes}, where BM25's ndcg@{CUTOFF} is {self.baseline:.4f}"

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        found = search(model, self.queries, self.documents.items(), CUTOFF, Silent(), self.grades)
        return ranking_outcomes(found, self.grades)


Probe = TextProbe | TagProbe | RetrievalProbe


def cross_validated(features: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predictions `[n, outputs]` for `features [n, size]`, each from a ridge regression on the other folds."""
    features, predictions = np.nan_to_num(features.astype(float)), np.zeros(targets.shape)
    for fold in np.unique(folds):
        seen, wanted = features[folds != fold], targets[folds != fold]
        centre, scale, offset = seen.mean(0), seen.std(0) + 1e-6, wanted.mean(0)
        weights = _ridge((seen - centre) / scale, wanted - offset)
        predictions[folds == fold] = (features[folds == fold] - centre) / scale @ weights + offset
    return predictions


def _ridge(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Weights `[size, outputs]` for centred data. Generalised cross-validation picks the penalty."""
    count, (values, vectors) = len(features), np.linalg.eigh(features.T @ features)
    projected = vectors.T @ (features.T @ targets)
    inverses = 1 / (values.clip(0) + count * PENALTIES[:, None])
    fitted = values * inverses
    errors = np.square(targets).sum() - ((2 - fitted) * inverses) @ np.square(projected).sum(1)
    best = np.argmin(errors / np.square(np.maximum(count - 1 - fitted.sum(1), 1e-9)))
    return vectors @ (inverses[best][:, None] * projected)
