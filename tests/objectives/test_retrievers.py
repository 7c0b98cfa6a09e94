"""The packed, sharded steps of SPLADE, late interaction and Matryoshka against plain losses over padded texts."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import BERT, CLS, MASK, SEP, VOCABULARY, assert_close, random_params, split
from jax_mlm.models import ClassifierConfig, Execution
from jax_mlm.models.arrays import pad_axis
from jax_mlm.objectives.finetuning.task import TaskSpec
from jax_mlm.objectives.registry import OBJECTIVES
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.text.examples import DatasetStats, Example
from jax_mlm.training.step import TrainStep

A, B, C, D, E, F = (np.arange(4 + n, 6 + n + n % 3) for n in range(6))
EXAMPLES = [Example([A, C, E]), Example([A, D, C]), Example([B, C, F])]
LENGTH = 48
HEAD = ClassifierConfig((), "first", "tanh", False)  # A retriever does not use it.


def encoded(model, texts, padding=0):
    tokens, mask = np.zeros((2, len(texts), LENGTH), int)
    for row, text in enumerate(texts):
        ids = [CLS, *text, SEP, *[MASK] * (padding - len(text) - 2)]
        tokens[row, : len(ids)] = ids
        mask[row, : len(ids)] = 1
    return model(tokens, mask), mask[..., None]


def choice(logits):
    """C and D both answer A, and C counts once although three examples have it."""
    others = 1e9 * np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    return optax.softmax_cross_entropy_with_integer_labels(logits - others, np.array([0, 1, 0])).mean()


def unit(x):
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def splade(model):
    hidden, mask = encoded(model, [A, A, B, C, D, E, F])
    weights = (jnp.log1p(jax.nn.relu(model.logits(hidden))) * mask).max(1)
    penalty = (weights[:3].mean(0) ** 2).sum() + (weights[3:].mean(0) ** 2).sum()
    return choice(weights[:3] @ weights[3:].T) + 0.5 * 0.25 * penalty  # Half-way up the ramp, it counts a quarter.


def colbert(model):
    (queries, _) = encoded(model, [A, A, B], 32)
    (documents, mask) = encoded(model, [C, D, E, F])
    queries, documents = (unit(model.dense[0](x)) for x in (queries[:, :32], documents))
    cosines = jnp.einsum("qid,njd->qinj", queries, documents) - 9 * (1 - mask[..., 0])
    return choice(cosines.max(-1).sum(1))


def matryoshka(model):
    hidden, mask = encoded(model, [A, A, B, C, D, E, F])
    vectors = [unit((hidden * mask).sum(1)[:, :size]) for size in (4, 8, 16)]
    return sum(choice(20 * x[:3] @ x[3:].T) for x in vectors) / 3


@pytest.mark.parametrize(
    ("kind", "keys", "plain"),
    [
        ("splade", {"sparsity": 0.5}, splade),
        ("colbert", {"vector_size": 8}, colbert),
        ("embed", {"matryoshka": (4, 8)}, matryoshka),
    ],
    ids=["splade", "colbert", "matryoshka"],
)
@pytest.mark.several_devices
def test_microbatches_on_four_devices_give_the_plain_gradient(kind, keys, plain):
    cls = OBJECTIVES[kind]
    mesh = make_mesh(MeshConfig(2), jax.devices()[:4])
    spec = TaskSpec(DatasetStats(most=3), batch_size=4, head=HEAD)
    task = cls(cls.Config(**keys), replace(BERT, layers=1), VOCABULARY, LENGTH, spec)
    train_step = TrainStep(task, Execution(), OptimizerConfig(), mesh)
    batch = task.collate(EXAMPLES)
    missing = 8 - len(batch["tokens"])
    for name, array in batch.items():
        batch[name] = pad_axis(array, 0, 0, missing, fill=-1 if name == "sequence" else 0)
    batch["index"] = np.arange(16, dtype=np.uint32).reshape(8, 2)
    params = random_params(train_step.model_def)
    grads, _ = jax.jit(train_step.gradients)(params, split(batch, 2), 0, 1 / 6, 2)
    assert_close(grads, jax.jit(jax.grad(lambda p: plain(train_step.model_def.bind(p))))(params), 1e-4)
    assert np.abs(grads["encoder.layers.0.mlp.up.kernel"]).max() > 1e-3
