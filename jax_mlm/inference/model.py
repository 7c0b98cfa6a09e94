"""The model that `load` returns: it fills masks, embeds, reranks, classifies, tags and generates."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import jax
import numpy as np
import scipy
import tokenizers

from jax_mlm.inference.export import export
from jax_mlm.inference.generate import Candidate, fill, generate
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.inference.tagging import Entity, Tagged, Tagger
from jax_mlm.metrics import names_entities
from jax_mlm.models import MULTI_LABEL, Execution, Pooling, Pretrained
from jax_mlm.parallel.devices import compute_dtype
from jax_mlm.text.examples import SURROGATE, EncodedSequence, make_sequence, padded_query
from jax_mlm.text.words import tagged_word_spans
from jax_mlm.utils import InputError, Monitor, TruncationWarning, require

CHUNK_TEXTS = 8192
MIN_LENGTH = 8  # Room for a pair's special tokens and some text.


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
class MultiLabelPrediction(Prediction):
    """From a model that may give several labels. `labels` are those whose probability is above 0.5, likeliest first."""

    labels: list[str]


class Model:
    """What `load` returns.

    A method's `batch_size` is the number of rows that run at once. A row holds one long text or several short ones.

    Attributes:
        module: the Flax NNX module. Call it on `(tokens, segments)` for hidden states.
        tokenizer: its `tokenizers.Tokenizer`.
        labels: a classifier's or tagger's label names.
        similarity: how its vectors are compared: "cosine", "dot", "euclidean", "manhattan" or "maxsim".
        form: what `embed` gives: "dense", "sparse" or "tokens".
        max_length: the number of tokens after which a text is truncated.
        truncated: how many texts have been cut off so far.
    """

    def __init__(self, pretrained: Pretrained, dtype: str, runner: InferenceRunner | None = None) -> None:
        self._pretrained, self._dtype, self._head = pretrained, dtype, pretrained.heads.classifier
        self._given_runner = runner
        self._vocabulary, self._encode = pretrained.tokenizer.vocabulary, pretrained.tokenizer.encode
        self.labels = self._head.labels if self._head else ()
        self.max_length, self.truncated = pretrained.max_length, 0
        self._pooling = pretrained.pooling or Pooling()
        self.similarity, self.form = self._pooling.similarity, self._pooling.form

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """A copy, so that the caller's changes to it do not reach the model."""
        return tokenizers.Tokenizer.from_str(self._pretrained.tokenizer.backend.to_str())

    @cached_property
    def module(self) -> Any:
        """The Flax NNX module. It uses no fused kernel, so the caller can differentiate and shard it in any way."""
        model, execution = self._pretrained, Execution(compute_dtype(self._dtype, jax.local_devices()[0]))
        with jax.ensure_compile_time_eval():  # The first use may be inside the caller's `jit`.
            return model.model_def(execution).bind(jax.device_put(model.params))

    @cached_property
    def _runner(self) -> InferenceRunner:
        return self._given_runner or InferenceRunner(self._pretrained, self._dtype)

    @cached_property
    def _generator(self) -> "Model | None":
        generator = self._pretrained.generator
        return None if generator is None else Model(generator, self._dtype)

    @cached_property
    def _tagger(self) -> Tagger:
        return Tagger(self._runner)

    @overload
    def fill(self, text: str, top_k: int = 5) -> list[list[Candidate]]: ...  # type: ignore[overload-overlap]

    @overload
    def fill(self, text: Iterable[str], top_k: int = 5) -> list[list[list[Candidate]]]: ...

    def fill(self, text: str | Iterable[str], top_k: int = 5) -> Any:
        """For each `[MASK]` (or the tokenizer's own mask token, or a sentinel) in `text`, a list of `Candidate`.

        A list of texts gives a list of such results.
        """
        results = fill((self._generator or self)._runner, _strings(text), top_k)
        return results[0] if isinstance(text, str) else results

    def generate(self, texts: str | Iterable[str], max_tokens: int = 64, *, batch_size: int | None = None) -> Any:
        """An encoder-decoder's greedy output: a string for a string, and a list for a list."""
        require(self._pretrained.config.decoder_layers, f"{self._pretrained.name} has no decoder to generate with")
        require(max_tokens >= 1, f"max_tokens must be at least 1, got {max_tokens}")
        sources = [sequence.ids for sequence in self._sequences(_strings(texts))]
        outputs = generate(self._runner, sources, max_tokens, batch_size)
        return outputs[0] if isinstance(texts, str) else outputs

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        role: str | None = None,
        prompt_name: str | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Float32 `[len(texts), size]`: the mean over tokens, unless the model has a pooling of its own.

        A sparse model gives a `scipy.sparse.csr_array` of `[len(texts), vocabulary]`, and a late-interaction model a
        list with `[tokens, size]` for each text.

        The `role` "query" or "document" adds the prefix that the model has for it, if any. `prompt_name` chooses
        another of the model's prompts.
        """
        pooling, config = self._pooling, self._pretrained.config
        require(pooling.refusal is None, f"{self._pretrained.name} cannot embed here: {pooling.refusal}")
        require(role in (None, "query", "document"), f"role must be query or document, got {role!r}")
        prompts = {"query": pooling.query_prefix, "document": pooling.document_prefix} | pooling.other_prompts
        require(prompt_name in (None, *prompts), f"the model has no prompt {prompt_name!r}, only {list(prompts)}")
        prompt, limit = prompts[name] if (name := prompt_name or role) else pooling.prompt, self._limit
        if role and limit == self._pretrained.max_length:  # A limit that the user has set wins over the role's own.
            limit = min(getattr(pooling, f"{role}_length") or limit, config.max_positions)
        skip = 0 if pooling.include_prompt else self._pretrained.tokenizer.prompt_length(prompt)
        inputs, padding = [prompt + text for text in _strings(texts)], pooling.query_padding * (role == "query")
        limit, chunks = max(limit, padding), list[Any]()
        for at in range(0, len(inputs), CHUNK_TEXTS):
            sequences = self._sequences(inputs[at : at + CHUNK_TEXTS], limit=limit)
            sequences = [padded_query(self._vocabulary, x._replace(skip=skip), padding) for x in sequences]
            chunks += self._embedded(sequences, max(limit, MIN_LENGTH), batch_size)
        if self.form == "sparse":  # For one string too, because a sparse array with one axis can do little.
            no_rows = scipy.sparse.csr_array((0, config.vocab_size), dtype=np.float32)
            return scipy.sparse.vstack([no_rows, *chunks], "csr")
        if self.form == "dense":
            chunks = np.concatenate([np.zeros((0, pooling.size(config.width)), np.float32), *chunks])  # type: ignore[assignment]
        return chunks[0] if isinstance(texts, str) else chunks

    def _embedded(self, sequences: list[EncodedSequence], limit: int, batch_size: int | None) -> list[Any]:
        """The pieces of `embed`'s result for these sequences."""
        if self.form == "sparse":
            return self._runner.terms(sequences, limit, batch_size)
        if self.form == "tokens":
            return self._runner.token_vectors(sequences, limit, batch_size)
        whole = self._runner.pooled(sequences, limit, self._pooling.mode, False, batch_size)
        whole /= np.maximum(np.linalg.norm(whole, axis=-1, keepdims=True), 1e-12) if self._pooling.normalize else 1
        return [whole[:, : self._pooling.truncate_dim]]

    def rerank(
        self, query: str, documents: Iterable[str], *, windows: bool = False, batch_size: int | None = None
    ) -> list[Ranked]:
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
        np.maximum.at(scores, np.array(owners, int), self._logits(sequences, batch_size)[:, 0])
        return [Ranked(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")]

    def predict(self, inputs: str | Iterable[Any], *, batch_size: int | None = None) -> Any:
        """A `Prediction` for each text or (text, text) pair; from a tagger, a list of `Tagged` words for each.

        A tagger takes a sentence as a list of words, or as a string that is split at spaces and punctuation.
        An encoder-decoder gives its text. One string gives one result, not a list.
        """
        name, head = self._pretrained.name, self._head
        if self._pretrained.config.decoder_layers:
            return self.generate(inputs, self._pretrained.target_length, batch_size=batch_size)
        if head is None:
            raise InputError(f"{name} is not a classifier or a tagger. To make one, fine-tune it with init_from={name}")
        items = [inputs] if isinstance(inputs, str) else list(inputs)
        for n, item in enumerate(items):
            require(isinstance(item, Sequence | np.ndarray), f"text {n} is {type(item).__name__}, not a string")
        results = self._classify(items, batch_size) if head.pooling else self._tag(items, batch_size)
        return results[0] if isinstance(inputs, str) else results

    def entities(self, texts: str | Iterable[str], *, batch_size: int | None = None) -> Any:
        """From a tagger, a list of `Entity` for each text, which may have any length. One string gives one list."""
        tagger = self._head and not self._head.pooling
        require(tagger, f"{self._pretrained.name} is not a tagger, so it finds no entities")
        marks_entities = names_entities(self.labels) or "O" in self.labels
        require(marks_entities, f"tags such as {list(self.labels[:3])} do not mark entities, as B-PER and O would")
        results: list[list[Entity]] = self._tagger.entities(_strings(texts), self._limit, batch_size)
        return results[0] if isinstance(texts, str) else results

    def export(
        self, folder: str | os.PathLike, *, onnx: bool = False, int8: bool = False, public: bool = False
    ) -> list[str]:
        """Writes a new folder in Hugging Face's format, or publishes to hf://OWNER/NAME. It returns notes.

        `onnx` adds `onnx/model.onnx`, and `int8` quantises that file. A new repository is private unless `public`.
        """
        return export(self._pretrained, os.fspath(folder), onnx, int8, public).notes

    def _classify(self, items: list[Any], batch_size: int | None) -> list[Prediction]:
        texts = [_strings(item) for item in items]
        sizes, wanted = set(map(len, texts)), self._pretrained.texts
        require(sizes <= {1} or sizes == {2}, "give texts, or (text, text) pairs")
        advice = "pairs: give a list of (text, text), or --pairs" if wanted == 2 else "single texts, not pairs"
        require(not wanted or sizes <= {wanted}, f"{self._pretrained.name} was trained on {advice}")
        logits = self._logits(self._sequences(*zip(*texts, strict=True)) if texts else [], batch_size)
        if len(self.labels) == 1:
            return [Prediction(None, float(score), {}) for score in logits[:, 0]]
        problem = self._head and self._head.problem_type
        if problem == "regression":
            probs = logits
        elif problem == MULTI_LABEL:
            probs = scipy.special.expit(logits)
        else:
            probs = scipy.special.softmax(logits, -1)
        by_label = [dict(zip(self.labels, row, strict=True)) for row in probs.tolist()]
        best = [(max(row, key=row.__getitem__), max(row.values()), row) for row in by_label]
        if not self.multi_label:
            return [Prediction(*fields) for fields in best]
        chosen = [sorted((x for x in row if row[x] > 0.5), key=row.__getitem__, reverse=True) for row in by_label]
        return [MultiLabelPrediction(*fields, labels) for fields, labels in zip(best, chosen, strict=True)]

    @property
    def multi_label(self) -> bool:
        """Whether the classifier gives any number of labels for a text."""
        return bool(self._head and self._head.problem_type == MULTI_LABEL and len(self.labels) > 1)

    def _tag(self, items: list[Any], batch_size: int | None) -> list[list[Tagged]]:
        sentences = [_words(*_strings(item)) if isinstance(item, str) else _strings(item) for item in items]
        return self._tagger.tag(sentences, self._limit, batch_size)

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

    def _logits(self, sequences: Sequence[EncodedSequence], batch_size: int | None) -> np.ndarray:
        if not sequences:
            return np.zeros((0, len(self.labels)), np.float32)
        return self._runner.pooled(sequences, self.max_length, str(self._head and self._head.pooling), True, batch_size)


@contextmanager
def reporting_truncation(model: Model, monitor: Monitor) -> Iterator[None]:
    """Reports the number of truncated texts once, at the end, instead of a warning for each chunk."""
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        yield
    if model.truncated:
        monitor.note(f"{model.truncated:,} text(s) were cut off at {model.max_length:,} tokens.")


def _words(text: str) -> list[str]:
    return [text[start:end] for start, end in tagged_word_spans(text)]


def _strings(texts: str | Iterable[str]) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(texts):
        require(isinstance(text, str), f"text {number} is {type(text).__name__}, not a string")
        require(not SURROGATE.search(text), f"text {number} is not valid Unicode; check that the terminal uses UTF-8")
    return texts
