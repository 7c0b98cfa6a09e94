"""`jax-mlm plan`: what a run will need. It can compile the real step for a TPU slice, without the slice."""

import importlib.util
import math
import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jax_mlm.config.request import RunRequest
from jax_mlm.config.schema import RunConfig, TrainConfig
from jax_mlm.data import empty_rows
from jax_mlm.inference.load import run_as_model
from jax_mlm.kernels.choice import choose_execution
from jax_mlm.models import Pretrained, parameter_count
from jax_mlm.parallel.devices import GIB, MEMORY_ADVICE, chip_of
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.preflight.data_plan import all_sources, data_plan, prepared_job
from jax_mlm.text.new_tokenizer import train_tokenizer
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.builder import build_config, early_config, first_record
from jax_mlm.training.input_pipeline import place_rows
from jax_mlm.training.step import TrainStep
from jax_mlm.training.teacher import with_teacher
from jax_mlm.training.train import final_request, naming_stage, planned_stages
from jax_mlm.training.warm_start import read_init_model
from jax_mlm.utils import Hosts, InputError, Monitor, require

_FLAT = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# In v4 and v5p, the number in a slice's name counts cores, and a chip has two cores.
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
_SHAPES = {"v4": _CUBIC, "v5e": _FLAT, "v5p": _CUBIC, "v6e": _FLAT}
TARGETS = {f"{kind}-{size}": f"{kind}:{shape}" for kind, shapes in _SHAPES.items() for size, shape in shapes.items()}
# libtpu would otherwise ask the cloud's metadata server which machine this is.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


def target_devices(target: str) -> list[Any]:
    target = target.replace("v5litepod", "v5e")
    require(target in TARGETS, f"unknown target {target}; the known ones are {', '.join(TARGETS)}")
    if not importlib.util.find_spec("libtpu"):
        raise InputError("--target needs the TPU compiler, which the `tpu` extra installs; it needs no TPU")
    from jax.experimental import topologies

    os.environ.update(_OFFLINE)
    jax.config.update("jax_platforms", "cpu")
    options: dict[str, Any] = {"chip_config_name": "megacore"} if TARGETS[target].count("x") == 2 else {}
    return topologies.get_topology_desc(TARGETS[target], "tpu", **options).devices


def lower_step(
    config: RunConfig,
    tokenizer: Tokenizer | None,
    devices: list[Any],
    monitor: Monitor,
    teacher: Pretrained | None = None,
) -> tuple[TrainStep, TrainConfig, Any]:
    """Traces the step for `devices`, without the corpus."""
    size, length, mesh = config.model.vocab_size, config.data.length, make_mesh(config.mesh, devices)
    taught = {"teacher": teacher} if teacher else {}
    vocabulary = replace((tokenizer or _any_tokenizer(size)).vocabulary, size=size)
    objective = config.objective_class(config.objective, config.model, vocabulary, length, **taught)
    execution = choose_execution(config.compute, config.model, length, devices[0], monitor.note, check=False)
    placement = place_rows(config, objective, execution, mesh)
    train = replace(config.train, microbatches=placement.shape[0], device_tokens=None, ramp_steps=0)
    steps = config.train.schedule(length).total_steps(objective.layout.length, 1)
    train_step = TrainStep(objective, execution, config.optimizer, mesh, steps, train.freeze, train.lora_rank)
    rows = empty_rows(objective.layout, 1) | {"index": np.zeros((1, 2), np.uint32), "votes": np.zeros((1, 2), np.int32)}
    abstract = partial(jax.ShapeDtypeStruct, sharding=placement.sharding)
    batch = {name: abstract((*placement.shape, x.shape[1]), x.dtype) for name, x in rows.items()}
    return train_step, train, train_step.train.trace(train_step.abstract_state, batch, 0, 0, 1)


