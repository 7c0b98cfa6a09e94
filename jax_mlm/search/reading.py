"""Tells whether a model can read a text. One that cannot gives vectors which would only disturb the keywords."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import regex

from jax_mlm.search.languages import common_language, excerpts_of
from jax_mlm.search.terms import STEMMED
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.text.words import normalised
from jax_mlm.utils import require_extra

SCRIPTS = (
    "Latin", "Han", "Hiragana", "Katakana", "Hangul", "Cyrillic", "Greek", "Arabic", "Hebrew", "Thai", "Lao",
    "Khmer", "Myanmar", "Tibetan", "Devanagari", "Bengali", "Gurmukhi", "Gujarati", "Oriya", "Tamil", "Telugu",
    "Kannada", "Malayalam", "Sinhala", "Armenian", "Georgian", "Ethiopic",
)  # fmt: skip
# A model reads a script if its vocabulary has this many tokens in it, or this share. English models have under 400,
# and 500 Chinese characters. Multilingual ones have thousands.
FEWEST_TOKENS = 500
FEWEST_CHINESE = 1000
LEAST_SHARE = 0.05
NEARLY_ALL = 0.85  # With less of a collection in another language, the vectors still serve the rest.
# A model reads another language in Latin letters if that takes at most so many times English's tokens for a character.
# The English models take 1.6 times or more for German, French and Spanish, and the multilingual ones 1.3 or less.
MOST_TOKENS = 1.5
_ENGLISH = (
    "The committee met on Tuesday to discuss the proposal, although several members had already left the city. After "
    "a long debate about its costs and possible effects, they agreed to publish their report early next spring."
)

# Only widely written languages count, because lists and code in English are often taken for rare ones.
_FOREIGN = {*STEMMED["Latin"], "af", "az", "cy", "gl", "is", "lv", "sk", "sl", "sq", "sw", "tl", "uz", "vi"} - {"en"}
_KANA = ("Hiragana", "Katakana")
_RUN = regex.compile("|".join(rf"(?P<{script}>\p{{{script}}}+)" for script in SCRIPTS))


def main_script(text: str) -> str | None:
    """The script that most of the text's letters are in."""
    letters: Counter[str] = Counter()
    for run in _RUN.finditer(normalised(text)):
        letters[str(run.lastgroup)] += len(run[0].encode())  # By bytes, because a Chinese character says more.
    return max(letters, key=letters.__getitem__, default=None)


class Literacy:
    """The scripts that a tokenizer was made for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def unread(self, query: str, language: str | None) -> str | None:
        """What the model cannot read of a `query`, in words. `language` is the collection's `unread_language`."""
        if script := self.unread_script(query):
            return f"{script} text"
        if language:
            return f"the language {language!r}"
        return None

    def unread_script(self, text: str) -> str | None:
        """The text's main script, if the model cannot read it."""
        script = main_script(text)
        # Every model has seen Latin letters, and this saves going through its tokens.
        if script is None or script == "Latin" or self._reads(script):
            return None
        return script

    def unread_language(self, texts: Iterable[str]) -> str | None:
        """The ISO 639 code of a collection's language, if that has Latin letters and the model was not made for it."""
        excerpts = excerpts_of(texts)
        text = "".join(excerpts)
        if main_script(text) != "Latin":
            return None
        if self._tokens_per_character(text) <= MOST_TOKENS * self._tokens_per_character(_ENGLISH):
            return None
        if self._reads("Cyrillic") and self._reads("Arabic"):  # Then it is a multilingual model.
            return None
        require_extra("search", "telling a collection's language", "py3langid")
        language = common_language(excerpts, NEARLY_ALL)
        return language if language in _FOREIGN else None

    def _tokens_per_character(self, text: str) -> float:
        [ids] = self._tokenizer.encode([text])
        return len(ids) / len(text)

    def _reads(self, script: str) -> bool:
        counted_scripts = _KANA if script in _KANA else (script,)
        tokens = sum(self._tokens_by_script[name] for name in counted_scripts)
        fewest = FEWEST_CHINESE if script == "Han" else FEWEST_TOKENS
        return tokens >= min(fewest, LEAST_SHARE * self._tokenizer.vocabulary.size)

    @cached_property
    def _tokens_by_script(self) -> Counter[str | None]:
        """How many tokens begin in each script. ASCII tokens are not counted."""
        each_id = [[number] for number in range(self._tokenizer.vocabulary.size)]
        runs = [_RUN.search(token) for token in self._tokenizer.backend.decode_batch(each_id) if not token.isascii()]
        return Counter(run.lastgroup for run in runs if run)
