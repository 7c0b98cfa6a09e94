"""What attaches to the training loop: hooks that follow it, and the validator that scores it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jax_mlm.config.checking import by_key
from jax_mlm.intervals import Metrics
from jax_mlm.models import Params
from jax_mlm.runs import Line, MetricsLog, Progress, read_metrics
from jax_mlm.runs.trackers import Trackers

if TYPE_CHECKING:
    from jax_mlm.training.setup.job import Job

OnMetrics = Callable[[Line], None] | None


class Validator(ABC):
    """It gives the scores of a run's validation lines, by which fine-tuning chooses its best step."""

    @abstractmethod
    def metrics(self, params: Params) -> Metrics | None:
        """All hosts call it, and get the same result. It is None if there is nothing to score."""

    @abstractmethod
    def conclusion(self, lines: Sequence[Line], progress: Progress) -> str:
        """What the user should know about the finished run, given its validation `lines`. It may be empty."""


class Hook:
    """The trainer calls these methods on every host. By default, they do nothing."""

    def start(self, job: "Job", progress: Progress) -> None:
        """Before the first step that this process takes."""

    def on_line(self, line: Line) -> None:
        """For each log line."""

    def on_evaluation(self, params: Params) -> dict[str, Metrics]:
        """Before each validation. It may return scores to log, each set under a name."""
        return {}

    def after_last_step(self, params: Params) -> Params:
        """The weights that the run ends with. They are then validated and saved."""
        return params

    def on_save(self) -> None:
        """Before each checkpoint."""

    def stop(self, finished: bool) -> None:
        """When the loop ends, for any reason."""


class Callback(Hook):
    """Hands each line to the user's function."""

    def __init__(self, function: OnMetrics) -> None:
        self._function = function

    def on_line(self, line: Line) -> None:
        if self._function:
            self._function(line)


class LogFiles(Hook):
    """Writes `metrics.jsonl` and TensorBoard's events, on the first host."""

    def __init__(self, job: "Job") -> None:
        self._folder = job.run_dir.path
        self._log: MetricsLog | None = None

    def start(self, job: "Job", progress: Progress) -> None:
        if job.hosts.is_main:
            self._log = MetricsLog(self._folder, progress.step, job.monitor.note)

    def on_line(self, line: Line) -> None:
        if self._log:
            self._log.write(line)

    def on_save(self) -> None:
        if self._log:
            self._log.upload()

    def stop(self, finished: bool) -> None:
        if self._log:
            self._log.close()

    def validation_lines(self) -> list[Line]:
        if self._log:  # The folder's file lacks some lines if its last upload failed.
            return self._log.validations
        return [line for line in read_metrics(self._folder) if line["split"] == "validation"]


class Tracking(Hook):
    """Sends the config and each line to the `train.trackers`, from the first host."""

    _trackers: Trackers | None = None

    def start(self, job: "Job", progress: Progress) -> None:
        names = job.config.train.trackers
        if names and job.hosts.is_main:
            self._trackers = Trackers(names, job.run_dir.path, by_key(job.config), bool(job.resumed), job.monitor.note)

    def on_line(self, line: Line) -> None:
        if self._trackers:
            self._trackers.write(line)

    def stop(self, finished: bool) -> None:
        if self._trackers:
            self._trackers.close(finished)
