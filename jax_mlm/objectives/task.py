"""What the fine-tuning objectives share: their rows are packed examples, and they are judged by predictions."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_mlm.batch import AXES, Batch, Vocabulary
from jax_mlm.examples import Example, Piece, Pile, Survey
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.models.flops import stack_flops
from jax_mlm.models.heads import ClassifierConfig
from jax_mlm.models.layers import Builder
from jax_mlm.objectives.base import Arrays, Objective

PLACES_PER_SLOT = 8  # A row holds at most its length over this many texts.


@dataclass(frozen=True)
class Brief:
    """What a task needs besides its config.

    Attributes:
        survey: of the training examples.
        batch_size: the examples in a step.
        head: the model family's classifier, with the labels that the starting model already has, if any.
    """

    survey: Survey
    batch_size: int
    head: ClassifierConfig


class Task(Objective):
    """Attributes:
    metric: the validation metric that picks the best checkpoint. Higher is better, except for "loss".
    heads: those of the encoder that it trains.
    """

    scored_term = "examples"
    metric = "loss"
    heads = Heads()

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary, length: int) -> None:
        super().__init__(model, vocabulary, length)
        self.coefficients, self.slots = {self.scored_term: 1.0}, length // PLACES_PER_SLOT

    def build(self, build: Builder) -> Any:
        return Encoder(build, self.heads)

    @abstractmethod
    def pieces(self, examples: Sequence[Example]) -> tuple[list[Piece], dict[str, np.ndarray]]:
        """The sequences to encode, and arrays with an entry for each. "scored" weighs it in the loss."""

    def collate(self, examples: Sequence[Example]) -> Batch:
        """As many packed rows as the examples need; each array of `pieces` becomes `[rows, slots, ...]`."""
        pieces, values = self.pieces(examples)
        batch = Pile(pieces).pack(self.length, self.slots, self.vocabulary.pad)
        return batch | {name: np.concatenate([x, np.zeros_like(x[:1])])[batch["piece"]] for name, x in values.items()}

    def prepare(self, keys: jax.Array, batch: Batch, progress: jax.Array | None) -> tuple[Arrays, Arrays]:
        return batch, {self.scored_term: batch["scored"]}

    def flops_per_row(self) -> float:
        return 3 * stack_flops(self.model, self.length)

    def summarise(self, totals: dict[str, Any]) -> dict[str, float]:
        return {}

    def assess(self, examples: Sequence[Example], batch: Batch, predictions: np.ndarray) -> dict[str, float]:
        """Metrics of the statistic "predictions" `[rows, ...]`, which `losses` may give outside training."""
        return {}


class Contrastive(Task):
    """A loss that compares pieces across rows, microbatches and devices. The step runs its two halves apart."""

    metric = "mrr"

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary, length: int, batch_size: int) -> None:
        super().__init__(model, vocabulary, length)
        self.batch_size = batch_size

    @abstractmethod
    def represent(self, model: Encoder, inputs: Arrays, keys: jax.Array | None) -> jax.Array:
        """`[rows, slots, size]`, a row depending on no other. `keys` turn dropout on."""

    @abstractmethod
    def contrast(self, vectors: jax.Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """`losses` from all of this device's vectors, for its share of the examples. It runs under `shard_map`."""

    def losses(self, model: Encoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        return self.contrast(self.represent(model, inputs, keys if training else None), inputs)

    def summarise(self, totals: dict[str, Any]) -> dict[str, float]:
        count = max(float(totals["weight/examples"]), 1)
        return {"accuracy": float(totals["right"]) / count, "mrr": float(totals["reciprocal_rank"]) / count}

    def _choose(self, logits: jax.Array, target: jax.Array, real: jax.Array) -> tuple[Arrays, Arrays]:
        """The cross-entropy of picking `target [n]` from `logits [n, candidates]`, where `real [n]`."""
        chosen = jnp.take_along_axis(logits, target[:, None], 1)
        losses, rank = jax.nn.logsumexp(logits, 1) - chosen[:, 0], (logits >= chosen).sum(1)
        statistics = {"right": (real & (rank == 1)).sum(), "reciprocal_rank": (real / jnp.maximum(rank, 1)).sum()}
        return {"examples": jnp.where(real, losses, 0).sum()}, statistics


def tabled(values: jax.Array, inputs: Arrays, size: int) -> jax.Array:
    """All devices' `values [..., slots, ...]` in one `[size, ...]` table, at the inputs' "place"; 0 elsewhere."""
    places = jnp.where(inputs["piece"] >= 0, inputs["place"], size)
    table = jnp.zeros((size, *values.shape[places.ndim :]), values.dtype)
    return jax.lax.psum(table.at[places].add(values, mode="drop"), AXES)


def own_share(table: jax.Array) -> jax.Array:
    """This device's part of `table [n, ...]`, with zeros where the devices do not divide n."""
    devices = jax.lax.axis_size(AXES)
    padded = jnp.pad(table, [(0, -len(table) % devices)] + [(0, 0)] * (table.ndim - 1))
    return padded.reshape(devices, -1, *table.shape[1:])[jax.lax.axis_index(AXES)]
