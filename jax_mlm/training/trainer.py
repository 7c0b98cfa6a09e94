"""The training loop. `run_training` shows the order in which a run is set up, and `Trainer.run` is the loop."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import jax
import numpy as np

from jax_mlm.config.checking import as_settings
from jax_mlm.config.request import RunRequest
from jax_mlm.config.settings import flattened
from jax_mlm.data import batches
from jax_mlm.evaluation.probes import Prober, read_probes
from jax_mlm.objectives import Totals
from jax_mlm.optim.optimizers import TrainState
from jax_mlm.parallel.devices import MEMORY_ADVICE
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.runs import (
    CheckpointWriter,
    Line,
    MetricsLog,
    Progress,
    Run,
    RunDir,
    exclusive,
    never_found,
    profiled,
    prove_writable,
    read_metrics,
    verdict,
)
from jax_mlm.runs.diagnostics import beside_keywords
from jax_mlm.runs.trackers import Trackers, require_trackers
from jax_mlm.search.adapt.validation import SearchValidation, check_validation
from jax_mlm.text.batch import Batch
from jax_mlm.training.best_step import keep_if_best, metric_of
from jax_mlm.training.builder import Job, build_job, early_config, join_hosts
from jax_mlm.training.initialize import initialize, make_pipeline_and_step, write_run_dir
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.logger import MetricLogger
from jax_mlm.training.preemption import stop_requests
from jax_mlm.training.resume import restore
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import HeldOutSet, evaluate, source_losses
from jax_mlm.utils import Monitor, TrainingError
from jax_mlm.utils.storage import explained_network_faults

EVALUATIONS = 5  # A run is evaluated this many times, unless evaluation.every is set.
OnMetrics = Callable[[Line], None] | None


def run_training(
    request: RunRequest, monitor: Monitor, on_metrics: OnMetrics = None, last: bool = True
) -> tuple[Run, Job]:
    """Trains one stage. Unless it is the `last`, a request to stop is obeyed even if it comes at the stage's end."""
    hosts, monitor = join_hosts(request, monitor)
    config = early_config(request)
    run_dir = RunDir(config.run_dir)
    require_trackers(config.train.trackers)
    with hosts.sharing_errors(), explained_network_faults(), ExitStack() as stack, _explained_memory():
        if hosts.is_main:
            run_dir.check_usable()
            stack.enter_context(exclusive(run_dir.path, monitor.note))
        hosts.barrier("lock")
        mesh = make_mesh(config.mesh)
        if not run_dir.started:
            prove_writable(run_dir.path, hosts)
        check_validation(config)
        probes = read_probes(config.evaluation.probes, monitor) if hosts.is_main else {}
        job = build_job(request, hosts, monitor, run_dir if run_dir.started else None)
        pipeline, train_step = make_pipeline_and_step(job, mesh)
        start = restore(run_dir, train_step, hosts, monitor) if job.resumed else initialize(job, pipeline, train_step)
        trainer = Trainer(job, pipeline, train_step, start, Prober(job, probes))
        stack.callback(delattr, trainer, "state")  # Free the device memory on exit, before any garbage collection.
        write_run_dir(job, run_dir, train_step, trainer.progress)
        if trainer.progress.step < pipeline.steps:
            trainer.run(run_dir, on_metrics, last)
        elif last:
            key = f"stages.{run_dir.path.name}.train.steps" if job.later_stage else "train.steps"
            monitor.note(
                f"{run_dir.path} is finished{', so no probe is scored' * bool(probes)}; to train longer, raise {key}."
            )
        metrics = trainer.result(run_dir)
    return Run(str(run_dir.path), trainer.progress.step, metrics), job


