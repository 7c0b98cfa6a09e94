"""The batches of a run: rows of packed documents in pre-training, and rows of packed examples in fine-tuning."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import jax
import numpy as np
from jax.sharding import Mesh

from jax_mlm.config.schema import RunConfig, TrainConfig
from jax_mlm.data import assemble, block_rows
from jax_mlm.models import Execution
from jax_mlm.objectives import Contrastive, Objective, Task
from jax_mlm.parallel.sharding import BatchPlacement, microbatch_count
from jax_mlm.runs import Progress
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import Example
from jax_mlm.training.builder import Job
from jax_mlm.training.microbatches import device_rows
from jax_mlm.training.resume import stored_ramp_parts
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import HeldOutBatch, HeldOutSet, group_bounds, held_out_by_source, held_out_rows

TRIAL_BATCHES, TRIAL_EXAMPLES = 40, 20_000


class InputPipeline(ABC):
    """Gives the batch of each step, and the held-out set."""

    placement: BatchPlacement
    steps: int
    held_out: HeldOutSet | None = None
    held_out_by_source: Mapping[str, HeldOutSet] = {}
    unigram_losses: np.ndarray | None = None

    def seek(self, progress: Progress) -> None:  # noqa: B027
        """Goes to the place in the data at which `progress` stands."""

    @abstractmethod
    def batch(self, step: int) -> Batch:
        """`[microbatches, rows, ...]` arrays on the host. It may be called on another thread."""

    @abstractmethod
    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        """The batch on the devices, and the number of its microbatches to run."""

    @abstractmethod
    def describe(self) -> list[str]: ...


def make_pipeline(job: Job, mesh: Mesh, execution: Execution) -> InputPipeline:
    if isinstance(job.objective, Task):
        return ExamplePipeline(job, job.objective, mesh)
    return DocumentPipeline(job, place_rows(job.config, job.objective, execution, mesh))


def place_rows(config: RunConfig, objective: Objective, execution: Execution, mesh: Mesh) -> BatchPlacement:
    """How a pre-training batch is split into microbatches, and over the devices."""
    train = config.train
    if train.microbatches > 1:
        return BatchPlacement(mesh, train.batch_size, train.microbatches)
    if train.device_tokens:
        most = train.device_tokens // config.data.length
    else:
        step = TrainStep(objective, execution, config.optimizer, mesh, 1, train.freeze, train.lora_rank)
        most = device_rows(step, train.batch_size)
    return BatchPlacement(mesh, train.batch_size, microbatch_count(train.batch_size, mesh.size, most))


class DocumentPipeline(InputPipeline):
    """Each host assembles only its own rows."""

    def __init__(self, job: Job, placement: BatchPlacement) -> None:
        config, self.corpus, self.layout = job.config, job.corpus, job.objective.layout
        self.placement, mesh = placement, placement.mesh
        self.rows = job.corpus.training_rows(self.layout, config.seed)
        steps_of = partial(TrainConfig.total_steps, row_length=self.layout.length, rows_per_epoch=self.rows.per_epoch)
        parts = None
        if job.resumed and config.train.ramp_steps:
            parts = stored_ramp_parts(job.resumed, mesh.size, steps_of)
        self.schedule = config.train.schedule(config.data.length, parts)
        self.steps = steps_of(self.schedule)
        if config.train.ramp_steps:
            job.record["ramp_parts"] = self.schedule.microbatches
            if not self.schedule.ramp_steps:
                job.monitor.note("The batch has one part, so train.ramp_steps has no effect. Set train.microbatches.")
        self.unigram_losses, self._offset = job.corpus.unigram_losses(config.model.vocab_size), 0
        rows, at_once = job.corpus.validation_rows(self.layout), placement.shape[1] // mesh.size
        self.held_out = held_out_rows(rows, config.evaluation.rows, mesh, at_once, self.unigram_losses)
        by_source = job.corpus.validation_rows_by_source(self.layout)
        self.held_out_by_source = held_out_by_source(by_source, config.evaluation.rows, mesh, at_once)

    def seek(self, progress: Progress) -> None:
        self._offset = progress.rows - self.schedule.rows_before(progress.step)

    def batch(self, step: int) -> Batch:
        own = self.placement.local_rows  # The rows past the step's size are empty.
        return assemble(
            self.rows, np.where(own < self._size(step), self._offset + self.schedule.rows_before(step) + own, -1)
        )

    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        return self.placement.place(batch), math.ceil(self._size(step) / self.placement.shape[1])

    def _size(self, step: int) -> int:
        return self.schedule.active(step) * self.schedule.batch_size // self.schedule.microbatches

    def describe(self) -> list[str]:
        rows, corpus = self.schedule.rows_before(self.steps), self.corpus.statistics(self.layout)
        passes = [f"{share * rows / block_rows(own, self.layout).sum():,.2f}" for own, share in self.corpus.mixture]
        return [
            f"Corpus: {corpus['documents']:,} documents, {corpus['tokens']:,} tokens, {corpus['rows']:,} rows "
            f"({corpus['packing_efficiency']:.1%} full). {self.steps:,} steps take {rows * self.layout.length:,} "
            f"tokens: {' and '.join(passes)} passes over {'it' if len(passes) == 1 else 'its sources'}."
        ]


class ExamplePipeline(InputPipeline):
    """Every host packs all of a step's examples in the same way, so that the mesh does not change the result.

    A step has a fixed number of rows, which is enough for nearly every batch. A batch that needs more rows gets more
    microbatches, which costs a compilation the first time.
    """

    def __init__(self, job: Job, task: Task, mesh: Mesh) -> None:
        config, self.task = job.config, task
        self.size, self.rows = config.train.batch_size, job.corpus.training_rows(None, config.seed)
        trials = [self._examples(step) for step in range(np.clip(TRIAL_EXAMPLES // self.size, 1, TRIAL_BATCHES))]
        needs = np.array([len(task.collate(examples)["tokens"]) for examples in trials])
        self._sequences = [task.encode(examples)[0] for examples in trials]
        # The rows for nearly any batch. A large batch has too few trials for a std, but varies little, so 2% is added.
        usual = max(needs.max(), needs.mean() + 3 * needs.std(), needs.mean() * 1.02)
        share = math.ceil(min(usual, max(map(len, self._sequences))) / mesh.size)
        microbatches = config.train.microbatches
        if config.train.device_tokens:
            microbatches = math.ceil(share / max(config.train.device_tokens // task.length, 1))
        self.train = replace(config.train, microbatches=microbatches, device_tokens=None)
        self.placement = BatchPlacement(mesh, math.ceil(share / microbatches) * microbatches * mesh.size, microbatches)
        tokens_each = job.corpus.statistics(None)["tokens"] // self.rows.per_epoch
        sizes = max(tokens_each, 1), self.rows.per_epoch
        self.steps = replace(self.train, microbatches=1).total_steps(*sizes)
        # The first release rounded the batch down to a multiple of the microbatches here. Its runs keep their length.
        if job.resumed and microbatches <= self.size and job.record["steps"] == self.train.total_steps(*sizes):
            self.steps = job.record["steps"]
        self._validation_count = 0
        if rows := job.corpus.validation_rows(None):
            examples = list(rows.take(np.arange(min(config.evaluation.rows, rows.per_epoch)))["examples"])
            self.held_out = HeldOutSet(len(examples), partial(self._held_out_batches, examples), self._on_devices)
            self._validation_count = rows.per_epoch

    def _examples(self, step: int) -> Sequence[Example]:
        return self.rows.take(step * self.size + np.arange(self.size))["examples"]

    def _shaped(self, batch: Batch, least: int, number: int) -> Batch:
        """Pads packed rows to at least `least` microbatches, and gives each row the index that seeds its PRNG keys."""
        rows = self.placement.shape[1]
        total = max(least, math.ceil(len(batch["tokens"]) / rows)) * rows
        fills = {"tokens": self.task.vocabulary.pad, "sequence": -1}
        padded = {
            name: np.concatenate([x, np.full((total - len(x), *x.shape[1:]), fills.get(name, 0), x.dtype)])
            for name, x in batch.items()
        }
        padded["index"] = np.stack([np.full(total, number), np.arange(total)], -1).astype(np.uint32)
        return {name: x.reshape(-1, rows, *x.shape[1:]) for name, x in padded.items()}

    def _held_out_batches(self, examples: Sequence[Example]) -> list[HeldOutBatch]:
        """A batch for each group. Examples that are each other's negatives are grouped as in training."""
        bounds = group_bounds(len(examples))
        if isinstance(self.task, Contrastive):
            bounds = [(start, start + self.size) for start in range(0, len(examples), self.size)]
        groups = [examples[start:stop] for start, stop in bounds]
        batches = list(map(self.task.collate, groups))
        microbatches = math.ceil(max(len(batch["tokens"]) for batch in batches) / self.placement.shape[1])
        return [HeldOutBatch(n, self._shaped(batch, microbatches, 0), groups[n]) for n, batch in enumerate(batches)]

    def _on_devices(self, batch: Batch) -> Batch:
        sharding = self.placement.sharding
        return {name: jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for name, x in batch.items()}

    def batch(self, step: int) -> Batch:
        return self._shaped(self.task.collate(self._examples(step)), self.train.microbatches, step)

    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        return self._on_devices(batch), int(batch["segments"].any((1, 2)).sum())

    def describe(self) -> list[str]:
        sequences = list(chain(*self._sequences))
        scored = self.held_out.size if self.held_out else 0
        held = f" and {scored:,} to validate on" if scored else ""
        lines = [
            f"Examples: {self.rows.per_epoch:,} to train on{held}. {self.steps:,} "
            f"steps of {self.size:,} make {self.steps * self.size / self.rows.per_epoch:,.2f} passes; each is "
            f"packed into {math.prod(self.placement.shape):,} rows of {self.task.length:,}."
        ]
        if cut := sum(sequence.truncated for sequence in sequences):
            lines.append(f"About {cut / len(sequences):.1%} of the texts are cut off; a higher data.length keeps more.")
        if left_out := self._validation_count - scored:
            lines.append(f"{left_out:,} more validation examples are not scored; raise evaluation.rows to score them.")
        return lines
