"""A tagger's answers: a tag for each word, or entities with their places in the text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.metrics import entity_spans
from jax_mlm.text.examples import EncodedSequence, make_sequence, word_windows
from jax_mlm.text.words import tagged_word_spans


@dataclass(frozen=True)
class Tagged:
    """A word's likeliest tag, and its probability."""

    word: str
    label: str
    score: float


@dataclass(frozen=True)
class Entity:
    """`text` is the original text's characters from `start` to `end`. `score` is the mean of its words' scores."""

    start: int
    end: int
    text: str
    label: str
    score: float


class Tagger:
    """Runs a tagger on windows of at most `limit` tokens. A word gets the tag of its first token."""

    def __init__(self, runner: InferenceRunner) -> None:
        self.runner, self.tokenizer = runner, runner.model.tokenizer.for_words()
        self.labels = head.labels if (head := runner.model.heads.classifier) else ()

    def tag(self, sentences: Sequence[Sequence[str]], limit: int, batch_size: int | None) -> list[list[Tagged]]:
        ids = iter(self.tokenizer.encode([word for words in sentences for word in words], words=True))
        encoded = [[next(ids) for _ in words] for words in sentences]
        windows = [window for words in encoded for window in word_windows(self.tokenizer.vocabulary, limit, words)]
        best = self._best(windows, limit, batch_size)
        return [[Tagged(word, *next(best)) for word in words] for words in sentences]

    def entities(self, texts: Sequence[str], limit: int, batch_size: int | None) -> list[list[Entity]]:
        words = list(map(tagged_word_spans, texts))
        spelt = [text[start:end] for text, own in zip(texts, words, strict=True) for start, end in own]
        ids = iter(self.tokenizer.encode(spelt))
        # A word that gives no token, such as a zero-width space, has no tag.
        encoded = [[(word, tokens) for word in own if len(tokens := next(ids))] for own in words]
        windows = [window for own in encoded for window in self._overlapping([x for _, x in own], limit)]
        best, results = self._best(windows, limit, batch_size), list[list[Entity]]()
        for text, own in zip(texts, encoded, strict=True):
            tags, found = [next(best) for _ in own], []
            for first, stop, label in entity_spans([tag for tag, _ in tags]):
                start, end = own[first][0][0], own[stop - 1][0][1]
                found.append(
                    Entity(start, end, text[start:end], label, float(np.mean([x for _, x in tags[first:stop]])))
                )
            results.append(found)
        return results

    def _overlapping(self, words: list[np.ndarray], limit: int) -> Iterator[tuple[EncodedSequence, np.ndarray]]:
        """Windows that each tag only their middle half, so that every word is seen with context on both sides."""
        vocabulary = self.tokenizer.vocabulary
        room = limit - len(vocabulary.prefix) - len(vocabulary.suffix)
        words = [word[: max(room // 2, 1)] for word in words] if sum(map(len, words)) > room else words
        bounds, context, done = np.cumsum([0, *map(len, words)]), room // 4, 0

        def word_from(token: int) -> int:
            """The first word that begins at this token or after it."""
            return int(np.searchsorted(bounds, token))

        while done < len(words):  # A window reads the words from `first` to `stop`, and tags from `done` to `last`.
            first = word_from(bounds[done] - context)
            stop = word_from(bounds[first] + room + 1) - 1
            last = stop if stop == len(words) else max(word_from(bounds[stop] - context), done + 1)
            starts = bounds[done:last] - bounds[first] + len(vocabulary.prefix)
            yield make_sequence(vocabulary, limit, np.concatenate(words[first:stop])), starts
            done = last

    def _best(self, windows: list, limit: int, batch_size: int | None) -> Iterator[tuple[str, float]]:
        if windows:
            sequences, starts = zip(*windows, strict=True)
            probs = scipy.special.softmax(self.runner.logits_at(sequences, starts, limit, True, batch_size), -1)
            yield from ((self.labels[row.argmax()], float(row.max())) for row in probs)
