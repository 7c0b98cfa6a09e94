"""Tells whether a model can read a text. One that cannot gives vectors which would only disturb the keywords."""

from collections import Counter
from functools import cached_property

import regex

from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.text.words import normalised

SCRIPTS = (
    *("Latin", "Han", "Hiragana", "Katakana", "Hangul", "Cyrillic", "Greek", "Arabic", "Hebrew", "Thai", "Lao"),
    *("Khmer", "Myanmar", "Tibetan", "Devanagari", "Bengali", "Gurmukhi", "Gujarati", "Oriya", "Tamil", "Telugu"),
    *("Kannada", "Malayalam", "Sinhala", "Armenian", "Georgian", "Ethiopic"),
)
# A model reads a script if its vocabulary has this many tokens in it, or this share. English models have some
# hundreds of single letters at most, and multilingual ones have thousands of pieces of words.
FEWEST_TOKENS, LEAST_SHARE = 1000, 0.05

_RUN = regex.compile("|".join(rf"(?P<{script}>\p{{{script}}}+)" for script in SCRIPTS))


def main_script(text: str) -> str | None:
    """The script that most of the text's letters are in."""
    letters = Counter[str]()
    for run in _RUN.finditer(normalised(text)):
        letters[str(run.lastgroup)] += len(run[0].encode())  # By bytes, because a Chinese character says more.
    return max(letters, key=letters.__getitem__, default=None)


class Literacy:
    """The scripts that a tokenizer was made for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def unread_script(self, text: str) -> str | None:
        """The text's main script, if the model cannot read it."""
        script = main_script(text)
        if script in (None, "Latin"):  # Every model has seen Latin letters, and this saves going through its tokens.
            return None
        known = self._tokens_by_script[script]
        return None if known >= min(FEWEST_TOKENS, LEAST_SHARE * self._tokenizer.vocabulary.size) else script

    @cached_property
    def _tokens_by_script(self) -> Counter[str | None]:
        tokens = self._tokenizer.backend.decode_batch([[number] for number in range(self._tokenizer.vocabulary.size)])
        found = (_RUN.search(token) for token in tokens if not token.isascii())
        counts = Counter(run.lastgroup for run in found if run)
        kana = counts["Hiragana"] + counts["Katakana"]
        return counts + Counter({"Hiragana": kana - counts["Hiragana"], "Katakana": kana - counts["Katakana"]})
