"""A run of several stages. Each stage is an ordinary run in a subfolder, and starts from the stage before it."""

import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import yaml

from jax_mlm.config.idle_keys import CONDITIONAL_KEYS
from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import LENGTH_KEYS, RunConfig, TrainConfig
from jax_mlm.config.settings import Settings, section, with_changes
from jax_mlm.objectives import DEFAULT_KIND, objective_class
from jax_mlm.runs.checkpoints import Progress, read_progress
from jax_mlm.runs.diagnostics import Line
from jax_mlm.runs.metrics_log import read_metrics, write_metrics
from jax_mlm.runs.run_dir import FORMAT, STAGES_FILE, RunDir
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, as_path, check_format, exists, read_json, write_bytes, write_json

WHOLE_RUN_KEYS = ("run_dir", "init_from", "init_step", "init_generator", "plugins", "distributed", "stages")
# At the top level, these say how the run begins. A later stage has them only if it sets them itself.
FIRST_STAGE_KEYS = ("init_generator", "init_step", "init_optimizer", "init_layers", "data.tokenizer", "data.add_tokens")
SPENT = ("step", "tokens", "flops", "seconds")


@dataclass(frozen=True)
class Stage:
    name: str
    request: RunRequest
    run: RunDir
    closed: bool  # Whether a later stage has begun, so that this one can no longer change.


def stages_of(request: RunRequest, whole: RunConfig) -> list[Stage]:
    """The stages of `request`, whose top level has been checked as `whole`."""
    names = [str(own["name"]) for own in request.stages]
    for name in names:
        require(re.fullmatch(r"[\w-]+", name), f"a stage's name may hold only letters, digits, _ and -, got {name!r}")
        require(names.count(name) == 1, f"two stages are named {name}")
    runs = [RunDir(as_path(whole.run_dir) / name) for name in names]
    closed = [run.started and any(later.started for later in runs[n + 1 :]) for n, run in enumerate(runs)]
    lengths = _lengths(request, whole.train, [run if done else None for run, done in zip(runs, closed, strict=True)])
    stages = list[Stage]()
    for name, own, run, length, done in zip(names, request.stages, runs, lengths, closed, strict=True):
        own = {key: value for key, value in own.items() if key not in ("name", "share")}
        wrong = [key for key in own if key.partition(".")[0] in WHOLE_RUN_KEYS]
        require(not wrong, f"stage {name} sets {', '.join(wrong)}, which only the whole run can")
        settings = _after(request.settings, stages[-1].run, run) if stages else request.settings
        settings = with_changes(settings, own | length | {"run_dir": str(run.path)})
        stages.append(Stage(name, RunRequest(settings, frozenset(own), later_stage=bool(stages)), run, done))
    # A top-level key that only some objectives or settings use is passed over by the others, if any stage uses it.
    used = CONDITIONAL_KEYS.union(*(_run_keys(stage.request.settings) for stage in stages))
    return [
        replace(x, request=replace(x.request, written=x.request.written | (request.written - used))) for x in stages
    ]


def _run_keys(settings: Settings) -> set[str]:
    return objective_class(str(section(settings, "objective").get("kind", DEFAULT_KIND))).run_keys()


def _after(settings: Settings, previous: RunDir, run: RunDir) -> Settings:
    """The top-level settings as a later stage gets them. The model and its tokenizer come from `previous`."""
    # A stage that has begun keeps the path that it stored, because the run's folder may have moved since.
    start = dict.fromkeys(FIRST_STAGE_KEYS) | {"init_from": run.config.init_from if run.started else str(previous.path)}
    follows_a_model = settings.get("init_from") or section(settings, "objective").get("teacher")
    kind = {} if follows_a_model else {"kind": DEFAULT_KIND}
    sections = {"model": {}, "objective": kind | section(settings, "objective")}
    return with_changes(settings | sections, start | {"init_optimizer": False})


