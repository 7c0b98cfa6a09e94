"""Keeping count of a run's steps, and saying how it goes."""

import time
from collections.abc import Callable
from datetime import timedelta

from jax_mlm.errors import TrainingError
from jax_mlm.monitor import Monitor
from jax_mlm.objectives.base import Objective
from jax_mlm.runs.diagnosis import Line, diagnose
from jax_mlm.runs.validation import Totals, added, summarise
from jax_mlm.training.checkpoints import Progress

MAX_SKIPPED_IN_A_ROW = 10


def listed(metrics: Line) -> str:
    """A validation line's scores, for people."""
    counts = ("step", "split", "tokens", "flops", "seconds", "scored_per_sequence")
    return ", ".join(
        f"{name} {value:.4f}" for name, value in metrics.items() if name not in counts and value is not None
    )


class Journal:
    """Sums the steps between two log lines. Speeds leave out compilation, evaluation and saving."""

    def __init__(
        self,
        objective: Objective,
        progress: Progress,
        steps: int,
        peak_flops: float,
        write: Callable[[Line], None],
        monitor: Monitor,
    ) -> None:
        self.objective, self.progress, self.steps, self.peak_flops = objective, progress, steps, peak_flops
        self.write, self.monitor = write, monitor
        self.skipped_in_a_row, self.waited = 0, 0.0
        self._flops_per_row = objective.flops_per_row()
        self._lines, self._warned = list[Line](), set[str]()
        self._window: Totals = {}
        self._timed: Totals = {}
        self._clock = time.perf_counter()
        self._recent: dict[str, float] = {}

    def restart_clock(self) -> None:
        self._clock, self.waited = time.perf_counter(), 0.0

    def record(self, totals: Totals, log: bool) -> None:
        """Takes in the next step's statistics."""
        progress, seconds = self.progress, time.perf_counter() - self._clock
        rows, tokens = int(totals["rows"]), int(totals["tokens"])
        flops = rows * self._flops_per_row
        progress.step += 1
        progress.rows += rows
        progress.tokens += tokens
        progress.flops += flops
        progress.seconds += seconds
        self._timed = added(self._timed, {"seconds": seconds, "waited": self.waited, "tokens": tokens, "flops": flops})
        self.restart_clock()
        if totals["finite"]:
            self.skipped_in_a_row, self._window = 0, added(self._window, totals)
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
        if log:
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
        self._enter("train", line)

    def validated(self, metrics: dict[str, float]) -> None:
        message = f"validation {listed(metrics)}"
        if "unigram_loss" in metrics:
            name = self.objective.text_loss
            gap = metrics["unigram_loss"] - metrics[name]
            auc = f", AUC {metrics['auc']:.3f}" if "auc" in metrics else ""
            message = (
                f"held-out {name.replace('_', ' ')} {metrics[name]:.3f}, {abs(gap):.3f} "
                f"{'below' if gap > 0 else 'above'} the unigram loss of {metrics['unigram_loss']:.3f}; "
                f"accuracy {metrics['accuracy']:.1%}{auc}"
            )
        self.monitor.note(f"Step {self.progress.step:,}: {message}")
        self._enter("validation", metrics)

    def _enter(self, split: str, metrics: Line) -> None:
        """Writes a line, and warns of each fault once."""
        progress, lines = self.progress, self._lines
        spent = {"tokens": progress.tokens, "flops": progress.flops, "seconds": progress.seconds}
        lines.append({"step": progress.step, "split": split, **metrics, **spent})
        self.write(lines[-1])
        if split == "validation" or len(lines) % (1 + len(lines) // 100) == 0:  # A long history is slow to read.
            for kind, message in diagnose(lines).items():
                if kind not in self._warned:
                    self._warned.add(kind)
                    self.monitor.note(f"Warning: {message}")
