"""The base classes of the fine-tuning objectives, whose rows are packed examples."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_mlm.intervals import Outcomes, means
from jax_mlm.linear import Link
from jax_mlm.metrics import as_number, check_known
from jax_mlm.models import ClassifierConfig, Encoder, ModelConfig, Params, Pooling, Pretrained, pooled, states, without
from jax_mlm.models.arrays import pad_to_multiple
from jax_mlm.objectives.base import Arrays, Objective, Totals
from jax_mlm.text.batch import AXES, Batch, Vocabulary
from jax_mlm.text.examples import DatasetStats, EncodedSequence, Example, SequencePacker, slot_order

LISTED_LABELS = 200
MOST_FITTED_LABELS = 1000  # Fitting a head with more outputs would take minutes.
TOKENS_PER_SLOT = 8  # A row holds at most `length / TOKENS_PER_SLOT` texts.


@dataclass(frozen=True)
class TaskSpec:
    """What a task needs besides its config."""

    stats: DatasetStats  # What the training examples hold.
    batch_size: int  # The number of examples in a step.
    head: ClassifierConfig  # The model family's classifier, with the labels that the starting model has, if any.
    pooling: Pooling | None = None  # How the starting model embeds, if it is an embedding model.
    prompt_length: Callable[[str], int] = len  # How many of a sequence's tokens a prefix takes.
    decode: Callable[[np.ndarray], str] = str  # The text of some token ids.


class Task(Objective):
    """A fine-tuning objective. A subclass needs `example_format`, `encode` and `losses`.

    Attributes:
        link: how the classifier's outputs are read. If it is set, a new head is fitted to `head_targets` before the
            first step. Otherwise it starts at random.
    """

    token_head = False
    scored_term: str = "examples"
    metric = "loss"  # The lowest loss is best. For any other metric, the highest value is best.
    fewest_epochs = 3
    link: Link | None = None

    def __init__(
        self,
        config: Any,
        model: ModelConfig,
        vocabulary: Vocabulary,
        length: int,
        spec: TaskSpec,
        teacher: Pretrained | None = None,
    ) -> None:
        self.spec = spec
        self.slots = length // TOKENS_PER_SLOT
        super().__init__(config, model, vocabulary, length, teacher)

    @classmethod
    def variant(cls, config: Any, stats: DatasetStats) -> type["Task"]:
        """The class to train with, for a task whose loss depends on what its training examples hold."""
        return cls

    @classmethod
    def run_keys(cls) -> set[str]:
        return {"evaluation.metric", "evaluation.folds", "data.label"}

    @classmethod
    def classes(cls, stats: DatasetStats) -> int:
        """Among how many answers the model chooses. With more of them, a run gets more steps and a higher rate."""
        return 2

    @classmethod
    def continues(cls, model: Pretrained) -> bool:
        return False

    @classmethod
    def inherited_settings(cls, model: Pretrained, given: Mapping[str, Any]) -> dict[str, Any]:
        return {}

    @classmethod
    def check_labels(cls, config: Any, counts: Counter[str]) -> None:
        """Raises an `InputError` if a new run's labels, with these counts, are probably not what the user meant."""

    def describe_labels(self, counts: Counter[str]) -> list[str]:
        """Lines that say what the labels were understood to be."""
        head = self.heads.classifier
        if not counts or head is None:
            return []
        if len(head.labels) == 1:
            scores = sorted(as_number(label) for label in counts)
            span = f"from {scores[0]:g} to {scores[-1]:g}"
            return [f"The labels are scores {span}, with {len(scores):,} different values."]
        listed = [f"{label} ({counts[label]:,})" for label in head.labels[:LISTED_LABELS]]
        if len(head.labels) > LISTED_LABELS:
            listed.append("...")
        return [f"{len(head.labels):,} labels: {', '.join(listed)}"]

    def check_source(self, path: str, stats: DatasetStats, validation: bool) -> None:
        """Raises an `InputError` if the examples of a source do not suit this run."""
        head = self.heads.classifier
        if head is None:
            return
        if len(head.labels) > 1:
            check_known(stats.labels, head.labels, path)
        else:
            for label in stats.labels:
                as_number(label)  # It refuses a label that is not a number.

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> tuple[list[EncodedSequence], dict[str, np.ndarray]]:
        """The sequences for the model, and arrays with an entry for each. The array "scored" holds the weights."""

    def collate(self, examples: Sequence[Example]) -> Batch:
        """Packs the examples into as many rows as they need. Each array of `encode` becomes `[rows, slots, ...]`."""
        sequences, arrays = self.encode(examples)
        batch = SequencePacker(sequences).pack(self.length, self.slots, self.vocabulary.pad)
        for name, array in arrays.items():
            # An empty slot has the sequence number -1, so it reads the zeros that are added here.
            padded = np.concatenate([array, np.zeros_like(array[:1])])
            batch[name] = padded[batch["sequence"]]
        return batch

    def prepare(self, keys: Array, batch: Batch, progress: Array | None) -> tuple[Arrays, Arrays]:
        return batch, {self.scored_term: batch["scored"]}

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes | None:
        """How the model did on each example of a held-out batch.

        `totals["predictions"]` is the statistic of that name, `[rows, ...]`, if `losses` returns it outside training.
        """
        return None

    @property
    def can_fit_head(self) -> bool:
        head = self.heads.classifier
        return bool(self.link and head and len(head.labels) <= MOST_FITTED_LABELS)

    def label_names(self) -> dict[str, str]:
        """For each label whose name is worth learning as an example of it, that name as a text."""
        return {}

    # The next three methods serve the fitting of a new head.

    def head_inputs(self, model: Encoder, inputs: Arrays, keys: Array | None = None) -> Array:
        """What the classifier reads: `[rows, slots, width]`, or for each token `[rows, length, width]`."""
        assert self.heads.classifier
        pooling = self.heads.classifier.pooling
        return pooled(model, inputs, pooling, keys) if pooling else states(model, inputs, keys)

    def head_places(self, examples: Sequence[Example], batch: Batch) -> np.ndarray:
        """The flat indices of those `head_inputs` that have a target, in the examples' order."""
        return slot_order(batch)

    def head_targets(self, example: Example) -> np.ndarray:
        """`[the example's places, outputs]`: probabilities, or scores."""
        raise NotImplementedError

    def starting_params(self, model: Pretrained) -> Params:
        """A new classifier that reads the first token gets the pooler, which was trained on it, as its hidden layer."""
        params = super().starting_params(model)
        head = self.heads.classifier
        if head is None:
            return params
        earlier = model.heads.classifier
        if head.pooling == "first":
            params |= model.pooler
        if earlier and earlier.has_outputs_for(head.labels) and earlier.pooling == head.pooling:
            return params
        return without(params, "classifier.output")

    def record(self) -> dict[str, Any]:
        head = self.heads.classifier
        record: dict[str, Any] = {"classifier": asdict(head) if head else None, "pooling": None}
        if head and head.pooling:
            record["texts"] = min(self.spec.stats.most, 2)
        return record

    def already_does(self, model: Pretrained) -> bool:
        """Whether `model` was made for this kind of task, so that its length limit should be kept."""
        head = self.heads.classifier
        earlier = model.heads.classifier
        return bool(head and earlier and head.pooling == earlier.pooling)

    # The next two methods serve `jax-mlm evaluate`, which scores a trained model.

    @classmethod
    def can_evaluate(cls, model: Pretrained) -> bool:
        """Whether `evaluate` can score this model. If not, a run is scored by its validation loss."""
        return False

    @classmethod
    def evaluate(cls, model: Any, examples: Sequence[Example], path: str) -> Outcomes:
        """How the model does on examples that are still text."""
        raise NotImplementedError


