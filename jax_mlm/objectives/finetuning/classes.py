"""From the labels of the training examples to a classifier's classes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jax_mlm.metrics import as_number
from jax_mlm.objectives.finetuning.task import TaskSpec
from jax_mlm.text.words import folded
from jax_mlm.utils import MAX_CLASSES, InputError, require

FEW_CLASSES = 20  # More different labels than this may be scores that were not recognised.


def label_names(spec: TaskSpec) -> tuple[str, ...]:
    """The classes, in the order of the head's outputs. A starting model keeps its classes if they cover the data's."""
    labels = spec.stats.labels
    require(len(labels) > 1, f"every training example has the label {labels[0]!r}, so there is nothing to learn")
    too_many = f"{len(labels):,} different labels are past the limit of {MAX_CLASSES:,}. Is data.label the right field?"
    require(len(labels) <= MAX_CLASSES, too_many)
    numbered, known = as_numbers(labels) is not None, set(spec.head.labels)
    # Numeric labels must match exactly, because a rating of 3 out of 3 does not mean the same as 3 out of 5.
    if set(labels) == known or (set(labels) < known and not numbered):
        return spec.head.labels
    return tuple(sorted(labels, key=float)) if numbered else labels


def as_numbers(labels: Sequence[str]) -> np.ndarray | None:
    """The labels as numbers, or None if one of them is not a number."""
    try:
        return np.array(list(map(as_number, labels))) if all(label[-1].isdigit() for label in labels) else None
    except InputError:
        return None


def check_spellings(labels: Iterable[str]) -> None:
    """Refuses two labels that differ only in case, spacing, quotes or the way that a number is written."""
    seen: dict[object, str] = {}
    for label in labels:
        numbers = as_numbers([label])
        key = (
            re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded(label.strip("'\"") or label)) if numbers is None else numbers[0]
        )
        if (other := seen.setdefault(key, label)) != label:
            advice = "Spell them alike or, if they are two classes, set data.skip_labels=[]"
            raise InputError(f"the labels {other!r} and {label!r} seem to be one class. {advice}")


def check_not_joined(labels: Collection[str]) -> None:
    """Refuses a label that is a list of other labels, since each combination would become a class."""
    for label in labels:
        for separator in (separator for separator in ",;|" if separator in label):
            parts = [part.strip(" []'\"") for part in label.split(separator)]
            if label[0] + label[-1] == "[]" or all(part in labels for part in parts):
                advice = f"For several labels an example, set 'data.label_separator={separator}'"
                raise InputError(
                    f"the label {label!r} seems to be a list. {advice}, or else objective.regression=false"
                )


def check_not_scores(counts: Counter[str]) -> None:
    """Refuses labels that would make classes, but look more like scores, ids or free text."""
    labels, numbers = sorted(counts), as_numbers(sorted(counts))
    negative = [label for label in labels if numbers is not None and label.startswith("-")]
    if len(negative) == 1 and len(labels) > 2:  # -1, 0 and 1 can be classes, if -1 is not rare.
        [mark] = negative
        if len(labels) > 3 or mark != "-1" or 20 * counts[mark] < counts.total():
            advice = f"Leave them out with data.skip_labels=[{mark}], or keep them with data.skip_labels=[]"
            raise InputError(f"the label {mark} often marks examples without a label. {advice}")
    with_gaps = numbers is not None and np.ptp(numbers) >= len(labels)
    measured = numbers is None and all(re.fullmatch(r"\W*[\d.,/\s]*\d\W*|\d*[.,]\d+ ?\D{1,8}", x) for x in labels)
    rare = 2 * sum(count == 1 for count in counts.values()) > counts.total()
    if len(labels) > FEW_CLASSES and (with_gaps or measured or rare):
        problem = f"the {len(labels):,} different labels, such as {labels[:3]}, do not look like classes"
        raise InputError(f"{problem}. Check data.label, and set objective.regression to true (plain numbers) or false")
