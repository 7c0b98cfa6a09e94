"""Using a trained model."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from jax_mlm.data.readers.fields import SURROGATE
from jax_mlm.errors import require
from jax_mlm.hub.pretrained import Pooling, Pretrained, blueprint_of
from jax_mlm.models.config import Execution
from jax_mlm.models.heads import pool
from jax_mlm.models.params import Params
from jax_mlm.runs.batching import Packed, pack, slots
from jax_mlm.runs.filling import Candidate, Filler
from jax_mlm.training.devices import compute_dtype

CHUNK_TEXTS = 8192
MIN_LENGTH = 8  # Room for a pair's special tokens and some text.
BATCH_PLACES = {"cpu": 2048}  # Elsewhere 16,384.


@dataclass(frozen=True)
class Ranked:
    """A document's place in the list that was given, and its raw logit."""

    index: int
    score: float


class TruncationWarning(UserWarning):
    """Some texts were longer than the model's limit."""


class Model:
    """What `load` returns.

    Attributes:
        module: the Flax NNX module. Call it on `(tokens, segments)` for hidden states.
        tokenizer: its `tokenizers.Tokenizer`.
        max_length: the tokens at which a text is cut off.
        truncated: how many texts have been cut off so far.
    """

    def __init__(self, pretrained: Pretrained, dtype: str) -> None:
        self._pretrained, self._dtype = pretrained, dtype
        execution = Execution(compute_dtype(dtype, jax.local_devices()[0]))
        self._blueprint = blueprint_of(pretrained.config, pretrained.heads, execution)
        self._params = jax.device_put(pretrained.params)
        self._filler = Filler(pretrained, self._blueprint, self._params)
        self._pooled = jax.jit(self._pool, static_argnames=("mode", "classify"))
        self.tokenizer = tokenizers.Tokenizer.from_str(pretrained.tokenizer.backend.to_str())
        self.max_length, self.truncated = pretrained.max_length, 0

    @cached_property
    def module(self) -> Any:
        return self._blueprint.bind(self._params)

    @cached_property
    def _generator(self) -> "Model | None":
        generator = self._pretrained.generator
        return None if generator is None else Model(generator, self._dtype)

    def fill(self, text: str, top_k: int = 5) -> list[list[Candidate]]:
        """For each `[MASK]` (or the tokenizer's own mask token, or a sentinel) in `text`, the best candidates."""
        return (self._generator or self)._filler.fill(_strings([text])[0], top_k)

    def generate(self, texts: str | Iterable[str], max_tokens: int = 64) -> Any:
        """An encoder-decoder's greedy output: a string for a string, and a list for a list."""
        require(self._pretrained.config.decoder_layers, f"{self._pretrained.name} has no decoder; generate needs a T5")
        require(max_tokens >= 1, f"max_tokens must be at least 1, got {max_tokens}")
        outputs = self._filler.generate([encoding.ids for encoding in self._encode(_strings(texts))], max_tokens)
        return outputs[0] if isinstance(texts, str) else outputs

    def embed(self, texts: str | Iterable[str]) -> np.ndarray:
        """Float32 `[len(texts), width]`: the mean over tokens, or what a sentence-transformers folder says."""
        pooling = self._pretrained.pooling or Pooling()
        require(pooling.refusal is None, f"{self._pretrained.name} cannot embed here: {pooling.refusal}")
        inputs = [pooling.prompt + text for text in _strings(texts)]
        vectors = self._run([text.lower() for text in inputs] if pooling.lowercase else inputs, pooling.mode, False)
        if pooling.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Iterable[str]) -> list[Ranked]:
        """A cross-encoder's ranking of `documents`, best first."""
        head = self._pretrained.heads.classifier
        require(
            head and head.pooling and len(head.labels) == 1,
            f"{self._pretrained.name} is no reranker: that needs a sequence classifier with one output, such as "
            "cross-encoder/ms-marco-MiniLM-L6-v2",
        )
        [query] = _strings([query])
        scores = self._run([(query, text) for text in _strings(documents)], str(head and head.pooling), True)[:, 0]
        return [Ranked(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")]

    def _encode(self, inputs: Sequence[Any]) -> list[tokenizers.Encoding]:
        backend = self._pretrained.tokenizer.backend
        require(self.max_length >= MIN_LENGTH, f"max_length must be at least {MIN_LENGTH}, got {self.max_length}")
        backend.enable_truncation(self.max_length)
        try:
            encodings = backend.encode_batch_fast(inputs)
        finally:
            backend.no_truncation()
        if cut := sum(bool(encoding.overflowing) for encoding in encodings):
            self.truncated += cut
            message = f"{cut:,} of {len(inputs):,} texts were cut off at {self.max_length:,} tokens"
            warnings.warn(message, TruncationWarning, stacklevel=4)
        return encodings

    def _run(self, inputs: Sequence[Any], mode: str, classify: bool) -> np.ndarray:
        config, pad = self._pretrained.config, self._pretrained.tokenizer.vocabulary.pad
        out = np.zeros((len(inputs), 1 if classify else config.width), np.float32)
        budget = BATCH_PLACES.get(jax.default_backend(), 16_384)
        for start in range(0, len(inputs), CHUNK_TEXTS):
            batches = pack(self._encode(inputs[start : start + CHUNK_TEXTS]), budget, self.max_length, pad)
            results = [(texts, self._pooled(self._params, batch, mode, classify)) for texts, batch in batches]
            for texts, result in results:
                out[start + np.array(texts)] = np.asarray(result)[: len(texts)]
        return out

    def _pool(self, params: Params, batch: Packed, mode: str, classify: bool) -> jax.Array:
        module, config = self._blueprint.bind(params), self._pretrained.config
        # With a single type there is nothing to tell a pair's two texts by.
        encode = partial(module, types=batch.types) if config.token_types > 1 else module
        pooled = pool(encode(batch.tokens, batch.owners + 1), jnp.asarray(batch.owners), slots(batch), mode)
        return module.classifier(pooled) if classify else pooled


def _strings(texts: str | Iterable[str]) -> list[str]:
    texts = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(texts):
        require(isinstance(text, str), f"text {number} is {type(text).__name__}, not a string")
        require(not SURROGATE.search(text), f"text {number} is not valid Unicode; is the terminal not set to UTF-8?")
    return texts