def plan(request: RunRequest, target: str | None, utilisation: float, monitor: Monitor) -> dict[str, Any]:
    """Without a `target`, only the data is planned. With one, the corpus need not be there yet."""
    require(0 < utilisation <= 1, f"--utilisation must be above 0 and at most 1, got {utilisation}")
    if not (request := final_request(request, monitor)).stages:
        return _plan_stage(request, None, target, utilisation, monitor)[0]
    model, results = None, []
    for stage in planned_stages(request, Hosts()):
        with naming_stage(stage):
            if model and early_config(stage.request).example_format:
                monitor.note(f"The stages from {stage.name} on are left out: a task's rows depend on its examples.")
                break
            result, model = _plan_stage(stage.request, model, target, utilisation, monitor)
        results.append(result | {"stage": stage.name})
    return _whole_plan(results)


def _plan_stage(
    request: RunRequest, before: Pretrained | None, target: str | None, utilisation: float, monitor: Monitor
) -> tuple[dict[str, Any], Pretrained]:
    """The plan, and the model that the stage makes, without weights. `before` is that of the stage before it."""
    request, teacher = with_teacher(request, monitor)
    init_model = read_init_model(early_config(request), monitor, before)
    config, tokenizer = build_config(request, None, init_model, teacher)
    require(not config.example_format, "plan is only for pre-training, because a task's rows depend on its examples")
    job = prepared_job(request, config, init_model)
    size = config.model.vocab_size + (config.data.add_tokens or 0)
    config, tokenizer = replace(config, model=replace(config.model, vocab_size=size)), tokenizer or _any_tokenizer(size)
    result = {}
    if target is not None:
        monitor.note(f"Compiling for {target}.")
        traced = lower_step(config, tokenizer, target_devices(target), monitor, teacher)
        result = {"target": target} | _on_target(*traced, config.train.schedule(config.data.length), utilisation)
    model = job.as_model({}) if job else run_as_model(config.run_dir, config, first_record(config, None), tokenizer, {})
    return result | {"data": data_plan(config, monitor, target is None, job)}, model


def _any_tokenizer(size: int) -> Tokenizer:
    """It stands in for a tokenizer that is still to be trained, whose special ids are always the same."""
    return train_tokenizer([], size)


def _whole_plan(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """The plan of the stage that needs the most memory, with the steps, hours and sources of all stages."""
    whole: dict[str, Any] = max(stages, key=lambda own: own.get("memory_gib", 0) or math.inf) | {"stages": stages}
    for name in whole.keys() & {"steps", "hours"}:
        whole[name] = None if any(own[name] is None for own in stages) else sum(own[name] for own in stages)
    return whole | {"data": whole["data"] | {"sources": all_sources(stages)}}


def _on_target(
    train_step: TrainStep, train: TrainConfig, traced: Any, schedule: TrainConfig, utilisation: float
) -> dict[str, Any]:
    devices = train_step.mesh.devices.ravel()
    chip = chip_of(devices[0])
    assert chip is not None
    row_flops = train_step.objective.flops_per_row()
    seconds = row_flops * schedule.rows_before(train_step.steps) / (chip.flops * len(devices) * utilisation)
    result: dict[str, Any] = {
        "chips": len(devices),
        "microbatches": train.microbatches,
        "parameters": parameter_count(train_step.model_def.shapes),
        "flops_per_step": row_flops * train.batch_size,
        "steps": None if train.epochs else train_step.steps,  # Epochs depend on the corpus.
        "utilisation": utilisation,
        "hours": None if train.epochs else seconds / 3600,
        "capacity_gib": chip.memory / GIB,
    }
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        reason = str(error).splitlines()[0].removeprefix("RESOURCE_EXHAUSTED: ")
        return result | {"fits": False, "memory_gib": None, "advice": f"{reason} {MEMORY_ADVICE}"}
    memory, program = compiled.memory_analysis(), compiled.as_text()
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    used += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    return result | {
        "fits": used <= chip.memory,
        "memory_gib": used / GIB,
        "advice": None if used <= chip.memory else MEMORY_ADVICE,
        "collectives": dict(Counter(_COLLECTIVE.findall(program))),
        "splash": "splash_mha" in program,
    }
