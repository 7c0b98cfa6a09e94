"""`jax-mlm plan`: what a run needs, down to its real step compiled for a TPU slice that is not there."""

import importlib.util
import os
import re
from collections import Counter
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_mlm.data.packing import empty_rows
from jax_mlm.errors import require
from jax_mlm.monitor import Hosts, Monitor
from jax_mlm.objectives.registry import make_objective
from jax_mlm.runs.data_plan import data_plan
from jax_mlm.runs.job import Job, outline
from jax_mlm.runs.parsing import Raw
from jax_mlm.tokenizer import train_tokenizer
from jax_mlm.training.devices import GIB, MEMORY_ADVICE, chip_of
from jax_mlm.training.kernels import choose_execution
from jax_mlm.training.sharding import BatchPlacement, make_mesh
from jax_mlm.training.step import Stepper

_FLAT = {4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
# These generations are named by cores, two to a chip.
_CUBIC = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4", 256: "4x4x8"}
TARGETS = {
    f"{kind}-{size}": f"{kind}:{shape}"
    for kind, shapes in (("v4", _CUBIC), ("v5e", _FLAT), ("v5p", _CUBIC), ("v6e", _FLAT))
    for size, shape in shapes.items()
}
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
    require(
        importlib.util.find_spec("libtpu"),
        "--target needs the TPU compiler, which the `tpu` extra installs; it needs no TPU",
    )
    from jax.experimental import topologies

    os.environ.update(_OFFLINE)
    jax.config.update("jax_platforms", "cpu")
    options: dict[str, Any] = {"chip_config_name": "megacore"} if TARGETS[target].count("x") == 2 else {}
    return topologies.get_topology_desc(TARGETS[target], "tpu", **options).devices


def lower_step(job: Job, devices: list[Any]) -> tuple[Stepper, Any]:
    """The job's step, traced for `devices` with no corpus: a tokenizer yet to be trained has known ids."""
    config = job.config
    if config.init_from or config.data.tokenizer:
        vocabulary = job.tokenizer.vocabulary
    else:
        vocabulary = replace(train_tokenizer([], config.model.vocab_size).vocabulary, size=config.model.vocab_size)
    objective = make_objective(config.objective, config.model, vocabulary, config.data.length)
    mesh = make_mesh(config.mesh, devices)
    pace = config.train.on(mesh.size, config.data.length)
    placement = BatchPlacement(mesh, pace.batch_size, pace.microbatches)
    execution = choose_execution(
        config.compute, config.model, config.data.length, devices[0], job.monitor.note, check=False
    )
    stepper = Stepper(objective, execution, config.optimizer, mesh, pace.total_steps(objective.layout.length, 1))
    rows = empty_rows(objective.layout, 1) | {"index": np.zeros((1, 2), np.uint32), "votes": np.zeros((1, 2), np.int32)}
    batch = {
        name: jax.ShapeDtypeStruct((*placement.shape, x.shape[1]), x.dtype, sharding=placement.sharding)
        for name, x in rows.items()
    }
    return stepper, stepper.train.trace(stepper.abstract_state, batch, 0, 0, 1)


def plan(settings: Raw, target: str | None, utilisation: float, monitor: Monitor) -> dict[str, Any]:
    """Without a `target`, only the data is planned. With one, the corpus need not be there yet."""
    require(0 < utilisation <= 1, f"--utilisation must be above 0 and at most 1, got {utilisation}")
    require(not outline(settings).is_task, "plan is for pre-training; a task's rows depend on its examples")
    job = Job(settings, Hosts(), monitor)
    result = {} if target is None else _on_target(job, target, utilisation)
    return result | {"data": data_plan(job, strict=target is None)}


def _on_target(job: Job, target: str, utilisation: float) -> dict[str, Any]:
    devices = target_devices(target)
    chip, train = chip_of(devices[0]), job.config.train.on(len(devices), job.config.data.length)
    assert chip is not None
    stepper, traced = lower_step(job, devices)
    row_flops = stepper.objective.flops_per_row()
    seconds = row_flops * train.rows_before(stepper.steps) / (chip.flops * len(devices) * utilisation)
    result: dict[str, Any] = {
        "target": target,
        "chips": len(devices),
        "microbatches": train.microbatches,
        "parameters": stepper.blueprint.parameter_count,
        "flops_per_step": row_flops * train.batch_size,
        "steps": None if train.epochs else stepper.steps,  # Epochs depend on the corpus.
        "utilisation": utilisation,
        "hours": None if train.epochs else seconds / 3600,
        "capacity_gib": chip.memory / GIB,
    }
    job.monitor.note(f"Compiling for {target}.")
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
