"""Puts a job on its devices: chooses the dtype, the attention kernels and the microbatches, and builds the step."""

from dataclasses import replace

import jax

from jax_mlm.kernels.choice import choose_execution
from jax_mlm.models import TEACHER, Execution, parameter_count, without
from jax_mlm.objectives import Task
from jax_mlm.parallel.sharding import make_mesh
from jax_mlm.training.document_pipeline import DocumentPipeline
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.microbatches import place_rows
from jax_mlm.training.setup.cooccurrence import counted_vectors
from jax_mlm.training.setup.job import Job
from jax_mlm.training.setup.sources import cache_root
from jax_mlm.training.setup.time_budget import steps_in_time
from jax_mlm.training.step import TrainStep
from jax_mlm.utils.storage import Path, is_remote


def put_on_devices(job: Job, began: float) -> tuple[InputPipeline, TrainStep]:
    """`began` is the moment, by `time.monotonic`, from which `train.minutes` counts."""
    config = job.config
    train = config.train
    keep_compiled_programs(cache_root(config, job.hosts) / "compiled")
    mesh = make_mesh(config.mesh)
    step = TrainStep(job.objective, _execution(job), config.optimizer, mesh, train.freeze, train.lora_rank)

    pipeline: InputPipeline
    if isinstance(job.objective, Task):
        pipeline = ExamplePipeline(job, job.objective, mesh)
    else:
        pipeline = DocumentPipeline(job, place_rows(train, step))
        pipeline.token_vectors = counted_vectors(job)  # This comes before the timing, so `train.minutes` pays for it.
    pipeline.steps = steps_in_time(job, pipeline, step, began) if train.minutes else pipeline.count_steps()
    _derive_the_rate(job, pipeline.steps)
    _describe(job, pipeline, step)
    return pipeline, step


def _derive_the_rate(job: Job, steps: int) -> None:
    """It is the last of the settings that may be "auto", so all of them are printed and recorded here."""
    job.config = job.derivation.with_rate(job.config, job.init_model, steps)
    if job.derivation.values:
        job.record["derived"] = job.derivation.values
        job.monitor.note(job.derivation.description())


def _execution(job: Job) -> Execution:
    """A resumed run keeps what "auto" chose before, because it needs the same choices to go on bit for bit."""
    config = job.config
    compute = config.compute
    device = jax.local_devices()[0]
    earlier_kernels = None
    if job.resumed:
        stored = job.resumed.record
        if stored["device"] == device.device_kind and job.resumed.config.compute == compute:
            earlier_kernels = stored["attention"]
        if compute.dtype == "auto" and device.platform == "cpu" and stored["dtype"] == "float32":
            compute = replace(compute, dtype="float32")
    return choose_execution(
        compute, config.model, config.data.length, device, job.monitor.note, earlier=earlier_kernels
    )


def keep_compiled_programs(folder: Path) -> None:
    """Turns JAX's compilation cache on for an accelerator, unless the user has named a folder for it."""
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.default_backend() != "cpu":
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        # JAX would hand the address on to XLA's own caches for the GPU, which fail on anything but a local folder.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _describe(job: Job, pipeline: InputPipeline, step: TrainStep) -> None:
    note = job.monitor.note
    shapes = step.model_def.shapes
    total = parameter_count(without(shapes, TEACHER))
    trained = parameter_count(step.trainable(shapes))
    size = f"{total:,} parameters"
    if trained < total:
        size += f", of which {trained:,} are trained,"
    note(f"Model: {size} in {step.execution.dtype}, learning rate {job.config.optimizer.learning_rate:.3g}.")

    mesh = step.mesh
    microbatches, rows = pipeline.placement.shape
    note(
        f"Devices: {mesh.size} x {jax.local_devices()[0].device_kind} "
        f"(data {mesh.shape['data']}, fsdp {mesh.shape['fsdp']}), "
        f"{microbatches} microbatch(es) of {rows // mesh.size} row(s) a device."
    )
    for line in pipeline.describe():
        note(line)
    if pipeline.held_out is None and job.setup_hooks.holds_out_data and not job.config.evaluation.folds:
        note("Nothing is held out, so there is no evaluation; set data.validation to have one.")
    note(f"{'Run folder' if job.resumed else 'New run folder'}: {job.run_dir.path}")