def _lengths(request: RunRequest, train: TrainConfig, closed: Sequence[RunDir | None]) -> Iterator[Settings]:
    """The length of each stage that takes a share of the run's. A closed stage keeps its own, and the others divide
    what is left."""
    unit = next(name for name in LENGTH_KEYS if getattr(train, name) is not None)
    shares = [_share(own) for own in request.stages]
    fixed = [any(own.get(f"train.{name}") is not None for name in LENGTH_KEYS) for own in request.stages]
    if all(fixed) and f"train.{unit}" in request.written:
        raise InputError(f"each stage has its own length, so train.{unit} has no effect. Set stages.NAME.train.{unit}")
    require(sum(shares) < 1 + 1e-6, f"the stages' shares add up to {sum(shares):g}, which is more than 1")
    left = getattr(train, unit)
    for n, (share, run) in enumerate(zip(shares, closed, strict=True)):
        later = [own for own in shares[n + 1 :] if own]
        if not share:
            length = 0
        elif run and later and not fixed[n]:
            length = getattr(run.config.train, unit)
            require(length, run.mismatch(f"its length is not given as train.{unit}"))
        else:
            length = left * share / max(1 - sum(shares[:n]), share)
            if unit != "epochs":  # Each stage gets at least one step or token.
                length = max(min(round(length), left - len(later)), 1)
        left -= length
        yield {f"train.{unit}": length} if share and not fixed[n] else {}


def _share(own: Settings) -> float:
    try:
        share = float(own.get("share", 0))
    except (TypeError, ValueError):
        share = math.nan
    require(0 < share <= 1 or "share" not in own, f"stage {own['name']}: share must be above 0 and at most 1")
    return share


class StagedRun:
    """The folder that holds the stages."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = as_path(path)

    @property
    def stages(self) -> list[RunDir]:
        """The stages' folders in order, begun or not. There are none if this is not a staged run."""
        if not exists(file := self.path / STAGES_FILE):
            return []
        record = read_json(file)
        check_format(file, record.get("format"), FORMAT)
        return [RunDir(self.path / name) for name in record["stages"]]

    def check_usable(self, stages: Sequence[Stage]) -> None:
        """Stages may be added at the end, and those that have not begun may change."""
        if not (stored := self.stages):
            RunDir(self.path).check_usable()
            require(not RunDir(self.path).is_run, RunDir(self.path).mismatch("it has no stages"))
        begun = [run.path.name for run in stored if run.started]
        same = begun == [stage.name for stage in stages[: len(begun)]]
        require(same, RunDir(self.path).mismatch(f"its stages begin with {', '.join(begun)}"))

    def write(self, request: RunRequest) -> None:
        write_json(self.path / STAGES_FILE, {"format": FORMAT, "stages": [str(own["name"]) for own in request.stages]})
        plain = json.loads(json.dumps(request.settings | {"stages": request.stages}, default=os.fspath))
        write_bytes(self.path / "config.yaml", yaml.safe_dump(plain, sort_keys=False, allow_unicode=True).encode())

    def gather_metrics(self) -> None:
        """Writes the lines of all stages into one file."""
        runs = self.stages
        lines = [(run, spent(runs[:n])) for n, run in enumerate(runs)]
        write_metrics(
            self.path, [counted_on(x, run.path.name, at) for run, at in lines for x in read_metrics(run.path)]
        )


def spent(runs: Sequence[RunDir]) -> dict[str, Any]:
    """The steps, tokens, FLOPs and seconds that these stages have taken."""
    progress = [read_progress(run.checkpoints) or Progress() for run in runs]
    return {name: sum(getattr(own, name) for own in progress) for name in SPENT}


def counted_on(line: Line, stage: str, before: dict[str, Any]) -> Line:
    """A stage's log line as one of the whole run, which has spent `before` in earlier stages."""
    return line | {name: line[name] + before[name] for name in SPENT if name in line} | {"stage": stage}


def stage_at(path: str | os.PathLike, step: int | None) -> tuple[Path, int | None]:
    """The stage that holds `step` of a staged run, and the step within it. Any other path stays as it is.

    Without a step, it is the last stage that has any training.
    """
    stages = StagedRun(path).stages
    begun = [run for run in stages if run.started] or stages[:1] or [RunDir(path)]
    for run in begun[:-1] if step is not None else ():
        if (step or 0) <= (own := spent([run])["step"]):
            return run.path, step
        step -= own
    return begun[-1].path, step
