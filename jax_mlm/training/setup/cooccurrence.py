"""`train.cooccurrence_start`: token embeddings that start from the corpus's counts, and not at random.

A short run sees most tokens only a few times, whereas counting a large corpus takes seconds. Half of each embedding
says which neighbours a token has, and so what part it plays in a sentence. The other half says which passages it is
in, and so what it is about. Each half factorises pointwise mutual information (Levy and Goldberg, 2014).
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.experimental import multihost_utils

from jax_mlm.data.cache.format import Tokens
from jax_mlm.models import Params, unit
from jax_mlm.optim.optimizers import TABLE
from jax_mlm.parallel.sharding import on_devices
from jax_mlm.svd import singular_vectors
from jax_mlm.training.setup.job import Job

HEAD_SCALE = "token_head.norm.scale"
TOKENS_PER_WEIGHT = 8  # So many tokens are counted for each weight of the table.
PASSAGE_TOKENS = 128
FREQUENCY_POWER = 0.35  # The counts of frequent tokens are surer, so they weigh more.
SPARE_VECTORS = 16
POWER_STEPS = 2
NOISE = 0.33  # A random part of this relative length keeps tokens with the same contexts apart.


def counted_vectors(job: Job) -> np.ndarray | None:
    """The corpus's `token_vectors`, if this run starts from them. All hosts call it together."""
    config = job.config
    if not config.train.cooccurrence_start or config.init_from or job.resumed:
        return None
    shape = config.model.padded_vocab, config.model.table_width
    vectors = np.zeros(shape, np.float32)
    if job.hosts.is_main:  # Another host's rounding could give other singular vectors.
        vectors = token_vectors(job.corpus.sample(TOKENS_PER_WEIGHT * vectors.size), *shape)
    job.hosts.barrier("counted")
    return multihost_utils.broadcast_one_to_all(vectors) if job.hosts.count > 1 else vectors


def with_vectors(params: Params, vectors: np.ndarray) -> Params:
    """The random `params`, with a table that is made from `vectors [vocabulary, width]`."""
    shardings = {name: params[name].sharding for name in (TABLE, HEAD_SCALE)}
    replacements = jax.jit(_parameters, out_shardings=shardings)
    return params | replacements(params[TABLE], on_devices(vectors, shardings[TABLE]))


def _parameters(random_table: Array, vectors: Array) -> Params:
    """Both arguments are `[vocabulary, width]`. The table keeps its spread, and the mean that `init=local` gives it."""
    mean = random_table.mean(0)
    noise = random_table - mean
    length = jnp.linalg.norm(noise, axis=1).mean()
    table = mean + length * unit(unit(vectors) + NOISE * unit(noise))
    # With this scale the logits have a spread of 1, so the head can use the table before that has grown.
    return {TABLE: table, HEAD_SCALE: jnp.full(table.shape[1], 1 / length)}


def token_vectors(blocks: Sequence[Tokens], vocabulary: int, width: int) -> np.ndarray:
    """Float32 `[vocabulary, width]`. Unseen tokens get zeros, as do the columns that the counts cannot fill."""
    tokens = np.concatenate([block.tokens for block in blocks]).astype(np.int32)
    passages = _passage_numbers(np.concatenate([block.lengths for block in blocks]))
    in_passages = _association(tokens, passages, (vocabulary, passages[-1] + 1))

    is_pair = passages[:-1] == passages[1:]
    before = _association(tokens[:-1][is_pair], tokens[1:][is_pair], (vocabulary, vocabulary))
    neighbours = scipy.sparse.hstack([before, before.T], "csr")

    half = width // 2
    return np.hstack([_factor(neighbours, half), _factor(in_passages, width - half)])


def _passage_numbers(lengths: np.ndarray) -> np.ndarray:
    """The passage of each token, if documents of these `lengths` are cut every `PASSAGE_TOKENS`."""
    positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return np.cumsum(positions % PASSAGE_TOKENS == 0, dtype=np.int32) - 1


def _association(tokens: np.ndarray, contexts: np.ndarray, shape: tuple[int, int]) -> "scipy.sparse.csr_array":
    """`[tokens, contexts]`: log(1 + observed / expected) for each pair, weighted by a power of the expected count."""
    counts = scipy.sparse.csr_array((np.ones(len(tokens), np.float32), (tokens, contexts)), shape).tocoo()
    expected = counts.sum(1)[counts.row] * counts.sum(0)[counts.col] / max(len(tokens), 1)
    counts.data = np.log1p(counts.data / expected) * expected**FREQUENCY_POWER
    return counts.tocsr()


def _factor(association: "scipy.sparse.csr_array", width: int) -> np.ndarray:
    """`[tokens, width]` from `[tokens, contexts]`. The rows have about the length 1, whatever a token's frequency."""
    vectors = singular_vectors(association.T, width, SPARE_VECTORS, POWER_STEPS)
    is_seen = np.diff(association.indptr) > 0
    factor = np.zeros((len(vectors), width), np.float32)
    if is_seen.any():
        rows = vectors[is_seen]
        rows /= np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12
        factor[is_seen, : rows.shape[1]] = rows - rows.mean(0)
    return factor
