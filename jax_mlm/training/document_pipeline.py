"""The batches of pre-training: rows of packed documents. A step's rows follow from its number alone."""

import math

import numpy as np

from jax_mlm.config.schema import TrainConfig
from jax_mlm.data import assemble, block_rows
from jax_mlm.parallel.sharding import BatchPlacement
from jax_mlm.runs import Progress, migrations
from jax_mlm.text.batch import Batch
from jax_mlm.training.held_out import EMPTY_ROW, held_out_by_source, held_out_rows
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.setup.job import Job


class DocumentOrder:
    """The shuffled rows, and how many of them each step takes. No mesh changes either."""

    def __init__(self, job: Job, devices: int) -> None:
        train = job.config.train
        self.row_length = job.objective.layout.length
        self.rows = job.corpus.training_rows(job.objective.layout, job.config.seed)
        ramp_parts = None
        if job.resumed and train.ramp_steps:
            ramp_parts = migrations.ramp_parts(job.resumed, devices, self.steps_of)
        # The schedule's `microbatches` are the parts that a ramp adds, and not those that the devices run.
        self.schedule = train.schedule(job.config.data.length, ramp_parts)
        if train.ramp_steps:
            job.record["ramp_parts"] = self.schedule.microbatches
            if not self.schedule.ramp_steps:
                job.monitor.note("The batch has one part, so train.ramp_steps has no effect. Set train.microbatches.")

    def steps_of(self, schedule: TrainConfig) -> int:
        return schedule.total_steps(self.row_length, self.rows.per_epoch)

    def batch_size(self, step: int) -> int:
        """It is below `train.batch_size` during a ramp."""
        return self.schedule.active(step) * self.schedule.batch_size // self.schedule.microbatches


class DocumentPipeline(InputPipeline):
    """Each host assembles only its own rows."""

    def __init__(self, job: Job, placement: BatchPlacement) -> None:
        self.order = DocumentOrder(job, placement.mesh.size)
        self.placement = placement
        self.corpus = job.corpus
        self.layout = job.objective.layout
        self.unigram_losses = job.corpus.unigram_losses(job.config.model.vocab_size)
        self._first_row = 0  # A branch or a later stage reads on where another run stopped.

        mesh = placement.mesh
        device_rows = placement.shape[1] // mesh.size
        limit = job.config.evaluation.rows
        rows = job.corpus.validation_rows(self.layout)
        self.held_out = held_out_rows(rows, limit, mesh, device_rows, self.unigram_losses)
        sources = job.corpus.validation_rows_by_source(self.layout)
        self.held_out_by_source = held_out_by_source(sources, limit, mesh, device_rows)

    def count_steps(self) -> int:
        return self.order.steps_of(self.order.schedule)

    def seek(self, progress: Progress) -> None:
        self._first_row = progress.rows - self.order.schedule.rows_before(progress.step)

    def batch(self, step: int) -> Batch:
        places = self.placement.local_rows  # This host's places in the global batch.
        numbers = self._first_row + self.order.schedule.rows_before(step) + places
        return assemble(self.order.rows, np.where(places < self.order.batch_size(step), numbers, EMPTY_ROW))

    def place(self, batch: Batch, step: int) -> tuple[Batch, int]:
        microbatches = math.ceil(self.order.batch_size(step) / self.placement.shape[1])
        return self.placement.place(batch), microbatches

    def describe(self) -> list[str]:
        corpus = self.corpus.statistics(self.layout)
        rows = self.order.schedule.rows_before(self.steps)
        passes = [share * rows / block_rows(blocks, self.layout).sum() for blocks, share in self.corpus.mixture]
        listed = " and ".join(f"{number:,.2f}" for number in passes)
        what = "it" if len(passes) == 1 else "its sources"
        return [
            f"Corpus: {corpus['documents']:,} documents, {corpus['tokens']:,} tokens, {corpus['rows']:,} rows "
            f"({corpus['packing_efficiency']:.1%} full).",
            f"{self.steps:,} steps take {rows * self.layout.length:,} tokens: {listed} passes over {what}.",
        ]
