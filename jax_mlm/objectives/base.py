"""What the step needs from an objective."""

from abc import ABC, abstractmethod
from typing import Any

import jax
from flax import nnx

from jax_mlm.batch import Batch, RowLayout, Vocabulary
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.layers import Builder
from jax_mlm.scoring import ratio

Arrays = dict[str, jax.Array]


class Objective(ABC):
    """The loss is the sum over terms of coefficient x (weighted sum of losses / total weight).

    Attributes:
        coefficients: one per loss term.
        scored_term: the term whose weights count as "scored positions".
        text_loss: the metric that is comparable with the unigram loss.
        layout: the rows that the objective wants.
    """

    scored_term = "tokens"
    text_loss = "loss"

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary, length: int) -> None:
        self.model, self.vocabulary, self.length = model, vocabulary, length
        self.coefficients = {"tokens": 1.0}
        self.layout = RowLayout(length, vocabulary.pad, vocabulary.prefix, vocabulary.suffix)

    @abstractmethod
    def build(self, build: Builder) -> nnx.Module:
        """The model to train."""

    @abstractmethod
    def prepare(self, keys: jax.Array, batch: Batch, progress: jax.Array | None) -> tuple[Arrays, Arrays]:
        """Corrupts rows, with no parameters involved.

        Args:
            keys: `[rows]` PRNG keys.
            batch: `[rows, ...]` arrays.
            progress: the share of training that is done; None in evaluation.

        Returns:
            The inputs of `losses`, and each term's weights, all `[rows, ...]`. An input named "text_labels"
            lists the tokens on which the unigram loss is measured.
        """

    @abstractmethod
    def losses(self, model: Any, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        """Each term's loss summed under its weights, and statistics that add up over batches."""

    @abstractmethod
    def flops_per_row(self) -> float:
        """The FLOPs of training on one row."""

    def summarise(self, totals: dict[str, Any]) -> dict[str, float]:
        """Metrics beyond the loss, from the summed statistics and each term's "loss/" and "weight/"."""
        return {"accuracy": ratio(totals["right"], totals["weight/tokens"])}
