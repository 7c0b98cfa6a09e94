"""Probes: labelled sets that score the frozen model at each evaluation, without fine-tuning it.

Classes, scores and tags get a linear model on the hidden states (Alain and Bengio, 2016, arXiv:1610.01644). A retrieval
set is searched by nearest neighbours, and minimal pairs are scored by their likelihoods.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np

from jax_mlm.data import Beir, ReadStats, Source, open_examples
from jax_mlm.evaluation.minimal_pairs import MinimalPair, holds_minimal_pairs, pair_outcomes, read_minimal_pairs
from jax_mlm.inference.model import Model, reporting_truncation
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.intervals import Metrics, Outcomes
from jax_mlm.linear import cross_validated
from jax_mlm.metrics import class_outcomes, score_outcomes, tag_outcomes
from jax_mlm.models import Params
from jax_mlm.objectives import as_numbers
from jax_mlm.runs import Progress
from jax_mlm.search.probe import RetrievalProbe
from jax_mlm.text.examples import Example, ExampleFormat, word_windows
from jax_mlm.text.sampling import sample_by_hash
from jax_mlm.training.hooks import Hook
from jax_mlm.training.live_model import LiveModel
from jax_mlm.training.setup.job import Job
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, require

EXAMPLES = 2000  # A larger set is sampled down to this many.
FEWEST_EXAMPLES = 20
MOST_CLASSES = 1000
FOLDS = 5
SPLITS = ("dev", "validation", "train", "test")
TEXTS = ExampleFormat("labelled texts", multi_label=True, graded=True)
WORDS = ExampleFormat("tagged words", words=True)


class ProbeHook(Hook):
    """Scores a run's probes. Only the first host reads and scores them, but all hosts help to gather the weights."""

    def __init__(self, sources: Sequence[Source], hosts: Hosts, monitor: Monitor) -> None:
        self.hosts = hosts
        self.probes = read_probes(sources, monitor) if hosts.is_main else {}

    def start(self, job: Job, progress: Progress) -> None:
        self.model = LiveModel(job)

    def on_evaluation(self, params: Params) -> dict[str, Metrics]:
        """Each probe's main metric, with its interval."""
        scores = {}
        with self.model.with_weights(params) as live:
            for name, probe in self.probes.items():
                assert live
                outcomes = probe.outcomes(*live)
                main = next(iter(outcomes.metrics))
                metrics = outcomes.with_intervals()
                scores[name] = {key: metrics[key] for key in ("examples", main, f"{main}_low", f"{main}_high")}
        self.hosts.barrier("probes")
        return scores


def read_probes(sources: Sequence[Source], monitor: Monitor) -> dict[str, "Probe"]:
    """Each probe by a short name that any tracker accepts."""
    probes: dict[str, Probe] = {}
    for name, source in zip(_names(sources), sources, strict=True):
        try:
            probes[name] = _read(source, monitor)
        except InputError as error:
            message = f"evaluation.probes: {error}"
            if "data." in str(error):
                message += ". For a probe, write such a key as in {path: FILE, label: NAME}"
            raise InputError(message) from error
        monitor.note(f"Probe {name}, {source.path}: {probes[name].description}.")
    return probes


