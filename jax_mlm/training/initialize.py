"""Puts a job on its devices: the step, the first state of a new run, and the run folder."""

from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh

from jax_mlm.config.checking import as_settings
from jax_mlm.config.schema import RunConfig
from jax_mlm.config.settings import flattened
from jax_mlm.kernels.choice import ChosenKernels, choose_execution
from jax_mlm.models import TEACHER, parameter_count, without
from jax_mlm.optim.lora import ADAPTERS
from jax_mlm.optim.optimizers import OptimizerConfig, TrainState
from jax_mlm.runs import Progress, RunDir, read_state, remove_unusable_steps
from jax_mlm.runs.checkpoints import read_progress
from jax_mlm.runs.stages import stage_at
from jax_mlm.search.adapt.topics import topic_start
from jax_mlm.search.adapt.validation import collection_of
from jax_mlm.training.best_step import metric_of
from jax_mlm.training.builder import Job
from jax_mlm.training.input_pipeline import InputPipeline, make_pipeline
from jax_mlm.training.resume import earlier_choices
from jax_mlm.training.sources import cache_root
from jax_mlm.training.step import TrainStep
from jax_mlm.training.warm_start import initial_params
from jax_mlm.utils import require
from jax_mlm.utils.storage import Path, as_path, is_remote

FINE_TUNING = OptimizerConfig(base_rate=5e-5)  # The usual learning rate for a model that is already trained.


def keep_compiled_programs(folder: Path) -> None:
    """Turns JAX's compilation cache on for an accelerator, unless the user has named a folder for it."""
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.default_backend() != "cpu":
        jax.config.update("jax_compilation_cache_dir", str(folder))
    if is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        # JAX would hand the address on to XLA's own caches for the GPU, which fail on anything but a local folder.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def make_pipeline_and_step(job: Job, mesh: Mesh) -> tuple[InputPipeline, TrainStep]:
    """Chooses the dtype, the attention kernels and the microbatches, builds the step, and describes the run."""
    config, device, note = job.config, jax.local_devices()[0], job.monitor.note
    keep_compiled_programs(cache_root(config, job.hosts) / "compiled")
    compute, kernels = earlier_choices(job.resumed, config.compute, device) if job.resumed else (config.compute, None)
    execution = choose_execution(compute, config.model, config.data.length, device, note, earlier=kernels)
    pipeline = make_pipeline(job, mesh, execution)
    microbatches, rows = pipeline.placement.shape
    freeze, rank = config.train.freeze, config.train.lora_rank
    train_step = TrainStep(job.objective, execution, config.optimizer, mesh, pipeline.steps, freeze, rank)
    shapes = train_step.model_def.shapes
    total, trained = parameter_count(without(shapes, TEACHER)), parameter_count(train_step.trainable(shapes))
    note(
        f"Model: {total:,} parameters{f', of which {trained:,} are trained,' * (trained < total)} in {execution.dtype} "
        f"on {mesh.size} x {device.device_kind} (data {mesh.shape['data']}, fsdp {mesh.shape['fsdp']}), "
        f"{microbatches} microbatch(es) of {rows // mesh.size} row(s) a device, "
        f"learning rate {config.optimizer.learning_rate:.3g}. Run folder: {as_path(config.run_dir)}"
    )
    for line in pipeline.describe():
        note(line)
    if pipeline.held_out is None and not config.rankers:
        note("Nothing is held out, so there is no evaluation; set data.validation to have one.")
    return pipeline, train_step


