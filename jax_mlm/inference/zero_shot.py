"""Classifying by the labels' names alone, with no training."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_mlm.text.words import name_as_words
from jax_mlm.utils import MAX_CLASSES, InputError, require

if TYPE_CHECKING:
    from jax_mlm.inference.model import Model

COSINE_SCALE = 20  # Embedding models are usually trained with this factor before the softmax.
HYPOTHESIS = "This example is {}."  # The one that transformers' pipeline has, so that both give the same scores.
PairLogits = Callable[[list[str], list[str]], np.ndarray]  # A classifier's `[pairs, outputs]`, from two columns.


def logits_by_name(
    model: "Model", texts: list[str], labels: Sequence[str], pair_logits: PairLogits, batch_size: int | None
) -> np.ndarray:
    """`[texts, labels]`: how well each label's name suits each text."""
    _check(labels)
    names = [name_as_words(label) for label in labels]
    entailment = [label for label in model.labels if label.casefold().startswith("entail")]
    if entailment:
        # Each text is a premise, and each name makes a hypothesis (Yin et al., 2019, arXiv:1909.00161).
        output = model.labels.index(entailment[0])
        by_label = [pair_logits(texts, [HYPOTHESIS.format(name)] * len(texts))[:, output] for name in names]
        return np.stack(by_label, 1)
    if model.labels:
        raise InputError(f"{model.pretrained.name} has labels of its own, and none is entailment. Leave the labels out")
    if model.pretrained.pooling is None or model.form != "dense":
        needed = "an embedding model, such as sentence-transformers/all-MiniLM-L6-v2, or an entailment model"
        raise InputError(f"to classify by names, use {needed}. {model.pretrained.name} is neither")
    vectors = model.embed([*texts, *names], role="query", batch_size=batch_size)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return COSINE_SCALE * vectors[: len(texts)] @ vectors[len(texts) :].T


def _check(labels: Sequence[str]) -> None:
    require(len(labels) >= 2, f"give at least two labels to choose from, got {list(labels)}")
    require(len(labels) <= MAX_CLASSES, f"{len(labels):,} labels are past the limit of {MAX_CLASSES:,}")
    require(all(label.strip() for label in labels), "a label is empty")
    [(label, count)] = Counter(labels).most_common(1)
    require(count == 1, f"the label {label!r} is given twice")
