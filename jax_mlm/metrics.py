"""Metrics of predictions. The parity tests compare them with scikit-learn, seqeval and trec_eval."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from jax_mlm.intervals import Outcomes, means
from jax_mlm.utils import InputError, require

CUTOFF = 10  # For nDCG and MRR.
RECALL_CUTOFF = 100
NDCG = f"ndcg@{CUTOFF}"
HYBRID_NDCG = f"hybrid_{NDCG}"
BM25_NDCG = f"bm25_{NDCG}"  # The baseline that a search is reported beside.
RARE_SHARE = 1 / 3  # Of two classes, one with under this share of the examples is the one that F1 must show.
FEWEST_MISSED = 2  # A class that is never found is reported if it has at least this many examples.
Numbers = Sequence[Any] | np.ndarray
Grades = Mapping[str, float]  # For one query, the relevance of each judged document.
# The letters of IOB, BIOES, BILOU, BMES and BMEWO: begin, inside or middle, end or last, and single, unit or whole.
_LETTERS = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_BOOLEANS = {"true": 1, "yes": 1, "false": 0, "no": 0}
# With several labels, an outcome is the true indicator plus the guessed one. An error is a miss or a false alarm.
_ERROR = 1
_HIT = 2


def ratio(total: Any, count: Any) -> float:
    """`total / count`, or 0 if the count is 0."""
    return float(total / count) if count else 0.0


def class_outcomes(truth: Numbers, guesses: Numbers, labels: Sequence[str]) -> Outcomes:
    """Accuracy, F1 and Matthews correlation, from the numbers of the `labels`.

    With two classes, F1 is that of the second, or of the first if that is rare. With more, it is macro F1.
    """
    rows = np.stack([truth, guesses], 1)
    classes = len(labels)
    counts = np.bincount(rows[:, 0], minlength=classes)
    details: dict[str, Any] = {}

    positive = None
    if classes == 2:
        first_is_rare = 0 < counts[0] < RARE_SHARE * len(rows)
        positive = 0 if first_is_rare else 1
        details["f1_class"] = labels[positive]

    is_right = rows[:, 0] == rows[:, 1]
    hits = np.bincount(rows[is_right, 0], minlength=classes)
    missed = np.flatnonzero((counts >= FEWEST_MISSED) & (hits == 0))
    if missed.size:
        details["never_found"] = [labels[int(number)] for number in missed]

    sizes = {
        "f1": _harmonic_mean(counts) if positive is None else float(counts[positive]),
        "matthews": float(len(rows) - counts.max()),  # The largest class alone shows no correlation.
    }
    return Outcomes(
        rows,
        lambda rows: _class_metrics(rows[:, 0], rows[:, 1], classes, positive),
        lambda _: sizes,
        details=details,
        remake=lambda rows: class_outcomes(rows[:, 0], rows[:, 1], labels),
    )


def _harmonic_mean(counts: np.ndarray) -> float:
    """The harmonic mean of the counts above 0, since a mean over classes is as unsure as its rare classes."""
    return ratio((counts > 0).sum(), (1 / counts[counts > 0]).sum())


def _class_metrics(truth: np.ndarray, guesses: np.ndarray, classes: int, positive: int | None) -> dict[str, float]:
    count = len(truth)
    true = np.bincount(truth, minlength=classes).astype(float)
    guessed = np.bincount(guesses, minlength=classes).astype(float)
    hits = np.bincount(truth, weights=np.equal(truth, guesses), minlength=classes)
    f1_by_class = 2 * hits / np.maximum(true + guessed, 1)
    f1 = f1_by_class[true + guessed > 0].mean() if positive is None else f1_by_class[positive]
    covariance = hits.sum() * count - true @ guessed
    spread = np.sqrt((count**2 - true @ true) * (count**2 - guessed @ guessed))
    return {"accuracy": ratio(hits.sum(), count), "f1": float(f1), "matthews": ratio(covariance, spread)}


def multi_label_outcomes(truth: np.ndarray, guesses: np.ndarray) -> Outcomes:
    """From booleans `[examples, labels]`: F1 over all decisions, its mean over labels, and the share of exact sets."""

    def summarise(rows: np.ndarray) -> dict[str, float]:
        wrong = rows == _ERROR
        hits = (rows == _HIT).sum(0)
        errors = wrong.sum(0)
        f1_by_label = 2 * hits / np.maximum(2 * hits + errors, 1)
        occurs = hits + errors > 0
        return {
            "micro_f1": ratio(2 * hits.sum(), 2 * hits.sum() + errors.sum()),
            "macro_f1": ratio(f1_by_label[occurs].sum(), occurs.sum()),
            "accuracy": float(1 - wrong.any(1).mean()),
        }

    def sizes(rows: np.ndarray) -> dict[str, float]:
        counts = (rows > 0).sum(0)
        return {"micro_f1": float(min(counts.sum(), len(rows))), "macro_f1": _harmonic_mean(counts)}

    return Outcomes(truth.astype(np.int8) + guesses, summarise, sizes)


def score_outcomes(truth: Numbers, guesses: Numbers) -> Outcomes:
    """Spearman and Pearson correlation. Both are 0 if either side is constant."""
    return Outcomes(np.stack([truth, guesses], 1).astype(float), _correlations)


def _correlations(rows: np.ndarray) -> dict[str, float]:
    from scipy.stats import rankdata  # Slow to import.

    if not np.ptp(rows, axis=0).all():
        return {"spearman": 0.0, "pearson": 0.0}
    spearman = np.corrcoef(rankdata(rows.T, axis=1))[0, 1]
    pearson = np.corrcoef(rows.T)[0, 1]
    return {"spearman": float(spearman), "pearson": float(pearson)}


@cache
def split_tag(tag: str) -> tuple[str, str] | None:
    """A tag's place in its entity (B, I, E, S, or O for outside) and the entity's type. Other tags give None."""
    if tag in ("O", "o"):
        return "O", ""
    if tag in _LETTERS:
        return _LETTERS[tag], ""
    if match := re.fullmatch(r"([BIMELSUWbies])[-_](.+)", tag):  # Such as B-PER.
        return _LETTERS[match[1].upper()], match[2]
    if match := re.fullmatch(r"(.+)[-_]([BIMELSU])", tag):  # Such as PER-B.
        return _LETTERS[match[2]], match[1]
    return None


def names_entities(tags: Iterable[str]) -> bool:
    """Whether the tags mark entities, with a letter before or after each entity's type."""
    parts = [split_tag(tag) for tag in set(tags)]
    return all(parts) and any(part != ("O", "") for part in parts)


