"""A run as the report shows it: its name, its colour and its metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from jax_mlm.reports import markup
from jax_mlm.runs import (
    CROSS_VALIDATION,
    Line,
    RunDir,
    comparison,
    diagnose,
    doubt,
    frozen_score,
    never_found,
    read_metrics,
    read_progress,
)
from jax_mlm.runs.stages import StagedRun
from jax_mlm.utils import require

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c564b")


@dataclass(frozen=True)
class ReportedRun:
    name: str
    colour: str
    folder: RunDir
    lines: list[Line]  # Those of its `metrics.jsonl`.

    @property
    def label(self) -> markup.Html:
        return markup.label(self.name, self.colour)

    @property
    def loss_name(self) -> str:
        """The name of the loss that is plotted."""
        config = self.folder.config
        return config.objective_class.text_loss_name(config.objective)

    @property
    def result(self) -> Line | None:
        """The validation line of the step that `load` gives, or the newest before it."""
        progress = read_progress(self.folder.checkpoints)
        loaded_step = progress.loaded_step if progress else math.inf
        lines = [line for line in self.split("validation") if line["step"] <= loaded_step]
        if not lines or ("folds" in lines[-1] and CROSS_VALIDATION not in self.folder.record):  # It was made longer.
            return None
        return lines[-1]

    @property
    def metric(self) -> str | None:
        """What a fine-tuning run is judged by."""
        return self.folder.record.get("metric")

    @property
    def frozen_score(self) -> float | None:
        return next(iter(frozen_score(self.lines, self.folder.record).values()), None)

    @property
    def comparison(self) -> str:
        """Its result beside the baselines, in words. It is empty until the run has ended."""
        return "" if self._final_step is None else comparison(self.lines, self.folder.record, self._final_step)

    @cached_property
    def _final_step(self) -> int | None:
        """The step that `load` gives, if the run has ended."""
        progress = read_progress(self.folder.checkpoints)
        return progress.loaded_step if progress and progress.step == self.folder.record["steps"] else None

    def split(self, name: str) -> list[Line]:
        """The lines of "train", "validation" or "probe"."""
        return [line for line in self.lines if line["split"] == name]

    def warnings(self) -> list[str]:
        warnings: list[str | None] = list(diagnose(self.lines, self.loss_name).values())
        if self._final_step is not None:
            warnings.append(doubt(self.lines, self.folder.record, self._final_step))
        warnings.append(never_found(self.result or {}))
        return [warning for warning in warnings if warning]


def read_runs(names: Sequence[str]) -> list[ReportedRun]:
    """Each stage of a staged run is shown as a run. A run is called by its folder's name, unless another has it too."""
    paths = []
    for name in names:
        stages = [str(stage.path) for stage in StagedRun(name).stages if stage.is_run]
        paths += stages or [name]
    folders = [RunDir(path) for path in paths]
    short_names = [folder.path.name for folder in folders]
    runs = []
    for path, folder, colour in zip(paths, folders, cycle(COLOURS), strict=False):
        require(folder.is_run, f"{path} is not a run: it has no run.json")
        is_unique = short_names.count(folder.path.name) == 1
        name = folder.path.name if is_unique else path
        runs.append(ReportedRun(name, colour, folder, read_metrics(folder.path)))
    return runs
