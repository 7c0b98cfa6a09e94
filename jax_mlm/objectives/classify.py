"""A class or a number for a text or a pair."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mlm.batch import Batch, Vocabulary, fold
from jax_mlm.errors import InputError, require
from jax_mlm.examples import Example, Piece, framed, slot_order
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.flops import stack_flops
from jax_mlm.models.pooling import pooled
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.task import Brief, Task
from jax_mlm.scoring import as_number, class_metrics, correlations

SCORE = ("score",)  # The labels of a head whose one output is a number.
MAX_CLASSES = 10_000


@dataclass(frozen=True)
class ClassifyConfig:
    kind: Literal["classify"] = "classify"
    regression: bool | None = None


def label_names(brief: Brief) -> tuple[str, ...]:
    """The training labels, numbers in their order. A starting model that knows them all keeps its own."""
    labels = brief.survey.labels
    require(len(labels) > 1, f"every training example has the label {labels[0]!r}, so there is nothing to learn")
    require(len(labels) <= MAX_CLASSES, f"there are {len(labels):,} different labels; is data.label the right field?")
    numbered, known = _numbers(labels) is not None, set(brief.head.labels)
    if set(labels) == known or (set(labels) < known and not numbered):  # Fewer numbers are another scale.
        return brief.head.labels
    return tuple(sorted(labels, key=float)) if numbered else labels


def _numbers(labels: Sequence[str]) -> np.ndarray | None:
    try:
        return np.array(list(map(as_number, labels))) if all(label[-1].isdigit() for label in labels) else None
    except InputError:
        return None


def classification(
    config: ClassifyConfig, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief
) -> Task:
    """Labels are scores if they are all numbers and some have a fraction, unless the config says."""
    labels = brief.survey.labels
    numbers, odd = _numbers(labels), [label for label in labels if _numbers([label]) is None]
    require(
        config.regression is not None or not 0 < 2 * len(odd) <= len(labels) > 2,
        f"most labels are numbers, but not {odd[:3]}: mend those, or for classes set objective.regression=false",
    )
    regression = numbers is not None and (numbers % 1).any() if config.regression is None else config.regression
    return (Regress if regression else Classify)(model, vocabulary, length, brief)


class Classify(Task):
    metric = "accuracy"

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief) -> None:
        super().__init__(model, vocabulary, length)
        self.head = replace(brief.head, labels=self._labels(brief))
        self.heads, self._numbers = Heads(classifier=self.head), {name: i for i, name in enumerate(self.head.labels)}

    def _labels(self, brief: Brief) -> tuple[str, ...]:
        return label_names(brief)

    def _targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([self._numbers[example.labels[0]] for example in examples], np.int32)

    def _loss(self, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The losses and the predictions, `[rows, slots]`."""
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets), logits.argmax(-1)

    def pieces(self, examples: Sequence[Example]) -> tuple[list[Piece], dict[str, np.ndarray]]:
        pieces = [framed(self.vocabulary, self.length, *example.texts) for example in examples]
        return pieces, {"target": self._targets(examples), "scored": np.ones(len(pieces), bool)}

    def losses(self, model: Encoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys = keys if training else None
        vectors = pooled(model, inputs, str(self.head.pooling), fold(dropout_keys, 0))
        losses, predictions = self._loss(model.classifier(vectors, fold(dropout_keys, 1)), inputs["target"])
        total = jnp.where(inputs["scored"], losses, 0).sum()
        return {"examples": total}, {} if training else {"predictions": predictions}

    def flops_per_row(self) -> float:
        return 3 * stack_flops(self.model, self.length, self.slots if self.head.pooling == "first" else None)

    def assess(self, examples: Sequence[Example], batch: Batch, predictions: np.ndarray) -> dict[str, float]:
        guesses = predictions.ravel()[slot_order(batch)]
        if self.head.labels == SCORE:
            return correlations(self._targets(examples), guesses)
        return class_metrics(self._targets(examples), guesses, len(self.head.labels))


class Regress(Classify):
    """Squared error."""

    metric = "spearman"

    def _labels(self, brief: Brief) -> tuple[str, ...]:
        self.top = max(map(as_number, brief.survey.labels))
        return SCORE

    def _targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([as_number(example.labels[0]) for example in examples], np.float32)

    def _loss(self, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.square(logits[..., 0] - targets), logits[..., 0]