def _names(sources: Sequence[Source]) -> list[str]:
    """The files' names. If two are the same, their folders' names go before them, and then numbers."""
    paths = [[_plain_stem(part) for part in PurePath(source.path).parts] for source in sources]
    for depth in (1, 2):
        names = ["_".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{name}_{number}" for number, name in enumerate(names, 1)]


def _plain_stem(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name.partition(".")[0])


def _read(source: Source, monitor: Monitor) -> "Probe":
    if beir := Beir.find(source.path, source, SPLITS):
        return RetrievalProbe.of(beir)
    if holds_minimal_pairs(source) and not source.field:
        return PairProbe(
            sample_by_hash(read_minimal_pairs(source, monitor), EXAMPLES, lambda pair: pair.good + pair.bad)
        )
    with suppress(InputError):  # A table of texts can look like a tagging file, but its "words" then hold spaces.
        sentences = _sample(source, WORDS, Silent())
        if not any(" " in word for sentence in sentences for word in sentence.texts):
            return TagProbe(_sample(source, WORDS, monitor))
    return TextProbe.of(_sample(source, TEXTS, monitor), source.path)


def _sample(source: Source, wanted: ExampleFormat, monitor: Monitor) -> list[Example]:
    """The same examples in the same mixed order, whatever the file's order. Copies of an example count once."""
    opened = open_examples(source, wanted, SPLITS)
    stats = ReadStats()
    read = (example for part in opened.parts for example in part.read(stats))
    examples = sample_by_hash(read, EXAMPLES, lambda example: " ".join(example.texts))
    for note in (*opened.notes, *stats.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(len(examples) >= FEWEST_EXAMPLES, f"{source.path} has fewer than {FEWEST_EXAMPLES} different examples")
    return examples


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
        texts = [example.texts for example in examples]
        labels = [example.labels[0] for example in examples]
        require(len(set(map(len, texts))) == 1, f"{path} mixes single texts and pairs")
        names, targets = np.unique(labels, return_inverse=True)
        require(len(names) > 1, f"all examples of {path} have the same label")
        numbers = as_numbers(labels)
        if numbers is not None and (numbers % 1).any():  # Whole numbers are classes.
            return cls(texts, numbers, 0, f"{len(texts):,} examples with scores")
        require(len(names) <= min(len(texts) / 2, MOST_CLASSES), f"{path} has too many different labels to learn")
        return cls(texts, targets, len(names), f"{len(texts):,} examples in {len(names):,} classes")

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        if model.form != "dense":  # The regression needs one dense vector, so it gets the mean of the states.
            model = Model(replace(runner.model, pooling=None), "float32", runner)
        with reporting_truncation(model, Silent()):
            vectors = [model.embed(column) for column in zip(*self.texts, strict=True)]
        if len(vectors) == 2:  # A pair's features are those of Conneau et al., 2017 (arXiv:1705.02364).
            first, second = vectors
            vectors += [abs(first - second), first * second]
        features = np.hstack(vectors)
        folds = np.arange(len(features)) % FOLDS
        if not self.classes:
            return score_outcomes(self.targets, cross_validated(features, self.targets[:, None], folds)[:, 0])
        guesses = cross_validated(features, np.eye(self.classes)[self.targets], folds).argmax(1)
        return class_outcomes(self.targets, guesses, list(map(str, range(self.classes))))


class TagProbe:
    """Predicts each word's tag from the state of its first token."""

    def __init__(self, sentences: list[Example]) -> None:
        self.sentences = sentences
        tags = [tag for sentence in sentences for tag in sentence.labels]
        self.tags, self.targets = np.unique(tags, return_inverse=True)
        require(1 < len(self.tags) <= MOST_CLASSES, f"a probe needs 2 to {MOST_CLASSES:,} tags")
        self.description = f"{len(sentences):,} sentences with {len(self.tags):,} tags"

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        tokenizer = runner.model.tokenizer.for_words()
        length = model.max_length
        encoded = (tokenizer.encode(sentence.texts, words=True) for sentence in self.sentences)
        windows = [window for words in encoded for window in word_windows(tokenizer.vocabulary, length, words)]
        features = runner.states_at([sequence for sequence, _ in windows], [starts for _, starts in windows], length)
        folds = np.repeat(np.arange(len(self.sentences)) % FOLDS, [len(sentence.texts) for sentence in self.sentences])
        guesses = cross_validated(features, np.eye(len(self.tags))[self.targets], folds).argmax(1)
        truth = [sentence.labels for sentence in self.sentences]
        return tag_outcomes(truth, self.tags[guesses].tolist(), self.tags.tolist())


class PairProbe:
    """Asks which sentence of each minimal pair is likelier."""

    def __init__(self, pairs: list[MinimalPair]) -> None:
        self.pairs = pairs
        self.description = f"{len(pairs):,} minimal pairs"

    def outcomes(self, model: Model, runner: InferenceRunner) -> Outcomes:
        return pair_outcomes(model, self.pairs, Silent())


Probe = TextProbe | TagProbe | PairProbe | RetrievalProbe
