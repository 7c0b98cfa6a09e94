"""Minimal pairs, such as BLiMP's (Warstadt et al., 2020): is the good sentence likelier than the bad one?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jax_mlm.data import File, ReadStats, Source, lookup, names_tfds, open_files
from jax_mlm.data.config import UnconvertedSource
from jax_mlm.data.readers.fields import MISSING, wrong_text
from jax_mlm.data.readers.files import format_of, read_records
from jax_mlm.evaluation.config import Scores
from jax_mlm.inference.model import Model
from jax_mlm.intervals import Outcomes, means
from jax_mlm.utils import InputError, Monitor, require
from jax_mlm.utils.storage import digest

FIELDS = ("sentence_good", "sentence_bad")
GROUP_FIELDS = ("linguistics_term", "phenomenon", "category", "group", "paradigm", "UID")
FEWEST_IN_A_GROUP = 2  # On average. With fewer, the field holds each pair's own id.
PAIRS_AT_ONCE = 2048


class MinimalPair(NamedTuple):
    good: str
    bad: str
    groups: dict[str, str]  # By field.


def holds_minimal_pairs(source: Source) -> bool:
    """Whether the source's first record has either of the two usual fields."""

    def has_a_field(file: File) -> Iterator[bool]:
        for _, record in _records(file, FIELDS):
            yield isinstance(record, dict) and any(lookup(record, name) is not MISSING for name in FIELDS)

    if names_tfds(source.path):
        return False
    with suppress(InputError):
        first_part = open_files(UnconvertedSource.of(source), lambda sizes: has_a_field).parts[0]
        return next(first_part.read(ReadStats()), False)
    return False


def read_minimal_pairs(source: Source, monitor: Monitor) -> list[MinimalPair]:
    opened = open_files(UnconvertedSource.of(source), lambda sizes: _pairs_of)
    stats = ReadStats()
    pairs = [pair for part in opened.parts for pair in part.read(stats)]
    for note in (*opened.notes, *stats.remarks()):
        monitor.note(f"{source.path}: {note}")
    require(pairs, f"{source.path} has no minimal pair")
    return pairs


def _records(file: File, names: Sequence[str]) -> Iterator[tuple[int, Any]]:
    form = format_of(file)
    return read_records(file, "tsv" if form == "text" else form, [name.casefold() for name in names])


def _pairs_of(file: File) -> Iterator[MinimalPair]:
    names = file.options.field_names or FIELDS
    require(len(names) == 2, "for minimal pairs, data.field names the good sentence and then the bad one")
    label = file.options.label
    for number, record in _records(file, names):
        texts = [lookup(record, name) for name in names]
        groups = {name: lookup(record, name) for name in ([label] if label else GROUP_FIELDS)}
        missing = [
            name for name, text in zip(names, texts, strict=True) if text in (MISSING, None) or not str(text).strip()
        ]
        if label and groups[label] is MISSING:
            missing.append(label)
        if problem := f"it has no {missing[0]}" if missing else wrong_text(*texts):
            file.broken(number, problem)
        else:
            given = {name: str(group).strip() for name, group in groups.items() if group not in (MISSING, None, "")}
            yield MinimalPair(texts[0].strip(), texts[1].strip(), given)


def pair_outcomes(model: Model, pairs: Sequence[MinimalPair], monitor: Monitor) -> Outcomes:
    """A tie counts as half right."""
    right = []
    for start in range(0, len(pairs), PAIRS_AT_ONCE):
        monitor.progress("Scoring minimal pairs", start, len(pairs))
        texts = [text for pair in pairs[start : start + PAIRS_AT_ONCE] for text in (pair.good, pair.bad)]
        good, bad = np.reshape([scored.log_likelihood for scored in model.score(texts)], (-1, 2)).T
        right.append((good > bad) + 0.5 * (good == bad))
    return means(["accuracy"], np.concatenate(right))


def minimal_pair_scores(model: Model, sources: Sequence[Source], monitor: Monitor) -> Scores:
    pairs = [pair for source in sources for pair in read_minimal_pairs(source, monitor)]
    outcomes = pair_outcomes(model, pairs, monitor)
    metrics = outcomes.with_intervals() | {"chance_accuracy": 0.5}
    named = {source.label for source in sources}
    inputs = digest([[pair.good, pair.bad] for pair in pairs])
    return Scores(metrics, outcomes, len(pairs), inputs, {"groups": _group_scores(pairs, outcomes, named)})


def _group_scores(pairs: Sequence[MinimalPair], outcomes: Outcomes, named: set[str | None]) -> list[dict[str, Any]]:
    """The field with the fewest groups comes first, and within a field the worst group. The user chose the `named`."""
    members: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, pair in enumerate(pairs):
        for field, group in pair.groups.items():
            members[field][group].append(number)
    scores = []
    for field, groups in sorted(members.items(), key=lambda item: len(item[1])):
        if field in named or len(groups) * FEWEST_IN_A_GROUP <= len(pairs):
            by_group = {group: means(["accuracy"], outcomes.rows[numbers]) for group, numbers in groups.items()}
            entries: list[dict[str, Any]] = [
                {"field": field, "group": group} | own.with_intervals() for group, own in by_group.items()
            ]
            scores += sorted(entries, key=lambda entry: entry["accuracy"])
    return scores
