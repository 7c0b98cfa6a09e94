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
Word = tuple[str, ...]  # The tokens of a word, or of a run within one.
WordIds = tuple[int, ...]


def with_new_tokens(base: Tokenizer, sample: Sequence[Piece], count: int) -> Tokenizer:
    """A copy of `base` with the `count` tokens that shorten the `sample` most. There are fewer if little repeats."""
    stored = json.loads(base.backend.to_str())
    model = stored["model"]
    kinds = ("BPE", "WordPiece", "Unigram")
    require(model["type"] in kinds, f"data.add_tokens needs a tokenizer of the kinds {kinds}, not {model['type']}")
    ids = base.backend.get_vocab()
    words = _split_words(base, sample).most_common(WORDS_PER_TOKEN * count)
    # BPE builds a token from two others. The other kinds match whole tokens, so they need no steps on the way.
    longest_run = 2 if model["type"] == "BPE" else LONGEST_RUN
    merger = _Merger(words, model.get("continuing_subword_prefix") or "", set(ids), longest_run)
    new_tokens = dict(islice(merger.merges(), count))

    # The special tokens join the model's own table, because those outside it are numbered from its end.
    for token_id, token in enumerate(new_tokens, base.vocabulary.size):
        ids[token] = token_id
    model["vocab"] = _unigram_table(model["vocab"], ids, new_tokens) if model["type"] == "Unigram" else ids
    if model["type"] == "BPE":
        model["merges"] += new_tokens.values()
    return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(stored)), base.roles, base.usage)


def _split_words(tokenizer: Tokenizer, sample: Sequence[Piece]) -> Counter[Word]:
    """How often each word of several tokens occurs, if several documents have it.

    Words with an unknown token or a raw byte are left out.
    """
    counts: Counter[WordIds] = Counter()
    documents: dict[WordIds, set[int]] = defaultdict(set)
    sample = with_enough_documents(sample)
    for first in range(0, len(sample), TEXTS_AT_ONCE):
        pieces = sample[first : first + TEXTS_AT_ONCE]
        encoded = tokenizer.encode_documents([piece.text for piece in pieces])
        for piece, (ids, word_starts) in zip(pieces, encoded, strict=True):
            words = _words_of_several_tokens(ids, word_starts)
            counts.update(words)
            for word in set(words):
                if len(documents[word]) < FEWEST_DOCUMENTS:
                    documents[word].add(piece.document)

    tokens = {token_id: token for token, token_id in tokenizer.backend.get_vocab().items()}
    raw_bytes = [token_id for token_id, token in tokens.items() if re.fullmatch("<0x[0-9A-F]{2}>", token)]
    barred = {*tokenizer.vocabulary.special, *tokenizer.backend.get_added_tokens_decoder(), *raw_bytes}
    common_words: Counter[Word] = Counter()
    for word, count in counts.items():
        if len(documents[word]) == FEWEST_DOCUMENTS and barred.isdisjoint(word):
            common_words[tuple(tokens[token_id] for token_id in word)] = count
    return common_words


def _words_of_several_tokens(ids: np.ndarray, word_starts: np.ndarray) -> list[WordIds]:
    id_list = ids.tolist()
    bounds = [*np.flatnonzero(word_starts).tolist(), len(id_list)]
    return [tuple(id_list[start:stop]) for start, stop in pairwise(bounds) if 1 < stop - start <= LONGEST_WORD]


class _Merger:
    """Joins the run of up to `longest_run` neighbouring tokens that saves the most tokens, again and again.

    `prefix` marks a token that continues a word, as "##" does in WordPiece. `known` holds the tokens that exist.
    """

    def __init__(self, words: list[tuple[Word, int]], prefix: str, known: set[str], longest_run: int) -> None:
        self.words = [word for word, _ in words]
        self.counts = [count for _, count in words]
        self.prefix = prefix
        self.known = known
        self.longest_run = longest_run
        self._run_counts: Counter[Word] = Counter()
        self._words_with: dict[Word, set[int]] = defaultdict(set)  # For each run, the numbers of the words with it.
        for number in range(len(words)):
            self._count_runs(number, sign=1)

    def merges(self) -> Iterator[tuple[str, Word]]:
        """Yields each new token, and the run that it replaces. A run must occur at least twice."""
        queue = sorted(self._entry(run) for run, count in self._run_counts.items() if count > 1)
        while queue:
            entry = heapq.heappop(queue)
            _, run = entry
            token = run[0] + "".join(part.removeprefix(self.prefix) for part in run[1:])
            if entry != self._entry(run) or token in self.known:
                continue  # The entry is out of date, or the token exists already.
            self.known.add(token)
            changed: set[Word] = set()
            for number in self._words_with.pop(run):
                changed.update(self._count_runs(number, sign=-1))
                self.words[number] = _joined(self.words[number], run, token)
                changed.update(self._count_runs(number, sign=1))
            for other in changed:
                if self._run_counts[other] > 1:
                    heapq.heappush(queue, self._entry(other))
            yield token, run

    def _entry(self, run: Word) -> tuple[int, Word]:
        """A run's entry in the queue, in which the run that saves the most tokens comes first."""
        tokens_saved = self._run_counts[run] * (len(run) - 1)
        return -tokens_saved, run

    def _count_runs(self, number: int, sign: int) -> list[Word]:
        """Adds the runs of a word to the counts or, with a `sign` of -1, takes them away. It returns the runs."""
        word = self.words[number]
        runs = []
        for size in range(2, self.longest_run + 1):
            runs += [word[start : start + size] for start in range(len(word) - size + 1)]
        for run in runs:
            self._run_counts[run] += sign * self.counts[number]
            self._words_with[run].add(number)
        return runs


def _joined(word: Word, run: Word, token: str) -> Word:
    """The word with `token` in place of each `run`."""
    joined: Word = ()
    for piece in word:
        joined = (*joined, piece)
        if joined[-len(run) :] == run:
            joined = (*joined[: -len(run)], token)
    return joined


def _unigram_table(old: list[Any], ids: dict[str, int], new: dict[str, Word]) -> list[tuple[str, float]]:
    """A Unigram model's table. A new token is a little likelier than its parts together, so it wins over them."""
    scores = dict(old)
    for token, parts in new.items():
        scores[token] = sum(scores[part] for part in parts) + 1
    # The scores are log-probabilities, so none may be above 0. A special token that joins the table gets 0.
    later = sorted((token for token, number in ids.items() if number >= len(old)), key=ids.__getitem__)
    return old + [(token, min(scores.get(token, 0.0), 0.0)) for token in later]
