"""`data.add_tokens`: tokens for the words of a corpus that a tokenizer splits into several.

The token that shortens the corpus most is added, again and again, as in byte-pair encoding (Sennrich et al., 2016,
arXiv:1508.07909). The new tokens join the tokenizer's own vocabulary, so they obey its rules for case, spaces and
words. Every old token keeps its id.
"""

import heapq
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import tokenizers

from jax_mlm.text.new_tokenizer import FEWEST_DOCUMENTS, TEXTS_AT_ONCE, Piece, with_enough_documents
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import require

LONGEST_WORD = 32  # In tokens. Anything longer is hardly a word, and would slow the learning down.
WORDS_PER_TOKEN = 25  # Only the most frequent words are learned from, which bounds the time and the memory.
LONGEST_RUN = 6  # The most tokens that are joined at once.
Word = tuple[str, ...]


def with_new_tokens(base: Tokenizer, sample: Sequence[Piece], count: int) -> Tokenizer:
    """A copy of `base` with the `count` tokens that shorten the `sample` most. There are fewer if little repeats."""
    stored = json.loads(base.backend.to_str())
    model, ids = stored["model"], base.backend.get_vocab()
    kinds = ("BPE", "WordPiece", "Unigram")
    require(model["type"] in kinds, f"data.add_tokens needs a tokenizer of the kinds {kinds}, not {model['type']}")
    words = _split_words(base, sample).most_common(WORDS_PER_TOKEN * count)
    # BPE builds a token from two others. The other kinds match whole tokens, so they need no steps on the way.
    most = 2 if model["type"] == "BPE" else LONGEST_RUN
    merger = _Merger(words, model.get("continuing_subword_prefix") or "", set(ids), most)
    new = dict(islice(merger.merges(), count))
    # The special tokens join the model's own table, because those outside it are numbered from its end.
    ids |= {token: base.vocabulary.size + n for n, token in enumerate(new)}
    model["vocab"] = _scored(model["vocab"], ids, new) if model["type"] == "Unigram" else ids
    if model["type"] == "BPE":
        model["merges"] += new.values()
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(stored)), base.roles, base.usage)


def _split_words(tokenizer: Tokenizer, sample: Sequence[Piece]) -> Counter[Word]:
    """How often each word of several tokens occurs, if several documents have it.

    Words with an unknown token or a raw byte are left out.
    """
    counts, documents = Counter[tuple[int, ...]](), defaultdict[tuple[int, ...], set[int]](set)
    sample = with_enough_documents(sample)
    for first in range(0, len(sample), TEXTS_AT_ONCE):
        pieces = sample[first : first + TEXTS_AT_ONCE]
        for piece, (ids, starts) in zip(pieces, tokenizer.encode_documents([x.text for x in pieces]), strict=True):
            tokens, bounds = ids.tolist(), pairwise([*np.flatnonzero(starts).tolist(), len(ids)])
            words = [tuple(tokens[start:stop]) for start, stop in bounds if 1 < stop - start <= LONGEST_WORD]
            counts.update(words)
            for word in set(words):
                if len(documents[word]) < FEWEST_DOCUMENTS:
                    documents[word].add(piece.document)
    counts = Counter({word: count for word, count in counts.items() if len(documents[word]) == FEWEST_DOCUMENTS})
    names = {number: name for name, number in tokenizer.backend.get_vocab().items()}
    barred = {*tokenizer.vocabulary.special, *tokenizer.backend.get_added_tokens_decoder()}
    barred |= {number for number, name in names.items() if re.fullmatch("<0x[0-9A-F]{2}>", name)}
    return Counter({tuple(names[n] for n in word): count for word, count in counts.items() if barred.isdisjoint(word)})


class _Merger:
    """Joins the run of up to `most` neighbouring tokens that saves the most tokens, again and again."""

    def __init__(self, words: list[tuple[Word, int]], prefix: str, known: set[str], most: int) -> None:
        self.words, self.counts = [word for word, _ in words], [count for _, count in words]
        self.prefix, self.known, self.most = prefix, known, most
        self._runs, self._places = Counter[Word](), defaultdict[Word, set[int]](set)
        for number in range(len(words)):
            self._count(number, 1)

    def merges(self) -> Iterator[tuple[str, Word]]:
        """Yields each new token, and the run that it replaces. A run must occur at least twice."""
        queue = sorted(self._entry(run) for run, count in self._runs.items() if count > 1)
        while queue:
            run = (entry := heapq.heappop(queue))[1]
            token = run[0] + "".join(part.removeprefix(self.prefix) for part in run[1:])
            if entry != self._entry(run) or token in self.known:
                continue  # The entry is out of date, or the token exists already.
            self.known.add(token)
            changed = set[Word]()
            for number in self._places.pop(run):
                changed.update(self._count(number, -1))
                self.words[number] = _joined(self.words[number], run, token)
                changed.update(self._count(number, 1))
            for other in (other for other in changed if self._runs[other] > 1):
                heapq.heappush(queue, self._entry(other))
            yield token, run

    def _entry(self, run: Word) -> tuple[int, Word]:
        return -self._runs[run] * (len(run) - 1), run

    def _count(self, number: int, sign: int) -> list[Word]:
        word = self.words[number]
        runs = [word[at : at + size] for size in range(2, self.most + 1) for at in range(len(word) - size + 1)]
        for run in runs:
            self._runs[run] += sign * self.counts[number]
            self._places[run].add(number)
        return runs


def _joined(word: Word, run: Word, token: str) -> Word:
    joined: Word = ()
    for piece in word:
        joined = (*joined, piece)
        if joined[-len(run) :] == run:
            joined = (*joined[: -len(run)], token)
    return joined


def _scored(old: list[Any], ids: dict[str, int], new: dict[str, Word]) -> list[tuple[str, float]]:
    """A Unigram model's table. A new token is a little likelier than its parts together, so it wins over them."""
    scores = dict(old)
    for token, parts in new.items():
        scores[token] = sum(scores[part] for part in parts) + 1
    later = sorted((token for token, number in ids.items() if number >= len(old)), key=ids.__getitem__)
    return old + [(token, min(scores.get(token, 0.0), 0.0)) for token in later]
