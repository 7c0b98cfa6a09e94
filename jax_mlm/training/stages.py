"""Where training begins: a config's stages are checked together, and then run one after another."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from jax_mlm.inference.load import run_as_model
from jax_mlm.models import Pretrained
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.runs import Line, Run, RunDir
from jax_mlm.runs.config import LENGTH_KEYS
from jax_mlm.runs.config_parser import Overrides, RunRequest, read_request, with_changes
from jax_mlm.runs.stages import Stage, StagedRun, counted_on, spent, stages_of
from jax_mlm.training.builder import Job, build_config, build_job, early_config, join_hosts
from jax_mlm.training.input_pipeline import place_rows
from jax_mlm.training.probes import read_probes
from jax_mlm.training.resume import as_begun
from jax_mlm.training.sources import cache_root
from jax_mlm.training.teacher import with_teacher
from jax_mlm.training.trainer import OnMetrics, run_training
from jax_mlm.utils import Hosts, InputError, Monitor, OnlyProgress, require
from jax_mlm.utils.storage import explained_network_faults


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
    request = as_begun(request, early_config, monitor)
    if not request.stages:
        return run_training(request, monitor, on_metrics)
    whole = StagedRun(early_config(request).run_dir)
    with hosts.sharing_errors(), explained_network_faults():
        stages = planned_stages(request, hosts)
        whole.check_usable(stages)
        _check_all(stages, hosts, OnlyProgress(monitor))
        hosts.barrier("stages checked")
        if hosts.is_main:
            whole.write(request)
    for n, stage in enumerate(stages):
        monitor.note(f"Stage {n + 1} of {len(stages)}: {stage.name}{', which is finished' * stage.closed}.")
        before = spent([earlier.run for earlier in stages[:n]])
        if not stage.closed:
            listener = on_metrics and partial(_report, on_metrics, stage.name, before)
            run, job = run_training(stage.request, monitor, listener, last=stage is stages[-1])
            if hosts.is_main:
                whole.gather_metrics()
            hosts.barrier("stage")
    metrics = run.metrics and counted_on(run.metrics, stage.name, before)
    return Run(str(whole.path), before["step"] + run.step, metrics), job


def _report(on_metrics: Any, stage: str, before: dict[str, Any], line: Line) -> None:
    on_metrics(counted_on(line, stage, before))


def planned_stages(request: RunRequest, hosts: Hosts) -> list[Stage]:
    """The stages of a request. A default cache beside the run's folder stays there, and not beside a stage's."""
    whole = early_config(request)
    if (root := cache_root(whole, hosts)) != cache_root(replace(whole, run_dir=f"{whole.run_dir}/stage"), hosts):
        request = replace(request, settings=with_changes(request.settings, {"data.cache_dir": str(root)}))
    return stages_of(request, whole)


@contextmanager
def naming_stage(stage: Stage) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"stage {stage.name}: {error}") from error


def _check_all(stages: Sequence[Stage], hosts: Hosts, monitor: Monitor) -> None:
    """Builds each stage that is still to come, without weights, so that a mistake in the last is found today."""
    model: Pretrained | None = None
    for stage in stages:
        with naming_stage(stage):
            if not stage.closed:
                read_probes(early_config(stage.request).evaluation.probes, monitor)
            if (run := stage.run).started:
                _check_unchanged(stage, run, monitor)
                model = run_as_model(str(run.path), run.config, run.record, run.tokenizer, {})
            else:
                job = build_job(stage.request, hosts, monitor, model=model)
                mesh, model = make_mesh(job.config.mesh), job.as_model({})
                if job.config.example_format is None:
                    place_rows(job.config, mesh)


def _check_unchanged(stage: Stage, run: RunDir, monitor: Monitor) -> None:
    request, teacher = with_teacher(stage.request, monitor)
    train = build_config(request, run, teacher=teacher)[0].train
    same = all(getattr(train, name) == getattr(run.config.train, name) for name in LENGTH_KEYS)
    require(same or not stage.closed, run.mismatch("its length cannot change, because the next stage has begun"))


def prepare(request: RunRequest, monitor: Monitor) -> dict[str, Any]:
    """Makes the tokenizer and the caches that training would. It describes those of the first stage, or of each."""
    hosts, monitor = join_hosts(request, monitor)
    with hosts.sharing_errors():
        if not request.stages:
            return _prepared(build_job(request, hosts, monitor, check_all=True))
        model, results = None, []
        for stage in planned_stages(request, hosts):
            with naming_stage(stage):
                job = build_job(stage.request, hosts, monitor, model=model, check_all=True)
            model = job.as_model({})
            results.append(_prepared(job) | {"stage": stage.name})
        return results[0] | {"stages": results}


def _prepared(job: Job) -> dict[str, Any]:
    statistics = job.corpus.statistics(None if job.config.example_format else job.objective.layout)
    return statistics | {
        "caches": [str(cache.folder) for cache in job.corpus.caches],
        "tokenizer": job.tokenizer_folder,
    }
