"""Tagging: a label for each word, predicted at the word's first token (Devlin et al., 2019)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jax_mlm.intervals import Outcomes
from jax_mlm.metrics import check_known, names_entities, tag_outcomes, why_no_entities
from jax_mlm.models import Encoder, Pretrained
from jax_mlm.objectives.base import Arrays, Totals
from jax_mlm.objectives.finetuning.classes import check_spellings, label_names
from jax_mlm.objectives.finetuning.task import Task
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch, fold
from jax_mlm.text.examples import EncodedSequence, Example, ExampleFormat, SequencePacker, token_positions, word_windows


@register_objective("tag")
class Tag(Task):
    """A sentence longer than a row is split between words, so no word is lost."""

    scored_term = "words"

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        return ExampleFormat("tag", words=True)

    @classmethod
    def check_labels(cls, config: Any, counts: Counter[str]) -> None:
        check_spellings(counts)

    def describe_labels(self, counts: Counter[str]) -> list[str]:
        return super().describe_labels(counts) + why_no_entities(self.tags)

    def setup(self) -> None:
        self.tags = label_names(self.spec)
        self.heads = replace(self.heads, classifier=self.spec.head.with_labels(self.tags))
        self.metric = "entity_f1" if names_entities(self.tags) else "accuracy"
        self._tag_numbers = {tag: number for number, tag in enumerate(self.tags)}

    def _windows(self, examples: Sequence[Example]) -> list[tuple[EncodedSequence, np.ndarray]]:
        """The sequences, each with the positions at which its words start."""
        return [window for example in examples for window in word_windows(self.vocabulary, self.length, example.texts)]

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        return [sequence for sequence, _ in self._windows(examples)], {}

    def collate(self, examples: Sequence[Example]) -> Batch:
        sequences, starts = zip(*self._windows(examples), strict=True)
        batch = SequencePacker(sequences).pack(self.length, self.slots, self.vocabulary.pad)
        places = token_positions(batch, starts)
        target = np.zeros_like(batch["tokens"])
        target.flat[places] = [self._tag_numbers[tag] for example in examples for tag in example.labels]
        scored = np.zeros(batch["tokens"].shape, bool)
        scored.flat[places] = True
        return batch | {"target": target, "scored": scored}

    def losses(self, model: Encoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys = keys if training else None
        hidden = model(inputs["tokens"], inputs["segments"], keys=fold(dropout_keys, 0))
        logits = model.classifier(hidden, fold(dropout_keys, 1))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, inputs["target"])
        total = jnp.where(inputs["scored"], losses, 0).sum()
        statistics = {} if training else {"predictions": logits.argmax(-1)}
        return {"words": total}, statistics

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes:
        word_starts = [starts for _, starts in self._windows(examples)]
        numbers = totals["predictions"].ravel()[token_positions(batch, word_starts)]
        guesses = [self.tags[number] for number in numbers]
        return tag_outcomes([example.labels for example in examples], guesses, self.tags)

    @classmethod
    def can_evaluate(cls, model: Pretrained) -> bool:
        return bool(model.heads.classifier and not model.heads.classifier.pooling)

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        truth = [example.labels for example in examples]
        check_known((tag for tags in truth for tag in tags), model.labels, path)
        sentences = model.predict([example.texts for example in examples])
        return tag_outcomes(truth, (word.label for words in sentences for word in words), model.labels)
