"""Counts a run's steps, and turns their totals into log lines, a progress bar and warnings."""

import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import jax

from jax_mlm.intervals import with_bounds
from jax_mlm.objectives import Totals
from jax_mlm.parallel.devices import peak_flops
from jax_mlm.runs import BY_SOURCE, Line, Progress, diagnose, overall
from jax_mlm.training.builder import Job
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import add_totals, summarise
from jax_mlm.utils import TrainingError

MAX_SKIPPED_IN_A_ROW = 10


def format_metrics(metrics: Line) -> str:
    """The scores of a validation line, as text."""
    counts = ("step", "split", "tokens", "flops", "seconds", "scored_per_sequence", "examples", "never_found")
    scores = ", ".join(f"{name} {text}" for name, text in with_bounds(overall(metrics)).items() if name not in counts)
    unit = "rows" if "scored_per_sequence" in metrics else "examples"
    return scores + (f" on {metrics['examples']:,} {unit}" if "examples" in metrics else "")


class MetricLogger:
    """Sums the steps between two log lines. Speeds leave out compilation, evaluation and saving."""

    def __init__(self, job: Job, train_step: TrainStep, progress: Progress, listeners: Sequence[Callable]) -> None:
        self.objective, self.monitor, self.log_every = job.objective, job.monitor, job.config.train.log_every
        self.progress, self.steps, self.listeners = progress, train_step.steps, listeners
        # The simulated devices of a CPU share one processor.
        chips = job.hosts.count if jax.default_backend() == "cpu" else jax.device_count()
        self.peak_flops = chips * peak_flops(jax.local_devices()[0], train_step.execution.dtype)
        self.skipped_in_a_row, self.waited = 0, 0.0
        self._flops_per_row = job.objective.flops_per_row()
        self._attention_flops_per_row = job.objective.attention_flops_per_row()
        self._lines, self._warned = list[Line](), set[str]()
        self._window: Totals = {}
        self._timed: Totals = {}
        self._clock = time.perf_counter()
        self._recent: dict[str, float] = {}

    def restart_clock(self) -> None:
        self._clock, self.waited = time.perf_counter(), 0.0

    def record(self, totals: Totals) -> None:
        """Counts the next step, and writes a line if one is due."""
        progress, seconds = self.progress, time.perf_counter() - self._clock
        rows, tokens = int(totals["rows"]), int(totals["tokens"])
        flops = rows * self._flops_per_row
        progress.step += 1
        progress.rows += rows
        progress.tokens += tokens
        progress.flops += flops
        progress.seconds += seconds
        skipped_rows = rows - totals["pairs"] / self.objective.layout.length**2
        needed = flops - skipped_rows * self._attention_flops_per_row  # Tokens attend only within their document.
        self._timed = add_totals(
            self._timed, {"seconds": seconds, "waited": self.waited, "tokens": tokens, "flops": needed}
        )
        self.restart_clock()
        if totals["finite"]:
            self.skipped_in_a_row, self._window = 0, add_totals(self._window, totals)
            self._show(summarise(self.objective, totals)["loss"], seconds, tokens)
        else:
            self._skip()
        if self.skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            self._window = {}  # The last line has no loss, which tells a report that the run diverged.
            self._log(float(totals["learning_rate"]))
            raise TrainingError(
                f"{self.skipped_in_a_row} steps in a row were not finite, up to step {progress.step}. Start "
                "a run with a lower optimizer.learning_rate or a longer warm-up; init_from can name this one"
            )
        if progress.step % self.log_every == 0 or progress.step == self.steps:
            self._log(float(totals["learning_rate"]))

    def _skip(self) -> None:
        self.progress.skipped += 1
        self.skipped_in_a_row += 1
        self.monitor.note(f"Step {self.progress.step} was not finite and is skipped ({self.progress.skipped} so far).")

    def _show(self, loss: float, seconds: float, tokens: int) -> None:
        now = {"loss": loss, "seconds": seconds, "tokens": tokens}
        recent = self._recent = {name: 0.9 * self._recent.get(name, value) + 0.1 * value for name, value in now.items()}
        step = self.progress.step
        left = timedelta(seconds=round((self.steps - step) * recent["seconds"]))
        speed = recent["tokens"] / recent["seconds"]
        detail = f"step {step:,}/{self.steps:,}  loss {recent['loss']:.3f}  {speed:,.0f} tokens/s  {left} left"
        self.monitor.progress("Training", step, self.steps, detail)

    def _log(self, learning_rate: float) -> None:
        window, timed = self._window, self._timed
        line: Line = {"loss": None}
        if window:
            line = summarise(self.objective, window) | {"grad_norm": float(window["grad_norm"] / window["finite"])}
        line |= {
            "learning_rate": learning_rate,
            "tokens_per_second": float(timed["tokens"] / timed["seconds"]),
            "mfu": float(timed["flops"] / timed["seconds"] / self.peak_flops),
            "data_wait_seconds": float(timed["waited"]),
            "skipped_steps": self.progress.skipped,
        }
        self._window, self._timed = {}, {}
        self._write("train", line)

    def validated(self, metrics: dict[str, float]) -> None:
        message = f"validation {format_metrics(metrics)}"
        if "unigram_loss" in metrics and math.isfinite(metrics[self.objective.text_loss]):
            gap = metrics["unigram_loss"] - metrics[self.objective.text_loss]
            name, side = self.objective.text_loss, "below" if gap > 0 else "above"
            message += f". The {name} is {abs(gap):.3f} {side} the unigram loss."
        self.monitor.note(f"Step {self.progress.step:,}: {message}")
        ending = f"/{self.objective.text_loss}"
        by_source = {key: x for key, x in metrics.items() if key.startswith(BY_SOURCE) and key.endswith(ending)}
        if each := [f"{key.removeprefix(BY_SOURCE).removesuffix(ending)} {x:.3f}" for key, x in by_source.items()]:
            self.monitor.note(f"Step {self.progress.step:,}: {self.objective.text_loss} by source: {', '.join(each)}")
        self._write("validation", metrics)

    def probed(self, name: str, scores: dict[str, float]) -> None:
        """Writes a probe's line, in which each key begins with the probe's `name`."""
        self.monitor.note(f"Step {self.progress.step:,}: probe {name}, {format_metrics(scores)}")
        self._write("probe", {f"{name}/{key}": value for key, value in scores.items()})

    def _write(self, split: str, metrics: Line) -> None:
        """Writes a line, and warns of each fault once."""
        progress, lines = self.progress, self._lines
        spent = {"tokens": progress.tokens, "flops": progress.flops, "seconds": progress.seconds}
        lines.append({"step": progress.step, "split": split, **metrics, **spent})
        for listener in self.listeners:
            listener(lines[-1])
        if split == "validation" or len(lines) % (1 + len(lines) // 100) == 0:  # Check a long history less often.
            for kind, message in diagnose(lines, self.objective.text_loss).items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    self.monitor.note(f"Warning: {message}")
