"""`train.minutes`: a new run times a few of its own steps, and then takes as many as fit into what is left."""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice

import jax
import numpy as np

from jax_mlm.config.schema import EVALUATIONS
from jax_mlm.config.sizing import MOST_EPOCHS
from jax_mlm.data import batches
from jax_mlm.models.flops import TRAINING_PASSES
from jax_mlm.objectives import Arrays
from jax_mlm.optim.optimizers import Scheduled
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import one_behind

TRIAL_SHARE = 0.015  # Of the budget. It is spent on timing, within the next two limits.
FEWEST_TRIAL_STEPS = 3
MOST_TRIAL_STEPS = 500
LEAST_SHARE = 0.5  # Training gets at least this share of the budget, however long the start has taken.


def steps_in_time(job: Job, pipeline: InputPipeline, step: TrainStep, began: float) -> int:
    """The length of a run that ends `train.minutes` after `began`. All hosts call it together."""
    train = job.config.train
    assert train.minutes is not None
    if job.resumed and (stored_minutes := job.resumed.config.train.minutes):
        return max(round(job.resumed.record["steps"] * train.minutes / stored_minutes), 1)

    budget = 60 * train.minutes
    step_seconds = _step_seconds(job, pipeline, step, TRIAL_SHARE * budget)
    spent = job.hosts.number_on_main("spent", time.monotonic() - began)
    left = max(budget - spent, LEAST_SHARE * budget)
    job.monitor.note(f"The start took {spent:.0f} s, and a step takes {step_seconds:.3g} s.")
    if spent + left > budget:
        job.monitor.note(f"Training still gets {LEAST_SHARE:.0%} of train.minutes, so the run ends late.")

    rows = _training_steps(job, pipeline, left / step_seconds) * train.batch_size
    if rows > job.derivation.most_rows:
        job.monitor.note(
            f"The run ends early, because more than {MOST_EPOCHS} passes over the corpus would overfit it."
        )
    return job.derivation.steps_for(job.config, rows)


def _training_steps(job: Job, pipeline: InputPipeline, all_steps: float) -> int:
    """How many steps can be the run's own, if there is time for `all_steps`. The rest is for scoring it."""
    config = job.config
    if pipeline.held_out is None:
        # Each of k folds trains on all but a kth of the examples, so the folds take as long as k - 1 runs.
        return math.floor(all_steps / max(config.evaluation.folds, 1))
    one_evaluation = pipeline.held_out.size / config.train.batch_size / TRAINING_PASSES  # In steps.
    if config.evaluation.every:
        return math.floor((all_steps - one_evaluation) / (1 + one_evaluation / config.evaluation.every))
    return math.floor(all_steps - (1 + EVALUATIONS) * one_evaluation)


def _step_seconds(job: Job, pipeline: InputPipeline, step: TrainStep, trial_seconds: float) -> float:
    """The median time of a step on the first host. It leaves out a compilation, and any short disturbance."""
    with closing(_ends_of_steps(job, pipeline, step)) as ends:

        def median_of(count: int) -> float:
            seconds = np.median(np.diff(list(islice(ends, count + 1))))
            return job.hosts.number_on_main("step time", float(seconds))

        roughly = median_of(FEWEST_TRIAL_STEPS)
        count = min(round(trial_seconds / roughly), MOST_TRIAL_STEPS)
        return median_of(count) if count > FEWEST_TRIAL_STEPS else roughly


def _ends_of_steps(job: Job, pipeline: InputPipeline, step: TrainStep) -> Generator[float, None, None]:
    """Runs steps as the trainer will, on weights that are thrown away, and yields the time at which each one ends."""
    seed = job.config.seed
    first = job.config.train.ramp_steps  # After a ramp, the batches are full.
    numbers = range(first, first + 2 * MOST_TRIAL_STEPS)

    def launched() -> Iterator[Arrays]:
        state = step.init(seed, {})
        for number, batch in zip(numbers, stream, strict=True):
            batch, microbatches = pipeline.place_with_votes(batch, number)
            state, totals = step.train(state, batch, seed, Scheduled(0.0, 0.0), microbatches)
            yield totals

    with batches(numbers, pipeline.batch) as stream:
        for totals in one_behind(launched()):
            jax.device_get(totals)
            yield time.perf_counter()
