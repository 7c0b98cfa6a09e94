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
    vocabulary = runner.model.tokenizer.vocabulary
    tokens = batch["tokens"]
    ordinary = np.argwhere((batch["segments"] > 0) & ~np.isin(tokens, vocabulary.special))  # [places, 2]
    require(len(ordinary), "the text has no token that the model knows")
    chosen = np.random.RandomState(0).permutation(ordinary)[:positions]

    losses = []
    for first in range(0, len(chosen), MASKED_AT_ONCE):
        monitor.progress("Masking tokens one by one", first, len(chosen))
        rows, columns = chosen[first : first + MASKED_AT_ONCE].T
        sequences, masked_places = [], []
        for row, column in zip(rows, columns, strict=True):
            document = np.flatnonzero(batch["segments"][row] == batch["segments"][row, column])
            is_masked = document == column
            ids = np.where(is_masked, vocabulary.mask or 0, tokens[row, document])
            sequences.append(EncodedSequence(ids, len(ids)))
            masked_places.append(np.flatnonzero(is_masked))
        logits = runner.logits_at(sequences, masked_places, tokens.shape[1], classify=False)
        losses.append(masked_cross_entropy(logits, tokens[rows, columns], reduction="none"))
    return Outcomes(np.concatenate(losses).astype(float), _summarise, bounded=False)


def _summarise(losses: np.ndarray) -> dict[str, float]:
    return {"pseudo_perplexity": math.exp(losses.mean())}
