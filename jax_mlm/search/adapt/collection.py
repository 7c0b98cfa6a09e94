"""A collection without labels: its passages, and the queries that can be cut from them."""

import heapq
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.text.words import sentences_of, word_spans
from jax_mlm.utils import require

FEWEST_PASSAGES, FEWEST_CHARACTERS = 20, 20
HELD_OUT_SHARE, MOST_HELD_OUT = 0.25, 400  # So many passages give up a sentence, which becomes a held-out query.
QUERY_WORDS = (5, 24)  # The shortest crop, and the longest query.


@dataclass(frozen=True)
class Collection:
    passages: list[list[str]]  # Each passage's sentences.
    held_out: dict[int, str]  # The sentences that were taken out, by their passages' numbers.

    @classmethod
    def of(cls, documents: Iterable[str], tokenizer: Tokenizer, length: int, most: int) -> "Collection":
        """Passages of at most about `length` tokens. Of more than `most`, those with the lowest hashes are kept."""
        found = (passage for text in documents for passage in _passages(text, tokenizer, length))
        passages = list(map(list, dict.fromkeys(heapq.nsmallest(most, found, lambda own: _hash(" ".join(own))))))
        problem = f"adapting needs at least {FEWEST_PASSAGES} different passages, and the text has {len(passages)}"
        require(len(passages) >= FEWEST_PASSAGES, problem)
        held_out, wanted = dict[int, str](), min(HELD_OUT_SHARE * len(passages), MOST_HELD_OUT)
        for number, sentences in enumerate(passages):
            if len(held_out) < wanted and len(sentences) > 2 and (usable := _usable(sentences[1:])):
                held_out[number] = min(usable, key=_hash)  # The first sentence stays, because it is often the title.
                sentences.remove(held_out[number])
        return cls(passages, held_out)

    @property
    def texts(self) -> list[str]:
        return [" ".join(sentences) for sentences in self.passages]

    def query(self, number: int, draws: np.random.Generator) -> str:
        """One of the passage's sentences or its title, which is cropped half of the time."""
        sentences = _usable(self.passages[number]) or self.passages[number]
        sentence, (fewest, most) = sentences[draws.integers(len(sentences))], QUERY_WORDS
        size = most if draws.random() < 0.5 else int(draws.integers(fewest, most // 2 + 1))
        starts = [start for start, _ in word_spans(sentence) if start == 0 or sentence[start].isalnum()]
        first = draws.integers(max(len(starts) - size, 0) + 1)
        end = starts[first + size] if first + size < len(starts) else len(sentence)
        return sentence[starts[first] : end].rstrip()


def _hash(text: str) -> int:
    return zlib.crc32(text.encode())


def _usable(sentences: list[str]) -> list[str]:
    return [sentence for sentence in sentences if len(sentence) >= FEWEST_CHARACTERS]


def _sentences(text: str, tokenizer: Tokenizer, length: int) -> list[str]:
    """A sentence that is longer than a passage is cut into pieces."""
    found, pieces = sentences_of(text), list[str]()
    for sentence, ids in zip(found, tokenizer.encode(found), strict=True):
        fits = len(ids) <= length
        pieces += [sentence] if fits else textwrap.wrap(sentence, max(len(sentence) * length // (4 * len(ids)), 1))
    return pieces


def _passages(text: str, tokenizer: Tokenizer, length: int) -> Iterator[tuple[str, ...]]:
    sentences, held, size = _sentences(text, tokenizer, length), list[str](), 0
    for sentence, ids in zip(sentences, tokenizer.encode(sentences), strict=True):
        if held and size + len(ids) > length:
            yield tuple(held)
            held, size = [], 0
        held.append(sentence)
        size += len(ids)
    if held:
        yield tuple(held)
