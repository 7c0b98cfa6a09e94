"""A tag for each word, read at the word's first token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_mlm.batch import Batch, Vocabulary, fold
from jax_mlm.examples import Example, Piece, Pile, token_places, word_windows
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Encoder, Heads
from jax_mlm.objectives.base import Arrays
from jax_mlm.objectives.classify import label_names
from jax_mlm.objectives.task import Brief, Task
from jax_mlm.scoring import names_entities, tag_metrics


@dataclass(frozen=True)
class TagConfig:
    kind: Literal["tag"] = "tag"


class Tag(Task):
    """A sentence longer than a row is split between words, so no word is lost."""

    scored_term = "words"

    def __init__(
        self, config: TagConfig, model: ModelConfig, vocabulary: Vocabulary, length: int, brief: Brief
    ) -> None:
        super().__init__(model, vocabulary, length)
        self.tags = label_names(brief)
        self.heads = Heads(classifier=replace(brief.head, labels=self.tags))
        self.metric = "entity_f1" if names_entities(self.tags) else "accuracy"
        self._numbers = {name: i for i, name in enumerate(self.tags)}

    def _windows(self, examples: Sequence[Example]) -> list[tuple[Piece, np.ndarray]]:
        return [window for example in examples for window in word_windows(self.vocabulary, self.length, example.texts)]

    def pieces(self, examples: Sequence[Example]) -> tuple[list[Piece], dict[str, np.ndarray]]:
        return [piece for piece, _ in self._windows(examples)], {}

    def collate(self, examples: Sequence[Example]) -> Batch:
        pieces, starts = zip(*self._windows(examples), strict=True)
        batch = Pile(pieces).pack(self.length, self.slots, self.vocabulary.pad)
        places = token_places(batch, starts)
        target, scored = np.zeros_like(batch["tokens"]), np.zeros(batch["tokens"].shape, bool)
        target.flat[places] = [self._numbers[tag] for example in examples for tag in example.labels]
        scored.flat[places] = True
        return batch | {"target": target, "scored": scored}

    def losses(self, model: Encoder, inputs: Arrays, keys: jax.Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys = keys if training else None
        hidden = model(inputs["tokens"], inputs["segments"], keys=fold(dropout_keys, 0))
        logits = model.classifier(hidden, fold(dropout_keys, 1))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, inputs["target"])
        total = jnp.where(inputs["scored"], losses, 0).sum()
        return {"words": total}, {} if training else {"predictions": logits.argmax(-1)}

    def assess(self, examples: Sequence[Example], batch: Batch, predictions: np.ndarray) -> dict[str, float]:
        guesses = predictions.ravel()[token_places(batch, [starts for _, starts in self._windows(examples)])]
        return tag_metrics([example.labels for example in examples], (self.tags[i] for i in guesses), self.tags)
