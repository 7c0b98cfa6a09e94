"""Queries and documents from text alone: a sentence asks for the passage that it was taken out of."""

import re
import zlib
from collections.abc import Iterator

from jax_mlm.examples import Example

PASSAGE_CHARACTERS, FEWEST_WORDS = 500, 8
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n\s*\n")


def sentences_of(text: str) -> list[str]:
    return [" ".join(words) for part in _SENTENCE_END.split(text) if (words := part.split())]


def cloze_pairs(text: str) -> Iterator[Example]:
    """One pair for each passage. A lone sentence is cut in halves, and a very short one gives an empty example."""
    sentences = sentences_of(text)
    if len(sentences) < 2:
        words = text.split() if len(text.split()) >= FEWEST_WORDS else []
        yield Example([" ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])])
        return
    passage: list[str] = []
    for left, sentence in zip(range(len(sentences) - 1, -1, -1), sentences, strict=True):
        passage.append(sentence)
        if left == 0 or (left > 1 and len(passage) > 1 and sum(map(len, passage)) >= PASSAGE_CHARACTERS):
            query = passage.pop(zlib.crc32(sentence.encode()) % len(passage))
            yield Example([query, " ".join(passage)])
            passage = []
