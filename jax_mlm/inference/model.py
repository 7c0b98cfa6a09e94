"""The model that `load` returns: it fills masks, embeds, reranks, classifies, tags and generates."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import tokenizers
from scipy.special import expit, softmax

from jax_mlm.hub.exporting import export_model
from jax_mlm.inference.generate import Candidate, fill, generate
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.models import MULTI_LABEL, Execution, Pooling, Pretrained
from jax_mlm.parallel.devices import compute_dtype
from jax_mlm.text.examples import SURROGATE, EncodedSequence, make_sequence, word_windows
from jax_mlm.text.tokenizer import UNSPACED, Tokenizer
from jax_mlm.utils import InputError, Monitor, TruncationWarning, require
from jax_mlm.utils.storage import as_path

CHUNK_TEXTS = 8192
MIN_LENGTH = 8  # Room for a pair's special tokens and some text.
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}!-/:-@\[-`{{-~\u2010-\u205e\u3001-\u303f]+|\S")


@dataclass(frozen=True)
class Ranked:
    """A document's index in the list that was given, and its raw logit."""

    index: int
    score: float


@dataclass(frozen=True)
class Prediction:
    """The likeliest label with its probability, and every label's. A model with one output has only a `score`."""

    label: str | None
    score: float
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Tagged:
    """A word's likeliest tag, and its probability."""

    word: str
    label: str
    score: float


