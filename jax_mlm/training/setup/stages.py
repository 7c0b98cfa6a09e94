"""Turns a config with `stages` into one ordinary run for each. A stage starts from the stage before it."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from jax_mlm.config.idle_keys import CONDITIONAL_KEYS
from jax_mlm.config.recipe import LEAST_HOLDOUT
from jax_mlm.config.request import RunRequest, without_command_keys
from jax_mlm.config.schema import LENGTH_KEYS, RunConfig
from jax_mlm.config.settings import Settings, auto_keys, flattened, objective_kind, section, with_changes, without_keys
from jax_mlm.data import DataConfig
from jax_mlm.inference.load import run_as_model
from jax_mlm.models import Execution, Pretrained
from jax_mlm.objectives import DEFAULT_KIND, objective_class
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.runs import RunDir
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.training.setup.initialize import check_same_optimizer
from jax_mlm.training.setup.job import Job, build_job
from jax_mlm.training.setup.sources import cache_root
from jax_mlm.training.setup.start import resolve_run
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import Hosts, InputError, Monitor, require
from jax_mlm.utils.storage import as_path

WHOLE_RUN_KEYS = ("run_dir", "init_from", "init_step", "init_generator", "plugins", "distributed", "stages")
# At the top level, these say how the run begins. A later stage has them only if it sets them itself.
FIRST_STAGE_ONLY: Settings = {
    "init_generator": None,
    "init_step": None,
    "init_optimizer": False,
    "init_layers": None,
    "data.tokenizer": None,
    "data.add_tokens": None,
}


@dataclass(frozen=True)
class Stage:
    name: str
    request: RunRequest
    run: RunDir
    closed: bool  # Whether a later stage has begun, so that this one can no longer change.
    later_data: tuple[DataConfig, ...] = ()  # That of each later stage which reads the same kind of records.


@contextmanager
def naming_stage(stage: Stage) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {stage.name}: {error}") from error


def stages_of(request: RunRequest, hosts: Hosts) -> list[Stage]:
    """Each stage has the run's top-level settings, with its own laid over them."""
    names = _names(request)
    runs = [RunDir(as_path(request.draft.run_dir) / name) for name in names]
    closed = [run.started and any(later.started for later in runs[number + 1 :]) for number, run in enumerate(runs)]
    lengths = _shared_lengths(request, runs, closed)
    top_level = _with_shared_cache(request, hosts)

    all_settings = []
    for number, run in enumerate(runs):
        settings = top_level if number == 0 else _after(top_level, runs[number - 1], run)
        changes = _own_keys(request.stages[number]) | lengths[number] | {"run_dir": str(run.path)}
        settings = with_changes(settings, changes)
        if run.started:  # What is not given now stays as the stage stored it.
            settings = with_changes(without_command_keys(run.settings), dict(flattened(settings)))
        all_settings.append(settings)

    # A top-level key that only some objectives or settings use is passed over by the others, if any stage uses it.
    optional = set(CONDITIONAL_KEYS)
    for settings in all_settings:
        optional |= objective_class(objective_kind(settings)).run_keys()
    stages = []
    for number, settings in enumerate(all_settings):
        written = (request.written - optional) | set(_own_keys(request.stages[number]))
        own_request = RunRequest(settings, written, request.config_name)
        stages.append(Stage(names[number], own_request, runs[number], closed[number]))
    return _with_later_data(stages)


def stage_jobs(
    stages: Sequence[Stage],
    hooks_for: Callable[[RunConfig, Hosts, Monitor], SetupHooks],
    hosts: Hosts,
    monitor: Monitor,
) -> dict[str, Job]:
    """The job of each stage that is not closed, by its name."""
    for stage in stages:  # Building a job may tokenize for hours, so the meshes are checked first.
        with naming_stage(stage):
            if not stage.closed:
                make_mesh(stage.request.draft.mesh)

    jobs = {}
    previous_model: Pretrained | None = None  # What the stage before will make, without its weights.
    previous_config: RunConfig | None = None
    for stage in stages:
        with naming_stage(stage):
            start = resolve_run(stage.request, stage.run if stage.run.started else None, monitor, previous_model)
            if stage.closed:
                _check_same_length(start.config, stage, last=stages[-1])
                run = stage.run
                previous_model = run_as_model(str(run.path), run.config, run.record, run.tokenizer, {})
            else:
                job = build_job(start, hooks_for(start.config, hosts, monitor), hosts, monitor, stage.later_data)
                _check_optimizer(job, previous_config)
                jobs[stage.name] = replace(job, later_stage=previous_model is not None)
                previous_model = job.as_model({})
            previous_config = start.config
    return jobs


def _check_same_length(config: RunConfig, stage: Stage, last: Stage) -> None:
    stored = stage.run.config.train
    is_same = all(getattr(config.train, name) == getattr(stored, name) for name in LENGTH_KEYS)
    advice = f"To train longer, set stages.{last.name}.train.steps or add a stage"
    require(is_same, f"its length cannot change, because the next stage has begun. {advice}")


