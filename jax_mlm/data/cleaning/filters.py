"""datatrove's quality rules. They were made for English, so other text gets only the rules that suit it."""

from collections.abc import Sequence
from typing import Any

import regex
from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.pipeline.filters.base_filter import get_filter_result

from jax_mlm.data.cleaning.words import Words
from jax_mlm.text.words import LANGUAGE_SAMPLE, UNSPACED, language_of

FILTERS = {
    "gopher_quality": filters.GopherQualityFilter,
    "gopher_repetition": filters.GopherRepetitionFilter,
    "fineweb_quality": filters.FineWebQualityFilter,
    "c4_quality": filters.C4QualityFilter,
}
_NOT_ENGLISH: dict[str, dict[str, Any]] = {
    # Languages differ in their stop words, in the length of a word, and so in the share of punctuation.
    "gopher_quality": {
        "min_stop_words": None,
        "min_avg_word_length": None,
        "max_avg_word_length": None,
        "max_non_alpha_words_ratio": 0.65,
    }
}
_OTHER_PUNCTUATION = _NOT_ENGLISH | {"c4_quality": {"filter_no_terminal_punct": False}}
_UNSPACED = _NOT_ENGLISH | {
    # Thai ends a sentence with no mark, a short Chinese line says much, and C4's rules take a line for one word.
    "fineweb_quality": {"line_punct_thr": 0, "short_line_length": 10},
    "c4_quality": {"filter_no_terminal_punct": False, "min_words_per_line": -1, "max_word_length": -1},
}
# For each kind of text, the options of each filter that differ from datatrove's.
OPTIONS = {"english": {}, "latin": _NOT_ENGLISH, "spaced": _OTHER_PUNCTUATION, "unspaced": _UNSPACED}
# Broken English is often taken for Nigerian Pidgin. What is in no language must not escape the rule of stop words.
_JUDGED_AS_ENGLISH = ("en", "pcm", "zxx")


def kind_of(text: str) -> str:
    """A key of `OPTIONS`.

    "latin" is a language other than English in Latin letters. "spaced" and "unspaced" are other scripts, with and
    without spaces between their words.
    """
    start = text[:LANGUAGE_SAMPLE]
    if not start.isascii():
        letters = len(regex.findall(r"\p{L}", start))
        if 4 * len(regex.findall(f"[{UNSPACED}]", start)) > letters:
            return "unspaced"
        if 2 * len(regex.findall(r"\p{Latin}", start)) < letters:
            return "spaced"
    return "english" if language_of(start) in _JUDGED_AS_ENGLISH else "latin"


class Filters:
    """The named filters, in order."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._stages = {
            (kind, name): FILTERS[name](language=Words(), **options.get(name, {}))
            for kind, options in OPTIONS.items()
            for name in names
        }

    def apply(self, text: str) -> tuple[str, tuple[str, str] | None]:
        """The text without any lines that a filter drops, and the filter and the reason if one removes it."""
        if not self._names:
            return text, None
        document = Document(text, "")
        kind = kind_of(text)
        for name in self._names:
            kept, reason = get_filter_result(self._stages[kind, name].filter(document))
            if not kept:
                return text, (name, reason)
        return document.text, None
