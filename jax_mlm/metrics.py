"""Metrics of predictions. The parity tests compare them with scikit-learn, seqeval and trec_eval."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from jax_mlm.intervals import Outcomes, means
from jax_mlm.utils import InputError, require

CUTOFF, RECALL_CUTOFF = 10, 100
RARE_SHARE = 1 / 3  # Of two classes, one with under this share of the examples is the one that F1 must show.
FEWEST_MISSED = 2  # A class that is never found is named if it has so many examples.
Numbers = Sequence[Any] | np.ndarray
Grades = Mapping[str, float]
# The letters of IOB, BIOES, BILOU, BMES and BMEWO: begin, inside or middle, end or last, and single, unit or whole.
_LETTERS = dict(zip("BIMELSUW", "BIIEESSS", strict=True))


def ratio(total: Any, count: Any) -> float:
    """`total / count`, or 0 if the count is 0."""
    return float(total / count) if count else 0.0


def class_outcomes(truth: Numbers, guesses: Numbers, labels: Sequence[str]) -> Outcomes:
    """Accuracy, F1 and Matthews correlation, from the numbers of the `labels`.

    With two classes, F1 is that of the second, or of the first if that is rare. With more, it is macro F1.
    """
    rows, classes = np.stack([truth, guesses], 1), len(labels)
    counts = np.bincount(rows[:, 0], minlength=classes)
    positive = None if classes != 2 else 0 if 0 < counts[0] < RARE_SHARE * len(rows) else 1
    details: dict[str, Any] = {} if positive is None else {"f1_class": labels[positive]}
    found = np.bincount(rows[rows[:, 0] == rows[:, 1], 0], minlength=classes)
    if missed := [labels[int(number)] for number in np.flatnonzero((counts >= FEWEST_MISSED) & (found == 0))]:
        details["never_found"] = missed
    sizes = {
        "f1": _typical(counts) if positive is None else float(counts[positive]),
        "matthews": float(len(rows) - counts.max()),  # The largest class alone shows no correlation.
    }
    return Outcomes(
        rows,
        lambda rows: _class_metrics(rows[:, 0], rows[:, 1], classes, positive),
        lambda _: sizes,
        details=details,
        remake=lambda rows: class_outcomes(rows[:, 0], rows[:, 1], labels),
    )


def _typical(counts: np.ndarray) -> float:
    """The harmonic mean of the counts above 0, since a mean over classes is as unsure as its rare classes."""
    return ratio((counts > 0).sum(), (1 / counts[counts > 0]).sum())


def _class_metrics(truth: np.ndarray, guesses: np.ndarray, classes: int, positive: int | None) -> dict[str, float]:
    true, guessed = (np.bincount(side, minlength=classes).astype(float) for side in (truth, guesses))
    right = np.bincount(truth, np.equal(truth, guesses), classes)
    count, each = len(truth), 2 * right / np.maximum(true + guessed, 1)
    spread = np.sqrt((count**2 - true @ true) * (count**2 - guessed @ guessed))
    return {
        "accuracy": ratio(right.sum(), count),
        "f1": float(each[true + guessed > 0].mean() if positive is None else each[positive]),
        "matthews": ratio(right.sum() * count - true @ guessed, spread),
    }


def multi_label_outcomes(truth: np.ndarray, guesses: np.ndarray) -> Outcomes:
    """From booleans `[examples, labels]`: F1 over all decisions, its mean over labels, and the share of exact sets."""

    def summarise(rows: np.ndarray) -> dict[str, float]:
        hits, errors = (rows == 2).sum(0), (wrong := rows == 1).sum(0)
        each = (2 * hits / np.maximum(2 * hits + errors, 1))[hits + errors > 0]
        return {
            "micro_f1": ratio(2 * hits.sum(), 2 * hits.sum() + errors.sum()),
            "macro_f1": ratio(each.sum(), len(each)),
            "accuracy": float(1 - wrong.any(1).mean()),
        }

    def sizes(rows: np.ndarray) -> dict[str, float]:
        return {"micro_f1": float(min((rows > 0).sum(), len(rows))), "macro_f1": _typical((rows > 0).sum(0))}

    return Outcomes(truth.astype(np.int8) + guesses, summarise, sizes)  # 2 is a hit, and 1 a miss or a false alarm.


def score_outcomes(truth: Numbers, guesses: Numbers) -> Outcomes:
    """Spearman and Pearson correlation. Both are 0 if either side is constant."""
    return Outcomes(np.stack([truth, guesses], 1).astype(float), _correlations)


def _correlations(rows: np.ndarray) -> dict[str, float]:
    from scipy.stats import rankdata  # Slow to import.

    if not np.ptp(rows, axis=0).all():
        return {"spearman": 0.0, "pearson": 0.0}
    return {"spearman": float(np.corrcoef(rankdata(rows.T, axis=1))[0, 1]), "pearson": float(np.corrcoef(rows.T)[0, 1])}


@cache
def split_tag(tag: str) -> tuple[str, str] | None:
    """A tag's place in its entity (B, I, E, S, or O for outside) and the entity's type. Other tags give None."""
    if tag in ("O", "o"):
        return "O", ""
    if match := re.fullmatch(r"([BIMELSUW])|([BIMELSUWbies])[-_](.+)", tag):
        return _LETTERS[(match[1] or match[2]).upper()], match[3] or ""
    return (_LETTERS[match[2]], match[1]) if (match := re.fullmatch(r"(.+)[-_]([BIMELSU])", tag)) else None


def names_entities(tags: Iterable[str]) -> bool:
    """Whether the tags mark entities, with a letter before or after each entity's type."""
    parts = list(map(split_tag, set(tags)))
    return all(parts) and any(part != ("O", "") for part in parts)