class Contrastive(Task):
    """A loss that compares sequences across rows, microbatches and devices. It is `represent`, then `contrast`."""

    metric = "mrr"

    @classmethod
    def run_keys(cls) -> set[str]:
        return super().run_keys() | {"data.negatives", "data.negatives_from"}

    @abstractmethod
    def represent(self, model: Encoder, inputs: Arrays, keys: Array | None) -> Array:
        """Vectors `[rows, ...]`, in which no row depends on another. `keys` turn dropout on."""

    @abstractmethod
    def contrast(self, vectors: Array, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """The result of `losses` for this device's share of the examples. It runs under `shard_map`."""

    def losses(self, model: Encoder, inputs: Arrays, keys: Array, training: bool) -> tuple[Arrays, Arrays]:
        return self.contrast(self.represent(model, inputs, keys if training else None), inputs)

    def score(self, examples: Sequence[Example], batch: Batch, totals: Totals) -> Outcomes | None:
        histogram = totals["sum/ranks"]
        ranks = np.repeat(np.arange(len(histogram)) + 1, histogram)
        return means(("accuracy", "mrr"), np.stack([ranks == 1, 1 / ranks], 1))

    def _choose(self, logits: Array, target: Array, real: Array) -> tuple[Arrays, Arrays]:
        """The cross-entropy of `target [n]` under `logits [n, candidates]`, summed where `real [n]` is true."""
        target_logit = jnp.take_along_axis(logits, target[:, None], 1)
        losses = jax.nn.logsumexp(logits, 1) - target_logit[:, 0]
        rank = (logits >= target_logit).sum(1)
        statistics = {
            "accuracy": (real & (rank == 1)).sum(),
            "mrr": (real / jnp.maximum(rank, 1)).sum(),
            "ranks": jnp.bincount(rank - 1, real.astype(jnp.int32), length=logits.shape[1]),  # A histogram.
        }
        return {"examples": jnp.where(real, losses, 0).sum()}, statistics


def guess_and_odds(logits: Array, targets: Array) -> Array:
    """`[..., 2]`: the likeliest class of `logits [..., classes]`, and its log odds against `targets [...]`."""
    log_odds = logits.max(-1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return jnp.stack([logits.argmax(-1), log_odds], -1)


def one_hot(numbers: Sequence[int], classes: int) -> np.ndarray:
    """`[len(numbers), classes]`."""
    return (np.array(numbers)[:, None] == np.arange(classes)).astype(np.float32)


def global_table(values: Array, inputs: Arrays, size: int) -> Array:
    """Gathers `values [..., slots, ...]` from all devices into `[size, ...]`, at the indices `inputs["place"]`."""
    places = jnp.where(inputs["sequence"] >= 0, inputs["place"], size)  # An empty slot falls outside the table.
    table = jnp.zeros((size, *values.shape[places.ndim :]), values.dtype)
    return jax.lax.psum(table.at[places].add(values, mode="drop"), AXES)


def local_shard(table: Array) -> Array:
    """This device's part of `table [n, ...]`, padded with zeros if n is not a multiple of the device count."""
    devices = jax.lax.axis_size(AXES)
    padded = pad_to_multiple(table, devices)
    return padded.reshape(devices, -1, *table.shape[1:])[jax.lax.axis_index(AXES)]
