"""Fits a classifier's output layer to the labels, on what the encoder makes of the examples."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax.experimental import multihost_utils

from jax_mlm import linear
from jax_mlm.models import ClassifierHead, Execution, ModelDef, Params
from jax_mlm.parallel.sharding import on_devices
from jax_mlm.text.examples import Example
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import TrainingError, one_behind

PREFIX = "classifier."
# A head is fitted to a sample of the examples. Training then does more than a larger sample would.
SAMPLED_VECTORS = 2000
SAMPLED_VECTORS_PER_OUTPUT = 20
MOST_SAMPLED_VECTORS = 8000
CHUNK = 256  # The examples that are packed together.
DENSE_DEVIATION = 0.5  # At inputs of this size, an activation is still nearly linear.


class HeadFitter:
    """All hosts call its methods together. A `head` is a dictionary of the classifier's parameters, on the host."""

    def __init__(self, pipeline: ExamplePipeline, step: TrainStep) -> None:
        self.pipeline = pipeline
        self.step = step
        self.task = pipeline.task
        assert self.task.heads.classifier
        self.outputs = len(self.task.heads.classifier.labels)
        head_def = ModelDef(partial(ClassifierHead, config=self.task.heads.classifier), self.task.model, Execution())

        def features(head: Params, vectors: jax.Array) -> jax.Array:
            return head_def.bind({name: head[PREFIX + name] for name in head_def.shapes}).features(vectors)

        self._features = jax.jit(features)

    def sample(self) -> list[Example]:
        """Random training examples, and the labels' names."""
        labelled = self.pipeline.labelled
        wanted = np.clip(SAMPLED_VECTORS_PER_OUTPUT * self.outputs, SAMPLED_VECTORS, MOST_SAMPLED_VECTORS)
        examples = list(labelled.take(np.arange(min(wanted, labelled.per_epoch)))["examples"])
        # A tagged sentence gives a vector for each word. Those say less than as many texts, so there may be more.
        vectors = np.cumsum([len(self.task.head_targets(example)) for example in examples])
        return examples[: np.searchsorted(vectors, MOST_SAMPLED_VECTORS) + 1] + self.pipeline.names

    def vectors(self, params: Params, examples: Sequence[Example]) -> np.ndarray:
        """`[the examples' targets, width]`: what the classifier reads."""
        pieces = []
        for start in range(0, len(examples), CHUNK):
            chunk = examples[start : start + CHUNK]
            batch = self.task.collate(chunk)
            launched = (self.step.head_inputs(params, part) for part in self.pipeline.one_by_one(batch))
            rows = np.concatenate([jax.device_get(part) for part in one_behind(launched)])
            pieces.append(rows.reshape(-1, rows.shape[-1])[self.task.head_places(chunk, batch)])
        vectors = np.concatenate(pieces).astype(np.float32)
        if not np.isfinite(vectors).all():
            raise TrainingError("The model's outputs are not finite, so no head can be fitted to them")
        return vectors

    def targets(self, examples: Sequence[Example]) -> np.ndarray:
        """`[the examples' targets, outputs]`."""
        return np.concatenate([self.task.head_targets(example) for example in examples])

    def head_of(self, params: Params) -> Params:
        head = {name: array for name, array in params.items() if name.startswith(PREFIX)}
        return dict(multihost_utils.process_allgather(head, tiled=True))

    def features(self, head: Params, vectors: np.ndarray) -> np.ndarray:
        """What the output layer reads. The chunks have one size, so that this compiles once."""
        padded = np.pad(vectors, [(0, -len(vectors) % CHUNK), (0, 0)])
        chunks = padded.reshape(-1, CHUNK, vectors.shape[1])
        return np.concatenate([self._features(head, chunk) for chunk in chunks])[: len(vectors)]

    def with_output(self, head: Params, features: np.ndarray, targets: np.ndarray) -> Params:
        assert self.task.link
        kernel, bias = linear.fit(features, targets, self.task.link)
        return head | {f"{PREFIX}output.kernel": kernel, f"{PREFIX}output.bias": bias}

    def placed(self, params: Params, head: Params) -> Params:
        """The devices' `params` with the first host's `head`. Another host's may differ in its rounding."""
        if jax.process_count() > 1:
            head = multihost_utils.broadcast_one_to_all(head)
        shardings = self.step.shardings.params
        return params | {name: on_devices(array, shardings[name]) for name, array in head.items()}


def with_plain_hidden_layer(head: Params, vectors: np.ndarray) -> Params:
    """A head whose hidden layer only centres and scales `vectors [n, width]`, so that it loses nothing of them."""
    if f"{PREFIX}dense.kernel" not in head:
        return head
    deviation = np.sqrt(vectors.var(0).mean())
    gain = DENSE_DEVIATION / deviation if deviation else np.float32(1)
    plain = {
        f"{PREFIX}dense.kernel": gain * np.eye(vectors.shape[1], dtype=np.float32),
        f"{PREFIX}dense.bias": -gain * vectors.mean(0),
    }
    return {name: plain.get(name, array) for name, array in head.items()}
