"""Where training begins: a config's stages are checked together, and then run one after another."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.config.schema import LENGTH_KEYS
from jax_mlm.config.settings import Overrides, with_changes
from jax_mlm.evaluation.probes import read_probes
from jax_mlm.inference.load import run_as_model
from jax_mlm.models.config import Execution
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.runs import Line, Run
from jax_mlm.runs.stages import Stage, StagedRun, counted_on, spent, stages_of
from jax_mlm.runs.trackers import require_trackers
from jax_mlm.search.adapt.validation import check_validation
from jax_mlm.training.builder import Job, build_config, build_job, early_config, join_hosts
from jax_mlm.training.initialize import check_same_optimizer
from jax_mlm.training.resume import as_begun
from jax_mlm.training.sources import cache_root
from jax_mlm.training.step import TrainStep
from jax_mlm.training.teacher import with_teacher
from jax_mlm.training.trainer import OnMetrics, run_training
from jax_mlm.utils import Hosts, InputError, Monitor, OnlyProgress, require
from jax_mlm.utils.storage import Path, explained_network_faults


def train(config: str | os.PathLike | None = None, overrides: Overrides = None, *, on_metrics: OnMetrics = None) -> Run:
    """Trains a model, or resumes the run in `run_dir`, as `jax-mlm train` does.

    Args:
        config: a YAML file or the name of a shipped config.
        overrides: `["train.steps=100", ...]` or `{"train.steps": 100, ...}`.
        on_metrics: called with each line of `metrics.jsonl` as it is written.
    """
    return run_stages(read_request(config, overrides), Monitor(), on_metrics)[0]


def run_stages(request: RunRequest, monitor: Monitor, on_metrics: OnMetrics = None) -> tuple[Run, Job]:
    """The whole run, and the job of its last stage. A config without stages is one stage, in the folder itself."""
    hosts, monitor = join_hosts(request, monitor)
    if not (request := final_request(request, monitor)).stages:
        return run_training(request, monitor, on_metrics)
    whole = StagedRun(early_config(request).run_dir)
    with hosts.sharing_errors(), explained_network_faults():
        stages = planned_stages(request, hosts)
        whole.check_usable(stages)
        _check_all(stages, hosts, OnlyProgress(monitor))
        hosts.barrier("stages checked")
        if hosts.is_main:
            whole.write(request)

    def run_stage(number: int) -> tuple[Run, Job]:
        stage, before = stages[number], spent([earlier.run for earlier in stages[:number]])
        monitor.note(f"Stage {number + 1} of {len(stages)}: {stage.name}.")
        listener = on_metrics and partial(_report, on_metrics, stage.name, before)
        run, job = run_training(stage.request, monitor, listener, last=stage is stages[-1])
        if hosts.is_main:
            whole.gather_metrics()
        hosts.barrier("stage")
        metrics = run.metrics and counted_on(run.metrics, stage.name, before)
        return Run(str(whole.path), before["step"] + run.step, metrics), job

    for number in range(len(stages) - 1):
        if not stages[number].closed:
            run_stage(number)
    return run_stage(len(stages) - 1)


def final_request(request: RunRequest, monitor: Monitor) -> RunRequest:
    """The request as a run in its folder began, if there is one. It prints the request's notes."""
    request = as_begun(request, early_config, monitor)
    for note in request.notes:
        monitor.note(note)
    return request


def _report(on_metrics: Any, stage: str, before: dict[str, Any], line: Line) -> None:
    on_metrics(counted_on(line, stage, before))


def planned_stages(request: RunRequest, hosts: Hosts) -> list[Stage]:
    """The stages of a request. A default cache beside the run's folder stays there, and not beside a stage's."""
    whole = early_config(request)
    if (root := cache_root(whole, hosts)) != cache_root(replace(whole, run_dir=f"{whole.run_dir}/stage"), hosts):
        request = replace(request, settings=with_changes(request.settings, {"data.cache_dir": str(root)}))
    stages, configs = stages_of(request, whole), []
    for stage in stages:
        with naming_stage(stage):
            configs.append(early_config(stage.request))
    kinds = [config.example_format and config.example_format.name for config in configs]
    for number, stage in enumerate(stages):
        later = (configs[n].data for n in range(number + 1, len(stages)) if kinds[n] == kinds[number])
        stages[number] = replace(stage, request=replace(stage.request, later_data=tuple(later)))
    return stages


@contextmanager
def naming_stage(stage: Stage) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {stage.name}: {error}") from error


def _check_all(stages: Sequence[Stage], hosts: Hosts, monitor: Monitor) -> None:
    """Builds each open stage without its weights, so that a mistake in the last is found before the first begins."""
    for stage in (stage for stage in stages if not stage.closed):
        with naming_stage(stage):
            make_mesh(early_config(stage.request).mesh)  # Building a job may tokenize for hours, so this comes first.
    model, before = None, None
    for stage in stages:
        with naming_stage(stage):
            if stage.closed:
                _check_unchanged(stage, stages[-1], monitor)
                run = stage.run
                model, before = run_as_model(str(run.path), run.config, run.record, run.tokenizer, {}), run.config
                continue
            read_probes((early := early_config(stage.request)).evaluation.probes, monitor)
            require_trackers(early.train.trackers)
            check_validation(early)
            job = build_job(stage.request, hosts, monitor, stage.run if stage.run.started else None, model)
            config, mesh = job.config, make_mesh(job.config.mesh)
            TrainStep(
                job.objective, Execution(), config.optimizer, mesh, 1, config.train.freeze, config.train.lora_rank
            )
            if before and config.init_optimizer:
                check_same_optimizer(config, before)
            model, before = job.as_model({}), config


def _check_unchanged(stage: Stage, last: Stage, monitor: Monitor) -> None:
    request, teacher = with_teacher(stage.request, monitor)
    train, stored = build_config(request, stage.run, teacher=teacher)[0].train, stage.run.config.train
    advice = f"To train longer, set stages.{last.name}.train.steps or add a stage"
    same = all(getattr(train, name) == getattr(stored, name) for name in LENGTH_KEYS)
    require(same, f"its length cannot change, because the next stage has begun. {advice}")


def prepare(request: RunRequest, monitor: Monitor) -> dict[str, Any]:
    """Makes the tokenizer and the caches that training would. It describes those of the first stage, or of each."""
    hosts, monitor = join_hosts(request, monitor)
    with hosts.sharing_errors():
        request = final_request(request, monitor)
        read_probes(early_config(request).evaluation.probes, monitor)
        if not request.stages:
            return _prepared(build_job(request, hosts, monitor, checked=set()))
        model, results, checked = None, [], set[Path]()
        for stage in planned_stages(request, hosts):
            with naming_stage(stage):
                job = build_job(stage.request, hosts, monitor, model=model, checked=checked)
            model = job.as_model({})
            results.append(_prepared(job) | {"stage": stage.name})
        return results[0] | {"stages": results}


def _prepared(job: Job) -> dict[str, Any]:
    layout = None if job.config.example_format else job.objective.layout
    return job.corpus.statistics(layout) | {
        "sources": job.corpus.source_statistics(layout),
        "caches": [str(cache.folder) for cache in job.corpus.caches],
        "tokenizer": job.tokenizer_folder,
    }
