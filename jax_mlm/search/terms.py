"""Turns a text into the terms that BM25 matches. An index stores them, so a change here needs a new index format."""

import logging
import string
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, pairwise
from types import ModuleType

import regex
import Stemmer
from anyascii import anyascii

from jax_mlm.search.languages import common_language, excerpts_of
from jax_mlm.text.words import UNSPACED, dictionary_words, folded, normalised
from jax_mlm.utils import require

ENGLISH, NO_LANGUAGE = "english", "none"
# The languages that Snowball stems, by script and ISO 639 code. The first of each script is its default.
STEMMED = {
    "Latin": {
        "en": ENGLISH,
        "eu": "basque",
        "ca": "catalan",
        "cs": "czech",
        "da": "danish",
        "nl": "dutch",
        "eo": "esperanto",
        "et": "estonian",
        "fi": "finnish",
        "fr": "french",
        "de": "german",
        "hu": "hungarian",
        "id": "indonesian",
        "ga": "irish",
        "it": "italian",
        "lt": "lithuanian",
        "no": "norwegian",
        "pl": "polish",
        "pt": "portuguese",
        "ro": "romanian",
        "sr": "serbian",
        "st": "sesotho",
        "es": "spanish",
        "sv": "swedish",
        "tr": "turkish",
        "hr": "serbian",
        "bs": "serbian",
        "nn": "norwegian",
        "ms": "indonesian",
    },
    "Cyrillic": {"ru": "russian", "sr": "serbian"},
    "Arabic": {"ar": "arabic", "fa": "persian"},
    "Devanagari": {"hi": "hindi", "ne": "nepali"},
    "Greek": {"el": "greek"},
    "Armenian": {"hy": "armenian"},
    "Tamil": {"ta": "tamil"},
    "Hebrew": {"he": NO_LANGUAGE, "yi": "yiddish"},
}
MAJORITY = 0.6
SHORT_QUERY = 8  # Words.
GRAM = 4  # In a script without a stemmer, a word also matches by each run of so many letters.
STOP = " "  # A stop word's term begins with this. It does not count towards the length of a text.
EXACT = "="  # This begins the term of a word's exact form, which must not be taken for a stem.
CACHED_WORDS = 1 << 17

_SYLLABIC = rf"[\w&&[{UNSPACED}\p{{Hangul}}]]"  # Korean has spaces, but joins its particles to the words.
_LETTER = rf"[\w--[{UNSPACED}\p{{Hangul}}]]"
_CLITIC = r"(?<=\w['’])[a-zA-Z]\b|[a-zA-Z]['’](?=\w\w)"  # The s of cat's, and the l of l'eau.
_WORD = regex.compile(rf"{_CLITIC}|({_LETTER}+(?:(?:\+\+|\#)(?![a-zA-Z]))?|{_SYLLABIC}+)", regex.V1)
_DOTTED_NUMBER = regex.compile(r"\d+(?:\.\d+){2,}")  # In a version or an address, the order of the numbers matters.
_IS_SYLLABIC = regex.compile(_SYLLABIC, regex.V1)
_SCRIPT = regex.compile("|".join(rf"(?P<{script}>\p{{{script}}})" for script in STEMMED))
# Marks that writers may leave out: the vowels of Arabic and Hebrew, Arabic's stretching, and Russian's stress.
_OPTIONAL_MARKS = regex.compile(r"[\p{Mn}&&[\p{Inherited}\p{Arabic}\p{Hebrew}]]|\u0640", regex.V1)


def check_language(language: str | None) -> None:
    known = [*Stemmer.algorithms(), NO_LANGUAGE]
    require(language in (None, *known), f"language must be one of {', '.join(known)}, got {language!r}")


def detected_language(texts: Iterable[str]) -> str:
    """The stemmer for the language that most of a collection is in. It is English's if there is none."""
    code = common_language(excerpts_of(texts), MAJORITY)
    found = next((names[code] for names in STEMMED.values() if code in names), NO_LANGUAGE)
    return ENGLISH if found == NO_LANGUAGE else found


