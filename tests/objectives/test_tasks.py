"""Each task's packed, sharded step against a plain loss over unpacked examples."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from helpers import BERT, CLS, SEP, T5, VOCABULARY, assert_close, random_params, split
from jax_mlm.models.arrays import pad_axis
from jax_mlm.models.config import Execution
from jax_mlm.models.heads import ClassifierConfig
from jax_mlm.objectives.finetuning.task import TaskSpec
from jax_mlm.objectives.registry import OBJECTIVES
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.text.examples import DatasetStats, Example
from jax_mlm.training.step import TrainStep

A, B, C, D, E, F = (np.arange(4 + n, 6 + n + n % 3) for n in range(6))
LENGTH = 16
entropy = optax.softmax_cross_entropy_with_integer_labels


def train_step_for(kind, examples, devices, model=None):
    labels = tuple(sorted({label for example in examples for label in example.labels}))
    if kind == "tag":
        head = ClassifierConfig((), pooling=None, activation=None, norm=False)
    else:
        head = ClassifierConfig((), pooling="first", activation="tanh", norm=False)
    stats = DatasetStats(labels, fewest=1, most=max(len(example.texts) for example in examples))
    model = model or replace(T5 if kind == "seq2seq" else BERT, layers=1)
    config = OBJECTIVES[kind].Config()
    task_class = OBJECTIVES[kind].variant(config, stats)
    vocabulary = replace(VOCABULARY, middle=(SEP,), pair_type=1)
    task = task_class(config, model, vocabulary, LENGTH, TaskSpec(stats, len(examples) + 1, head))
    mesh = make_mesh(MeshConfig(min(devices, 2)), jax.devices()[:devices])
    return TrainStep(task, Execution(), OptimizerConfig(), mesh)


def step(train_step, examples, microbatches):
    batch = train_step.objective.collate(examples)
    missing = 8 - len(batch["tokens"])
    for name, array in batch.items():
        batch[name] = pad_axis(array, 0, 0, missing, fill=-1 if name == "sequence" else 0)
    batch["index"] = np.arange(16, dtype=np.uint32).reshape(8, 2)
    params = random_params(train_step.model_def)
    term = train_step.objective.scored_term
    grads, totals = jax.jit(train_step.gradients)(params, split(batch, microbatches), 0, 0.0, microbatches)
    return jax.device_get((totals[f"loss/{term}"] / totals[f"weight/{term}"], grads))


def states(model, inputs):
    """One padded row per text or pair: the hidden states, and the attention mask."""
    tokens, types, mask = np.zeros((3, len(inputs), LENGTH), int)
    for row, texts in enumerate(inputs):
        ids = [CLS, *(token for text in texts for token in (*text, SEP))]
        tokens[row, : len(ids)] = ids
        types[row, len(texts[0]) + 2 :] = 1
        mask[row, : len(ids)] = 1
    return model(tokens, mask, types=types), mask


def scores(model, inputs):
    return model.classifier(states(model, inputs)[0][:, 0])


def embedding_loss(model):
    hidden, mask = states(model, [[text] for text in (A, A, B, C, D, E, F)])
    vectors = (hidden * mask[..., None]).sum(1)
    vectors /= jnp.linalg.norm(vectors, axis=-1, keepdims=True)
    # C and D both answer A, and C counts once although three examples have it.
    logits = 20 * vectors[:3] @ vectors[3:].T - 1e9 * np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]])
    return entropy(logits, np.array([0, 1, 0])).mean()


def listwise_loss(model):
    logits = scores(model, [(A, B), (A, C), (A, D), (E, F), (E, A)])[:, 0]
    return -(jax.nn.log_softmax(logits[:3])[0] + jax.nn.log_softmax(logits[3:])[0]) / 2


def tagging_loss(model):
    hidden, _ = states(model, [[np.concatenate([A, B, C])], [D]])
    word_states = hidden[np.array([0, 0, 0, 1]), np.array([1, 3, 6, 1])]
    return entropy(model.classifier(word_states), np.array([0, 1, 1, 0])).mean()


def seq2seq_loss(model):
    tokens = np.array([[*A, SEP, 0], [*B, SEP]])
    targets = np.array([[*E, SEP], [*D, SEP, 0]])
    hidden = model.decode(model(tokens, tokens > 0), (tokens > 0) * 1, np.pad(targets[:, :-1], ((0, 0), (1, 0))))
    return entropy(model.logits(hidden), targets).mean(where=targets > 0)


PAIRS = [(A, B), (C, D), (A, D), (F, E)]
TRIPLES = [Example([A, C, E]), Example([A, D, C]), Example([B, C, F])]


def labelled(*labels):
    return [Example(pair, [label]) for pair, label in zip(PAIRS, labels, strict=True)]


CASES = {
    "classes": (
        "classify",
        labelled("10", "9", "9", "2"),
        lambda m: entropy(scores(m, PAIRS), np.array([2, 1, 1, 0])).mean(),
    ),
    "numbers": (
        "classify",
        labelled("0.5", "2", "1", "0"),
        lambda m: ((scores(m, PAIRS)[:, 0] - np.array([0.5, 2, 1, 0])) ** 2).mean(),
    ),
    "grades": (
        "rerank",
        labelled("2", "0", "1", "0"),
        lambda m: optax.sigmoid_binary_cross_entropy(scores(m, PAIRS)[:, 0], np.array([1, 0, 0.5, 0])).mean(),
    ),
    "lists": ("rerank", [Example([A, B, C, D]), Example([E, F, A])], listwise_loss),
    "tags": ("tag", [Example([A, B, C], "xyy"), Example([D], "x")], tagging_loss),
    "embeddings": ("embed", TRIPLES, embedding_loss),
    "texts": ("seq2seq", [Example([A, E]), Example([B, D])], seq2seq_loss),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.several_devices
def test_microbatches_on_four_devices_give_the_plain_loss_and_gradient(case):
    kind, examples, plain = CASES[case]
    train_step = train_step_for(kind, examples, 4)
    loss_and_gradient = jax.jit(jax.value_and_grad(lambda params: plain(train_step.model_def.bind(params))))
    expected = loss_and_gradient(random_params(train_step.model_def))
    assert_close(step(train_step, examples, 2), expected, 1e-4)


@pytest.mark.several_devices
def test_cached_and_uncached_contrastive_gradients_agree_under_dropout():
    model = replace(BERT, layers=1, dropout=0.2, attention_dropout=0.2)
    uncached = step(train_step_for("embed", TRIPLES, devices=1, model=model), TRIPLES, microbatches=1)
    cached = step(train_step_for("embed", TRIPLES, devices=2, model=model), TRIPLES, microbatches=4)
    assert_close(cached, uncached)
    assert np.abs(uncached[1]["encoder.layers.0.mlp.up.kernel"]).max() > 1e-3
