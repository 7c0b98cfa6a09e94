"""What a classifier or a tagger decided, and what that shows about each class and about the labels."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

NO_LABEL = -1  # With several labels an example, it is the truth of a false alarm and the guess of a miss.
MOST_CONFUSIONS = 100
MOST_MISLABELLED = 200


class Decisions(NamedTuple):
    """Each array has an entry for each decision: an example, a word, or one of an example's several labels."""

    example: np.ndarray  # The number of the example, from 0.
    truth: np.ndarray  # The number of the given label.
    guess: np.ndarray
    log_odds: np.ndarray  # How sure the model is of its guess, against the given label.

    @classmethod
    def of_examples(cls, truth: Any, guess: Any, log_odds: Any) -> "Decisions":
        return cls(np.arange(len(truth)), np.asarray(truth, int), np.asarray(guess, int), np.asarray(log_odds, float))

    @classmethod
    def of_words(cls, words: Sequence[int], truth: Any, guess: Any, log_odds: Any) -> "Decisions":
        """`words` is the number of words in each sentence."""
        return cls.of_examples(truth, guess, log_odds)._replace(example=np.repeat(np.arange(len(words)), words))

    @classmethod
    def of_several_labels(cls, truth: np.ndarray, logits: np.ndarray) -> "Decisions":
        """From `[examples, labels]`. A label that is rightly absent is no decision."""
        example, label = np.nonzero(truth | (logits > 0))
        chosen = logits[example, label]
        given = np.where(truth[example, label], label, NO_LABEL)
        return cls(example, given, np.where(chosen > 0, label, NO_LABEL), np.abs(chosen))

    @classmethod
    def joined(cls, parts: "Sequence[Decisions]", sizes: Sequence[int]) -> "Decisions":
        """Of several lists of examples, which have these `sizes`."""
        starts = np.cumsum([0, *sizes[:-1]])
        renumbered = [part._replace(example=part.example + start) for part, start in zip(parts, starts, strict=True)]
        return cls(*map(np.concatenate, zip(*renumbered, strict=True)))


def breakdown(
    decisions: Decisions, labels: Sequence[str], texts_of: Callable[[int], Sequence[str]], of_words: bool
) -> dict[str, list[dict[str, Any]]]:
    """The scores of the `classes`, their `confusions`, and the examples that are most likely `mislabelled`.

    Args:
        texts_of: gives the texts of the example with some number, or its words.
        of_words: whether there is a decision for each word.
    """
    names: dict[int, str | None] = {NO_LABEL: None, **dict(enumerate(labels))}
    wrong = np.flatnonzero(decisions.truth != decisions.guess)
    pairs = Counter(zip(decisions.truth[wrong].tolist(), decisions.guess[wrong].tolist(), strict=True))
    confusions = [
        {"label": names[truth], "predicted": names[guess], "count": count}
        for (truth, guess), count in pairs.most_common(MOST_CONFUSIONS)
    ]

    mislabelled = []
    surest_first = wrong[np.argsort(-decisions.log_odds[wrong], kind="stable")]
    for number in surest_first[:MOST_MISLABELLED]:
        example, truth, guess, log_odds = (values[number].item() for values in decisions)
        texts = texts_of(example)
        entry: dict[str, Any] = {"example": example + 1, "text": (" " if of_words else " | ").join(texts)}
        if of_words:
            first_decision = np.argmax(decisions.example == example)
            entry["word"] = texts[number - first_decision]
        mislabelled.append(entry | {"label": names[truth], "predicted": names[guess], "log_odds": log_odds})
    return {"classes": _class_scores(decisions, labels), "confusions": confusions, "mislabelled": mislabelled}


def _class_scores(decisions: Decisions, labels: Sequence[str]) -> list[dict[str, Any]]:
    """The lowest F1 comes first. A share of nothing is None, and a class that never occurs is left out."""
    given = Counter(decisions.truth.tolist())
    guessed = Counter(decisions.guess.tolist())
    hits = Counter(decisions.truth[decisions.truth == decisions.guess].tolist())
    classes: list[dict[str, Any]] = [
        {
            "label": label,
            "examples": given[number],
            "precision": hits[number] / guessed[number] if guessed[number] else None,
            "recall": hits[number] / given[number] if given[number] else None,
            "f1": 2 * hits[number] / (given[number] + guessed[number]),
        }
        for number, label in enumerate(labels)
        if given[number] or guessed[number]
    ]
    return sorted(classes, key=lambda scores: scores["f1"])
