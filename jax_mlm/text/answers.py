"""Finding an answer's span in a context's windows (Devlin et al., 2019), and SQuAD's scores for it."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from jax_mlm.text.examples import PairWindow

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class Span(NamedTuple):
    """The context's tokens from `start` to `stop`. A span without tokens says that there is no answer."""

    start: int
    stop: int
    logit: float
    probability: float  # Within its window.


def best_spans(
    windows: Sequence[Sequence[PairWindow]], logits: np.ndarray, longest: int, may_abstain: bool
) -> list[Span]:
    """The `best_span` in each question's windows. `logits [tokens, 2]` holds one window after another."""
    lengths = [len(window.sequence.ids) for own in windows for window in own]
    by_window = iter(np.split(logits, np.cumsum(lengths)[:-1]))
    return [best_span(own, list(islice(by_window, len(own))), longest, may_abstain) for own in windows]


def best_span(windows: Sequence[PairWindow], logits: Sequence[np.ndarray], longest: int, may_abstain: bool) -> Span:
    """Each window has `logits [its tokens, 2]` for a start and an end. Its first token stands for no answer."""
    spans = []
    abstentions = []
    for window, own in zip(windows, logits, strict=True):
        in_context = own[window.position : window.position + window.size]
        log_total = logsumexp(np.concatenate([own[:1], in_context]), 0).sum()
        abstentions.append(Span(0, 0, own[0].sum(), np.exp(own[0].sum() - log_total)))
        if window.size:
            first, last, logit = _best_pair(in_context, longest)
            spans.append(Span(window.start + first, window.start + last + 1, logit, np.exp(logit - log_total)))
    # Most windows of a long context lack the answer, so only the one that is least sure of that counts.
    if may_abstain or not spans:
        spans.append(min(abstentions, key=lambda span: span.logit))
    return max(spans, key=lambda span: span.logit)


def _best_pair(logits: np.ndarray, longest: int) -> tuple[int, int, float]:
    """The first and the last token of the best span in `logits [tokens, 2]`, and the sum of their logits."""
    starts, ends = logits.T
    padded_ends = np.pad(ends, (0, longest - 1), constant_values=-np.inf)
    sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(padded_ends, longest)
    first, more = divmod(int(sums.argmax()), longest)
    return first, first + more, sums[first, more]


def f1_and_match(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """SQuAD 2.0's F1 and exact match (Rajpurkar et al., 2018), each for the nearest of the right `answers`."""
    guessed = _scored_words(guess)
    truths = [words for words in map(_scored_words, answers) if words]
    if not truths:
        return float(not guessed), float(not guessed)
    return max(_f1(guessed, truth) for truth in truths), float(guessed in truths)


def _scored_words(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION)).split()


def _f1(guessed: list[str], truth: list[str]) -> float:
    shared = (Counter(guessed) & Counter(truth)).total()
    return 2 * shared / (len(guessed) + len(truth))