class Trainer:
    """Runs the steps. It reads each step's totals one step late, so that the devices never wait for the host."""

    def __init__(
        self, job: Job, pipeline: InputPipeline, step: TrainStep, start: tuple[TrainState, Progress], prober: Prober
    ) -> None:
        self.job, self.pipeline, self.train_step, self.prober = job, pipeline, step, prober
        self.state, self.progress = start
        self.search = SearchValidation(job, prober) if job.config.rankers else None
        self.log: MetricsLog | None = None  # Only the first host has one.
        self._unread: Totals | None = None
        self._saved_at, self._stop_voted, self._save_voted = time.monotonic(), False, False

    def run(self, run_dir: RunDir, on_metrics: OnMetrics, last: bool) -> None:
        """Trains to the last step. All hosts decide from the same values, so they evaluate, save and stop together."""
        config, note, first, steps = self.job.config, self.job.monitor.note, self.progress.step, self.pipeline.steps
        evaluate_every = config.evaluation.every or math.ceil(steps / EVALUATIONS)
        first_traced, last_traced = config.train.profile_steps or (None, None)
        self.pipeline.seek(self.progress)
        with ExitStack() as stack:
            signals = stack.enter_context(stop_requests())
            listeners = [*self._open_logs(run_dir, stack), *filter(None, [on_metrics])]
            self.logger = MetricLogger(self.job, self.train_step, self.progress, listeners)
            writer = stack.enter_context(closing(CheckpointWriter(run_dir.checkpoints, config.checkpoint)))
            stream = stack.enter_context(batches(range(first, steps), self.pipeline.batch))
            trace = stack.enter_context(ExitStack())
            if first == 0 and self._validate():
                self._save(writer)

            for done in range(first + 1, steps + 1):
                asked, batch = time.perf_counter(), next(stream)
                self.logger.waited += time.perf_counter() - asked
                if done == first_traced and self.job.hosts.is_main:
                    self._read_totals()
                    trace.enter_context(profiled(run_dir.path / "tensorboard", note))
                self._launch(done - 1, batch, wants_to_stop=bool(signals))
                if done == first + 1:
                    self.logger.restart_clock()  # The first step includes the compilation.

                validate = done == steps or done % evaluate_every == 0
                save = self._save_voted or config.checkpoint.due(done)
                if not (validate or save or self._stop_voted or done == last_traced):
                    continue
                self._read_totals()
                if done == last_traced:
                    trace.close()
                is_best = validate and self._validate()
                # Skip regular saves while steps are not finite, or they would replace the good checkpoints.
                if done == steps or self._stop_voted or ((save or is_best) and not self.logger.skipped_in_a_row):
                    self._save(writer)
                self.logger.restart_clock()
                if self._stop_voted:
                    break

        if self.progress.step < steps or (not last and any(self.job.hosts.barrier("stop", "yes" * bool(signals)))):
            note(f"Saved and stopped at step {self.progress.step:,}. Run the same command again to resume.")
            raise KeyboardInterrupt if signal.SIGINT in signals else SystemExit(128 + signal.SIGTERM)

    def _open_logs(self, run_dir: RunDir, stack: ExitStack) -> list[Callable[[Line], None]]:
        """What writes each log line. Only the first host writes any."""
        config, note, progress = self.job.config, self.job.monitor.note, self.progress
        if not self.job.hosts.is_main:
            return []
        self.log = stack.enter_context(closing(MetricsLog(run_dir.path, progress.step, note)))
        settings = dict(flattened(as_settings(config)))
        trackers = Trackers(config.train.trackers, run_dir.path, settings, bool(self.job.resumed), note)
        stack.callback(lambda: trackers.close(finished=progress.step == self.pipeline.steps))
        return [self.log.write, trackers.write]

    def result(self, run_dir: RunDir) -> Line:
        """The validation line of the best step, or else of the last. It warns if training cannot be shown to help."""
        # Prefer the lines in memory, because the folder's metrics.jsonl lacks some if the last upload failed.
        lines, progress = self.log.validations if self.log else read_metrics(run_dir.path), self.progress
        step = progress.loaded_step
        found = [line for line in lines if (line["split"], line["step"]) == ("validation", step)]
        # A kill can cut off the last line. All hosts then score the last step again, together.
        lost = self.job.hosts.barrier("result", "" if found else "lost")[0]
        if lost and step == progress.step and (held_out := self.pipeline.held_out):
            found = [{"step": step, "split": "validation"} | self._held_out_metrics(held_out)]
        if self.search:
            if comparison := found and beside_keywords(lines, found[-1]):
                self.job.monitor.note(comparison)
        elif (name := metric_of(self.job)) and (warning := verdict([*lines, *found], name, progress.best_step)):
            self.job.monitor.note(f"Warning: {warning}")
        if found and (warning := never_found(found[-1])):
            self.job.monitor.note(f"Warning: {warning}")
        return found[-1] if found else {}

    def _launch(self, step: int, batch: Batch, wants_to_stop: bool) -> None:
        """Starts `step` (from 0) on the devices, with this host's votes, and then reads the step before it."""
        config, minutes = self.job.config, self.job.config.checkpoint.minutes
        wants_to_save = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        batch["votes"] = np.broadcast_to(np.array([wants_to_stop, wants_to_save], np.int32), batch["index"].shape)
        batch, microbatches = self.pipeline.place(batch, step)
        self.state, totals = self.train_step.train(self.state, batch, config.seed, step, microbatches)
        self._read_totals()
        self._unread = totals

    def _read_totals(self) -> None:
        """Waits for the step that was launched last, and logs it."""
        if self._unread is not None:
            totals, self._unread = jax.device_get(self._unread), None
            stop, save = totals.pop("votes")
            self._stop_voted, self._save_voted = self._stop_voted or bool(stop), bool(save)
            self.logger.record(totals)

    def _validate(self) -> bool:
        """Scores the probes and the held-out set, and returns whether this step is the best."""
        for name, scores in self.prober.score(self.state.params):
            self.logger.probed(name, scores)
        if self.search:
            metrics = self.search.metrics(self.state.params)
        elif self.pipeline.held_out:
            metrics = self._held_out_metrics(self.pipeline.held_out)
        else:
            return False
        self.logger.validated(metrics)
        return not self.logger.skipped_in_a_row and keep_if_best(self.job, self.progress, metrics)

    def _held_out_metrics(self, held_out: HeldOutSet) -> Line:
        step, params = self.train_step, self.state.params
        return evaluate(step, params, held_out) | source_losses(step, params, self.pipeline.held_out_by_source)

    def _save(self, writer: CheckpointWriter) -> None:
        if self.log is not None:
            self.log.upload()
        writer.save(self.state, self.progress)
        self._saved_at, self._save_voted = time.monotonic(), False


@contextmanager
def _explained_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise TrainingError(f"Out of memory ({str(error).splitlines()[0][:200]}). {MEMORY_ADVICE}") from error