def why_no_entities(tags: Sequence[str]) -> list[str]:
    """A note for tags that may be meant as entities, but that cannot be scored as such."""
    others = [tag for tag in tags if not split_tag(tag)]
    meant_as_entities = 2 * len(others) <= len(tags) or "O" in tags or all(tag.isdigit() for tag in tags)
    if not others or not meant_as_entities:
        return []
    return [f"There is no entity F1, because tags such as {others[:3]} do not have the form of O, B-PER or I-PER."]


def entity_spans(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yields (start, stop, type) for each entity. As in the CoNLL scorer, a stray I- tag begins a new entity.

    A tag without a letter counts as inside an entity of its name.
    """
    start = 0
    open_type = None  # The type of the entity that has begun and not yet ended.
    previous_letter = "O"
    for index, tag in enumerate([*tags, "O"]):
        letter, tag_type = split_tag(tag) or ("I", tag)
        continues = letter in "IE" and tag_type == open_type and previous_letter in "BI"
        if open_type is not None and not continues:
            yield start, index, open_type
            open_type = None
        if open_type is None and letter != "O":
            start = index
            open_type = tag_type
        previous_letter = letter


def tag_outcomes(truth: Sequence[Sequence[str]], guesses: Iterable[str], tags: Iterable[str]) -> Outcomes:
    """Word accuracy and entity scores. `truth` has a list for each sentence, and `guesses` is one flat list."""
    has_entities = names_entities(tags)
    remaining = iter(guesses)
    rows = []
    for true_tags in truth:
        guessed_tags = [next(remaining) for _ in true_tags]
        right = sum(true == guessed for true, guessed in zip(true_tags, guessed_tags, strict=True))
        true_spans = set(entity_spans(true_tags))
        guessed_spans = set(entity_spans(guessed_tags))
        rows.append((right, len(true_tags), len(true_spans & guessed_spans), len(true_spans), len(guessed_spans)))

    def summarise(rows: np.ndarray) -> dict[str, float]:
        right, words, hits, true, guessed = rows.sum(0)
        metrics = {}
        if has_entities:
            metrics["entity_f1"] = ratio(2 * hits, true + guessed)
            metrics["entity_precision"] = ratio(hits, guessed)
            metrics["entity_recall"] = ratio(hits, true)
        metrics["accuracy"] = ratio(right, words)
        return metrics

    def sizes(rows: np.ndarray) -> dict[str, float]:
        *_, true, guessed = rows.sum(0).tolist()
        return {"entity_f1": max(true, guessed), "entity_precision": guessed, "entity_recall": true}

    return Outcomes(np.array(rows), summarise, sizes)


def ranking_outcomes(rankings: Mapping[str, Iterable[str]], grades: Mapping[str, Grades]) -> Outcomes:
    """nDCG, MRR and recall, averaged over the judged queries. As in trec_eval, a document's gain is its grade."""
    discounts = 1 / np.log2(np.arange(CUTOFF) + 2)
    rows = []
    for query, judged in grades.items():
        gains = np.array([max(judged.get(document, 0), 0) for document in rankings[query]], float)
        top = gains[:CUTOFF]
        ideal = sorted((grade for grade in judged.values() if grade > 0), reverse=True)
        ndcg = ratio(top @ discounts[: len(top)], ideal[:CUTOFF] @ discounts[: len(ideal)])
        reciprocal_rank = 1 / (np.argmax(top > 0) + 1) if top.any() else 0
        recall = ratio((gains[:RECALL_CUTOFF] > 0).sum(), len(ideal))
        rows.append((ndcg, reciprocal_rank, recall))
    return means((NDCG, f"mrr@{CUTOFF}", f"recall@{RECALL_CUTOFF}"), rows)


def as_number(label: str) -> float:
    """Reads a label as a score. "true" and "yes" count as 1, and "false" and "no" as 0."""
    try:
        number = float(_BOOLEANS.get(label.lower(), label))
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"the label {label!r} is not a number, and this task needs scores")
    return number


def check_known(labels: Iterable[str], known: Sequence[str], path: str) -> None:
    unseen = sorted(set(labels) - set(known))
    listed = ", ".join(known[:20])
    if len(known) > 20:
        listed += ", ..."
    require(not unseen, f"{path} has labels that were not seen in training: {unseen[:5]}. The known ones are {listed}")
