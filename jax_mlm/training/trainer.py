"""The training loop. Logs, trackers, probes and validation attach to it from outside; see `hooks.py`."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import jax

from jax_mlm.data import batches
from jax_mlm.objectives import Totals
from jax_mlm.optim.optimizers import TrainState, scheduled
from jax_mlm.parallel.devices import MEMORY_ADVICE
from jax_mlm.runs import CheckpointWriter, Line, Progress, frozen_score, never_found, profiled
from jax_mlm.text.batch import Batch
from jax_mlm.training.best_step import keep_if_best
from jax_mlm.training.hooks import Hook, Validator
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.logger import MetricLogger
from jax_mlm.training.preemption import stop_requests
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import TrainingError


class Trainer:
    """Runs the steps. It reads each step's totals one step late, so that the devices never wait for the host.

    All hosts must evaluate, save and stop at the same step. So a host's wish to stop or to save is a vote in its batch,
    and every host reads the result from the step's totals.
    """

    def __init__(
        self,
        job: Job,
        pipeline: InputPipeline,
        step: TrainStep,
        state: TrainState,
        progress: Progress,
        validator: Validator,
        hooks: Sequence[Hook] = (),
    ) -> None:
        self.job = job
        self.pipeline = pipeline
        self.step = step
        self.state = state
        self.progress = progress
        self.validator = validator
        self.hooks = hooks
        self._unread_totals: Totals | None = None
        self._saved_at = time.monotonic()
        self._voted_to_stop = False
        self._voted_to_save = False

    @property
    def is_finished(self) -> bool:
        return self.progress.step == self.pipeline.steps

    def run(self, is_last_stage: bool = True) -> None:
        """Trains to the last step. After a signal to stop, it saves, and raises what ends the program."""
        # While Grain is imported, it makes the imports of all threads lazy. That would break a save in the background.
        import grain  # noqa: F401

        with ExitStack() as stack:
            signals = stack.enter_context(stop_requests())
            for hook in self.hooks:
                hook.start(self.job, self.progress)
                stack.callback(self._stop_hook, hook)
            self.logger = MetricLogger(self.job, self.step, self.pipeline.steps, self.progress, self.hooks)
            self.writer = CheckpointWriter(self.job.run_dir.checkpoints, self.job.config.checkpoint)
            stack.enter_context(closing(self.writer))
            if self.progress.step == 0 and self._validate():
                self._save()  # The starting weights may stay the best.
            self._loop(signals)

        if self.is_finished and is_last_stage:
            return
        if self.is_finished and not any(self.job.hosts.barrier("stop", "yes" if signals else "")):
            return  # No signal came during the stage's last steps, so the next stage may begin.
        self.job.monitor.note(
            f"Saved and stopped at step {self.progress.step:,}. Run the same command again to resume."
        )
        if signal.SIGINT in signals:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _loop(self, signals: list[int]) -> None:
        config = self.job.config
        first, last = self.progress.step + 1, self.pipeline.steps
        evaluate_every = config.evaluation.period(last)
        first_profiled, last_profiled = config.train.profile_steps or (None, None)
        self.pipeline.seek(self.progress)

        with batches(range(first - 1, last), self.pipeline.batch) as stream, ExitStack() as profile:
            for number in range(first, last + 1):
                with self.logger.waiting_for_data():
                    batch = next(stream)
                if number == first_profiled and self.job.hosts.is_main:
                    self._read_totals()
                    profile.enter_context(profiled(self.job.run_dir.path / "tensorboard", self.job.monitor.note))
                self._launch(number - 1, batch, wants_to_stop=bool(signals))
                if number == first:
                    self.logger.restart_clock()  # The first step includes the compilation.

                must_validate = number == last or number % evaluate_every == 0
                should_save = self._voted_to_save or config.checkpoint.due(number)
                if not (must_validate or should_save or self._voted_to_stop or number == last_profiled):
                    continue
                self._read_totals()
                if number == last_profiled:
                    profile.close()
                if number == last:
                    for hook in self.hooks:
                        self.state = self.state._replace(params=hook.after_last_step(self.state.params))
                if must_validate and self._validate():
                    should_save = True  # It is the best step so far.
                must_save = number == last or self._voted_to_stop
                # While steps are not finite, regular saves would only replace the good checkpoints.
                if must_save or (should_save and not self.logger.skipped_in_a_row):
                    self._save()
                self.logger.restart_clock()
                if self._voted_to_stop:
                    return

    def _launch(self, step: int, batch: Batch, wants_to_stop: bool) -> None:
        """Starts `step` (from 0) on the devices, with this host's votes, and then reads the step before it."""
        config = self.job.config
        minutes = config.checkpoint.minutes
        wants_to_save = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        batch, microbatches = self.pipeline.place_with_votes(batch, step, wants_to_stop, wants_to_save)
        now = scheduled(config.optimizer, step, self.pipeline.steps)
        self.state, totals = self.step.train(self.state, batch, config.seed, now, microbatches)
        self._read_totals()
        self._unread_totals = totals

    def _read_totals(self) -> None:
        """Waits for the step that was launched last, and logs it."""
        if self._unread_totals is None:
            return
        totals = jax.device_get(self._unread_totals)
        self._unread_totals = None
        stop, save = totals.pop("votes")
        self._voted_to_stop |= bool(stop)
        self._voted_to_save = bool(save)
        self.logger.record(totals)

    def _validate(self) -> bool:
        """Scores the model, and returns whether this step is the best so far."""
        for hook in self.hooks:
            for name, scores in hook.on_evaluation(self.state.params).items():
                self.logger.probed(name, scores)
        metrics = self.validator.metrics(self.state.params)
        if metrics is None:
            return False
        self.logger.validated(metrics)
        return not self.logger.skipped_in_a_row and keep_if_best(self.job, self.progress, metrics)

    def _save(self) -> None:
        for hook in self.hooks:
            hook.on_save()
        self.writer.save(self.state, self.progress)
        self._saved_at = time.monotonic()
        self._voted_to_save = False

    def _stop_hook(self, hook: Hook) -> None:
        hook.stop(self.is_finished)

    def result(self, lines: list[Line]) -> Line:
        """Of the run's validation `lines`, that of the best step, or else of the last. It prints the conclusion."""
        step = self.progress.loaded_step
        kept = next((line for line in reversed(lines) if line["step"] == step), {})
        # A kill can cut off the last line. All hosts then score the last step again, together.
        is_lost = self.job.hosts.as_on_main("result", not kept)
        if is_lost and step == self.progress.step:
            metrics = self.validator.metrics(self.state.params)
            if metrics is not None:
                kept = {"step": step, "split": "validation"} | metrics
                lines = [*lines, kept]
        for sentence in self.validator.conclusion(lines, self.progress).splitlines():
            self.job.monitor.note(sentence)
        if warning := never_found(kept):
            self.job.monitor.note(f"Warning: {warning}")
        return kept | frozen_score(lines, self.job.record) if kept else kept

    def close(self) -> None:
        """Frees the devices' memory at once, without waiting for the garbage collector."""
        del self.state


@contextmanager
def explained_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        first_line = str(error).splitlines()[0][:200]
        raise TrainingError(f"Out of memory ({first_line}). {MEMORY_ADVICE}") from error
