"""What a run's model decided on the run's own examples, whose texts come from its cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_mlm.decisions import Decisions, breakdown
from jax_mlm.evaluation.config import Scores
from jax_mlm.runs import CROSS_VALIDATION, DECISIONS_FILE, RunDir
from jax_mlm.text.examples import Example
from jax_mlm.utils.storage import read_json


def cross_validated_scores(run: RunDir) -> Scores:
    """The stored scores of the model that the run kept. Each example was scored by a model that had not seen it."""
    stored = run.record[CROSS_VALIDATION]
    metrics = stored["start" if stored["keeps_start"] else "trained"]
    details = {}
    if (run.path / DECISIONS_FILE).exists():
        columns = read_json(run.path / DECISIONS_FILE)
        decisions = Decisions(**{name: np.array(values) for name, values in columns.items()})
        corpus = run.cached_corpus()
        details = breakdown_of_cached(run, decisions, corpus.training_examples() if corpus else None)
    return Scores(metrics, None, metrics["examples"], breakdown=details)


def breakdown_of_cached(run: RunDir, decisions: Decisions | None, examples: Sequence[Example] | None) -> dict[str, Any]:
    """The `examples` hold token ids. They are None if the cache is gone."""
    head = run.classifier
    if decisions is None or head is None:
        return {}

    def texts_of(number: int) -> list[str]:
        return [run.tokenizer.decode(ids).strip() for ids in examples[number].texts] if examples else []

    return breakdown(decisions, head.labels, texts_of, of_words=head.pooling is None and examples is not None)
