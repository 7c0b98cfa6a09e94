"""What a run's steps and evaluations are fed: rows of running text, or packed examples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
from jax.sharding import Mesh

from jax_mlm.batch import Batch
from jax_mlm.data.loader import assemble
from jax_mlm.data.rows import block_rows
from jax_mlm.examples import Example
from jax_mlm.models.params import Params
from jax_mlm.objectives.task import Contrastive, Task
from jax_mlm.runs.job import Job
from jax_mlm.runs.pace import TrainConfig
from jax_mlm.runs.validation import added, evaluate, summarise
from jax_mlm.training.checkpoints import Progress
from jax_mlm.training.sharding import BatchPlacement
from jax_mlm.training.step import Stepper

TRIAL_BATCHES, TRIAL_EXAMPLES = 40, 20_000


class Feed(ABC):
    pace: TrainConfig
    placement: BatchPlacement
    steps: int

    def seek(self, progress: Progress) -> None:  # noqa: B027
        """Takes up the data where `progress` stands."""

    def first_params(self) -> Params:
        """Parameters that a new model takes from the data."""
        return {}

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """`[microbatches, rows, ...]` arrays on the host. It may be called on another thread."""

    @abstractmethod
    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        """The batch on the devices, and the number of its microbatches to run."""

    @abstractmethod
    def validate(self, stepper: Stepper, params: Params) -> dict[str, float] | None:
        """The held-out metrics, if anything is held out."""

    @abstractmethod
    def describe(self) -> str: ...


def feed_of(job: Job, mesh: Mesh) -> Feed:
    return ExampleFeed(job, job.objective, mesh) if isinstance(job.objective, Task) else TextFeed(job, mesh)


class TextFeed(Feed):
    """Each host assembles only its own rows."""

    def __init__(self, job: Job, mesh: Mesh) -> None:
        config, self.job, self.layout = job.config, job, job.objective.layout
        self.pace = config.train.on(mesh.size, config.data.length)
        self.placement = BatchPlacement(mesh, self.pace.batch_size, self.pace.microbatches)
        self.rows = job.corpus.training_rows(self.layout, config.seed)
        self.held_out = job.corpus.validation_rows(self.layout)
        self.steps = self.pace.total_steps(self.layout.length, self.rows.per_epoch)
        self._surprisal, self._offset = job.corpus.surprisal(config.model.vocab_size), 0

    def seek(self, progress: Progress) -> None:
        self._offset = progress.rows - self.pace.rows_before(progress.step)

    def first_params(self) -> Params:
        """With the tokens' frequencies in its output bias, a model need not spend its body on learning them."""
        config = self.job.config
        bias = np.pad(self._surprisal.mean() - self._surprisal, (0, config.model.padded_vocab - len(self._surprisal)))
        return {"token_head.bias": bias} if config.train.unigram_start and not config.model.decoder_layers else {}

    def batch(self, step: int) -> Batch:
        numbers = self._offset + self.pace.rows_before(step) + self.placement.local_rows
        numbers[self.pace.active(step) :] = -1  # The microbatches that a ramp has yet to add.
        return assemble(self.rows, numbers)

    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        return self.placement.place(batch), self.pace.active(step)

    def validate(self, stepper: Stepper, params: Params) -> dict[str, float] | None:
        if self.held_out is None:
            return None
        return evaluate(
            stepper, self.placement, params, self.held_out, self.job.config.evaluation.rows, self._surprisal
        )

    def describe(self) -> str:
        rows, corpus, strands = (
            self.pace.rows_before(self.steps),
            self.job.corpus.statistics(self.layout),
            self.job.corpus.strands,
        )
        passes = " and ".join(
            f"{share * rows / block_rows(blocks, self.layout).sum():,.2f}" for blocks, share in strands
        )
        return (
            f"Corpus: {corpus['documents']:,} documents, {corpus['tokens']:,} tokens, {corpus['rows']:,} rows "
            f"({corpus['packing_efficiency']:.1%} full). {self.steps:,} steps take {rows * self.layout.length:,} "
            f"tokens: {passes} passes over {'it' if len(strands) == 1 else 'its sources'}."
        )


