"""Splits text into words for datatrove's stages, whose own splitters each need one language and a large library."""

import unicodedata

import regex
from datatrove.utils.logging import logger
from datatrove.utils.word_tokenizers import WordTokenizer

from jax_mlm.text.tokenizer import UNSPACED

logger.disable("datatrove.pipeline")  # Every stage imports this module, and would log each of its steps.
_LETTER = rf"[^\W{UNSPACED}]"
# Thai, Lao, Tibetan, Burmese, Khmer and kana spell a word with several letters, and do not mark its end. A quarter of
# their letters are taken as ends. That gives pieces of about a word's length, wherever a quotation begins.
_CODES = [*range(0x0E00, 0x10A0), *range(0x1780, 0x1800), *range(0x3040, 0x3100)]
_SPELT, _ENDS = ("[" + "".join(map(chr, codes)) + "]" for codes in (_CODES, _CODES[::4]))
_WORD = regex.compile(rf"{_LETTER}+(?:['’.,]{_LETTER}+)*|{_SPELT}*?{_ENDS}|{_SPELT}+|\S\p{{M}}*")
_SENTENCE = regex.compile(r"\S.*?(?:\p{Sentence_Terminal}['\"’”)]*(?=\s)|[。！？]|\Z)", regex.DOTALL)


class Words(WordTokenizer):
    """A punctuation mark is a word, and so is a Chinese character.

    A text is padded to `least` words, so that a short text still has an n-gram, and matches a copy of itself.
    """

    def __init__(self, least: int = 0) -> None:
        super().__init__()
        self.least = least

    def word_tokenize(self, text: str) -> list[str]:
        words = _WORD.findall(unicodedata.normalize("NFC", text))  # Some systems save an accent apart from its letter.
        return words + [""] * (self.least - len(words))

    def sent_tokenize(self, text: str) -> list[str]:
        return _SENTENCE.findall(text)

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return [match.span() for match in _SENTENCE.finditer(text)]
