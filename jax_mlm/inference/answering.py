"""Answers to questions, as parts of their contexts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.text.answers import best_spans
from jax_mlm.text.examples import pair_windows


@dataclass(frozen=True)
class Answer:
    """`text` is the context's characters from `start` to `end`, and is empty if the context has no answer.

    `score` is the probability of that start and that end.
    """

    text: str
    start: int
    end: int
    score: float


def answers(
    runner: InferenceRunner,
    questions: Sequence[str],
    contexts: Sequence[str],
    limit: int,
    may_abstain: bool,
    batch_size: int | None,
) -> Iterator[Answer]:
    """An answer to each question from its context, which is read in windows of at most `limit` tokens."""
    tokenizer = runner.model.tokenizer
    head = runner.model.heads.classifier
    assert head is not None
    encoded = tokenizer.encode_with_offsets(contexts)
    # A stray space before a question would be one more token for some tokenizers.
    question_ids = tokenizer.encode([question.strip() for question in questions])
    windows = [
        pair_windows(tokenizer.vocabulary, limit, question, ids)
        for question, (ids, _) in zip(question_ids, encoded, strict=True)
    ]
    sequences = [window.sequence for own in windows for window in own]
    positions = [np.arange(len(sequence.ids)) for sequence in sequences]
    logits = runner.logits_at(sequences, positions, limit, classify=True, rows=batch_size)
    spans = best_spans(windows, logits, head.longest_answer, may_abstain)

    for context, (_, offsets), span in zip(contexts, encoded, spans, strict=True):
        start, end = _characters(context, offsets[span.start : span.stop])
        yield Answer(context[start:end], start, end, float(span.probability))


def _characters(context: str, offsets: np.ndarray) -> tuple[int, int]:
    """Where the tokens with these `offsets [tokens, 2]` lie, without the spaces that some tokens include."""
    if not len(offsets):
        return 0, 0
    start = int(offsets[0, 0])
    text = context[start : offsets[-1, 1]]
    start += len(text) - len(text.lstrip())
    return start, start + len(text.strip())
