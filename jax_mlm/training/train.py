"""Where training begins. This file shows the order of a run, from the user's settings to the first step.

In that order, it calls:

    read_request      the config file and the overrides, laid over the stored settings if the run resumes
    resolve_run       opens the starting model, and makes the one frozen config
    build_job         the tokenizer, the tokenized corpus and the objective
    put_on_devices    the input pipeline, the jitted step and the number of steps
    first_state       new weights, with a head that is fitted to any labels, or those of the newest checkpoint
    Trainer.run       the loop
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import cast

from jax_mlm.config.overrides import Overrides
from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.parallel.distributed import join
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.runs import CROSS_VALIDATION, Progress, Run, RunDir, exclusive, prove_writable, saved_steps
from jax_mlm.runs.stages import StagedRun, find_run, in_whole_run, spent
from jax_mlm.training.cross_validation import CrossValidator
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.features import training_hooks
from jax_mlm.training.hooks import Callback, Hook, LogFiles, OnMetrics, Tracking
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.self_training import SelfTraining, SelfTrainingHook
from jax_mlm.training.setup.devices import put_on_devices
from jax_mlm.training.setup.initialize import first_state, write_run_dir
from jax_mlm.training.setup.job import Job, build_job
from jax_mlm.training.setup.stages import stage_jobs, stages_of
from jax_mlm.training.setup.start import resolve_run
from jax_mlm.training.setup.starting_model import read_init_model
from jax_mlm.training.step import TrainStep
from jax_mlm.training.trainer import Trainer, explained_lack_of_memory
from jax_mlm.training.validation import HeldOutValidator
from jax_mlm.utils import Hosts, Monitor, Silent, require
from jax_mlm.utils.storage import explained_network_faults


def train(config: str | os.PathLike | None = None, overrides: Overrides = None, *, on_metrics: OnMetrics = None) -> Run:
    """Trains a model, or resumes the run in `run_dir`, as `jax-mlm train` does.

    Args:
        config: a YAML file or the name of a shipped config.
        overrides: `["train.steps=100", ...]` or `{"train.steps": 100, ...}`.
        on_metrics: called with each line of `metrics.jsonl` as it is written.
    """
    request = read_request(config, overrides, find_run)
    run, _ = train_request(request, Monitor(), on_metrics)
    return run


def train_request(request: RunRequest, monitor: Monitor, on_metrics: OnMetrics = None) -> tuple[Run, Job]:
    """What both `train` and the command line call. It returns the finished run, and the job of its last stage."""
    began = time.monotonic()
    with joined_hosts(request, monitor) as (hosts, monitor), explained_lack_of_memory():
        if request.stages:
            return _train_stages(request, hosts, monitor, on_metrics, began)
        make_mesh(request.draft.mesh)  # Like all settings, it is checked before any long work.
        run_dir = RunDir(request.draft.run_dir)
        with _claimed(run_dir, hosts, monitor):
            start = resolve_run(request, run_dir if run_dir.started else None, monitor)
            job = build_job(start, training_hooks(start.config, hosts, monitor), hosts, monitor)
            return _train_job(job, [Callback(on_metrics)], began), job


def _train_job(job: Job, more_hooks: Sequence[Hook], began: float, is_last_stage: bool = True) -> Run:
    """`began` is the moment, by `time.monotonic`, from which `train.minutes` counts."""
    pipeline, step = put_on_devices(job, began)
    self_training = _self_training(job, pipeline, step)
    state, progress = first_state(job, pipeline, step, self_training)
    validator = job.setup_hooks.validator(job) or HeldOutValidator(job, pipeline, step, progress)
    if CROSS_VALIDATION in job.record:
        validator = CrossValidator(job, progress, pipeline.steps)
    log_files = LogFiles(job)
    hooks = [log_files, Tracking(), *more_hooks, *job.setup_hooks.for_the_loop]
    if self_training:
        hooks.append(SelfTrainingHook(job, self_training))
    with closing(Trainer(job, pipeline, step, state, progress, validator, hooks)) as trainer:
        del state  # The first step takes over its memory.
        if not trainer.is_finished:
            write_run_dir(job, step, pipeline.steps, progress)
            trainer.run(is_last_stage)
        elif is_last_stage:
            job.monitor.note(_is_finished_note(job))
        metrics = trainer.result(log_files.validation_lines())
    return Run(str(job.run_dir.path), progress.step, metrics)


def _self_training(job: Job, pipeline: InputPipeline, step: TrainStep) -> SelfTraining | None:
    """A finished run does not need its unlabelled texts, which may be gone."""
    is_finished = job.resumed and pipeline.steps in saved_steps(job.resumed.checkpoints)
    if not job.config.data.unlabelled or is_finished:
        return None
    return SelfTraining(job, cast(ExamplePipeline, pipeline), step)


def _is_finished_note(job: Job) -> str:
    folder = job.run_dir.path
    key = f"train.{job.config.train.length_key}"
    if job.later_stage:
        key = f"stages.{folder.name}.{key}"
    if job.config.evaluation.probes:
        return f"{folder} is finished, so no probe is scored; to train longer, raise {key}."
    return f"{folder} is finished; to train longer, raise {key}."


def _train_stages(
    request: RunRequest, hosts: Hosts, monitor: Monitor, on_metrics: OnMetrics, began: float
) -> tuple[Run, Job]:
    """Sets all stages up before the first one trains, so that a mistake in the last is found at once."""
    whole = StagedRun(request.draft.run_dir)
    stages = stages_of(request, hosts)
    whole.check_usable([stage.name for stage in stages])
    jobs = stage_jobs(stages, training_hooks, hosts, monitor)
    hosts.barrier("stages checked")
    if hosts.is_main and not whole.started:
        whole.write(request)

    for number, stage in enumerate(stages):
        if stage.closed:
            continue
        monitor.note(f"Stage {number + 1} of {len(stages)}: {stage.name}.")
        before = spent([earlier.run for earlier in stages[:number]])
        job = jobs.pop(stage.name)
        if job.later_stage and not job.resumed:  # It was set up before the stage that it starts from had any weights.
            job.init_model = read_init_model(job.config, Silent())
        hooks = [Callback(_for_whole_run(on_metrics, stage.name, before)), _StoreRequest(whole, request)]
        with _claimed(stage.run, hosts, monitor):
            run = _train_job(job, hooks, began, is_last_stage=stage is stages[-1])
        if hosts.is_main:
            whole.gather_metrics()
        hosts.barrier("stage")
        began = time.monotonic()
    metrics = in_whole_run(run.metrics, stages[-1].name, before) if run.metrics else {}
    return Run(str(whole.path), before["step"] + run.step, metrics), job


@dataclass
class _StoreRequest(Hook):
    """A staged run that has begun takes new settings only once a stage trains, so a refused command changes nothing."""

    whole: StagedRun
    request: RunRequest

    def start(self, job: Job, progress: Progress) -> None:
        if job.hosts.is_main:
            self.whole.write(self.request)


def _for_whole_run(on_metrics: OnMetrics, stage: str, before: dict[str, float]) -> OnMetrics:
    if on_metrics is None:
        return None
    return lambda line: on_metrics(in_whole_run(line, stage, before))


@contextmanager
def joined_hosts(request: RunRequest, monitor: Monitor) -> Iterator[tuple[Hosts, Monitor]]:
    """Connects to the other hosts, which then share their errors. The monitor prints only on the first host."""
    hosts = join(request.draft.distributed)
    if not hosts.is_main:
        monitor = Silent()
    for note in request.notes:
        monitor.note(note)
    with hosts.sharing_errors(), explained_network_faults():
        yield hosts, monitor


@contextmanager
def _claimed(run_dir: RunDir, hosts: Hosts, monitor: Monitor) -> Iterator[None]:
    """Keeps other trainers out of the folder, and proves that it can hold checkpoints."""
    with ExitStack() as stack:
        if hosts.is_main:
            run_dir.check_usable()
            was_started = run_dir.started
            stack.enter_context(exclusive(run_dir.path, monitor.note))
            # A `RunDir` reads `started` only once, so a new one shows what happened before the lock was taken.
            is_unchanged = RunDir(run_dir.path).started == was_started
            require(is_unchanged, f"another trainer has just used {run_dir.path}; run the same command again")
        hosts.barrier("lock")
        if not run_dir.started:
            prove_writable(run_dir.path, hosts)
        yield
