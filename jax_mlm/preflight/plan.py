"""`jax-mlm plan`: what a run will need. It can compile the real step for a TPU slice, without the slice."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jax_mlm.config.checking import with_values
from jax_mlm.config.overrides import Overrides
from jax_mlm.config.request import RunRequest, read_request
from jax_mlm.config.resolve import with_vocab_size
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.sizing import UTILISATION
from jax_mlm.data import NotPreparedError, names_tfds
from jax_mlm.inference.load import run_as_model
from jax_mlm.models import Pretrained
from jax_mlm.preflight.data_plan import Entry, all_sources, data_plan, listed_sources
from jax_mlm.preflight.target import objective_for, plan_on_target, stand_in_tokenizer, target_chip, target_devices
from jax_mlm.training.setup.derived import Derivation
from jax_mlm.training.setup.hooks import SetupHooks
from jax_mlm.training.setup.job import Job, build_job, first_record
from jax_mlm.training.setup.stages import naming_stage, stages_of
from jax_mlm.training.setup.start import Start, resolve_run
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, TrainingError, require
from jax_mlm.utils.storage import explained_network_faults

Plan = dict[str, Any]


def plan(
    config: str | os.PathLike | None = None,
    overrides: Overrides = None,
    *,
    target: str | None = None,
    utilisation: float = 0.4,
) -> Plan:
    """What a new run would derive, download and store. It returns what `jax-mlm plan --json` prints.

    Args:
        target: a TPU slice such as "v5e-64", for the memory and the time too. The corpus need not be there then.
        utilisation: the share of the chips' peak that the time assumes.
    """
    return plan_request(read_request(config, overrides), target, utilisation, Monitor())


def plan_request(request: RunRequest, target: str | None, utilisation: float, monitor: Monitor) -> Plan:
    require(0 < utilisation <= 1, f"--utilisation must be above 0 and at most 1, got {utilisation}")
    for note in request.notes:
        monitor.note(note)
    if not request.stages:
        result, _ = _plan_stage(request, None, target, utilisation, monitor)
        return result
    results = []
    previous_model = None
    for stage in stages_of(request, Hosts()):
        if previous_model and stage.request.draft.example_format:
            monitor.note(f"The stages from {stage.name} on are left out: a task's rows depend on its examples.")
            break
        with naming_stage(stage):
            result, previous_model = _plan_stage(stage.request, previous_model, target, utilisation, monitor)
        results.append(result | {"stage": stage.name})
    return _whole_plan(results)


def _plan_stage(
    request: RunRequest, previous_model: Pretrained | None, target: str | None, utilisation: float, monitor: Monitor
) -> tuple[Plan, Pretrained]:
    """The plan, and the model that the stage makes, without weights."""
    start = resolve_run(request, None, monitor, previous_model)
    is_task = start.config.example_format is not None
    require(not is_task, "plan is only for pre-training, because a task's rows depend on its examples")
    if target is not None:
        devices = target_devices(target)
        start.peak_flops = target_chip(devices).flops * len(devices)
    sources = listed_sources(start.config, monitor, strict=target is None)
    job = _prepared_job(start)
    config, derivation = (job.config, job.derivation) if job else _derived_from_estimates(start, sources)
    tokenizer = start.tokenizer or stand_in_tokenizer(config.model.vocab_size)
    if minutes := config.train.minutes:
        flops = 60 * minutes * derivation.peak_flops(config) * (utilisation if target else UTILISATION)
        rows = flops / objective_for(config, tokenizer, start.teacher).flops_per_row()
        config = with_values(config, {"train.steps": derivation.steps_for(config, rows)})

    result: Plan = {}
    if target is not None:
        monitor.note(f"Compiling for {target}.")
        result = plan_on_target(config, tokenizer, start.teacher, target, utilisation, monitor)
    result["derived"] = derivation.values
    result["data"] = data_plan(config, sources, job)
    if job:
        return result, job.as_model({})
    return result, run_as_model(config.run_dir, config, first_record(start), tokenizer, {})


def _derived_from_estimates(start: Start, sources: list[Entry]) -> tuple[RunConfig, Derivation]:
    """What `build_job` would derive, as far as the sizes of the files tell."""
    config = start.config
    derivation = Derivation(start, Hosts())
    tokens = sum(source.get("estimated_tokens") or math.inf for source in sources[: len(config.data.train)])
    config = derivation.with_vocabulary(config, tokens)
    config = with_vocab_size(config, config.model.vocab_size + (config.data.add_tokens or 0))
    config = derivation.with_sizes(config, tokens)
    if tokens < math.inf:
        config = derivation.for_text(config, math.ceil(tokens / config.data.length))
    return config, derivation


def _prepared_job(start: Start) -> Job | None:
    """The run's job, if its tokenizer and its caches are there already."""
    data = start.config.data
    if any(names_tfds(source.path) for source in data.sources + data.exclude):  # Opening one would prepare it.
        return None
    # A plan needs no access to the caches, so any fault only means that its figures are estimates.
    with suppress(NotPreparedError, InputError, TrainingError, OSError), explained_network_faults():
        # `build_job` takes the starting model out of its `Start`, so it gets a copy.
        return build_job(replace(start), SetupHooks(start.config, Silent()), Hosts(), Silent(), dry_run=True)
    return None


def _whole_plan(stages: list[Plan]) -> Plan:
    """The plan of the stage that needs the most memory, with the steps, hours and sources of all stages."""
    # A stage that the compiler could not fit at all has no figure.
    largest = max(stages, key=lambda stage: stage.get("memory_gib") or math.inf)
    whole = largest | {"stages": stages, "data": largest["data"] | {"sources": all_sources(stages)}}
    for name in whole.keys() & {"steps", "hours"}:
        values = [stage[name] for stage in stages]
        whole[name] = None if None in values else sum(values)
    return whole
