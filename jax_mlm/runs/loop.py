"""The training loop."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import jax
import numpy as np

from jax_mlm.batch import Batch
from jax_mlm.data.loader import batches
from jax_mlm.errors import TrainingError, require
from jax_mlm.monitor import Monitor
from jax_mlm.objectives.task import Task
from jax_mlm.runs.folder import Run, RunFolder
from jax_mlm.runs.job import Job, join_hosts, outline
from jax_mlm.runs.journal import Journal
from jax_mlm.runs.lock import exclusive
from jax_mlm.runs.metrics import Line, MetricsLog, profiled, read_metrics
from jax_mlm.runs.parsing import Overrides, Raw, read_settings
from jax_mlm.runs.setup import Setup
from jax_mlm.runs.signals import exit_as_asked, stop_requests
from jax_mlm.storage import explained_network_faults
from jax_mlm.training.checkpoint_writer import CheckpointWriter
from jax_mlm.training.devices import MEMORY_ADVICE, peak_flops

EVALUATIONS = 5  # Per run, unless evaluation.every is set.


def train(
    config: str | os.PathLike | None = None,
    overrides: Overrides = None,
    *,
    on_metrics: Callable[[Line], None] | None = None,
) -> Run:
    """Trains a model, or resumes the run in `run_dir`, as `jax-mlm train` does.

    Args:
        config: a YAML file or the name of a shipped config.
        overrides: `["train.steps=100", ...]` or `{"train.steps": 100, ...}`.
        on_metrics: called with each line of `metrics.jsonl` as it is written.
    """
    return run_training(read_settings(config, overrides), Monitor(), on_metrics)[0]


def run_training(settings: Raw, monitor: Monitor, on_metrics: Callable[[Line], None] | None = None) -> tuple[Run, Job]:
    hosts, monitor = join_hosts(settings, monitor)
    folder = RunFolder(outline(settings).run_dir)
    with hosts.sharing_errors(), explained_network_faults(), ExitStack() as stack, _explained_memory():
        if hosts.leads:
            folder.check_usable()
            stack.enter_context(exclusive(folder.path, monitor.note))
        hosts.barrier("lock")
        job = Job(settings, hosts, monitor, folder if folder.started else None)
        setup = Setup(job, folder)
        stack.callback(delattr, setup, "state")  # It would fill the devices until the next garbage collection.
        log = None
        if setup.progress.step < setup.steps:
            log = _Loop(setup, on_metrics).run()
        else:
            monitor.note(f"{folder.path} is finished; to train on, raise train.steps.")
        # The folder's own copy is behind if the last upload failed.
        lines = log.validations if log else read_metrics(folder.path)
        held_out = [line for line in lines if line["split"] == "validation"]
    held_out = [line for line in held_out if setup.progress.best_step in (None, line["step"])]
    return Run(str(folder.path), setup.progress.step, held_out[-1] if held_out else {}), job


@contextmanager
def _explained_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise TrainingError(f"Out of memory ({str(error).splitlines()[0][:200]}). {MEMORY_ADVICE}") from error


class _Loop:
    """Reads each step's statistics one step late, so that the device never waits for the host."""

    def __init__(self, setup: Setup, on_metrics: Callable[[Line], None] | None) -> None:
        job, self.setup, self.on_metrics = setup.job, setup, on_metrics
        self.config, self.hosts, self.monitor, self.progress = (job.config, job.hosts, job.monitor, setup.progress)
        # Simulated devices share one processor.
        chips = self.hosts.count if jax.default_backend() == "cpu" else jax.device_count()
        peak = chips * peak_flops(jax.local_devices()[0], setup.execution.dtype)
        self.journal = Journal(job.objective, self.progress, setup.steps, peak, self._write, self.monitor)
        self.log: MetricsLog | None = None
        self.pending: Any = None
        self.saved_at, self.stop, self.save_voted = time.monotonic(), False, False

    def run(self) -> MetricsLog | None:
        """Trains to the last step, and gives the first host its log."""
        setup, first = self.setup, self.progress.step
        with ExitStack() as stack:
            self.signals = stack.enter_context(stop_requests())
            if self.hosts.leads:
                self.log = stack.enter_context(closing(MetricsLog(setup.folder.path, first, self.monitor.note)))
            self.writer = stack.enter_context(
                closing(CheckpointWriter(setup.folder.checkpoints, self.config.checkpoint))
            )
            stream = stack.enter_context(batches(range(first, setup.steps), setup.feed.batch))
            self.trace = stack.enter_context(ExitStack())
            if first == 0:
                self._validate()
            for step in range(first, setup.steps):
                start = time.perf_counter()
                batch = next(stream)
                self.journal.waited += time.perf_counter() - start
                self._launch(step, batch)
                if step == first:
                    self.journal.restart_clock()
                self._after(step + 1)
                if self.stop:
                    break
        if self.progress.step < setup.steps:
            self.monitor.note(f"Saved and stopped at step {self.progress.step:,}; the same command goes on.")
            exit_as_asked(self.signals)
        return self.log

    def _launch(self, step: int, batch: Batch) -> None:
        setup, config = self.setup, self.config
        if config.train.profile_steps and step + 1 == config.train.profile_steps[0] and self.hosts.leads:
            self._drain()
            self.trace.enter_context(profiled(setup.folder.path / "tensorboard", self.monitor.note))
        minutes = config.checkpoint.minutes
        votes = [bool(self.signals), minutes is not None and time.monotonic() - self.saved_at >= 60 * minutes]
        batch["votes"] = np.broadcast_to(np.array(votes, np.int32), batch["index"].shape)
        batch, active = setup.feed.place(batch, step)
        setup.state, totals = setup.stepper.train(setup.state, batch, config.seed, step, active)
        self._drain()
        self.pending = totals

    def _drain(self) -> None:
        if self.pending is not None:
            totals, self.pending, step = jax.device_get(self.pending), None, self.progress.step + 1
            stop, save = totals.pop("votes")
            self.stop, self.save_voted = self.stop or bool(stop), bool(save)
            self.journal.record(totals, log=step % self.config.train.log_every == 0 or step == self.setup.steps)

    def _after(self, done: int) -> None:
        """Whatever is due once `done` steps are launched. It depends on nothing that only one host knows."""
        config, steps = self.config, self.setup.steps
        validate = done == steps or done % (config.evaluation.every or -(-steps // EVALUATIONS)) == 0
        save = self.save_voted or config.checkpoint.due(done)
        profiled_out = config.train.profile_steps and done == config.train.profile_steps[1]
        if not (validate or save or self.stop or profiled_out):
            return
        self._drain()
        if profiled_out:
            self.trace.close()
        if validate:
            save = self._validate() or save
        # A state that has stopped giving finite steps must not push good checkpoints out.
        if done == steps or self.stop or (save and not self.journal.skipped_in_a_row):
            if self.log is not None:
                self.log.upload()
            self.writer.save(self.setup.state, self.progress)
            self.saved_at, self.save_voted = time.monotonic(), False
        self.journal.restart_clock()

    def _validate(self) -> bool:
        """Whether this step is a fine-tuning run's best so far. The untrained start has no checkpoint to keep."""
        setup, progress = self.setup, self.progress
        if (metrics := setup.feed.validate(setup.stepper, setup.state.params)) is None:
            return False
        self.journal.validated(metrics)
        if not isinstance(task := setup.job.objective, Task):
            return False
        name = self.config.evaluation.metric or task.metric
        require(name in metrics, f"evaluation.metric must be one of {', '.join(metrics)}, got {name!r}")
        score = [0.0 if name == "loss" else metrics[name], -metrics["loss"]]
        healthy = progress.step > 0 and math.isfinite(sum(score)) and not self.journal.skipped_in_a_row
        if best := healthy and (progress.best_score is None or score > progress.best_score):
            progress.best_step, progress.best_score = progress.step, score
        return best

    def _write(self, line: Line) -> None:
        if self.log is not None:
            self.log.write(line)
        if self.on_metrics is not None:
            self.on_metrics(line)
