"""`jax-mlm prepare`: the tokenizer and the caches that training would make, without the training."""

import os
from typing import Any

from jax_mlm.config.overrides import Overrides
from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.data import DataConfig
from jax_mlm.models import Pretrained
from jax_mlm.training.features import training_hooks
from jax_mlm.training.setup.job import Job, build_job
from jax_mlm.training.setup.stages import naming_stage, stages_of
from jax_mlm.training.setup.start import resolve_run
from jax_mlm.training.train import joined_hosts
from jax_mlm.utils import Monitor
from jax_mlm.utils.storage import Path


def prepare(config: str | os.PathLike | None = None, overrides: Overrides = None) -> dict[str, Any]:
    """Tokenizes the data of a new run, as `train` would. It returns what `jax-mlm prepare --json` prints."""
    return prepare_request(read_request(config, overrides), Monitor())


def prepare_request(request: RunRequest, monitor: Monitor) -> dict[str, Any]:
    """With stages, the result describes the first one, and lists each under "stages"."""
    checked: set[Path] = set()
    with joined_hosts(request, monitor) as (hosts, monitor):

        def job_of(request: RunRequest, init_model: Pretrained | None, later_data: tuple[DataConfig, ...]) -> Job:
            start = resolve_run(request, None, monitor, init_model)
            hooks = training_hooks(start.config, hosts, monitor)
            return build_job(start, hooks, hosts, monitor, later_data, checked)

        if not request.stages:
            return _description(job_of(request, None, ()))
        results = []
        previous_model = None
        for stage in stages_of(request, hosts):
            with naming_stage(stage):
                job = job_of(stage.request, previous_model, stage.later_data)
            previous_model = job.as_model({})
            results.append(_description(job) | {"stage": stage.name})
        return results[0] | {"stages": results}


def _description(job: Job) -> dict[str, Any]:
    layout = None if job.config.example_format else job.objective.layout
    return job.corpus.statistics(layout) | {
        "sources": job.corpus.source_statistics(layout),
        "caches": [str(cache.folder) for cache in job.corpus.caches],
        "tokenizer": job.tokenizer_folder,
    }
