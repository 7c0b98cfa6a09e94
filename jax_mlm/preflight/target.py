"""Compiles a run's step for devices that are not there, and without its corpus."""

import importlib.util
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import empty_rows
from jax_mlm.kernels.choice import choose_execution
from jax_mlm.models import Pretrained, parameter_count
from jax_mlm.objectives import Objective
from jax_mlm.optim.optimizers import Scheduled
from jax_mlm.parallel.devices import GIB, MEMORY_ADVICE, Chip, chip_of
from jax_mlm.parallel.sharding import BatchPlacement, make_mesh
from jax_mlm.text.new_tokenizer import train_tokenizer
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.training.microbatches import place_rows
from jax_mlm.training.setup.job import build_objective
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import InputError, Monitor, require

_FLAT = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# In v4 and v5p, the number in a slice's name counts cores, and a chip has two cores.
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
_SHAPES = {"v4": _CUBIC, "v5e": _FLAT, "v5p": _CUBIC, "v6e": _FLAT}
# The compiler's name of each slice's topology.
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
    has_two_cores = _SHAPES[target.partition("-")[0]] is _CUBIC
    options: dict[str, Any] = {"chip_config_name": "megacore"} if has_two_cores else {}
    return topologies.get_topology_desc(TARGETS[target], "tpu", **options).devices


def target_chip(devices: list[Any]) -> Chip:
    chip = chip_of(devices[0])
    assert chip is not None
    return chip


def stand_in_tokenizer(size: int) -> Tokenizer:
    """For a tokenizer that is still to be trained. Its special ids are always the same."""
    return train_tokenizer([], size)


def objective_for(config: RunConfig, tokenizer: Tokenizer | None, teacher: Pretrained | None) -> Objective:
    size = config.model.vocab_size
    vocabulary = replace((tokenizer or stand_in_tokenizer(size)).vocabulary, size=size)
    return build_objective(config, vocabulary, teacher)


def step_for(
    config: RunConfig,
    tokenizer: Tokenizer | None,
    devices: list[Any],
    monitor: Monitor,
    teacher: Pretrained | None = None,
) -> TrainStep:
    """The step of a pre-training run."""
    objective = objective_for(config, tokenizer, teacher)
    length = config.data.length
    execution = choose_execution(config.compute, config.model, length, devices[0], monitor.note, check=False)
    train = config.train
    mesh = make_mesh(config.mesh, devices)
    return TrainStep(objective, execution, config.optimizer, mesh, train.freeze, train.lora_rank)


def trace_step(config: RunConfig, step: TrainStep) -> tuple[Any, BatchPlacement]:
    """The training step, traced on a batch that has only shapes, and how that batch is split."""
    placement = place_rows(config.train, step)
    row = empty_rows(step.objective.layout, 1)
    # The data pipeline adds "index", which seeds a row's randomness, and the trainer adds its "votes" to stop or save.
    row |= {"index": np.zeros((1, 2), np.uint32), "votes": np.zeros((1, 2), np.int32)}
    batch = {
        name: jax.ShapeDtypeStruct((*placement.shape, array.shape[1]), array.dtype, sharding=placement.sharding)
        for name, array in row.items()
    }
    # The numbers only stand for the seed, the schedule's values and the count of active microbatches.
    return step.train.trace(step.abstract_state, batch, 0, Scheduled(0.0, 0.0), 1), placement


def plan_on_target(
    config: RunConfig,
    tokenizer: Tokenizer,
    teacher: Pretrained | None,
    target: str,
    utilisation: float,
    monitor: Monitor,
) -> dict[str, Any]:
    """The run's time on a TPU slice, from its FLOPs, and its memory, from the compiler."""
    devices = target_devices(target)
    step = step_for(config, tokenizer, devices, monitor, teacher)
    traced, placement = trace_step(config, step)
    chip = target_chip(devices)
    row_flops = step.objective.flops_per_row()
    schedule = config.train.schedule(config.data.length)
    steps = schedule.total_steps(step.objective.layout.length, rows_per_epoch=1)
    rows = schedule.rows_before(steps)
    seconds = rows * row_flops / (chip.flops * len(devices) * utilisation)
    depends_on_corpus = config.train.epochs is not None
    result = {
        "target": target,
        "chips": len(devices),
        "microbatches": placement.shape[0],
        "parameters": parameter_count(step.model_def.shapes),
        "flops_per_step": row_flops * config.train.batch_size,
        "steps": None if depends_on_corpus else steps,
        "utilisation": utilisation,
        "hours": None if depends_on_corpus else seconds / 3600,
        "capacity_gib": chip.memory / GIB,
    }
    return result | _compiled_facts(traced, chip.memory)


def _compiled_facts(traced: Any, capacity: float) -> dict[str, Any]:
    try:
        compiled = traced.lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        reason = str(error).splitlines()[0].removeprefix("RESOURCE_EXHAUSTED: ")
        return {"fits": False, "memory_gib": None, "advice": f"{reason} {MEMORY_ADVICE}"}
    memory = compiled.memory_analysis()
    used = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    used += memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
    program = compiled.as_text()
    return {
        "fits": used <= capacity,
        "memory_gib": used / GIB,
        "advice": None if used <= capacity else MEMORY_ADVICE,
        "collectives": dict(Counter(_COLLECTIVE.findall(program))),
        "splash": "splash_mha" in program,
    }
