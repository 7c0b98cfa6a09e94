"""Latent semantic analysis (Deerwester et al., 1990), as a teacher and as the starting weights of a new encoder."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import helmert

from jax_mlm.models import ModelConfig, Params
from jax_mlm.search.keywords import idf
from jax_mlm.search.scores import unit
from jax_mlm.search.terms import Analyser, detected_language
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import require

# The randomised decomposition takes this many more axes than it keeps, and refines them this often.
SPARE_AXES = 64
POWER_STEPS = 3
IDF_POWER = 0.75  # The length of a term's vector is its inverse document frequency to this power.
LONGEST = 0.9  # The longest vector, in a row of length 1.


def main_axes(matrix: sparse.csr_array, count: int) -> np.ndarray:
    """`[terms, at most count]` for `matrix [documents, terms]`, in which each document counts alike.

    It is a randomised singular value decomposition (Halko et al., 2011, arXiv:0909.4061).
    """
    lengths = np.sqrt((matrix**2).sum(1))
    matrix = matrix.multiply(1 / (lengths[:, None] + 1e-9)).tocsr()
    count = max(min(count, min(matrix.shape) // 2), 1)  # With all the axes, no two terms would be alike.
    basis = np.random.default_rng(0).standard_normal((matrix.shape[0], count + SPARE_AXES), np.float32)
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    projected = matrix.T @ basis
    _, eigenvectors = np.linalg.eigh(projected.T @ projected)  # In rising order of their eigenvalues.
    axes = projected @ eigenvectors[:, ::-1][:, :count]
    return unit(axes.T).T


def topic_start(
    texts: Sequence[str], tokenizer: Tokenizer, model: ModelConfig, shapes: Params, language: str | None
) -> Params:
    """Weights with which the mean of an encoder's states is the sum of its text's term vectors.

    A norm would give every token the same length, and so the same importance. So two entries of each embedding only
    fill it up to a fixed length, and the last norm's scale removes them. The residual branches start at zero.
    """
    plain = model.norm_placement == "pre" and not (model.has_position_table or model.token_types or model.convolution)
    problem = "without init_from, adapting needs our encoder with its default norms, positions and embedding width"
    require(plain and not model.encoder and model.table_width == model.width, problem)
    # Of the width, two entries are the filling, and one dimension is lost by making the others add up to 0.
    vectors = _token_vectors(texts, tokenizer, model.width - 3, language or detected_language(texts))
    table = np.zeros(shapes["embeddings.tokens"].shape, np.float32)
    # In Helmert's basis a row's entries add up to 0, so a norm's centring changes nothing.
    table[: len(vectors), :-2] = vectors @ helmert(model.width - 2)[: vectors.shape[1]]
    table[:, -2:] = np.sqrt((1 - np.square(table).sum(1, keepdims=True)) / 2) * [1, -1]
    branches = [name for name in shapes if name.endswith(("attention.output.kernel", "mlp.down.kernel"))]
    scale = (np.arange(model.width) < model.width - 2).astype(np.float32)
    zeros = {name: np.zeros(shapes[name].shape, np.float32) for name in branches}
    return zeros | {"embeddings.tokens": table, "encoder.final_norm.scale": scale}


def _token_vectors(texts: Sequence[str], tokenizer: Tokenizer, size: int, language: str) -> np.ndarray:
    """`[vocabulary, at most size]`. Tokens with the same stem share a vector, and that of a stop word is zero."""
    analyser = Analyser(language)
    vocabulary = tokenizer.vocabulary
    ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special)
    term_numbers: dict[str, int] = {}
    terms_of_tokens = []
    for token in ordinary:
        terms = analyser.content_terms(tokenizer.decode([token]))
        terms_of_tokens.append([term_numbers.setdefault(term, len(term_numbers)) for term in terms])
    require(term_numbers, "the tokenizer has no whole word. Raise model.vocab_size")

    token_terms = _counts(ordinary, terms_of_tokens, (vocabulary.size, len(term_numbers)))
    text_tokens = _counts(np.arange(len(texts)), tokenizer.encode(texts), (len(texts), vocabulary.size))
    text_terms = text_tokens @ token_terms
    weights = idf((text_terms > 0).sum(0), len(texts)).astype(np.float32)
    term_directions = unit(main_axes(text_terms.log1p().multiply(weights), size))
    vectors = token_terms @ (term_directions * weights[:, None] ** IDF_POWER)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return LONGEST * vectors / np.maximum(lengths, weights.max() ** IDF_POWER)


def _counts(rows: np.ndarray, columns: Sequence, shape: tuple[int, int]) -> sparse.csr_array:
    """How often each of the `rows` has each column in its list."""
    row_numbers = np.repeat(rows, [len(listed) for listed in columns])
    column_numbers = np.concatenate(columns).astype(int)
    return sparse.csr_array((np.ones(len(row_numbers), np.float32), (row_numbers, column_numbers)), shape)
