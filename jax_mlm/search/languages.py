"""Finds the language of a collection, from excerpts that are spread over it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from jax_mlm.text.words import language_of

SAMPLED_TEXTS = 4096  # Of a longer stream of texts, only so many are looked at.
EXCERPTS = 32
EXCERPT_CHARACTERS = 200  # From less, the language cannot be told.


def spread(count: int, samples: int) -> range:
    """At least `samples` evenly spaced numbers below `count`, or all of them."""
    return range(0, count, max(count // samples, 1))


def excerpts_of(texts: Iterable[str]) -> list[str]:
    """Short texts are joined, so that each excerpt is long enough to judge."""
    excerpts = []
    joined = ""
    for text in islice(texts, SAMPLED_TEXTS):
        joined += " ".join(text[: 2 * EXCERPT_CHARACTERS].split()) + " "
        if len(joined) >= EXCERPT_CHARACTERS:
            excerpts.append(joined)
            joined = ""
    return [excerpts[number] for number in spread(len(excerpts), EXCERPTS)]


def common_language(excerpts: Sequence[str], share: float) -> str | None:
    """The ISO 639 code of the language that at least this `share` of the excerpts is in, if there is one."""
    votes = Counter(map(language_of, excerpts))
    for code, count in votes.items():
        if count >= share * len(excerpts):
            return code
    return None
