"""Extractive question answering: the model points at an answer's first and last token (Devlin et al., 2019)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.intervals import Outcomes, means
from jax_mlm.models import ANSWER_ENDS, MASK_VALUE, USUAL_LONGEST_ANSWER, Encoder, Pretrained, text_members
from jax_mlm.objectives.base import Arrays, Totals
from jax_mlm.objectives.finetuning.task import Task
from jax_mlm.objectives.registry import register_objective
from jax_mlm.text.answers import best_spans, f1_and_match
from jax_mlm.text.batch import Batch, fold
from jax_mlm.text.examples import (
    DatasetStats,
    EncodedSequence,
    Example,
    ExampleFormat,
    PairWindow,
    pair_windows,
    token_positions,
)
from jax_mlm.utils import require

METRICS = ("f1", "exact_match")
NO_ANSWER = (0, 0)  # A window without the whole answer points at its first token.


@register_objective("qa")
class QuestionAnswering(Task):
    """An example is a `Question`. Its context is read in overlapping windows, and each of them is scored."""

    scored_term = "windows"
    metric = "f1"

    @classmethod
    def example_format(cls, config: Any) -> ExampleFormat:
        return ExampleFormat("qa", answers=True)

    @classmethod
    def classes(cls, stats: DatasetStats) -> int:
        return 16  # A context has more tokens than this, but few of them could be an answer.

    def setup(self) -> None:
        stats = self.spec.stats
        head = self.spec.head.with_labels(ANSWER_ENDS)
        has_unanswerable_questions = stats.fewest == 2
        self.head = replace(
            head,
            longest_answer=max(head.longest_answer, stats.longest_answer, USUAL_LONGEST_ANSWER),
            may_abstain=has_unanswerable_questions,
        )
        self.heads = replace(self.heads, classifier=self.head)

    def check_source(self, path: str, stats: DatasetStats, validation: bool) -> None:
        require(validation or stats.longest_answer, f"{path}: no question has an answer. Is data.label right?")

    def describe_labels(self, counts: Counter[str]) -> list[str]:
        if self.head.may_abstain:
            return ["Some questions have no answer, so the model learns to give an empty one where it finds none."]
        return ["Every question has an answer, so the model will always give one."]

    def _windows(self, example: Example) -> list[PairWindow]:
        context, question = example.texts[:2]
        return pair_windows(self.vocabulary, self.length, question, context)

    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        sequences = []
        targets = []
        for example in examples:
            for window in self._windows(example):
                sequences.append(window.sequence)
                targets.append(_target(example, window))
        return sequences, {"target": np.array(targets, np.int32), "scored": np.ones(len(targets), bool)}

    def losses(self, model: Encoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        dropout_keys = keys if training else None
        hidden = self.head_inputs(model, inputs, fold(dropout_keys, 0))
        logits = model.classifier(hidden)  # `[rows, length, 2]`
        # Each window of a packed row chooses among its own tokens.
        members, _ = text_members(inputs)  # `[rows, slots, length]`
        own_logits = jnp.where(members[..., None], logits[:, None], MASK_VALUE)
        columns = members.argmax(-1, keepdims=True) + inputs["target"]  # `[rows, slots, 2]`
        losses = jax.nn.logsumexp(own_logits, 2) - jnp.take_along_axis(logits, columns, 1)
        total = jnp.where(inputs["scored"], losses.mean(-1), 0).sum()
        return {"windows": total}, {} if training else {"predictions": logits}

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes:
        """The cache holds only tokens, so the answers are compared as the tokenizer decodes them."""
        windows = [self._windows(example) for example in examples]
        places = token_positions(batch, [np.arange(len(window.sequence.ids)) for own in windows for window in own])
        logits = totals["predictions"].reshape(-1, 2)[places]
        spans = best_spans(windows, logits, self.head.longest_answer, self.head.may_abstain)
        decode = self.spec.decode
        rows = []
        for example, span in zip(examples, spans, strict=True):
            context, _, *answers = example.texts
            rows.append(f1_and_match(decode(context[span.start : span.stop]), list(map(decode, answers))))
        return means(METRICS, rows)

    @classmethod
    def can_evaluate(cls, model: Pretrained) -> bool:
        return bool(model.heads.classifier and model.heads.classifier.finds_answers)

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        contexts = [example.texts[0] for example in examples]
        questions = [example.texts[1] for example in examples]
        truths = [example.texts[2:] for example in examples]
        # If some questions have no answer, any model may say so. Otherwise it does as it was trained to.
        guesses = model.answer(questions, contexts, may_abstain=None if all(truths) else True)
        return means(METRICS, [f1_and_match(guess.text, truth) for guess, truth in zip(guesses, truths, strict=True)])


def _target(example: Example, window: PairWindow) -> tuple[int, int]:
    """The positions of the first and the last token of the first answer that the window holds whole."""
    for answer, start in zip(example.texts[2:], example.labels, strict=True):
        within = int(start) - window.start
        if 0 <= within <= window.size - len(answer):
            first = window.position + within
            return first, first + len(answer) - 1
    return NO_ANSWER
