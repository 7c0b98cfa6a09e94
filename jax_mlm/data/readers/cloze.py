"""The inverse cloze task (Lee et al., 2019, arXiv:1906.00300): a sentence is the query for the passage around it."""

import zlib
from collections.abc import Iterator

from jax_mlm.text.examples import Example
from jax_mlm.text.words import sentences_of, word_spans

PASSAGE_CHARACTERS, FEWEST_WORDS = 500, 8


def cloze_pairs(text: str, cut: bool = True) -> Iterator[Example]:
    """One pair for each passage. A lone sentence is `cut` in halves, and a very short one gives no pair.

    Without `cut`, it is both texts of its pair."""
    sentences = sentences_of(text)
    if len(sentences) < 2 and not cut:
        yield Example(sentences * 2)
        return
    if len(sentences) == 1:
        [sentence] = sentences
        starts = [start for start, _ in word_spans(sentence) if sentence[start].isalnum()]
        if len(starts) >= FEWEST_WORDS:
            middle = starts[len(starts) // 2]
            yield Example([sentence[:middle].rstrip(), sentence[middle:]])
        return
    passage = list[str]()
    for left, sentence in zip(range(len(sentences) - 1, -1, -1), sentences, strict=True):
        passage.append(sentence)
        if left == 0 or (left > 1 and len(passage) > 1 and sum(map(len, passage)) >= PASSAGE_CHARACTERS):
            query = passage.pop(zlib.crc32(sentence.encode()) % len(passage))
            yield Example([query, " ".join(passage)])
            passage = []
