"""Words, sentences and languages, in any script. All code that splits or matches text uses these."""

import unicodedata
from collections.abc import Iterator
from itertools import accumulate, pairwise

import regex

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han: scripts in which spaces do not separate words.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
SOUTHEAST_ASIAN = r"\p{Line_Break=Complex_Context}"  # Thai, Lao, Myanmar and Khmer.
LANGUAGE_SAMPLE = 2000  # Characters from which a language is identified.

_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_HAS_UNSPACED = regex.compile(f"[{UNSPACED}]")
# In `_WORD` and `_TAGGED_WORD`, the first group matches a run without spaces, which a dictionary then splits.
_SPACED_WORD = regex.compile(rf"[^\W{UNSPACED}]+(?:['’.,][^\W{UNSPACED}]+)*|\S\p{{M}}*")
_WORD = regex.compile(rf"((?:(?=\w)[{UNSPACED}])+)|{_SPACED_WORD.pattern}")
_TAGGED_WORD = regex.compile(
    rf"({SOUTHEAST_ASIAN}+)|[\p{{Han}}\u3040-\u30ff]\p{{M}}*"
    rf"|[^\s\p{{P}}{SOUTHEAST_ASIAN}\p{{Han}}\u3040-\u30ff$+<=>^`|~\u2010-\u205e\u3001-\u303f]+|\S"
)
_SENTENCE_END = regex.compile(
    r"[。！？]+[」』”）]*|\p{Sentence_Terminal}\s+|\n\s*\n"
    r"|[\p{Thai}\p{Lao}]\s+(?=[\p{Thai}\p{Lao}])"  # These two end a sentence with a space alone.
)
_BETWEEN_NAME_PARTS = regex.compile(r"[\s_]+|(?<=\p{Ll}{2})(?=\p{Lu}\p{Ll})")
_SHORT_PHRASE = regex.compile(r"[\p{Thai}\p{Lao}]{1,20}")


def normalised(text: str) -> str:
    """The text without ligatures, wide forms, and invisible characters such as soft hyphens."""
    if text.isascii():
        return text
    # A zero-width space separates words, so it becomes a space.
    return unicodedata.normalize("NFKC", _INVISIBLE.sub("", text.replace("\u200b", " ")))


def folded(text: str) -> str:
    """One form for all texts that differ only in case, spacing, invisible characters or how letters are encoded."""
    lowered = normalised(text).casefold().replace("i\u0307", "i")  # Turkish İ folds to an i with a second dot.
    return " ".join(lowered.split())


def name_as_words(name: str) -> str:
    """A label's name as it would stand in a text: `card_arrival` and `CardArrival` are two words."""
    return _BETWEEN_NAME_PARTS.sub(" ", name).strip()


def dictionary_words(run: str) -> list[str]:
    """The words of a text without spaces, by ICU's dictionaries."""
    from icu4py.breakers import WordBreaker

    return list(WordBreaker(run, ""))


def word_spans(text: str) -> list[tuple[int, int]]:
    """The start and end of each word. A punctuation mark counts as a word, except within one, as in 3.5 and don't."""
    return list(_spans(_WORD, text))


def words_of(text: str) -> list[str]:
    if not _HAS_UNSPACED.search(text):  # The same words, several times as fast.
        return _SPACED_WORD.findall(text)
    return [text[start:end] for start, end in word_spans(text)]


def tagged_word_spans(text: str) -> list[tuple[int, int]]:
    """Words as most taggers have them: each punctuation mark and each Chinese character stands alone."""
    return list(_spans(_TAGGED_WORD, text))


def _spans(pattern: regex.Pattern, text: str) -> Iterator[tuple[int, int]]:
    """The pattern's matches. What its first group matches is split by a dictionary."""
    for match in pattern.finditer(text):
        if match.lastindex:
            lengths = [len(word) for word in dictionary_words(match[1])]
            yield from pairwise(accumulate(lengths, initial=match.start()))
        else:
            yield match.span()


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """The start and end of each sentence, with the spaces after it."""
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    starts = [0]
    for start, end in pairwise([*ends, len(text)]):
        part = text[start:end].strip()
        if part and not _SHORT_PHRASE.fullmatch(part):  # Thai also puts spaces around names.
            starts.append(start)
    return [(start, end) for start, end in pairwise([*starts, len(text)]) if text[start:end].strip()]


def sentences_of(text: str) -> list[str]:
    """The sentences, each with single spaces."""
    return [" ".join(text[start:end].split()) for start, end in sentence_spans(text)]


def language_of(text: str) -> str:
    """The ISO 639 code of the language in which the text begins. It is "zxx" for text in no language."""
    import py3langid  # It comes with the extras `search` and `cluster`, and its model takes a second to load.

    return py3langid.classify(text[:LANGUAGE_SAMPLE])[0]