def _check_optimizer(job: Job, previous: RunConfig | None) -> None:
    config = job.config
    # Making a step compiles nothing, but it checks the optimizer, `train.freeze` and LoRA against the model.
    mesh = make_mesh(config.mesh)
    TrainStep(job.objective, Execution(), config.optimizer, mesh, config.train.freeze, config.train.lora_rank)
    if previous and config.init_optimizer:
        check_same_optimizer(config, previous)


def _names(request: RunRequest) -> list[str]:
    names = [str(stage["name"]) for stage in request.stages]
    for name in names:
        require(re.fullmatch(r"[\w-]+", name), f"a stage's name may hold only letters, digits, _ and -, got {name!r}")
        require(names.count(name) == 1, f"two stages are named {name}")
    return names


def _own_keys(stage: Settings) -> Settings:
    keys = without_keys(stage, "name", "share")
    wrong = [key for key in keys if key.partition(".")[0] in WHOLE_RUN_KEYS]
    require(not wrong, f"stage {stage['name']} sets {', '.join(wrong)}, which only the whole run can")
    return keys


def _with_shared_cache(request: RunRequest, hosts: Hosts) -> Settings:
    """The top-level settings. A default cache beside the run's folder stays there, and not beside a stage's."""
    whole = request.draft
    root = cache_root(whole, hosts)
    if root == cache_root(replace(whole, run_dir=f"{whole.run_dir}/stage"), hosts):
        return request.settings
    return with_changes(request.settings, {"data.cache_dir": str(root)})


def _after(top_level: Settings, previous: RunDir, run: RunDir) -> Settings:
    """The top-level settings as a later stage gets them. The model and its tokenizer come from `previous`."""
    objective = section(top_level, "objective")
    if not top_level.get("init_from") and not objective.get("teacher"):  # No model decides the objective.
        objective = {"kind": DEFAULT_KIND} | objective
    # A stage that has begun keeps the path that it stored, because the run's folder may have moved since.
    init_from = run.config.init_from if run.started else str(previous.path)
    return with_changes(top_level | {"model": {}, "objective": objective}, FIRST_STAGE_ONLY | {"init_from": init_from})


def _with_later_data(stages: Sequence[Stage]) -> list[Stage]:
    kinds = []
    for stage in stages:
        with naming_stage(stage):
            example_format = stage.request.draft.example_format
        kinds.append(example_format.name if example_format else "documents")
    # The stages before it must know what a stage holds out, and cross-validation would score what they trained on.
    stages = [
        _with_fixed_split(stage) if kinds[number] in kinds[:number] else stage for number, stage in enumerate(stages)
    ]
    result = []
    for number, stage in enumerate(stages):
        later = [other for other in range(number + 1, len(stages)) if kinds[other] == kinds[number]]
        result.append(replace(stage, later_data=tuple(stages[other].request.draft.data for other in later)))
    return result


def _with_fixed_split(stage: Stage) -> Stage:
    settings = stage.request.settings
    if "data.holdout" not in auto_keys(settings):
        return stage
    settings = with_changes(settings, {"data.holdout": LEAST_HOLDOUT})
    return replace(stage, request=replace(stage.request, settings=settings))


def _shared_lengths(request: RunRequest, runs: Sequence[RunDir], closed: Sequence[bool]) -> list[Settings]:
    """For each stage, the setting that gives it its share of the run's length. It is empty if the stage has none.

    A closed stage keeps the length that it had, and the others divide what is left.
    """
    train = request.draft.train
    unit = train.length_key
    shares = [_share(stage) for stage in request.stages]
    has_own_length = [any(stage.get(f"train.{name}") is not None for name in LENGTH_KEYS) for stage in request.stages]
    if all(has_own_length) and f"train.{unit}" in request.written:
        raise InputError(f"each stage has its own length, so train.{unit} has no effect. Set stages.NAME.train.{unit}")
    require(sum(shares) < 1 + 1e-6, f"the stages' shares add up to {sum(shares):g}, which is more than 1")

    lengths: list[Settings] = [{} for _ in shares]
    left = getattr(train, unit)
    for number, share in enumerate(shares):
        if not share:
            continue
        later_shares = sum(later > 0 for later in shares[number + 1 :])
        if closed[number] and later_shares and not has_own_length[number]:
            length = getattr(runs[number].config.train, unit)
            require(length, runs[number].mismatch(f"its length is not given as train.{unit}"))
        else:
            share_left = max(1 - sum(shares[:number]), share)
            length = left * share / share_left
            if unit in ("steps", "tokens"):  # Each stage gets at least one step or token.
                length = max(min(round(length), left - later_shares), 1)
        left -= length
        if not has_own_length[number]:
            lengths[number] = {f"train.{unit}": length}
    return lengths


def _share(stage: Settings) -> float:
    if "share" not in stage:
        return 0.0
    try:
        share = float(stage["share"])
    except (TypeError, ValueError):
        share = math.nan
    require(0 < share <= 1, f"stage {stage['name']}: share must be above 0 and at most 1")
    return share
