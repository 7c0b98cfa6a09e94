"""Pseudo-perplexity (Salazar et al., 2020, arXiv:1910.14659)."""

import math

import numpy as np

from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.intervals import Outcomes
from jax_mlm.losses import masked_cross_entropy
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import EncodedSequence
from jax_mlm.utils import Monitor, require

MASKED_AT_ONCE = 64  # Each masked token needs a row of logits over the whole vocabulary.


def pseudo_perplexity(runner: InferenceRunner, batch: Batch, positions: int, monitor: Monitor) -> Outcomes:
    """Masks `positions` random tokens, one at a time, and gives the exponential of their mean loss."""
    vocabulary, tokens, segments = runner.model.tokenizer.vocabulary, batch["tokens"], batch["segments"]
    ordinary = np.argwhere((segments > 0) & ~np.isin(tokens, vocabulary.special))
    require(len(ordinary), "the text has no token that the model knows")
    chosen, losses = np.random.RandomState(0).permutation(ordinary)[:positions], []
    for first in range(0, len(chosen), MASKED_AT_ONCE):
        monitor.progress("Masking tokens one by one", first, len(chosen))
        sequences, masks, part = [], [], chosen[first : first + MASKED_AT_ONCE]
        for row, column in part:
            own = np.flatnonzero(segments[row] == segments[row, column])
            sequences.append(EncodedSequence(np.where(own == column, vocabulary.mask or 0, tokens[row, own]), len(own)))
            masks.append(np.flatnonzero(own == column))
        logits = runner.logits_at(sequences, masks, tokens.shape[1], classify=False)
        losses.append(masked_cross_entropy(logits, tokens[tuple(part.T)], reduction="none"))
    table = np.concatenate(losses).astype(float)
    return Outcomes(table, lambda rows: {"pseudo_perplexity": math.exp(rows.mean())}, bounded=False)
