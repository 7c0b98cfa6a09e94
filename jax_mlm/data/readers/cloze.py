"""The inverse cloze task (Lee et al., 2019, arXiv:1906.00300): a sentence is the query for the passage around it."""

import zlib
from collections.abc import Iterator

from jax_mlm.text.examples import Example
from jax_mlm.text.words import sentences_of, word_spans

PASSAGE_CHARACTERS = 500
FEWEST_WORDS = 8  # A lone sentence with fewer words is not cut in halves.


def cloze_pairs(text: str, cut: bool = True) -> Iterator[Example]:
    """One pair for each passage. A lone sentence is `cut` in halves, or else it is both texts of its pair."""
    sentences = sentences_of(text)
    if len(sentences) > 1:
        yield from _passage_pairs(sentences)
    elif not cut:
        yield Example(sentences * 2)
    elif sentences:
        yield from _halves(sentences[0])


def _passage_pairs(sentences: list[str]) -> Iterator[Example]:
    """Each passage has at least two sentences, so the last sentence is never left alone."""
    passage = []
    for number, sentence in enumerate(sentences, 1):
        passage.append(sentence)
        sentences_left = len(sentences) - number
        is_full = len(passage) > 1 and sum(map(len, passage)) >= PASSAGE_CHARACTERS
        if sentences_left == 0 or (is_full and sentences_left > 1):
            # The checksum picks a sentence as if at random, but the same one in every reading.
            query = passage.pop(zlib.crc32(sentence.encode()) % len(passage))
            yield Example([query, " ".join(passage)])
            passage = []


def _halves(sentence: str) -> Iterator[Example]:
    """One pair, or none if the sentence is very short."""
    starts = [start for start, _ in word_spans(sentence) if sentence[start].isalnum()]
    if len(starts) >= FEWEST_WORDS:
        middle = starts[len(starts) // 2]
        yield Example([sentence[:middle].rstrip(), sentence[middle:]])