def why_no_entities(tags: Sequence[str]) -> list[str]:
    """A note for tags that may be meant as entities, but that cannot be scored as such."""
    odd = [tag for tag in tags if not split_tag(tag)]
    if odd and (2 * len(odd) <= len(tags) or "O" in tags or all(map(str.isdigit, tags))):
        return [f"There is no entity F1, because tags such as {odd[:3]} do not have the form of O, B-PER or I-PER."]
    return []


def entity_spans(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yields (start, stop, type) for each entity. As in the CoNLL scorer, a stray I- tag begins a new entity.

    A tag without a letter counts as inside an entity of its name.
    """
    start, kind, before = 0, None, "O"
    for place, (letter, name) in enumerate(split_tag(tag) or ("I", tag) for tag in [*tags, "O"]):
        if kind is not None and (letter in "OBS" or name != kind or before in "ES"):
            yield start, place, kind
            kind = None
        if kind is None and letter != "O":
            start, kind = place, name
        before = letter


def tag_outcomes(truth: Sequence[Sequence[str]], guesses: Iterable[str], tags: Iterable[str]) -> Outcomes:
    """Word accuracy and entity scores. `truth` has a list for each sentence, and `guesses` is one flat list."""
    stream, rows, has_entities = iter(guesses), [], names_entities(tags)
    for sentence in truth:
        own = [next(stream) for _ in sentence]
        right, wanted, given = sum(map(str.__eq__, sentence, own)), set(entity_spans(sentence)), set(entity_spans(own))
        rows.append((right, len(own), len(wanted & given), len(wanted), len(given)))

    def summarise(rows: np.ndarray) -> dict[str, float]:
        right, words, found, true, guessed = rows.sum(0)
        entities = {
            "entity_f1": ratio(2 * found, true + guessed),
            "entity_precision": ratio(found, guessed),
            "entity_recall": ratio(found, true),
        }
        return (entities if has_entities else {}) | {"accuracy": ratio(right, words)}

    def sizes(rows: np.ndarray) -> dict[str, float]:
        true, guessed = rows[:, 3:].sum(0).tolist()
        return {"entity_f1": max(true, guessed), "entity_precision": guessed, "entity_recall": true}

    return Outcomes(np.array(rows), summarise, sizes)


def ranking_outcomes(rankings: Mapping[str, Iterable[str]], grades: Mapping[str, Grades]) -> Outcomes:
    """nDCG, MRR and recall, averaged over the judged queries. As in trec_eval, a document's gain is its grade."""
    rows, discounts = [], 1 / np.log2(np.arange(CUTOFF) + 2)
    for query, judged in grades.items():
        gains = np.array([max(judged.get(document, 0), 0) for document in rankings[query]], float)
        top, ideal = gains[:CUTOFF], sorted((grade for grade in judged.values() if grade > 0), reverse=True)
        ndcg = ratio(top @ discounts[: len(top)], ideal[:CUTOFF] @ discounts[: len(ideal)])
        reciprocal = 1 / (np.argmax(top > 0) + 1) if top.any() else 0
        rows.append((ndcg, reciprocal, ratio((gains[:RECALL_CUTOFF] > 0).sum(), len(ideal))))
    return means((f"ndcg@{CUTOFF}", f"mrr@{CUTOFF}", f"recall@{RECALL_CUTOFF}"), rows)


def as_number(label: str) -> float:
    """Reads a label as a score. "true" and "yes" count as 1, and "false" and "no" as 0."""
    try:
        number = float({"true": 1, "yes": 1, "false": 0, "no": 0}.get(label.lower(), label))
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"the label {label!r} is not a number, and this task needs scores")
    return number


def check_known(labels: Iterable[str], known: Sequence[str], path: str) -> None:
    unseen = sorted(set(labels) - set(known))
    listed = ", ".join(known[:20]) + ", ..." * (len(known) > 20)
    require(not unseen, f"{path} has labels that were not seen in training: {unseen[:5]}. The known ones are {listed}")
