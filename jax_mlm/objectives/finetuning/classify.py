"""Classification and regression: one label or one number for a text or a pair of texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import logit

from jax_mlm.decisions import Decisions
from jax_mlm.intervals import Outcomes
from jax_mlm.linear import Link
from jax_mlm.metrics import as_number, check_known, class_outcomes, multi_label_outcomes, score_outcomes
from jax_mlm.models import MULTI_LABEL, RAW_SCORES, ClassifierConfig, Encoder, Pretrained
from jax_mlm.models.flops import TRAINING_PASSES, stack_flops
from jax_mlm.objectives.base import Arrays, ObjectiveConfig, Totals
from jax_mlm.objectives.finetuning.classes import (
    as_numbers,
    check_not_joined,
    check_not_scores,
    check_spellings,
    label_names,
    names_as_texts,
)
from jax_mlm.objectives.finetuning.task import Task, guess_and_odds, one_hot
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch, fold
from jax_mlm.text.examples import DatasetStats, EncodedSequence, Example, ExampleFormat, make_sequence, slot_order
from jax_mlm.utils import MAX_CLASSES, InputError, require

SCORE = ("score",)  # The labels of a head whose one output is a number.
LEAST_PROBABILITY = 1e-30  # It keeps a logarithm finite.


@dataclass(frozen=True)
class ClassifyConfig(ObjectiveConfig):
    regression: bool | None = None
    label_names: bool = False  # Whether each label's name is an example of it, if the names are words.


@register_objective("classify")
class Classify(Task):
    Config = ClassifyConfig
    metric = "accuracy"
    link: Link = "softmax"

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        return ExampleFormat("classify", multi_label=True)

    @classmethod
    def variant(cls, config: ClassifyConfig, stats: DatasetStats) -> type[Task]:
        """Unless the config says, the task is regression if all labels are numbers and some have a fraction."""
        numbers = as_numbers(stats.labels)
        if stats.multi_label:
            require(not config.regression, "objective.regression needs one score for each example")
            if config.regression is None and numbers is not None and ((numbers >= 0) & (numbers <= 1)).all():
                raise InputError(
                    "the labels are lists of numbers from 0 to 1, like one-hot or soft labels. List the names of each "
                    "example's labels instead. If these numbers are the names, set objective.regression=false"
                )
            return MultiLabel
        if config.regression is not None:
            return Regress if config.regression else cls
        if numbers is not None:
            has_fractions = (numbers % 1).any()
            return Regress if has_fractions else cls
        non_numbers = [label for label in stats.labels if as_numbers([label]) is None]
        if len(stats.labels) > 2 and 2 * len(non_numbers) <= len(stats.labels):
            advice = "For classes, set objective.regression=false"
            raise InputError(f"most labels are numbers, but not {non_numbers[:3]}. {advice}")
        return cls

    @classmethod
    def run_keys(cls) -> set[str]:
        return super().run_keys() | {"data.unlabelled"}

    @classmethod
    def classes(cls, stats: DatasetStats) -> int:
        return max(len(stats.labels), 2)

    @classmethod
    def check_labels(cls, config: ClassifyConfig, counts: Counter[str]) -> None:
        if issubclass(cls, Regress) or len(counts) > MAX_CLASSES:
            return
        check_spellings(counts)
        if config.regression is None and cls is Classify:
            check_not_joined(counts)
            check_not_scores(counts)

    def describe_labels(self, counts: Counter[str]) -> list[str]:
        lines = super().describe_labels(counts)
        if len(self.head.labels) > 2 and as_numbers(self.head.labels) is not None:
            lines.append("If these are scores, set objective.regression=true.")
        return lines

    def setup(self) -> None:
        self.head = self._head()
        self.heads = replace(self.heads, classifier=self.head)
        self._numbers = _label_numbers(self.head.labels)

    def check_source(self, path: str, stats: DatasetStats, validation: bool) -> None:
        usual = self.spec.stats.most  # The most texts in a training example. Every example must have that many.
        if stats.fewest != usual or stats.most != usual:
            raise InputError(f"{path} has {stats.fewest} text(s) in an example, but other examples have {usual}")
        several = stats.multi_label and not self.spec.stats.multi_label
        require(not several, f"{path} has examples with no label or several, but each training example has one")
        super().check_source(path, stats, validation)

    def label_names(self) -> dict[str, str]:
        reads_single_texts = self.spec.stats.most == 1
        return names_as_texts(self.spec.stats.labels) if self.config.label_names and reads_single_texts else {}

    def head_targets(self, example: Example) -> np.ndarray:
        return one_hot([self._numbers[example.labels[0]]], len(self._numbers))

    def _head(self) -> ClassifierConfig:
        return self.spec.head.with_labels(label_names(self.spec))

    def _targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([self._numbers[example.labels[0]] for example in examples], np.int32)

    def _loss(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        """The losses `[rows, slots]`, and the predictions. A head that is trained further keeps its kind of loss."""
        if self.head.problem_type == MULTI_LABEL:
            losses = optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(targets, logits.shape[-1])).mean(-1)
        elif self.head.problem_type == "regression":
            losses = optax.squared_error(logits, jax.nn.one_hot(targets, logits.shape[-1])).mean(-1)
        else:
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return losses, guess_and_odds(logits, targets)

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences = [make_sequence(self.vocabulary, self.length, *example.texts) for example in examples]
        return sequences, {"target": self._targets(examples), "scored": np.ones(len(sequences), bool)}

    def losses(self, model: Encoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys = keys if training else None
        vectors = self.head_inputs(model, inputs, fold(dropout_keys, 0))
        logits = model.classifier(vectors, fold(dropout_keys, 1))
        losses, predictions = self._loss(logits, inputs["target"])
        total = jnp.where(inputs["scored"], losses, 0).sum()
        statistics = {} if training else {"predictions": predictions}
        return {"examples": total}, statistics

    def flops_per_row(self) -> float:
        kept = self.slots if self.head.pooling == "first" else None
        return TRAINING_PASSES * stack_flops(self.model, self.length, kept)

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes:
        guesses, log_odds = totals["predictions"].reshape(-1, 2)[slot_order(batch)].T
        return _class_outcomes(Decisions.of_examples(self._targets(examples), guesses, log_odds), self.head.labels)

    @classmethod
    def can_evaluate(cls, model: Pretrained) -> bool:
        return bool(model.heads.classifier and model.heads.classifier.pooling)

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        if model.multi_label:
            return MultiLabel.evaluate(model, examples, path)
        several = any(len(example.labels) != 1 for example in examples)
        require(not several, f"{path} has examples with no label or several, and the model gives one")
        truth = [example.labels[0] for example in examples]
        inputs = [example.texts for example in examples]
        if len(model.labels) == 1:
            scores = [as_number(label) for label in truth]
            return score_outcomes(scores, [prediction.score for prediction in model.predict(inputs)])
        check_known(truth, model.labels, path)
        numbers = _label_numbers(model.labels)
        predictions = model.predict(inputs)
        guesses = [numbers[prediction.label] for prediction in predictions]
        pairs = [(found.score, found.probabilities[label]) for found, label in zip(predictions, truth, strict=True)]
        log_guess, log_truth = np.log(np.maximum(pairs, LEAST_PROBABILITY)).T
        decisions = Decisions.of_examples([numbers[label] for label in truth], guesses, log_guess - log_truth)
        return _class_outcomes(decisions, model.labels)


class MultiLabel(Classify):
    """Any number of labels for an example. Each label has a probability of its own, and counts from 0.5 on."""

    metric = "micro_f1"
    link: Link = "sigmoid"

    def _head(self) -> ClassifierConfig:
        return replace(super()._head(), problem_type=MULTI_LABEL)

    def head_targets(self, example: Example) -> np.ndarray:
        return self._targets([example]).astype(np.float32)

    def _targets(self, examples: Sequence[Example]) -> np.ndarray:
        return _indicators([example.labels for example in examples], self.head.labels)

    def _loss(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        return optax.sigmoid_binary_cross_entropy(logits, targets).mean(-1), logits

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes:
        logits = totals["predictions"].reshape(-1, len(self.head.labels))[slot_order(batch)]
        return _multi_label_outcomes(self._targets(examples), logits)

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        check_known((label for example in examples for label in example.labels), model.labels, path)
        predictions = model.predict([example.texts for example in examples])
        truth = _indicators([example.labels for example in examples], model.labels)
        probabilities = [list(prediction.probabilities.values()) for prediction in predictions]
        return _multi_label_outcomes(truth, logit(np.clip(probabilities, 1e-9, 1 - 1e-9)))


def _class_outcomes(decisions: Decisions, labels: Sequence[str]) -> Outcomes:
    return class_outcomes(decisions.truth, decisions.guess, labels).with_classes(decisions)


def _multi_label_outcomes(truth: np.ndarray, logits: np.ndarray) -> Outcomes:
    return replace(multi_label_outcomes(truth, logits > 0), decisions=Decisions.of_several_labels(truth, logits))


def _label_numbers(labels: Sequence[str]) -> dict[str, int]:
    return {label: number for number, label in enumerate(labels)}


def _indicators(label_lists: Sequence[Sequence[str]], labels: Sequence[str]) -> np.ndarray:
    """`[examples, labels]` booleans that say which labels each example has."""
    numbers = _label_numbers(labels)
    table = np.zeros((len(label_lists), len(labels)), bool)
    for row, example_labels in zip(table, label_lists, strict=True):
        row[[numbers[label] for label in example_labels]] = True
    return table


class Regress(Classify):
    """Regression with the squared error."""

    metric = "spearman"
    link: Link = "identity"

    @classmethod
    def classes(cls, stats: DatasetStats) -> int:
        return 2

    def label_names(self) -> dict[str, str]:
        return {}

    def head_targets(self, example: Example) -> np.ndarray:
        return self._targets([example])[None]

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes:
        return score_outcomes(self._targets(examples), totals["predictions"].ravel()[slot_order(batch)])

    def _head(self) -> ClassifierConfig:
        return replace(self.spec.head.with_labels(SCORE), served_activation=RAW_SCORES)

    def _targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([as_number(example.labels[0]) for example in examples], np.float32)

    def _loss(self, logits: Array, targets: Array) -> tuple[Array, Array]:
        return jnp.square(logits[..., 0] - targets), logits[..., 0]
