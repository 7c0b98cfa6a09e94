"""The folder of a run with stages. Each stage is an ordinary run in a subfolder."""

import json
import os
from collections.abc import Sequence
from typing import Any

from jax_mlm.config.request import RunRequest, StoredRun
from jax_mlm.config.yaml_files import read_yaml, write_yaml
from jax_mlm.runs.checkpoints import Progress, read_progress
from jax_mlm.runs.diagnostics import Line
from jax_mlm.runs.metrics_log import read_metrics, write_metrics
from jax_mlm.runs.migrations import FORMAT, Record, read_record
from jax_mlm.runs.run_dir import STAGES_FILE, RunDir
from jax_mlm.utils import require
from jax_mlm.utils.storage import Path, as_path, exists, explained_network_faults, write_json

SPENT = ("step", "tokens", "flops", "seconds")


class StagedRun:
    """The folder that holds the stages."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path)

    @property
    def record(self) -> Record:
        return read_record(self.path / STAGES_FILE)

    @property
    def stages(self) -> list[RunDir]:
        """The stages' folders in order, begun or not. There are none if this is not a staged run."""
        if not exists(self.path / STAGES_FILE):
            return []
        return [RunDir(self.path / name) for name in self.record["stages"]]

    @property
    def started(self) -> bool:
        return any(stage.started for stage in self.stages)

    def check_usable(self, names: Sequence[str]) -> None:
        """Stages may be added at the end, and those that have not begun may change."""
        folder = RunDir(self.path)
        stored = self.stages
        if not stored:
            folder.check_usable()
            require(not folder.is_run, folder.mismatch("it has no stages"))
        begun = [stage.path.name for stage in stored if stage.started]
        require(begun == list(names[: len(begun)]), folder.mismatch(f"its stages begin with {', '.join(begun)}"))

    def write(self, request: RunRequest) -> None:
        command = self.record["command"] if self.started else request.summary()
        names = [str(stage["name"]) for stage in request.stages]
        write_json(self.path / STAGES_FILE, {"format": FORMAT, "stages": names, "command": command})
        settings = request.settings | {"stages": request.stages}
        write_yaml(self.path / "config.yaml", json.loads(json.dumps(settings, default=os.fspath)))

    def gather_metrics(self) -> None:
        """Writes the lines of all stages into one file."""
        stages = self.stages
        lines = []
        for number, stage in enumerate(stages):
            before = spent(stages[:number])
            lines += [in_whole_run(line, stage.path.name, before) for line in read_metrics(stage.path)]
        write_metrics(self.path, lines)


def find_run(folder: str) -> StoredRun | None:
    """The run that has begun in `folder`, with or without stages."""
    with explained_network_faults():
        staged = StagedRun(folder)
        single = RunDir(folder)
        if staged.started:
            command = staged.record["command"]
        elif single.started:
            command = single.record["command"]
        else:
            return None
        return StoredRun(single.path, read_yaml(single.path / "config.yaml"), command["config"], command["written"])


def spent(stages: Sequence[RunDir]) -> dict[str, Any]:
    """The steps, tokens, FLOPs and seconds that these stages have taken."""
    progresses = [read_progress(stage.checkpoints) or Progress() for stage in stages]
    return {name: sum(getattr(progress, name) for progress in progresses) for name in SPENT}


def in_whole_run(line: Line, stage: str, before: dict[str, Any]) -> Line:
    """A stage's log line as one of the whole run, which has spent `before` in earlier stages."""
    totals = {name: line[name] + before[name] for name in SPENT if name in line}
    return line | totals | {"stage": stage}


def stage_at(path: str | os.PathLike, step: int | None) -> tuple[Path, int | None]:
    """The stage that holds `step` of a staged run, and the step within it. Any other path stays as it is.

    Without a step, it is the last stage that has any training.
    """
    stages = StagedRun(path).stages
    if not stages:
        return as_path(path), step
    begun = [stage for stage in stages if stage.started] or stages[:1]
    if step is not None:
        for stage in begun[:-1]:
            steps = spent([stage])["step"]
            if step <= steps:
                return stage.path, step
            step -= steps
    return begun[-1].path, step
