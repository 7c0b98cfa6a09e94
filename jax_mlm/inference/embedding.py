"""Turning texts into vectors as a model's pooling says: with its prompt, its limits and its form of result."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.models import Pooling, Pretrained
from jax_mlm.text.examples import EncodedSequence, padded_query
from jax_mlm.utils import require

MIN_LENGTH = 8  # Room for a pair's special tokens and some text.


class TextStates(NamedTuple):
    """A text's dense `vector [size]`, with the `ids [tokens]` and `states [tokens, width]` after its prompt."""

    vector: np.ndarray
    ids: np.ndarray
    states: np.ndarray


class Embedder:
    """Embeds texts in one role. Each must begin with `prompt`, and be cut to `limit` tokens."""

    def __init__(self, model: Pretrained, limit: int, role: str | None, prompt_name: str | None = None) -> None:
        self.model = model
        self.pooling = model.pooling or Pooling()
        require(self.pooling.refusal is None, f"{model.name} cannot embed here: {self.pooling.refusal}")
        require(role in (None, "query", "document"), f"role must be query or document, got {role!r}")
        self.prompt = self._prompt(role if prompt_name is None else prompt_name)
        self._prompt_length = model.tokenizer.prompt_length(self.prompt)
        self._padded_length = self.pooling.query_padding if role == "query" else 0
        self.limit = max(self._limit_for(role, limit), self._padded_length)
        self._row_limit = max(self.limit, MIN_LENGTH)

    def _prompt(self, name: str | None) -> str:
        pooling = self.pooling
        if name is None:
            return pooling.prompt
        prompts = {"query": pooling.query_prefix, "document": pooling.document_prefix} | pooling.other_prompts
        require(name in prompts, f"the model has no prompt {name!r}, only {list(prompts)}")
        return prompts[name]

    def _limit_for(self, role: str | None, limit: int) -> int:
        """A model may have a limit for each role. A limit that the user has set wins over it."""
        if role is None or limit != self.model.max_length:
            return limit
        role_limit = self.pooling.query_length if role == "query" else self.pooling.document_length
        return min(role_limit or limit, self.model.config.max_positions)

    def pieces(self, runner: InferenceRunner, sequences: Sequence[EncodedSequence], rows: int | None) -> list[Any]:
        """Pieces of the result, which `joined` puts together."""
        sequences = self._prepared(sequences)
        if self.pooling.form == "sparse":
            return runner.terms(sequences, self._row_limit, rows)
        if self.pooling.form == "tokens":
            return runner.token_vectors(sequences, self._row_limit, rows)
        return [self._finished(runner.pooled(sequences, self._row_limit, self.pooling.mode, classify=False, rows=rows))]

    def joined(self, pieces: list[Any]) -> Any:
        """An array without rows comes first, so that the result has the right width even if there is no text."""
        config = self.model.config
        if self.pooling.form == "sparse":
            no_rows = scipy.sparse.csr_array((0, config.vocab_size), dtype=np.float32)
            return scipy.sparse.vstack([no_rows, *pieces], "csr")
        if self.pooling.form == "dense":
            no_rows = np.zeros((0, self.pooling.size(config.width)), np.float32)
            return np.concatenate([no_rows, *pieces])
        return pieces

    def with_states(
        self, runner: InferenceRunner, sequences: Sequence[EncodedSequence]
    ) -> Iterator[tuple[int, TextStates]]:
        """For a dense model: each sequence's number and its states, in no order."""
        sequences = self._prepared(sequences)
        for number, vector, states in runner.pooled_with_states(sequences, self._row_limit, self.pooling.mode):
            ids = sequences[number].ids
            start = min(self._prompt_length, len(ids) - 1)  # The prompt may fill the whole sequence.
            yield number, TextStates(self._finished(vector), ids[start:], states[start:])

    def _prepared(self, sequences: Sequence[EncodedSequence]) -> list[EncodedSequence]:
        skip = 0 if self.pooling.include_prompt else self._prompt_length
        vocabulary = self.model.tokenizer.vocabulary
        return [padded_query(vocabulary, sequence._replace(skip=skip), self._padded_length) for sequence in sequences]

    def _finished(self, vectors: np.ndarray) -> np.ndarray:
        """`[..., size]`, normalised and cut if the model says so."""
        if self.pooling.normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[..., : self.pooling.truncate_dim]
