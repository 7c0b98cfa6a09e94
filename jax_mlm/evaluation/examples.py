"""Scoring a model on labelled examples, by what the loaded model predicts. That is what a user will get."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_mlm.data import ReadStats, Source, open_examples
from jax_mlm.decisions import breakdown
from jax_mlm.evaluation.config import SPLITS, Scores
from jax_mlm.inference.model import Model
from jax_mlm.intervals import Outcomes
from jax_mlm.metrics import as_number, score_outcomes, why_no_entities
from jax_mlm.models import Pretrained
from jax_mlm.objectives import OBJECTIVES, Task
from jax_mlm.search.scores import similarities
from jax_mlm.text.examples import Example, ExampleFormat
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import digest

SIMILARITY = ExampleFormat("similarity", range(2, 3), graded=True)


class Scorer(NamedTuple):
    example_format: ExampleFormat
    score: Callable[[Model, Sequence[Example], str], Outcomes]  # Its last argument is the source's path.


def tasks_of(model: Pretrained) -> dict[str, Scorer]:
    """The scorer of each fine-tuning objective that can score this model, by the objective's kind."""
    scorers = {}
    for kind, cls in OBJECTIVES.items():
        if issubclass(cls, Task) and cls.can_evaluate(model):
            scorers[kind] = Scorer(cls.example_format(cls.Config()) or SIMILARITY, cls.evaluate)
    return scorers


def example_scores(
    model: Model, scorer: Scorer | None, sources: Sequence[Source], is_run: bool, monitor: Monitor
) -> Scores:
    """Without a `scorer`, the examples are pairs with scores, which the similarity of their vectors should follow."""
    scorer = scorer or Scorer(SIMILARITY, _similarity_outcomes)
    as_read = [example for source in sources for example in read_examples(source, scorer.example_format, monitor)]
    # The readers compose accents, which the names of a model's labels need not do.
    names = {unicodedata.normalize("NFC", name): name for name in model.labels}
    examples = _with_labels(as_read, names)
    if not is_run and not scorer.example_format.answers:
        examples = _with_names_for_numbers(examples, model.labels, monitor)
    if scorer.example_format.words:
        for note in why_no_entities(model.labels):
            monitor.note(note)
    outcomes = scorer.score(model, examples, sources[0].path)
    details = {}
    if outcomes.decisions:
        of_words = scorer.example_format.words
        details = breakdown(outcomes.decisions, model.labels, lambda number: examples[number].texts, of_words)
    return Scores(outcomes.with_intervals(), outcomes, len(examples), digest(as_read), details)


def read_examples(source: Source, example_format: ExampleFormat, monitor: Monitor) -> list[Example]:
    opened = open_examples(source, example_format, SPLITS)
    stats = ReadStats()
    examples = [example for part in opened.parts for example in part.read(stats)]
    for note in (*opened.notes, *stats.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(examples, f"{source.path} has no example")
    return examples


def holds_examples(source: Source, example_format: ExampleFormat) -> bool:
    """Whether the source begins with an example of this format."""
    try:
        first_part = open_examples(source, example_format, SPLITS).parts[0]
        first = next(first_part.read(ReadStats()))
        if example_format is SIMILARITY:
            as_number(first.labels[0])
    except (InputError, StopIteration):
        return False
    return True


def _with_labels(examples: list[Example], new_labels: dict[str, str]) -> list[Example]:
    return [Example(texts, [new_labels.get(label, label) for label in labels]) for texts, labels in examples]


def _with_names_for_numbers(examples: list[Example], names: tuple[str, ...], monitor: Monitor) -> list[Example]:
    """Replaces the labels 0, 1, ... by the model's label names, because data sets often hold only the numbers."""
    by_number = {str(number): name for number, name in enumerate(names)}
    labels = {label for example in examples for label in example.labels}
    are_only_numbers = labels <= by_number.keys() - set(names)
    if len(names) < 2 or not are_only_numbers:
        return examples
    monitor.note(f"The labels are read as the model numbers them: {by_number}")
    return _with_labels(examples, by_number)


def _similarity_outcomes(model: Model, examples: Sequence[Example], path: str) -> Outcomes:
    truth = [as_number(example.labels[0]) for example in examples]
    vectors = model.embed([text for example in examples for text in example.texts])
    predicted = []
    for row in range(0, 2 * len(examples), 2):
        first, second = vectors[row : row + 1], vectors[row + 1 : row + 2]
        predicted.append(similarities(first, second, model.similarity).item())
    return score_outcomes(truth, predicted)
