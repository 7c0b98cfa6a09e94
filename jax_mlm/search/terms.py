"""Turns a text into the terms that BM25 matches. An index stores them, so a change here needs a new index format."""

import string
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, pairwise

import regex

from jax_mlm.search.languages import common_language, excerpts_of
from jax_mlm.text.words import UNSPACED, dictionary_words, folded, normalised
from jax_mlm.utils import require, require_extra

# These come with the extra `search`, so each is imported only where it is used.
KEYWORD_MODULES = ("bm25s", "Stemmer", "anyascii", "py3langid")

ENGLISH = "english"
NO_LANGUAGE = "none"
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
MAJORITY = 0.6  # A collection is in a language if this share of it is.
SHORT_QUERY = 8  # In a query of at most so many words, a single small letter is taken for a name.
GRAM = 4  # In a script without a stemmer, a word also matches by each run of so many letters.
STOP = " "  # A stop word's term begins with this. It does not count towards the length of a text.
EXACT = "="  # This begins the term of a word's exact form, which must not be taken for a stem.
CACHED_WORDS = 1 << 17

_SYLLABIC = rf"[\w&&[{UNSPACED}\p{{Hangul}}]]"  # Korean has spaces, but joins its particles to the words.
_LETTER = rf"[\w--[{UNSPACED}\p{{Hangul}}]]"
_CLITIC = r"(?<=\w['’])[a-zA-Z]\b|[a-zA-Z]['’](?=\w\w)"  # The s of cat's, and the l of l'eau.
# A word may end in ++ or #, as C++ and C# do. A clitic is matched outside the group, so that it is dropped.
_WORD = regex.compile(rf"{_CLITIC}|({_LETTER}+(?:(?:\+\+|\#)(?![a-zA-Z]))?|{_SYLLABIC}+)", regex.V1)
_DOTTED_NUMBER = regex.compile(r"\d+(?:\.\d+){2,}")  # In a version or an address, the order of the numbers matters.
_IS_SYLLABIC = regex.compile(_SYLLABIC, regex.V1)
_SCRIPT = regex.compile("|".join(rf"(?P<{script}>\p{{{script}}})" for script in STEMMED))
# Marks that writers may leave out: the vowels of Arabic and Hebrew, Arabic's stretching, and Russian's stress.
_OPTIONAL_MARKS = regex.compile(r"[\p{Mn}&&[\p{Inherited}\p{Arabic}\p{Hebrew}]]|\u0640", regex.V1)


def require_keyword_search() -> None:
    require_extra("search", "keyword search (BM25)", *KEYWORD_MODULES)


def check_language(language: str | None) -> None:
    if language is None:
        return
    require_keyword_search()
    import Stemmer

    known = [*Stemmer.algorithms(), NO_LANGUAGE]
    require(language in known, f"language must be one of {', '.join(known)}, got {language!r}")


def detected_language(texts: Iterable[str]) -> str:
    """The stemmer for the language that most of a collection is in. It is English's if there is none."""
    require_keyword_search()
    code = common_language(excerpts_of(texts), MAJORITY)
    for languages in STEMMED.values():
        if code in languages and languages[code] != NO_LANGUAGE:
            return languages[code]
    return ENGLISH


def _language_by_script(language: str) -> dict[str, str]:
    """The language whose stemmer each script gets. A script without a stemmer is left out."""
    if language == NO_LANGUAGE:
        return {}
    by_script = {script: next(iter(languages.values())) for script, languages in STEMMED.items()}
    its_scripts = [script for script, languages in STEMMED.items() if language in languages.values()]
    for script in its_scripts or ["Latin"]:
        by_script[script] = language
    return {script: name for script, name in by_script.items() if name != NO_LANGUAGE}


class Analyser:
    """`language` stems the words of its own script, and each other script has its default stemmer."""

    def __init__(self, language: str) -> None:
        check_language(language)  # It also checks that the extra is installed.
        import Stemmer
        from anyascii import anyascii

        self._to_ascii = anyascii
        self._languages = _language_by_script(language)
        self._stemmers = {script: Stemmer.Stemmer(name) for script, name in self._languages.items()}
        self._stop_words = {folded(word) for name in self._languages.values() for word in _stop_words(name)}
        self._cached_word_terms = lru_cache(CACHED_WORDS)(self._word_terms)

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
        """Whether a query's word is an English stop word, and not a name as in "IT jobs" or "vitamin a".

        `place` is its number from 0 among the query's `count` words.
        """
        is_english = self._languages.get("Latin") == ENGLISH
        if not (is_english and word.isascii() and self._is_stop_word(word.lower())):
            return False
        if len(word) > 1:
            return not word.isupper()
        if word == "A":  # It is an article only where a sentence begins.
            return place == 0
        if place == count - 1:  # A letter at the end is a name, as in "vitamin a".
            return False
        if word in ("a", "i", "I"):
            return True
        return not word.isupper() and count > SHORT_QUERY  # Such as the b of "(b)" in a long query.

    def _is_stop_word(self, word: str) -> bool:
        return word in self._stop_words or (len(word) == 1 and word in string.ascii_lowercase)

    def _all_terms(self, words: Iterable[str]) -> list[str]:
        return list(chain.from_iterable(map(self._cached_word_terms, words)))

    def _word_terms(self, written: str) -> list[str]:
        """The terms of one word, as it is `written` in the text."""
        if _IS_SYLLABIC.match(written):
            return _syllabic_terms(written)
        word = _OPTIONAL_MARKS.sub("", written.casefold())
        if self._is_stop_word(word):  # "IT" prefers a text that has it in capitals.
            return [STOP + word, STOP + written] if written.isupper() else [STOP + word]

        first_letter = _SCRIPT.search(word)
        script = first_letter.lastgroup if first_letter else None
        forms = [word]
        if script == "Latin":  # A word also matches its spelling without accents, but the exact one scores higher.
            forms.append(self._to_ascii(word).lower())
        if script in self._stemmers:
            forms = self._stemmers[script].stemWords(forms)
            # Other languages' stemmers join far more forms than English's, so the exact form is a term too.
            if self._languages[script] != ENGLISH:
                forms.append(EXACT + word)
        elif self._stemmers and not word[:1].isdigit():  # Runs of letters stand in for a stemmer.
            forms += [word[start : start + GRAM] for start in range(len(word) - GRAM + 1)]
        return list(dict.fromkeys(form for form in forms if form))


def length_of(terms: Iterable[str]) -> int:
    """A text's length for BM25: the number of its terms that are not stop words."""
    return sum(not term.startswith(STOP) for term in terms)


def _stop_words(language: str) -> Iterable[str]:
    """The list that bm25s has for the language, if it has one."""
    from bm25s import stopwords  # This starts JAX, which must wait until the hosts of a run have found each other.

    name = "EN" if language == ENGLISH else language.upper()
    return getattr(stopwords, f"STOPWORDS_{name}", ())


def _words(text: str) -> list[str]:
    """A name such as ERR_CONN_RESET or 10.0.2.1 counts both whole and by its parts."""
    text = normalised(text)
    words = [word for word in _WORD.findall(text) if word]  # A clitic gives an empty match.
    parts = [part for word in words if "_" in word for part in word.split("_") if part]
    return words + parts + _DOTTED_NUMBER.findall(text)


def _syllabic_terms(run: str) -> list[str]:
    """Each character and each pair of neighbours, which match wherever a query begins; and each longer word."""
    characters = regex.findall(r"\X", run)
    pairs = list(map("".join, pairwise(characters)))
    known = {*characters, *pairs}
    return characters + pairs + [word for word in dictionary_words(run) if word not in known]
