"""Metrics of predictions. The parity tests compare them with scikit-learn, seqeval and trec_eval."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_mlm.utils import InputError, require

CUTOFF, RECALL_CUTOFF = 10, 100
Numbers = Sequence[Any] | np.ndarray
Grades = Mapping[str, float]


def ratio(total: Any, count: Any) -> float:
    """`total / count`, or 0 if the count is 0."""
    return float(total / count) if count else 0.0


def class_metrics(truth: Numbers, guesses: Numbers, classes: int) -> dict[str, float]:
    """Accuracy, F1 and Matthews correlation. With two classes, F1 is that of class 1; otherwise it is macro F1."""
    true, guessed = (np.bincount(side, minlength=classes).astype(float) for side in (truth, guesses))
    right = np.bincount(truth, np.equal(truth, guesses), classes)
    count, each = len(truth), 2 * right / np.maximum(true + guessed, 1)
    spread = np.sqrt((count**2 - true @ true) * (count**2 - guessed @ guessed))
    return {
        "accuracy": ratio(right.sum(), count),
        "f1": float(each[1] if classes == 2 else each[true + guessed > 0].mean()),
        "matthews": ratio(right.sum() * count - true @ guessed, spread),
    }


def correlations(truth: Numbers, guesses: Numbers) -> dict[str, float]:
    """Spearman and Pearson correlation. Both are 0 if either side is constant."""
    from scipy import stats  # Slow to import.

    if np.ptp(truth) == 0 or np.ptp(guesses) == 0:
        return {"spearman": 0.0, "pearson": 0.0}
    return {"spearman": float(stats.spearmanr(truth, guesses)[0]), "pearson": float(stats.pearsonr(truth, guesses)[0])}


def names_entities(tags: Iterable[str]) -> bool:
    """Whether a tag set is IOB, BIOES or BILOU."""
    others = set(tags) - {"O"}
    return bool(others) and all(tag[0] in "BIESLU" and tag[1:2] in ("", "-") for tag in others)


def _entities(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Yields (start, stop, type) for each entity. As in the CoNLL scorer, a stray I- tag begins a new entity."""
    start, kind = 0, None
    for place, tag in enumerate([*tags, "O"]):
        if kind is not None and (tag[0] in "OBSU" or tag[2:] != kind or tags[place - 1][0] in "ESLU"):
            yield start, place, kind
            kind = None
        if kind is None and tag != "O":
            start, kind = place, tag[2:]


def tag_metrics(truth: Sequence[Sequence[str]], guesses: Iterable[str], tags: Iterable[str]) -> dict[str, float]:
    """Word accuracy and entity scores. `truth` has a list for each sentence, and `guesses` is one flat list."""
    stream, right, found, true, guessed = iter(guesses), 0, 0, 0, 0
    for sentence in truth:
        own = [next(stream) for _ in sentence]
        right += sum(a == b for a, b in zip(sentence, own, strict=True))
        wanted, given = set(_entities(sentence)), set(_entities(own))
        found, true, guessed = found + len(wanted & given), true + len(wanted), guessed + len(given)
    entities = {
        "entity_f1": ratio(2 * found, true + guessed),
        "entity_precision": ratio(found, guessed),
        "entity_recall": ratio(found, true),
    }
    return {"accuracy": ratio(right, sum(map(len, truth)))} | (entities if names_entities(tags) else {})


def ranking_metrics(rankings: Mapping[str, Iterable[str]], grades: Mapping[str, Grades]) -> dict[str, float]:
    """nDCG, MRR and recall, averaged over the judged queries. As in trec_eval, a document's gain is its grade."""
    rows, discounts = [], 1 / np.log2(np.arange(CUTOFF) + 2)
    for query, judged in grades.items():
        gains = np.array([max(judged.get(document, 0), 0) for document in rankings[query]], float)
        top, ideal = gains[:CUTOFF], sorted((grade for grade in judged.values() if grade > 0), reverse=True)
        ndcg = ratio(top @ discounts[: len(top)], ideal[:CUTOFF] @ discounts[: len(ideal)])
        reciprocal = 1 / (np.argmax(top > 0) + 1) if top.any() else 0
        rows.append((ndcg, reciprocal, ratio((gains[:RECALL_CUTOFF] > 0).sum(), len(ideal))))
    names = f"ndcg@{CUTOFF}", f"mrr@{CUTOFF}", f"recall@{RECALL_CUTOFF}"
    return dict(zip(names, np.mean(rows, 0).tolist(), strict=True))


def as_number(label: str) -> float:
    """Reads a label as a score. "true" and "yes" count as 1, and "false" and "no" as 0."""
    try:
        number = float({"true": 1, "yes": 1, "false": 0, "no": 0}.get(label.lower(), label))
    except ValueError:
        number = np.nan
    if not np.isfinite(number):
        raise InputError(f"the label {label!r} is not a number, and this task needs scores")
    return number


def abbreviated(labels: Sequence[str]) -> str:
    return ", ".join(labels[:20]) + ", ..." * (len(labels) > 20)


def check_known(labels: Iterable[str], known: Sequence[str], path: str) -> None:
    unseen = sorted(set(labels) - set(known))
    listed = abbreviated(known)
    require(not unseen, f"{path} has labels that were not seen in training: {unseen[:5]}. The known ones are {listed}")
