"""From the labels of the training examples to a classifier's classes."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jax_mlm.metrics import as_number
from jax_mlm.objectives.finetuning.task import TaskSpec
from jax_mlm.text.words import folded, name_as_words
from jax_mlm.utils import MAX_CLASSES, InputError, require

FEW_CLASSES = 20  # More different labels than this may be scores that were not recognised.
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")
_WORD = re.compile(r"[^\W\d_]{2}|[^\W\x00-\u08ff]")  # In the scripts from U+0900 on, one letter can be a word.
_ANSWERS = {"yes", "no", "true", "false"}
_MEASUREMENT = re.compile(r"\W*[\d.,/\s]*\d\W*|\d*[.,]\d+ ?\D{1,8}")  # Such as "$1,200", "3/5" or "4.5 stars".


def label_names(spec: TaskSpec) -> tuple[str, ...]:
    """The classes, in the order of the head's outputs. A starting model keeps its classes if they cover the data's."""
    labels = spec.stats.labels
    require(len(labels) > 1, f"every training example has the label {labels[0]!r}, so there is nothing to learn")
    too_many = f"{len(labels):,} different labels are past the limit of {MAX_CLASSES:,}. Is data.label the right field?"
    require(len(labels) <= MAX_CLASSES, too_many)
    numbered = as_numbers(labels) is not None
    known = set(spec.head.labels)
    # Numeric labels must match exactly, because a rating of 3 out of 3 does not mean the same as 3 out of 5.
    if set(labels) == known or (set(labels) < known and not numbered):
        return spec.head.labels
    return tuple(sorted(labels, key=float)) if numbered else labels


def as_numbers(labels: Sequence[str]) -> np.ndarray | None:
    """The labels as numbers, or None if one of them is not a number."""
    if not all(label[-1].isdigit() for label in labels):  # Here, words such as "yes" are not numbers.
        return None
    try:
        return np.array([as_number(label) for label in labels])
    except InputError:
        return None


def names_as_texts(labels: Sequence[str]) -> dict[str, str]:
    """Each label's name as a text. It is empty unless all names are words: `LABEL_0`, `B` or `yes` teach nothing."""
    texts = {label: name_as_words(label) for label in labels}
    without_digits = {re.sub(r"\d", "", folded(text)) for text in texts.values()}
    are_words = all(_WORD.search(text) for text in texts.values()) and not without_digits <= _ANSWERS
    return texts if are_words and len(without_digits) > len(labels) / 2 else {}


def check_spellings(labels: Iterable[str]) -> None:
    """Refuses two labels that differ only in case, spacing, quotes or the way that a number is written.

    Setting `data.skip_labels`, even to `[]`, skips the `check_` functions here, so messages advise it as a way out.
    """
    seen: dict[object, str] = {}
    for label in labels:
        other = seen.setdefault(_without_spelling(label), label)
        if other != label:
            advice = "Spell them alike or, if they are two classes, set data.skip_labels=[]"
            raise InputError(f"the labels {other!r} and {label!r} seem to be one class. {advice}")


def _without_spelling(label: str) -> str | float:
    """A value that is equal for all spellings of a label."""
    numbers = as_numbers([label])
    if numbers is not None:
        return numbers[0]
    unquoted = label.strip("'\"") or label
    return _BETWEEN_WORDS.sub(" ", folded(unquoted))


def check_not_joined(labels: Collection[str]) -> None:
    """Refuses a label that is a list of other labels, since each combination would become a class."""
    for label in labels:
        in_brackets = label.startswith("[") and label.endswith("]")
        for separator in ",;|":
            if separator not in label:
                continue
            parts = [part.strip(" []'\"") for part in label.split(separator)]
            if in_brackets or all(part in labels for part in parts):
                raise InputError(
                    f"the label {label!r} seems to be a list. For several labels an example, set "
                    f"'data.label_separator={separator}', or else objective.regression=false"
                )


def check_not_scores(counts: Counter[str]) -> None:
    """Refuses labels that would make classes, but look more like scores, ids or free text."""
    labels = sorted(counts)
    numbers = as_numbers(labels)
    if numbers is not None:
        _check_no_missing_mark(counts)
    if len(labels) <= FEW_CLASSES:
        return
    if numbers is not None:
        like_scores = np.ptp(numbers) >= len(labels)  # Numbered classes have no gaps.
    else:
        like_scores = all(_MEASUREMENT.fullmatch(label) for label in labels)
    seen_once = sum(count == 1 for count in counts.values())
    if like_scores or 2 * seen_once > counts.total():
        problem = f"the {len(labels):,} different labels, such as {labels[:3]}, do not look like classes"
        raise InputError(f"{problem}. Check data.label, and set objective.regression to true (plain numbers) or false")


def _check_no_missing_mark(counts: Counter[str]) -> None:
    """Refuses a single negative number among numbered classes."""
    negative = [label for label in counts if label.startswith("-")]
    if len(negative) != 1 or len(counts) <= 2:
        return
    mark = negative[0]
    # -1, 0 and 1 can be classes, if at least one example in 20 has -1.
    if len(counts) == 3 and mark == "-1" and 20 * counts[mark] >= counts.total():
        return
    advice = f"Leave them out with data.skip_labels=[{mark}], or keep them with data.skip_labels=[]"
    raise InputError(f"the label {mark} often marks examples without a label. {advice}")
