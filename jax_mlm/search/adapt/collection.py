"""A collection without labels: its passages, and the queries that can be cut from them."""

import heapq
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jax_mlm.text.sampling import text_hash
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.text.words import sentences_of, word_spans
from jax_mlm.utils import require

FEWEST_PASSAGES = 20
FEWEST_CHARACTERS = 20  # Of a sentence that serves as a query.
# So many passages give up a sentence, which becomes a held-out query.
HELD_OUT_SHARE = 0.25
MOST_HELD_OUT = 400
# The words of a query.
SHORTEST_CROP = 5
LONGEST_CROP = 12
LONGEST_QUERY = 24


@dataclass(frozen=True)
class Collection:
    passages: list[list[str]]  # Each passage's sentences.
    held_out: dict[int, str]  # The sentences that were taken out, by their passages' numbers.

    @classmethod
    def of(cls, documents: Iterable[str], tokenizer: Tokenizer, length: int, most: int) -> "Collection":
        """Passages of at most about `length` tokens. Of more than `most`, those with the lowest hashes are kept."""
        all_passages = (passage for text in documents for passage in _passages(text, tokenizer, length))
        sample = heapq.nsmallest(most, all_passages, key=lambda sentences: text_hash(" ".join(sentences)))
        passages = [list(sentences) for sentences in dict.fromkeys(sample)]
        problem = f"adapting needs at least {FEWEST_PASSAGES} different passages, and the text has {len(passages)}"
        require(len(passages) >= FEWEST_PASSAGES, problem)

        held_out: dict[int, str] = {}
        wanted = min(HELD_OUT_SHARE * len(passages), MOST_HELD_OUT)
        for number, sentences in enumerate(passages):
            candidates = _long_enough(sentences[1:])  # The first sentence stays, because it is often the title.
            if len(held_out) < wanted and len(sentences) > 2 and candidates:
                held_out[number] = min(candidates, key=text_hash)
                sentences.remove(held_out[number])
        return cls(passages, held_out)

    @property
    def texts(self) -> list[str]:
        return [" ".join(sentences) for sentences in self.passages]

    def query(self, number: int, draws: np.random.Generator) -> str:
        """One of the passage's sentences or its title, which is cropped half of the time."""
        sentences = _long_enough(self.passages[number]) or self.passages[number]
        sentence = sentences[draws.integers(len(sentences))]
        most_words = LONGEST_QUERY if draws.random() < 0.5 else int(draws.integers(SHORTEST_CROP, LONGEST_CROP + 1))
        starts = [start for start, _ in word_spans(sentence) if start == 0 or sentence[start].isalnum()]
        first = draws.integers(max(len(starts) - most_words, 0) + 1)
        end = starts[first + most_words] if first + most_words < len(starts) else len(sentence)
        return sentence[starts[first] : end].rstrip()


def _long_enough(sentences: list[str]) -> list[str]:
    return [sentence for sentence in sentences if len(sentence) >= FEWEST_CHARACTERS]


def _sentences(text: str, tokenizer: Tokenizer, length: int) -> list[str]:
    """A sentence that is longer than a passage is cut into pieces of about a quarter of one."""
    sentences = sentences_of(text)
    pieces = []
    for sentence, ids in zip(sentences, tokenizer.encode(sentences), strict=True):
        if len(ids) <= length:
            pieces.append(sentence)
        else:
            characters = max(len(sentence) * length // (4 * len(ids)), 1)
            pieces += textwrap.wrap(sentence, characters)
    return pieces


def _passages(text: str, tokenizer: Tokenizer, length: int) -> Iterator[tuple[str, ...]]:
    sentences = _sentences(text, tokenizer, length)
    passage: list[str] = []
    tokens = 0
    for sentence, ids in zip(sentences, tokenizer.encode(sentences), strict=True):
        if passage and tokens + len(ids) > length:
            yield tuple(passage)
            passage = []
            tokens = 0
        passage.append(sentence)
        tokens += len(ids)
    if passage:
        yield tuple(passage)
