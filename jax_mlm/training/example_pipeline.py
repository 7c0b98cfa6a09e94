"""The batches of fine-tuning: a step's examples, packed into as few rows as they need."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from jax.sharding import Mesh

from jax_mlm.data import ListedExamples, MixedRows
from jax_mlm.objectives import Contrastive, Task
from jax_mlm.parallel.sharding import BatchPlacement, on_devices
from jax_mlm.runs import migrations
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import Example
from jax_mlm.training.held_out import HeldOutBatch, HeldOutSet, group_bounds
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.setup.job import Job

# The first batches are packed beforehand, to see how many rows a step needs. These are the limits of that trial.
TRIAL_BATCHES = 40
TRIAL_EXAMPLES = 20_000


class ExamplePipeline(InputPipeline):
    """Every host packs all of a step's examples in the same way, so that the mesh does not change the result.

    A step has a fixed number of rows, which is enough for nearly every batch. A batch that needs more rows gets more
    microbatches, which costs a compilation the first time.
    """

    def __init__(self, job: Job, task: Task, mesh: Mesh) -> None:
        config = job.config
        self.job = job
        self.task = task
        self.batch_size = config.train.batch_size
        self.labelled = job.corpus.training_rows(None, config.seed)
        names = task.label_names()
        encoded_names = job.tokenizer.encode(list(names.values()))
        self.names = [Example([ids], [label]) for ids, label in zip(encoded_names, names, strict=True)]
        self.examples = self.labelled
        if self.names:
            sources = [self.labelled, ListedExamples(self.names, config.seed)]
            self.examples = MixedRows(sources, [source.per_epoch for source in sources])

        trial_steps = np.clip(TRIAL_EXAMPLES // self.batch_size, 1, TRIAL_BATCHES)
        trials = [self._examples_of(step) for step in range(trial_steps)]
        self._trial_sequences = [task.encode(examples)[0] for examples in trials]
        device_rows = math.ceil(self._rows_for_nearly_any_batch(trials) / mesh.size)
        self.microbatches = config.train.microbatches
        if config.train.device_tokens:
            self.microbatches = math.ceil(device_rows / max(config.train.device_tokens // task.length, 1))
        rows_at_once = math.ceil(device_rows / self.microbatches) * mesh.size
        self.placement = BatchPlacement(mesh, rows_at_once * self.microbatches, self.microbatches)

        self._validation_examples = 0
        self.held_out_examples: list[Example] = []
        if validation := job.corpus.validation_rows(None):
            self._validation_examples = validation.per_epoch
            count = min(config.evaluation.rows, validation.per_epoch)
            self.held_out_examples = list(validation.take(np.arange(count))["examples"])
            self.held_out = HeldOutSet(count, partial(self._held_out_batches, self.held_out_examples), self._on_devices)

    def _rows_for_nearly_any_batch(self, trials: Sequence[Sequence[Example]]) -> float:
        # The last row counts only as far as it is filled. Whole rows would make small batches seem to vary much more.
        segments = [self.task.collate(examples)["segments"] for examples in trials]
        rows = np.array([len(batch) - (batch[-1] == 0).mean() for batch in segments])
        # A large batch has too few trials for a standard deviation, but it varies little, so 2% is added.
        enough = max(rows.max(), rows.mean() + 3 * rows.std(), rows.mean() * 1.02)
        one_row_each = max(len(sequences) for sequences in self._trial_sequences)
        return min(enough, one_row_each)

    def count_steps(self) -> int:
        job = self.job
        per_epoch = self.examples.per_epoch
        tokens_each = max(job.corpus.statistics(None)["tokens"] // self.labelled.per_epoch, 1)

        def steps_with(microbatches: int) -> int:
            train = replace(job.config.train, microbatches=microbatches, device_tokens=None)
            return train.total_steps(tokens_each, per_epoch)

        # A resumed run may have counted its steps with the batch rounded down to a multiple of the microbatches.
        if job.resumed and self.microbatches <= self.batch_size:
            return migrations.fine_tuning_steps(job.resumed, steps_with(1), steps_with(self.microbatches))
        return steps_with(1)

    def _examples_of(self, step: int) -> Sequence[Example]:
        return self.examples.take(step * self.batch_size + np.arange(self.batch_size))["examples"]

    def batch(self, step: int) -> Batch:
        return self.batch_of(self._examples_of(step), step)

    def batch_of(self, examples: Sequence[Example], step: int) -> Batch:
        return self._in_microbatches(self.task.collate(examples), self.microbatches, step)

    def one_by_one(self, batch: Batch) -> Iterator[Batch]:
        """The rows of a collated `batch` on the devices, as batches of one microbatch each."""
        microbatches = self._in_microbatches(batch, 1, 0)
        for number in range(len(microbatches["tokens"])):
            yield self._on_devices({name: array[number : number + 1] for name, array in microbatches.items()})

    def as_held_out(self, examples: Sequence[Example]) -> HeldOutSet:
        """In batches like those of training, so that lists of any length need no further compilation."""
        groups = self._like_steps(examples)
        batches = [HeldOutBatch(number, self.batch_of(group, 0), group) for number, group in enumerate(groups)]
        return HeldOutSet(len(examples), lambda: batches, self._on_devices)

    def _like_steps(self, examples: Sequence[Example]) -> list[Sequence[Example]]:
        return [examples[start : start + self.batch_size] for start in range(0, len(examples), self.batch_size)]

    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        filled_microbatches = int(batch["segments"].any((1, 2)).sum())
        return self._on_devices(batch), filled_microbatches

    def _in_microbatches(self, batch: Batch, at_least: int, step: int) -> Batch:
        """Pads `[rows, ...]` to `[microbatches, rows, ...]`, and gives each row the index that seeds its PRNG keys.

        `at_least` is the fewest microbatches to make.
        """
        rows_at_once = self.placement.shape[1]
        rows = max(at_least, math.ceil(len(batch["tokens"]) / rows_at_once)) * rows_at_once
        pad_values = {"tokens": self.task.vocabulary.pad, "sequence": -1}
        padded = {}
        for name, array in batch.items():
            padding = np.full((rows - len(array), *array.shape[1:]), pad_values.get(name, 0), array.dtype)
            padded[name] = np.concatenate([array, padding])
        padded["index"] = np.stack([np.full(rows, step), np.arange(rows)], -1).astype(np.uint32)
        return {name: array.reshape(-1, rows_at_once, *array.shape[1:]) for name, array in padded.items()}

    def _held_out_batches(self, examples: Sequence[Example]) -> list[HeldOutBatch]:
        """A batch for each group. Examples that are each other's negatives are grouped as in training."""
        if isinstance(self.task, Contrastive):
            groups = self._like_steps(examples)
        else:
            groups = [examples[start:stop] for start, stop in group_bounds(len(examples))]
        batches = [self.task.collate(group) for group in groups]
        most_rows = max(len(batch["tokens"]) for batch in batches)
        microbatches = math.ceil(most_rows / self.placement.shape[1])  # One shape, so one compilation.
        return [
            HeldOutBatch(number, self._in_microbatches(batch, microbatches, 0), groups[number])
            for number, batch in enumerate(batches)
        ]

    def _on_devices(self, batch: Batch) -> Batch:
        return {name: on_devices(array, self.placement.sharding) for name, array in batch.items()}

    def describe(self) -> list[str]:
        scored = self.held_out.size if self.held_out else 0
        sizes = f"Examples: {self.labelled.per_epoch:,} to train on"
        if scored:
            sizes += f" and {scored:,} to validate on"
        passes = self.steps * self.batch_size / self.examples.per_epoch
        lines = [
            f"{sizes}.",
            f"{self.steps:,} steps of {self.batch_size:,} make {passes:,.2f} passes; "
            f"each is packed into {math.prod(self.placement.shape):,} rows of {self.task.length:,}.",
        ]
        if self.names:
            lines.append("Each label's name is one more example of it; objective.label_names=false turns that off.")
        are_cut = [sequence.truncated for sequences in self._trial_sequences for sequence in sequences]
        if any(are_cut):
            lines.append(f"About {np.mean(are_cut):.1%} of the texts are cut off; a higher data.length keeps more.")
        left_out = self._validation_examples - scored
        if left_out:
            lines.append(f"{left_out:,} more validation examples are not scored; raise evaluation.rows to score them.")
        return lines
