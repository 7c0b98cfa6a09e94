"""Our words and sentences, for datatrove's stages. Its own splitters each need one language and a large library."""

from datatrove.utils.logging import logger
from datatrove.utils.word_tokenizers import WordTokenizer

from jax_mlm.text.words import folded, sentence_spans, sentences_of, words_of

logger.disable("datatrove.pipeline")  # Every stage imports this module, and would log each of its steps.


class Words(WordTokenizer):
    """A punctuation mark is a word."""

    def word_tokenize(self, text: str) -> list[str]:
        return words_of(text)

    def sent_tokenize(self, text: str) -> list[str]:
        return sentences_of(text)

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        return sentence_spans(text)


class MatchedWords(Words):
    """Folded words, for finding copies.

    A text is padded to `least` words, so that a short text still has an n-gram, and matches a copy of itself.
    """

    def __init__(self, least: int = 0) -> None:
        super().__init__()
        self.least = least

    def word_tokenize(self, text: str) -> list[str]:
        words = words_of(folded(text))
        return words + [""] * (self.least - len(words))
