"""A tagger's answers: a tag for each word, or entities with their places in the text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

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


class _EncodedWord(NamedTuple):
    """A word's place in its text, in characters, and its tokens."""

    start: int
    end: int
    ids: np.ndarray


class _Tag(NamedTuple):
    label: str
    score: float


Window = tuple[EncodedSequence, np.ndarray]  # A sequence, and the position of the first token of each word to tag.


class Tagger:
    """Runs a tagger on windows of at most `limit` tokens. A word gets the tag of its first token."""

    def __init__(self, runner: InferenceRunner) -> None:
        head = runner.model.heads.classifier
        assert head is not None
        self.runner = runner
        self.tokenizer = runner.model.tokenizer.for_words()
        self.labels = head.labels

    def tag(self, sentences: Sequence[Sequence[str]], limit: int, batch_size: int | None) -> list[list[Tagged]]:
        """The tag of each word of each sentence."""
        all_words = [word for words in sentences for word in words]
        word_ids = iter(self.tokenizer.encode(all_words, words=True))
        windows: list[Window] = []
        for words in sentences:
            windows += word_windows(self.tokenizer.vocabulary, limit, list(islice(word_ids, len(words))))
        tags = iter(self._likeliest_tags(windows, limit, batch_size))
        return [[Tagged(word, *next(tags)) for word in words] for words in sentences]

    def entities(self, texts: Sequence[str], limit: int, batch_size: int | None) -> list[list[Entity]]:
        """The entities of each text."""
        words_by_text = self._encoded_words(texts)
        windows: list[Window] = []
        for words in words_by_text:
            windows += self._overlapping_windows([word.ids for word in words], limit)
        tags = iter(self._likeliest_tags(windows, limit, batch_size))
        results = []
        for text, words in zip(texts, words_by_text, strict=True):
            results.append(_entities_in(text, words, list(islice(tags, len(words)))))
        return results

    def _encoded_words(self, texts: Sequence[str]) -> list[list[_EncodedWord]]:
        """Each text's words. One that gives no token, such as a zero-width space, has no tag and is left out."""
        spans_by_text = [tagged_word_spans(text) for text in texts]
        all_words = []
        for text, spans in zip(texts, spans_by_text, strict=True):
            all_words += [text[start:end] for start, end in spans]
        word_ids = iter(self.tokenizer.encode(all_words))
        words_by_text = []
        for spans in spans_by_text:
            words = [_EncodedWord(start, end, next(word_ids)) for start, end in spans]
            words_by_text.append([word for word in words if len(word.ids)])
        return words_by_text

    def _overlapping_windows(self, words: list[np.ndarray], limit: int) -> Iterator[Window]:
        """Windows that each tag only their middle half, so that every word is seen with context on both sides."""
        vocabulary = self.tokenizer.vocabulary
        room = limit - len(vocabulary.prefix) - len(vocabulary.suffix)
        context = room // 4
        if sum(map(len, words)) > room:  # A very long word is cut, so that it fits beside its context.
            words = [word[: max(room // 2, 1)] for word in words]
        word_starts = np.cumsum([0, *map(len, words)])

        def first_word_from(token: int) -> int:
            """The first word that begins at this token or after it."""
            return int(np.searchsorted(word_starts, token))

        # A window holds the words from `read_start` to `read_stop`, and tags those from `tag_start` to `tag_stop`.
        tag_start = 0
        while tag_start < len(words):
            read_start = first_word_from(word_starts[tag_start] - context)
            read_stop = first_word_from(word_starts[read_start] + room + 1) - 1
            if read_stop == len(words):
                tag_stop = read_stop
            else:
                tag_stop = max(first_word_from(word_starts[read_stop] - context), tag_start + 1)
            positions = word_starts[tag_start:tag_stop] - word_starts[read_start] + len(vocabulary.prefix)
            yield make_sequence(vocabulary, limit, np.concatenate(words[read_start:read_stop])), positions
            tag_start = tag_stop

    def _likeliest_tags(self, windows: list[Window], limit: int, batch_size: int | None) -> list[_Tag]:
        """One tag for each word of the windows, in order."""
        if not windows:
            return []
        sequences, positions = zip(*windows, strict=True)
        logits = self.runner.logits_at(sequences, positions, limit, classify=True, rows=batch_size)
        return [_Tag(self.labels[probs.argmax()], float(probs.max())) for probs in scipy.special.softmax(logits, -1)]


def _entities_in(text: str, words: list[_EncodedWord], tags: list[_Tag]) -> list[Entity]:
    entities = []
    for first, stop, label in entity_spans([tag.label for tag in tags]):
        start = words[first].start
        end = words[stop - 1].end
        score = float(np.mean([tag.score for tag in tags[first:stop]]))
        entities.append(Entity(start, end, text[start:end], label, score))
    return entities
