"""What a run's model decided on the run's own examples, which its cache holds as token ids."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jax_mlm.data import ReadStats, open_examples
from jax_mlm.data.held_out import split_fraction
from jax_mlm.decisions import Decisions, breakdown
from jax_mlm.evaluation.config import Scores
from jax_mlm.runs import CROSS_VALIDATION, DECISIONS_FILE, Progress, RunDir, read_progress
from jax_mlm.text.examples import Example, token_key
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import read_json

Originals = dict[tuple[bytes, ...], tuple[int, Sequence[str]]]  # By `token_key`: an example's number, and its texts.


def cross_validated_scores(run: RunDir, step: int | None) -> Scores:
    """The stored scores of a step. Each example was scored by a model that had not seen it."""
    if step is None:
        step = (read_progress(run.checkpoints) or Progress()).loaded_step
    last = run.record["steps"]
    advice = "Name the data to score it on with data.validation"
    require(step in (0, last), f"only the steps 0 and {last:,} of {run.path} are cross-validated. {advice}")
    stored = run.record[CROSS_VALIDATION]
    metrics = stored["trained" if step else "start"]

    details = {}
    is_the_result = stored["keeps_start"] == (step == 0)
    if is_the_result and (run.path / DECISIONS_FILE).exists():
        columns = read_json(run.path / DECISIONS_FILE)
        decisions = Decisions(**{name: np.array(values) for name, values in columns.items()})
        corpus = run.cached_corpus()
        details = _breakdown(run, decisions, corpus.training_examples() if corpus else [], _originals(run))
    return Scores(metrics, None, metrics["examples"], breakdown=details)


def held_out_breakdown(run: RunDir, decisions: Decisions | None, examples: Sequence[Example]) -> dict[str, Any]:
    """The held-out `examples` are shuffled, so each gets the number that it has in the training files."""
    if decisions is None:
        return {}
    originals = _originals(run)
    details = _breakdown(run, decisions, examples, originals)
    for entry in details["mislabelled"]:
        entry["example"], _ = originals.get(token_key(examples[entry["example"] - 1].texts), (None, None))
    return details


def _breakdown(run: RunDir, decisions: Decisions, examples: Sequence[Example], originals: Originals) -> dict[str, Any]:
    """Without its file, a text is decoded, and so may lose its case and spacing. Without the cache, it is empty."""
    assert run.classifier

    def texts_of(number: int) -> Sequence[str]:
        if not examples:
            return []
        ids = examples[number].texts
        _, texts = originals.get(token_key(ids), (None, None))
        return texts or [run.tokenizer.decode(text_ids).strip() for text_ids in ids]

    return breakdown(decisions, run.classifier.labels, texts_of, of_words=bool(examples) and not run.classifier.pooling)


def _originals(run: RunDir) -> Originals:
    """The scored examples as the training files have them, as far as those are still there."""
    share = run.config.data.holdout or 1.0
    originals: Originals = {}
    with suppress(InputError):
        for number, (example, rules) in enumerate(_training_examples(run), 1):
            if split_fraction(example, rules) < share:
                originals.setdefault(
                    token_key(run.tokenizer.encode(example.texts, words=True)), (number, example.texts)
                )
    return originals


def _training_examples(run: RunDir) -> Iterator[tuple[Example, int]]:
    data = run.config.data
    assert run.config.example_format
    for source, stored in zip(data.train, run.training_sources, strict=True):
        for part in open_examples(data.with_defaults(source), run.config.example_format, ("train",)).parts:
            yield from ((example, stored["rules"]) for example in part.read(ReadStats()))
