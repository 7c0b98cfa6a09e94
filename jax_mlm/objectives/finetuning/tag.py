"""Tagging: a label for each word, predicted at the word's first token (Devlin et al., 2019)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy.special import logit

from jax_mlm.decisions import Decisions
from jax_mlm.intervals import Outcomes
from jax_mlm.metrics import check_known, names_entities, tag_outcomes, why_no_entities
from jax_mlm.models import Encoder, Pretrained
from jax_mlm.objectives.base import Arrays, Totals
from jax_mlm.objectives.finetuning.classes import check_spellings, label_names
from jax_mlm.objectives.finetuning.task import Task, guess_and_odds, one_hot
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.batch import Batch, fold
from jax_mlm.text.examples import (
    DatasetStats,
    EncodedSequence,
    Example,
    ExampleFormat,
    SequencePacker,
    token_positions,
    word_windows,
)


@register_objective("tag")
class Tag(Task):
    """A sentence longer than a row is split between words, so no word is lost."""

    scored_term = "words"
    link = "softmax"

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        return ExampleFormat("tag", words=True)

    @classmethod
    def classes(cls, stats: DatasetStats) -> int:
        return len(stats.labels)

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
        hidden = self.head_inputs(model, inputs, fold(dropout_keys, 0))
        logits = model.classifier(hidden, fold(dropout_keys, 1))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, inputs["target"])
        total = jnp.where(inputs["scored"], losses, 0).sum()
        statistics = {} if training else {"predictions": guess_and_odds(logits, inputs["target"])}
        return {"words": total}, statistics

    def head_places(self, examples: Sequence[Example], batch: Batch) -> np.ndarray:
        return token_positions(batch, [starts for _, starts in self._windows(examples)])

    def head_targets(self, example: Example) -> np.ndarray:
        return one_hot([self._tag_numbers[tag] for tag in example.labels], len(self.tags))

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes:
        numbers, log_odds = totals["predictions"].reshape(-1, 2)[self.head_places(examples, batch)].T
        return _outcomes(examples, [self.tags[int(number)] for number in numbers], log_odds, self.tags)

    @classmethod
    def can_evaluate(cls, model: Pretrained) -> bool:
        return bool(model.heads.classifier and model.heads.classifier.tags_words)

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        check_known((tag for example in examples for tag in example.labels), model.labels, path)
        words = [word for sentence in model.predict([example.texts for example in examples]) for word in sentence]
        # A tagged word has only its own tag's probability, so these are the odds against all other tags.
        log_odds = logit(np.minimum([word.score for word in words], 1 - 1e-9))
        return _outcomes(examples, [word.label for word in words], log_odds, model.labels)


def _outcomes(examples: Sequence[Example], guesses: list[str], log_odds: np.ndarray, tags: Sequence[str]) -> Outcomes:
    """`guesses` and `log_odds` have an entry for each word."""
    numbers = {tag: number for number, tag in enumerate(tags)}
    truth = [example.labels for example in examples]
    decisions = Decisions.of_words(
        words=[len(sentence) for sentence in truth],
        truth=[numbers[tag] for sentence in truth for tag in sentence],
        guess=[numbers[tag] for tag in guesses],
        log_odds=log_odds,
    )
    return tag_outcomes(truth, guesses, tags).with_classes(decisions)