def bm25s() -> ModuleType:
    """Importing bm25s starts JAX, which must wait until the hosts of a run have found each other."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)
    return bm25s


class Analyser:
    """`language` stems the words of its own script, and each other script has its default stemmer."""

    def __init__(self, language: str) -> None:
        check_language(language)
        stemmers = {script: next(iter(names.values())) for script, names in STEMMED.items()}
        own_scripts = [script for script, names in STEMMED.items() if language in names.values()]
        stemmers |= dict.fromkeys(own_scripts or ["Latin"], language)
        used = self._languages = {
            script: name for script, name in stemmers.items() if NO_LANGUAGE not in (name, language)
        }
        self._stemmers = {script: Stemmer.Stemmer(name) for script, name in used.items()}
        self._stop_words = {folded(word) for name in used.values() for word in _stop_words(name)}
        self._terms_of = lru_cache(CACHED_WORDS)(self._word_terms)

    def terms(self, text: str) -> list[str]:
        """A document's terms. Stop words are among them, so that a query of nothing else finds something."""
        return self._all_terms(_words(text))

    def content_terms(self, text: str) -> list[str]:
        """The terms without stop words."""
        return [term for term in self.terms(text) if not term.startswith(STOP)]

    def query_terms(self, text: str) -> list[str]:
        """A query loses its English stop words, unless they are names or it has nothing else.

        The other languages' lists are several times as long, and would leave too little of a phrase.
        """
        words = _words(text)
        kept = [word for place, word in enumerate(words) if not self._is_filler(word, place, len(words))]
        return self._all_terms(kept or words)

    def _is_filler(self, word: str, place: int, count: int) -> bool:
        """Whether a query's word is an English stop word, and not a name as in "IT jobs" or "vitamin a"."""
        if self._languages.get("Latin") != ENGLISH or not (word.isascii() and self._is_stop_word(word.lower())):
            return False
        if len(word) > 1:
            return not word.isupper()
        if word == "A":  # It is an article only where a sentence begins.
            return place == 0
        is_name = word not in ("a", "i", "I") and (word.isupper() or count <= SHORT_QUERY)  # Not the b of "(b)".
        return not is_name and place < count - 1

    def _is_stop_word(self, word: str) -> bool:
        return word in self._stop_words or (len(word) == 1 and word in string.ascii_lowercase)

    def _all_terms(self, words: Iterable[str]) -> list[str]:
        return list(chain.from_iterable(map(self._terms_of, words)))

    def _word_terms(self, written: str) -> list[str]:
        if _IS_SYLLABIC.match(written):
            return _syllabic_terms(written)
        word = _OPTIONAL_MARKS.sub("", written.casefold())
        if self._is_stop_word(word):  # "IT" prefers a text that has it in capitals.
            return [STOP + word, STOP + written] if written.isupper() else [STOP + word]
        script = _SCRIPT.search(word)
        name = str(script and script.lastgroup)
        # A word also matches its spelling without accents, but the exact spelling scores higher.
        forms = [word, anyascii(word).lower()] if name == "Latin" else [word]
        if name in self._stemmers:
            stems = self._stemmers[name].stemWords(forms)
            # Other languages' stemmers join far more forms than English's, so the exact form is a term too.
            forms = stems if self._languages[name] == ENGLISH else [*stems, EXACT + word]
        elif self._stemmers and not word[:1].isdigit():  # Runs of letters stand in for a stemmer.
            forms += [word[start : start + GRAM] for start in range(len(word) - GRAM + 1)]
        return list(dict.fromkeys(filter(None, forms)))


def length_of(terms: Iterable[str]) -> int:
    return sum(not term.startswith(STOP) for term in terms)


def _stop_words(language: str) -> Iterable[str]:
    return getattr(bm25s().stopwords, f"STOPWORDS_{'EN' if language == ENGLISH else language.upper()}", ())


def _words(text: str) -> list[str]:
    """A name such as ERR_CONN_RESET or 10.0.2.1 counts both whole and by its parts."""
    text = normalised(text)
    words = list(filter(None, _WORD.findall(text)))
    parts = [part for word in words if "_" in word for part in word.split("_") if part]
    return words + parts + _DOTTED_NUMBER.findall(text)


def _syllabic_terms(run: str) -> list[str]:
    """Each character and each pair of neighbours, which match wherever a query begins; and each longer word."""
    characters = regex.findall(r"\X", run)
    pairs = list(map("".join, pairwise(characters)))
    known = {*characters, *pairs}
    return characters + pairs + [word for word in dictionary_words(run) if word not in known]
