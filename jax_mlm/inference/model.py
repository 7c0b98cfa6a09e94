"""The model that `load` returns: it fills masks, scores, embeds, reranks, classifies, tags, answers and generates."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import jax
import numpy as np
import tokenizers

from jax_mlm.inference.answering import Answer, answers
from jax_mlm.inference.embedding import MIN_LENGTH, Embedder, TextStates
from jax_mlm.inference.export import export
from jax_mlm.inference.generate import Candidate, fill, generate
from jax_mlm.inference.inputs import as_list, as_pairs, as_strings, as_words
from jax_mlm.inference.mutations import score_mutations
from jax_mlm.inference.predictions import Prediction, predictions
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.inference.scoring import ScoredText, score
from jax_mlm.inference.tagging import Tagged, Tagger
from jax_mlm.inference.zero_shot import logits_by_name
from jax_mlm.metrics import names_entities
from jax_mlm.models import MULTI_LABEL, Execution, Pooling, Pretrained
from jax_mlm.parallel.devices import compute_dtype
from jax_mlm.text.examples import EncodedSequence, make_sequence, pair_windows
from jax_mlm.utils import InputError, Monitor, TruncationWarning, require

CHUNK_TEXTS = 8192  # So many texts are tokenized at a time.


@dataclass(frozen=True)
class Ranked:
    """A document's index in the list that was given, and its raw logit."""

    index: int
    score: float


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
        self.pretrained = pretrained  # The weights, config and tokenizer, for the rest of this package.
        self._dtype = dtype
        self._given_runner = runner
        self._head = pretrained.heads.classifier
        pooling = pretrained.pooling or Pooling()
        self._vocabulary = pretrained.tokenizer.vocabulary
        self.labels = self._head.labels if self._head else ()
        self.similarity = pooling.similarity
        self.form = pooling.form
        self.max_length = pretrained.max_length
        self.truncated = 0

    @cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        """A copy, so that the caller's changes to it do not reach the model."""
        return tokenizers.Tokenizer.from_str(self.pretrained.tokenizer.backend.to_str())

    @cached_property
    def module(self) -> Any:
        """The Flax NNX module. It uses no fused kernel, so the caller can differentiate and shard it in any way."""
        execution = Execution(compute_dtype(self._dtype, jax.local_devices()[0]))
        with jax.ensure_compile_time_eval():  # The first use may be inside the caller's `jit`.
            return self.pretrained.model_def(execution).bind(jax.device_put(self.pretrained.params))

    @property
    def multi_label(self) -> bool:
        """Whether the classifier gives any number of labels for a text."""
        return self._head is not None and self._head.problem_type == MULTI_LABEL and len(self.labels) > 1

    @overload
    def fill(self, text: str, top_k: int = 5, *, targets: Iterable[str] | None = None) -> list[list[Candidate]]: ...  # type: ignore[overload-overlap]

    @overload
    def fill(
        self, text: Iterable[str], top_k: int = 5, *, targets: Iterable[str] | None = None
    ) -> list[list[list[Candidate]]]: ...

    def fill(self, text: str | Iterable[str], top_k: int = 5, *, targets: Iterable[str] | None = None) -> Any:
        """For each `[MASK]` (or the tokenizer's own mask token, or a sentinel) in `text`, a list of `Candidate`.

        A list of texts gives a list of such results. With `targets`, the candidates are all of those, and no others.
        """
        results = fill(self._filling_runner, as_strings(text), top_k, None if targets is None else as_strings(targets))
        return results[0] if isinstance(text, str) else results

    @overload
    def score(self, texts: str, *, batch_size: int | None = None) -> ScoredText: ...  # type: ignore[overload-overlap]

    @overload
    def score(self, texts: Iterable[str], *, batch_size: int | None = None) -> list[ScoredText]: ...

    def score(self, texts: str | Iterable[str], *, batch_size: int | None = None) -> Any:
        """Each text's pseudo-log-likelihood and its tokens', or a next-token model's log-likelihood.

        No text is cut off: in a long one, each token is scored within `max_length` tokens around it.
        """
        results = score(self._filling_runner, as_strings(texts), self._limit, batch_size)
        return results[0] if isinstance(texts, str) else results

    def score_mutations(self, sequence: str, mutations: str | Iterable[str], *, first: int = 1) -> Any:
        """A float for each mutation, such as "H24C" or "H24C:P25A". Above 0, the model prefers it to `sequence`.

        `first` is the number of the sequence's first residue. One string gives one float, not a list.
        """
        [sequence] = as_strings([sequence])
        results = score_mutations(self._filling_runner, sequence, as_strings(mutations), first, self._limit)
        return results[0] if isinstance(mutations, str) else results

    def generate(self, texts: str | Iterable[str], max_tokens: int = 64, *, batch_size: int | None = None) -> Any:
        """An encoder-decoder's greedy output: a string for a string, and a list for a list."""
        require(self.pretrained.config.decoder_layers, f"{self.pretrained.name} has no decoder to generate with")
        require(max_tokens >= 1, f"max_tokens must be at least 1, got {max_tokens}")
        sources = [sequence.ids for sequence in self._sequences(as_strings(texts))]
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
        embedder = Embedder(self.pretrained, self._limit, role, prompt_name)
        inputs = [embedder.prompt + text for text in as_strings(texts)]
        pieces: list[Any] = []
        for start in range(0, len(inputs), CHUNK_TEXTS):
            sequences = self._sequences(inputs[start : start + CHUNK_TEXTS], limit=embedder.limit)
            pieces += embedder.pieces(self._runner, sequences, batch_size)
        embedded = embedder.joined(pieces)
        # A sparse result keeps both axes, because a sparse array with one axis can do little.
        if isinstance(texts, str) and self.form != "sparse":
            return embedded[0]
        return embedded

    def rerank(
        self, query: str, documents: Iterable[str], *, windows: bool = False, batch_size: int | None = None
    ) -> list[Ranked]:
        """A cross-encoder's ranking of `documents`, best first.

        With `windows`, a long document is not cut off: it gets the best score of its half-overlapping parts.
        """
        is_reranker = self._head is not None and self._head.pooling and len(self.labels) == 1
        require(is_reranker, f"{self.pretrained.name} is not a reranker, which is a classifier with one output")
        [query] = as_strings([query])
        texts = as_strings(documents)
        if windows:
            sequences, owners = self._windows(query, texts)
        else:
            sequences = self._sequences([query] * len(texts), texts)
            owners = list(range(len(texts)))
        scores = np.full(len(texts), -np.inf)
        np.maximum.at(scores, np.array(owners, int), self._logits(sequences, batch_size)[:, 0])
        return [Ranked(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")]

    def predict(
        self, inputs: str | Iterable[Any], *, labels: Iterable[str] | None = None, batch_size: int | None = None
    ) -> Any:
        """A `Prediction` for each text or (text, text) pair; from a tagger, a list of `Tagged` words for each.

        A tagger takes a sentence as a list of words, or as a string that is split at spaces and punctuation.
        An encoder-decoder gives its text. One string gives one result, not a list.

        With `labels`, an embedding model or an entailment model chooses among those by their names, with no training.
        """
        name = self.pretrained.name
        if labels is not None:
            require(not isinstance(labels, str), f"labels must be a list of names, got the string {labels!r}")
            by_name = self._classify_by_name(as_strings(inputs), as_strings(labels), batch_size)
            return by_name[0] if isinstance(inputs, str) else by_name
        if self.pretrained.config.decoder_layers:
            return self.generate(inputs, self.pretrained.target_length, batch_size=batch_size)
        if self._head is None:
            advice = f"To make one, fine-tune it with init_from={name}"
            if self.pretrained.pooling:
                advice += ". To classify with no training, give labels, as in --labels sports,politics"
            raise InputError(f"{name} is not a classifier or a tagger. {advice}")
        require(not self._head.finds_answers, f"{name} answers questions, so use `answer`")
        items = as_list(inputs)
        for number, item in enumerate(items):
            require(isinstance(item, Sequence | np.ndarray), f"text {number} is {type(item).__name__}, not a string")
        results = self._classify(items, batch_size) if self._head.pooling else self._tag(items, batch_size)
        return results[0] if isinstance(inputs, str) else results

    def entities(self, texts: str | Iterable[str], *, batch_size: int | None = None) -> Any:
        """From a tagger, a list of `Entity` for each text, which may have any length. One string gives one list."""
        is_tagger = self._head is not None and self._head.tags_words
        require(is_tagger, f"{self.pretrained.name} is not a tagger, so it finds no entities")
        marks_entities = names_entities(self.labels) or "O" in self.labels
        require(marks_entities, f"tags such as {list(self.labels[:3])} do not mark entities, as B-PER and O would")
        results = self._tagger.entities(as_strings(texts), self._limit, batch_size)
        return results[0] if isinstance(texts, str) else results

    def answer(
        self,
        question: str | Iterable[str],
        context: str | Iterable[str],
        *,
        may_abstain: bool | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """The `Answer` to a question in a context of any length. A list of either, or of both, gives a list.

        With `may_abstain`, the answer is empty if the model finds none. That is the default for a model that is known
        to have learned from unanswerable questions.
        """
        if self._head is None or not self._head.finds_answers:
            raise InputError(f"{self.pretrained.name} has no head that answers questions. Train one with the config qa")
        questions, contexts = as_pairs(question, context)
        require(all(map(str.strip, questions)), "a question must not be empty")
        may_abstain = self._head.may_abstain if may_abstain is None else may_abstain
        results: list[Answer] = []
        for start in range(0, len(questions), CHUNK_TEXTS):
            chunk = slice(start, start + CHUNK_TEXTS)
            results += answers(self._runner, questions[chunk], contexts[chunk], self._limit, may_abstain, batch_size)
        return results[0] if isinstance(question, str) and isinstance(context, str) else results

    def export(
        self, folder: str | os.PathLike, *, onnx: bool = False, int8: bool = False, public: bool = False
    ) -> list[str]:
        """Writes a new folder in Hugging Face's format, or publishes to hf://OWNER/NAME. It returns notes.

        `onnx` adds `onnx/model.onnx`, and `int8` quantises that file. A new repository is private unless `public`.
        """
        return export(self.pretrained, os.fspath(folder), onnx, int8, public).notes

    @cached_property
    def _runner(self) -> InferenceRunner:
        return self._given_runner or InferenceRunner(self.pretrained, self._dtype)

    @cached_property
    def _filling_runner(self) -> InferenceRunner:
        """A replaced-token detector predicts no tokens, so the generator that was trained beside it fills masks."""
        generator = self.pretrained.generator
        return self._runner if generator is None else InferenceRunner(generator, self._dtype)

    @cached_property
    def _tagger(self) -> Tagger:
        return Tagger(self._runner)

    @property
    def _limit(self) -> int:
        """`max_length`, which is checked at each use because the user may set it."""
        require(self.max_length >= MIN_LENGTH, f"max_length must be at least {MIN_LENGTH}, got {self.max_length}")
        return self.max_length

    def _with_states(self, texts: Iterable[str], role: str) -> Iterator[tuple[int, TextStates]]:
        """For the search package: each text's number, and its dense vector with its tokens' states, in no order."""
        embedder = Embedder(self.pretrained, self._limit, role)
        sequences = self._sequences([embedder.prompt + text for text in texts], limit=embedder.limit)
        return embedder.with_states(self._runner, sequences)

    def _classify(self, items: list[Any], batch_size: int | None) -> list[Prediction]:
        examples = [as_strings(item) for item in items]
        if not examples:
            return []
        self._check_text_counts(examples)
        columns = zip(*examples, strict=True)
        logits = self._logits(self._sequences(*columns), batch_size)
        assert self._head is not None
        return predictions(logits, self.labels, self._head.problem_type)

    def _classify_by_name(self, texts: list[str], labels: list[str], batch_size: int | None) -> list[Prediction]:
        def pair_logits(first: list[str], second: list[str]) -> np.ndarray:
            return self._logits(self._sequences(first, second), batch_size)

        return predictions(logits_by_name(self, texts, labels, pair_logits, batch_size), labels)

    def _check_text_counts(self, examples: list[list[str]]) -> None:
        """The examples must all be single texts or all be pairs, like those that the model was trained on."""
        counts = {len(texts) for texts in examples}
        require(counts in ({1}, {2}), "give texts, or (text, text) pairs")
        trained_count = self.pretrained.texts
        if trained_count and counts != {trained_count}:
            if trained_count == 2:
                trained_on = "pairs: give a list of (text, text), or --pairs"
            else:
                trained_on = "single texts, not pairs"
            raise InputError(f"{self.pretrained.name} was trained on {trained_on}")

    def _tag(self, items: list[Any], batch_size: int | None) -> list[list[Tagged]]:
        return self._tagger.tag([as_words(item) for item in items], self._limit, batch_size)

    def _sequences(self, *columns: Sequence[str], limit: int | None = None) -> list[EncodedSequence]:
        """Encodes one column of texts, or two columns as pairs. It counts those that are cut off."""
        limit = limit or self._limit
        encoded = [self.pretrained.tokenizer.encode(column) for column in columns]
        sequences = [make_sequence(self._vocabulary, limit, *ids) for ids in zip(*encoded, strict=True)]
        cut_off = sum(sequence.truncated for sequence in sequences)
        if cut_off:
            self.truncated += cut_off
            message = f"{cut_off:,} of {len(sequences):,} texts were cut off at {limit:,} tokens"
            warnings.warn(message, TruncationWarning, stacklevel=3)
        return sequences

    def _windows(self, query: str, documents: Sequence[str]) -> tuple[list[EncodedSequence], list[int]]:
        """Pairs the query with each window of each document. It also returns the document's index for each pair."""
        [query_ids] = self.pretrained.tokenizer.encode([query])
        sequences = []
        owners = []
        for owner, ids in enumerate(self.pretrained.tokenizer.encode(documents)):
            for window in pair_windows(self._vocabulary, self._limit, query_ids, ids):
                sequences.append(window.sequence)
                owners.append(owner)
        return sequences, owners

    def _logits(self, sequences: Sequence[EncodedSequence], batch_size: int | None) -> np.ndarray:
        """The classifier's logits `[len(sequences), labels]`."""
        assert self._head is not None and self._head.pooling
        if not sequences:
            return np.zeros((0, len(self.labels)), np.float32)
        return self._runner.pooled(sequences, self.max_length, self._head.pooling, classify=True, rows=batch_size)


@contextmanager
def reporting_truncation(model: Model, monitor: Monitor) -> Iterator[None]:
    """Reports the number of truncated texts once, at the end, instead of a warning for each chunk."""
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        yield
    if model.truncated:
        monitor.note(f"{model.truncated:,} text(s) were cut off at {model.max_length:,} tokens.")