def initialize(job: Job, pipeline: InputPipeline, train_step: TrainStep) -> tuple[TrainState, Progress]:
    """The state of a new run: the weights of `init_from` where it has them, and random ones elsewhere."""
    config, shapes, note = job.config, train_step.model_def.shapes, job.monitor.note
    model, job.init_model = job.init_model, None  # From here on, its weights would only take up memory.
    if config.init_optimizer:
        return _branch(job, train_step)
    given = initial_params(model, job.objective, shapes, job.monitor) if model else job.objective.teacher_params()
    if from_topics := None if model else config.rankers:
        note("With no init_from, the weights start from a latent semantic analysis of the text.")
        given = topic_start(collection_of(job).texts, job.tokenizer, config.model, shapes, from_topics.language)
    given = {name: given[name] for name in shapes if name in given}
    if metric := metric_of(job):
        job.record["metric"] = metric
        new = any(not name.endswith(ADAPTERS) for name in shapes.keys() - given.keys())
        job.record["partly_random"] = new and not from_topics
    frozen = shapes.keys() - train_step.trainable(shapes).keys()
    if random := sorted(name for name in frozen - given.keys() if not name.endswith(ADAPTERS)):
        require(not config.train.lora_rank, f"LoRA would leave {random[0]} random, because init_from does not have it")
        note(f"Warning: {len(random):,} parameters, such as {random[0]}, are frozen before they were ever trained.")
    if config.train.unigram_start and (losses := pipeline.unigram_losses) is not None:
        # With the tokens' frequencies in its output bias, the model need not spend its layers on learning them
        # (Meister et al., 2023, arXiv:2212.09686).
        bias = np.pad(losses.mean() - losses, (0, config.model.padded_vocab - len(losses)))
        given.setdefault("token_head.bias", bias)
    if model is None and config.example_format and not from_topics:
        note("With no init_from, the weights start at random.")
    usual = FINE_TUNING.for_width(config.model.width, lora=bool(config.train.lora_rank)).learning_rate
    if (
        model is not None
        and not (job.later_stage or job.objective.teacher)
        and (rate := config.optimizer.learning_rate) > 10 * usual
    ):
        note(f"A learning rate of {rate:.3g} is high for a trained model; about {usual:.0e} is usual.")
    shardings = train_step.shardings.params
    given = {name: jax.make_array_from_callback(x.shape, shardings[name], x.__getitem__) for name, x in given.items()}
    del model  # With this, only one copy of the weights is left when the optimizer's state is made.
    return train_step.init(config.seed, given), Progress(rows=_rows_of_earlier_stages(job))


def _rows_of_earlier_stages(job: Job) -> int:
    """A stage that pre-trains on the same text as the one before it reads on from there, so that no text repeats."""
    if not job.later_stage or job.config.example_format:
        return 0
    parent = RunDir(str(job.config.init_from))
    ours, theirs = (
        [x["content"] for x in side.record["sources"][: len(side.config.data.train)]] for side in (job, parent)
    )
    progress = read_progress(parent.checkpoints)
    return _converted_rows(job, parent, progress.rows) if progress and ours == theirs else 0


def _converted_rows(job: Job, parent: RunDir, rows: int) -> int:
    """At another length an epoch has another number of rows, so the share of an epoch is what carries over."""
    old, vocabulary = parent.config, job.tokenizer.vocabulary
    layouts = old.objective_class(old.objective, old.model, vocabulary, old.data.length).layout, job.objective.layout
    before, now = (job.corpus.training_rows(layout, job.config.seed).per_epoch for layout in layouts)
    return rows * now // before


def _branch(job: Job, train_step: TrainStep) -> tuple[TrainState, Progress]:
    """`init_optimizer`: the whole state of another run, and its place in the data."""
    path, step = stage_at(str(job.config.init_from), job.config.init_step)
    parent = RunDir(path)
    require(parent.is_run, "init_optimizer needs init_from to be a run, because other models keep no optimizer state")
    check_same_optimizer(job.config, parent.config)
    like, note = train_step.abstract_state, job.monitor.note
    state, progress = read_state(parent.checkpoints, step, like, job.hosts, note)
    note(f"Branching from step {progress.step:,} of {parent.path}, with its optimizer state.")
    return state, Progress(rows=_converted_rows(job, parent, progress.rows))


def check_same_optimizer(config: RunConfig, parent: RunConfig) -> None:
    """`init_optimizer` takes over a state for each trained parameter, so both runs must train the same ones."""
    ours, theirs = (dict(flattened(as_settings(side))) for side in (config, parent))
    for key in ("optimizer.kind", "objective.kind", "objective.teacher", "train.freeze", "train.lora_rank"):
        require(
            ours.get(key) == theirs.get(key), f"init_optimizer needs {key}={theirs.get(key)}, as in {parent.run_dir}"
        )


def write_run_dir(job: Job, run_dir: RunDir, train_step: TrainStep, progress: Progress) -> None:
    """Writes the config and the record. It comes last, so that a run that is refused changes nothing."""
    job.hosts.barrier("read")
    if job.hosts.is_main and progress.step < train_step.steps:
        remove_unusable_steps(run_dir.checkpoints, progress.step if job.resumed else None)
        execution, device = train_step.execution, jax.local_devices()[0].device_kind
        used = {"dtype": execution.dtype.name, "attention": cast(ChosenKernels, execution.attention).names()}
        run_dir.write(job.config, job.tokenizer, job.record | used | {"steps": train_step.steps, "device": device})
    job.hosts.barrier("written")
    require(run_dir.is_run, f"run_dir {run_dir.path} is not shared by all hosts; use a bucket (gs://...)")
    job.hosts.barrier("ready")