class ExampleFeed(Feed):
    """A step's examples are packed into rows, on every host alike, so that no mesh changes the result.

    The rows of a step are fixed at what nearly every batch fits in. One that needs more gets more microbatches,
    which costs a compilation the first time.
    """

    def __init__(self, job: Job, task: Task, mesh: Mesh) -> None:
        config, self.task = job.config, task
        self.size, self.rows = config.train.batch_size, job.corpus.training_rows(None, config.seed)
        trials = [self._examples(step) for step in range(np.clip(TRIAL_EXAMPLES // self.size, 1, TRIAL_BATCHES))]
        needs = np.array([len(task.collate(examples)["tokens"]) for examples in trials])
        self._pieces = [task.pieces(examples)[0] for examples in trials]
        # With few trials the spread is unknown, but a large batch varies little.
        usual = max(needs.max(), needs.mean() + 3 * needs.std(), needs.mean() * 1.02)
        share = math.ceil(min(usual, max(map(len, self._pieces))) / mesh.size)
        microbatches = config.train.microbatches
        if config.train.device_tokens:
            microbatches = math.ceil(share / max(config.train.device_tokens // task.length, 1))
        self.pace = replace(config.train, microbatches=microbatches, device_tokens=None)
        self.placement = BatchPlacement(mesh, math.ceil(share / microbatches) * microbatches * mesh.size, microbatches)
        tokens_each = job.corpus.statistics(None)["tokens"] // self.rows.per_epoch
        self.steps = self.pace.total_steps(max(tokens_each, 1), self.rows.per_epoch)
        held_out = job.corpus.validation_rows(None)
        count = min(config.evaluation.rows, held_out.per_epoch if held_out else 0)
        self.held_out: list[Example] = list(held_out.take(np.arange(count))["examples"]) if held_out else []
        self._unscored = (held_out.per_epoch if held_out else 0) - count

    def _examples(self, step: int) -> Sequence[Example]:
        return self.rows.take(step * self.size + np.arange(self.size))["examples"]

    def _shaped(self, batch: Batch, least: int, number: int) -> Batch:
        """Pads packed rows to `least` or more microbatches, and numbers them for their keys."""
        rows = self.placement.shape[1]
        total = max(least, math.ceil(len(batch["tokens"]) / rows)) * rows
        fills = {"tokens": self.task.vocabulary.pad, "piece": -1}
        padded = {
            name: np.concatenate([x, np.full((total - len(x), *x.shape[1:]), fills.get(name, 0), x.dtype)])
            for name, x in batch.items()
        }
        padded["index"] = np.stack([np.full(total, number), np.arange(total)], -1).astype(np.uint32)
        return {name: x.reshape(-1, rows, *x.shape[1:]) for name, x in padded.items()}

    def batch(self, step: int) -> Batch:
        return self._shaped(self.task.collate(self._examples(step)), self.pace.microbatches, step)

    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        sharding = self.placement.sharding
        placed = {name: jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for name, x in batch.items()}
        return placed, int(batch["segments"].any((1, 2)).sum())

    def validate(self, stepper: Stepper, params: Params) -> dict[str, float] | None:
        """All examples in one call, or batch by batch where they are each other's negatives."""
        if not self.held_out:
            return None
        size = self.size if isinstance(self.task, Contrastive) else len(self.held_out)
        batches = [self.task.collate(self.held_out[at : at + size]) for at in range(0, len(self.held_out), size)]
        microbatches = math.ceil(max(len(batch["tokens"]) for batch in batches) / self.placement.shape[1])
        totals, metrics = dict[str, float](), {}
        for batch in (self._shaped(batch, microbatches, 0) for batch in batches):
            result = jax.device_get(stepper.evaluate(params, self.place(batch, 0)[0], None))
            if "predictions" in result:
                metrics = self.task.assess(self.held_out, batch, result.pop("predictions"))
            totals = added(totals, result)
        return summarise(self.task, totals) | metrics

    def describe(self) -> str:
        pieces, head = [piece for batch in self._pieces for piece in batch], self.task.heads.classifier
        lines = [
            f"Examples: {self.rows.per_epoch:,} to train on and {len(self.held_out):,} to validate on. {self.steps:,} "
            f"steps of {self.size:,} make {self.steps * self.size / self.rows.per_epoch:,.2f} passes; each is "
            f"packed into {math.prod(self.placement.shape):,} rows of {self.task.length:,}."
        ]
        if head and len(head.labels) > 1:
            lines.append(
                f"{len(head.labels):,} labels: {', '.join(head.labels[:20])}{', ...' * (len(head.labels) > 20)}"
            )
            if "-1" in head.labels and len(head.labels) > 3:
                lines.append("If the label -1 means unlabelled, take those examples out.")
            if not head.pooling and all(map(str.isdigit, head.labels)):
                lines.append("The tags are numbers; entity scores need their names, such as B-PER.")
        elif head:
            lines.append("The model gives one score.")
        if cut := sum(piece.cut for piece in pieces):
            lines.append(f"About {cut / len(pieces):.1%} of the texts are cut off; a higher data.length keeps more.")
        if self._unscored:
            lines.append(f"{self._unscored:,} more validation examples are past evaluation.rows.")
        return "\n".join(lines)