class Model:
    """What `load` returns.

    Attributes:
        module: the Flax NNX module. Call it on `(tokens, segments)` for hidden states.
        tokenizer: its `tokenizers.Tokenizer`.
        labels: a classifier's or tagger's label names.
        similarity: how its vectors are compared: "cosine", "dot", "euclidean" or "manhattan".
        max_length: the number of tokens after which a text is truncated.
        truncated: how many texts have been cut off so far.
    """

    def __init__(self, pretrained: Pretrained, dtype: str) -> None:
        self._pretrained, self._dtype, self._head = pretrained, dtype, pretrained.heads.classifier
        self._vocabulary, self._encode = pretrained.tokenizer.vocabulary, pretrained.tokenizer.encode
        self.tokenizer = tokenizers.Tokenizer.from_str(pretrained.tokenizer.backend.to_str())
        self.labels = self._head.labels if self._head else ()
        self.max_length, self.truncated = pretrained.max_length, 0
        self.similarity = (pretrained.pooling or Pooling()).similarity

    @cached_property
    def module(self) -> Any:
        """The Flax NNX module. It uses no fused kernel, so the caller can differentiate and shard it in any way."""
        model, execution = self._pretrained, Execution(compute_dtype(self._dtype, jax.local_devices()[0]))
        with jax.ensure_compile_time_eval():  # The first use may be inside the caller's `jit`.
            return model.model_def(execution).bind(jax.device_put(model.params))

    @cached_property
    def _runner(self) -> InferenceRunner:
        return InferenceRunner(self._pretrained, self._dtype)

    @cached_property
    def _generator(self) -> "Model | None":
        generator = self._pretrained.generator
        return None if generator is None else Model(generator, self._dtype)

    @cached_property
    def _by_word(self) -> Tokenizer:
        return self._pretrained.tokenizer.for_words()

    def fill(self, text: str, top_k: int = 5) -> list[list[Candidate]]:
        """For each `[MASK]` (or the tokenizer's own mask token, or a sentinel) in `text`, the best candidates."""
        return fill((self._generator or self)._runner, _strings([text])[0], top_k)

    def generate(self, texts: str | Iterable[str], max_tokens: int = 64) -> Any:
        """An encoder-decoder's greedy output: a string for a string, and a list for a list."""
        require(self._pretrained.config.decoder_layers, f"{self._pretrained.name} has no decoder to generate with")
        require(max_tokens >= 1, f"max_tokens must be at least 1, got {max_tokens}")
        outputs = generate(self._runner, [sequence.ids for sequence in self._sequences(_strings(texts))], max_tokens)
        return outputs[0] if isinstance(texts, str) else outputs

    def embed(self, texts: str | Iterable[str], *, role: str | None = None) -> np.ndarray:
        """Float32 `[len(texts), width]`: the mean over tokens, unless the model has a pooling of its own.

        The `role` "query" or "document" adds the prefix that the model has for it, if any.
        """
        pooling = self._pretrained.pooling or Pooling()
        require(pooling.refusal is None, f"{self._pretrained.name} cannot embed here: {pooling.refusal}")
        prefixes = {None: pooling.prompt, "query": pooling.query_prefix, "document": pooling.document_prefix}
        require(role in prefixes, f"role must be query or document, got {role!r}")
        inputs, limit = [prefixes[role] + text for text in _strings(texts)], self._limit
        # A limit that the user has set on this model wins over the role's own.
        if role and limit == self._pretrained.max_length:
            limit = min(getattr(pooling, f"{role}_length") or limit, self._pretrained.config.max_positions)
        vectors = np.zeros((len(inputs), self._pretrained.config.width), np.float32)
        for at in range(0, len(inputs), CHUNK_TEXTS):
            sequences = self._sequences(inputs[at : at + CHUNK_TEXTS], limit=limit)
            vectors[at : at + CHUNK_TEXTS] = self._runner.pooled(sequences, max(limit, MIN_LENGTH), pooling.mode, False)
        if pooling.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str], *, windows: bool = False) -> list[Ranked]:
        """A cross-encoder's ranking of `documents`, best first.

        With `windows`, a long document is not cut off: it gets the best score of its half-overlapping parts.
        """
        if not (self._head and self._head.pooling and len(self.labels) == 1):
            raise InputError(f"{self._pretrained.name} is not a reranker, which is a classifier with one output")
        [query], texts = _strings([query]), _strings(documents)
        if windows:
            sequences, owners = self._windows(query, texts)
        else:
            sequences, owners = self._sequences([query] * len(texts), texts), list(range(len(texts)))
        scores = np.full(len(texts), -np.inf)
        np.maximum.at(scores, np.array(owners, int), self._logits(sequences)[:, 0])
        return [Ranked(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")]

    def predict(self, inputs: str | Iterable[Any]) -> Any:
        """A `Prediction` for each text or (text, text) pair; from a tagger, a list of `Tagged` words for each.

        A tagger takes a sentence as a list of words, or as a string that is split at spaces and punctuation.
        An encoder-decoder gives its text. One string gives one result, not a list.
        """
        name, head = self._pretrained.name, self._head
        if self._pretrained.config.decoder_layers:
            return self.generate(inputs, self._pretrained.target_length)
        if head is None:
            raise InputError(f"{name} is not a classifier or a tagger. To make one, fine-tune it with init_from={name}")
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        for n, item in enumerate(items):
            require(isinstance(item, Sequence | np.ndarray), f"text {n} is {type(item).__name__}, not a string")
        results = self._classify(items) if head.pooling else self._tag(items)
        return results[0] if isinstance(inputs, str) else results

    def export(self, folder: str | os.PathLike) -> list[str]:
        """Writes a new folder in Hugging Face's format, and returns notes on what had to be left out."""
        return export_model(self._pretrained, as_path(folder))

    def _classify(self, items: list[Any]) -> list[Prediction]:
        texts = [_strings(item) for item in items]
        sizes, wanted = set(map(len, texts)), self._pretrained.texts
        require(sizes <= {1} or sizes == {2}, "give texts, or (text, text) pairs")
        advice = "pairs: give a list of (text, text), or --pairs" if wanted == 2 else "single texts, not pairs"
        require(not wanted or sizes <= {wanted}, f"{self._pretrained.name} was trained on {advice}")
        logits = self._logits(self._sequences(*zip(*texts, strict=True)) if texts else [])
        if len(self.labels) == 1:
            return [Prediction(None, float(score), {}) for score in logits[:, 0]]
        problem = self._head and self._head.problem_type
        probs = logits if problem == "regression" else expit(logits) if problem == MULTI_LABEL else softmax(logits, -1)
        by_label = [dict(zip(self.labels, row, strict=True)) for row in probs.tolist()]
        return [Prediction(max(row, key=row.__getitem__), max(row.values()), row) for row in by_label]

    def _tag(self, items: list[Any]) -> list[list[Tagged]]:
        sentences = [_WORD.findall(_strings(item)[0]) if isinstance(item, str) else _strings(item) for item in items]
        ids = iter(self._by_word.encode([word for words in sentences for word in words], words=True))
        encoded = [[next(ids) for _ in words] for words in sentences]
        windows = [window for words in encoded for window in word_windows(self._vocabulary, self._limit, words)]
        if not windows:
            return [[] for _ in sentences]
        sequences, starts = zip(*windows, strict=True)
        probs = softmax(self._runner.logits_at(sequences, starts, self._limit, classify=True), -1)
        best = ((self.labels[row.argmax()], float(row.max())) for row in probs)
        return [[Tagged(word, *next(best)) for word in words] for words in sentences]

    @property
    def _limit(self) -> int:
        require(self.max_length >= MIN_LENGTH, f"max_length must be at least {MIN_LENGTH}, got {self.max_length}")
        return self.max_length

    def _sequences(self, *columns: Sequence[str], limit: int | None = None) -> list[EncodedSequence]:
        rows, limit = zip(*map(self._encode, columns), strict=True), limit or self._limit
        sequences = [make_sequence(self._vocabulary, limit, *ids) for ids in rows]
        if cut := sum(sequence.truncated for sequence in sequences):
            self.truncated += cut
            message = f"{cut:,} of {len(sequences):,} texts were cut off at {limit:,} tokens"
            warnings.warn(message, TruncationWarning, stacklevel=3)
        return sequences

    def _windows(self, query: str, documents: Sequence[str]) -> tuple[list[EncodedSequence], list[int]]:
        """Pairs the query with each window of each document. It also returns the document's index for each pair."""
        [asked], sequences, owners = self._encode([query]), [], []
        room = self._limit - len(make_sequence(self._vocabulary, self._limit, asked[:0], asked[:0]).ids)
        room -= min(len(asked), room // 2)
        for owner, ids in enumerate(self._encode(documents)):
            for start in [*range(0, len(ids) - room, max(room // 2, 1)), max(len(ids) - room, 0)]:
                sequences.append(make_sequence(self._vocabulary, self._limit, asked, ids[start : start + room]))
                owners.append(owner)
        return sequences, owners

    def _logits(self, sequences: Sequence[EncodedSequence]) -> np.ndarray:
        if not sequences:
            return np.zeros((0, len(self.labels)), np.float32)
        return self._runner.pooled(sequences, self.max_length, str(self._head and self._head.pooling), True)


@contextmanager
def reporting_truncation(model: Model, monitor: Monitor) -> Iterator[None]:
    """Reports the number of truncated texts once, at the end, instead of a warning for each chunk."""
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        yield
    if model.truncated:
        monitor.note(f"{model.truncated:,} text(s) were cut off at {model.max_length:,} tokens.")


def _strings(texts: str | Iterable[str]) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(texts):
        require(isinstance(text, str), f"text {number} is {type(text).__name__}, not a string")
        require(not SURROGATE.search(text), f"text {number} is not valid Unicode; check that the terminal uses UTF-8")
    return texts
