"""Counts a run's steps, and turns their totals into log lines, a progress bar and warnings."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from jax_mlm.intervals import Metrics, with_bounds
from jax_mlm.objectives import Totals
from jax_mlm.parallel.devices import peak_flops_of_all
from jax_mlm.runs import BOOKKEEPING, BY_SOURCE, Line, Progress, diagnose, overall
from jax_mlm.training.hooks import Hook
from jax_mlm.training.setup.job import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import add_totals, summarise
from jax_mlm.utils import TrainingError

MAX_SKIPPED_IN_A_ROW = 10
SMOOTHING = 0.9  # Of the moving averages in the progress bar.
NOT_SCORES = (*BOOKKEEPING, "examples", "folds", "never_found")


def format_metrics(metrics: Line) -> str:
    """All scores of a validation line, with their intervals."""
    scores = [f"{name} {text}" for name, text in with_bounds(overall(metrics)).items() if name not in NOT_SCORES]
    if "examples" not in metrics:
        return ", ".join(scores)
    unit = "rows" if "scored_per_sequence" in metrics else "examples"  # Only pre-training has that key.
    method = f", by {metrics['folds']}-fold cross-validation" if "folds" in metrics else ""
    return f"{', '.join(scores)} on {metrics['examples']:,} {unit}{method}"


def _briefly(metrics: Metrics, names: Sequence[str | None]) -> str:
    return ", ".join(f"{name} {metrics[name]:.4f}" for name in dict.fromkeys(names) if name and name in metrics)


class MetricLogger:
    """Sums the steps between two log lines. Speeds leave out compilation, evaluation and saving."""

    def __init__(self, job: Job, step: TrainStep, steps: int, progress: Progress, hooks: Sequence[Hook]) -> None:
        self.job = job
        self.objective = job.objective
        self.monitor = job.monitor
        self.steps = steps
        self.progress = progress
        self.hooks = hooks
        self.skipped_in_a_row = 0

        self._peak_flops = peak_flops_of_all(step.execution.dtype)
        self._flops_per_row = job.objective.flops_per_row()
        self._attention_flops_per_row = job.objective.attention_flops_per_row()

        self._totals: Totals = {}  # Of the finite steps since the last line.
        self._timing: Totals = {}  # Of all steps since the last line.
        self._averages: dict[str, float] = {}
        self._lines: list[Line] = []
        self._warned_of: set[str] = set()
        self.restart_clock()

    def restart_clock(self) -> None:
        self._clock = time.perf_counter()
        self._waited = 0.0

    @contextmanager
    def waiting_for_data(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    def record(self, totals: Totals) -> None:
        """Counts the next step, and writes a line if one is due."""
        seconds = time.perf_counter() - self._clock
        self._count(totals, seconds)
        self.restart_clock()
        step = self.progress.step
        if totals["finite"]:
            self.skipped_in_a_row = 0
            self._totals = add_totals(self._totals, totals)
            self._show_progress(summarise(self.objective, totals)["loss"], seconds, int(totals["tokens"]))
        else:
            self.progress.skipped += 1
            self.skipped_in_a_row += 1
            self.monitor.note(f"Step {step} was not finite and is skipped ({self.progress.skipped} so far).")

        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            self._totals = {}  # The last line has no loss, which tells a report that the run diverged.
            self._write_training_line(float(totals["learning_rate"]))
            raise TrainingError(
                f"{self.skipped_in_a_row} steps in a row were not finite, up to step {step}. Start "
                "a run with a lower optimizer.learning_rate or a longer warm-up; init_from can name this one"
            )
        if step % self.job.config.train.log_every == 0 or step == self.steps:
            self._write_training_line(float(totals["learning_rate"]))

    def _count(self, totals: Totals, seconds: float) -> None:
        rows = int(totals["rows"])
        tokens = int(totals["tokens"])
        flops = rows * self._flops_per_row
        self.progress.step += 1
        self.progress.rows += rows
        self.progress.tokens += tokens
        self.progress.flops += flops
        self.progress.seconds += seconds
        # Tokens attend only within their document, so the utilisation counts only that share of the attention.
        attended_rows = totals["pairs"] / self.objective.layout.length**2
        needed_flops = flops - (rows - attended_rows) * self._attention_flops_per_row
        timing = {"seconds": seconds, "waited": self._waited, "tokens": tokens, "flops": needed_flops}
        self._timing = add_totals(self._timing, timing)

    def _show_progress(self, loss: float, seconds: float, tokens: int) -> None:
        averages = self._averages
        for name, value in {"loss": loss, "seconds": seconds, "tokens": tokens}.items():
            averages[name] = SMOOTHING * averages.get(name, value) + (1 - SMOOTHING) * value
        step = self.progress.step
        left = timedelta(seconds=round((self.steps - step) * averages["seconds"]))
        speed = averages["tokens"] / averages["seconds"]
        detail = f"step {step:,}/{self.steps:,}  loss {averages['loss']:.3f}  {speed:,.0f} tokens/s  {left} left"
        self.monitor.progress("Training", step, self.steps, detail)

    def _write_training_line(self, learning_rate: float) -> None:
        totals, timing = self._totals, self._timing
        line: Line = {"loss": None}
        if totals:
            line = summarise(self.objective, totals)
            line["grad_norm"] = float(totals["grad_norm"] / totals["finite"])  # The sum of "finite" counts the steps.
        line |= {
            "learning_rate": learning_rate,
            "tokens_per_second": float(timing["tokens"] / timing["seconds"]),
            "mfu": float(timing["flops"] / timing["seconds"] / self._peak_flops),
            "data_wait_seconds": float(timing["waited"]),
            "skipped_steps": self.progress.skipped,
        }
        self._totals = {}
        self._timing = {}
        self._write("train", line)

    def validated(self, metrics: Metrics) -> None:
        """Writes all scores, and prints only the main ones. The intervals are printed with the run's result."""
        loss = self.objective.text_loss
        kind = "cross-validation" if "folds" in metrics else "validation"
        message = f"{kind} {_briefly(metrics, ['loss', loss, self.job.metric or 'accuracy'])}"
        if "unigram_loss" in metrics and math.isfinite(metrics[loss]):
            message += f" (unigram loss {metrics['unigram_loss']:.4f})"
        self._note(message)
        by_source = []
        for key, value in metrics.items():
            if key.startswith(BY_SOURCE) and key.endswith(f"/{loss}"):
                source = key.removeprefix(BY_SOURCE).removesuffix(f"/{loss}")
                by_source.append(f"{source} {value:.3f}")
        if by_source:
            self._note(f"{loss} by source: {', '.join(by_source)}")
        self._write("validation", metrics)

    def probed(self, name: str, scores: Metrics) -> None:
        """Writes a probe's line, in which each key begins with the probe's `name`."""
        is_last = self.progress.step == self.steps
        first_score = [key for key in scores if key != "examples"][:1]
        self._note(f"probe {name}, {format_metrics(scores) if is_last else _briefly(scores, first_score)}")
        self._write("probe", {f"{name}/{key}": value for key, value in scores.items()})

    def _note(self, message: str) -> None:
        self.monitor.note(f"Step {self.progress.step:,}: {message}")

    def _write(self, split: str, metrics: Line) -> None:
        progress = self.progress
        spent = {"tokens": progress.tokens, "flops": progress.flops, "seconds": progress.seconds}
        line = {"step": progress.step, "split": split, **metrics, **spent}
        self._lines.append(line)
        for hook in self.hooks:
            hook.on_line(line)
        check_every = 1 + len(self._lines) // 100  # A long history is checked less often.
        if split == "validation" or len(self._lines) % check_every == 0:
            self._warn_of_new_faults()

    def _warn_of_new_faults(self) -> None:
        for kind, message in diagnose(self._lines, self.objective.text_loss).items():
            if kind not in self._warned_of:
                self._warned_of.add(kind)
                self.monitor.note(f"Warning: {message}")
