"""The state that the loop begins with: a checkpoint's, another model's weights, or random ones."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import jax
import numpy as np

from jax_mlm.config.checking import by_key
from jax_mlm.config.schema import RunConfig
from jax_mlm.kernels.choice import ChosenKernels
from jax_mlm.models import Params
from jax_mlm.optim.lora import ADAPTERS
from jax_mlm.optim.optimizers import OptimizerConfig, TrainState, learning_rate
from jax_mlm.parallel.sharding import on_devices
from jax_mlm.runs import (
    CONTINUED,
    CROSS_VALIDATION,
    Progress,
    RunDir,
    migrations,
    read_progress,
    read_state,
    remove_unusable_steps,
)
from jax_mlm.runs.stages import stage_at
from jax_mlm.training.cross_validation import CrossValidation, Selection
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.head_fitting import HeadFitter
from jax_mlm.training.input_pipeline import InputPipeline
from jax_mlm.training.self_training import SelfTraining
from jax_mlm.training.setup.cooccurrence import with_vectors
from jax_mlm.training.setup.first_head import FittedStart
from jax_mlm.training.setup.job import Job
from jax_mlm.training.setup.new_vocabulary import with_tokenizer
from jax_mlm.training.setup.starting_model import initial_params, without_fitted
from jax_mlm.training.step import TrainStep
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import write_json

USUAL_FINE_TUNING = OptimizerConfig(base_rate=5e-5)


def first_state(
    job: Job, pipeline: InputPipeline, step: TrainStep, self_training: SelfTraining | None = None
) -> tuple[TrainState, Progress]:
    if job.resumed:
        return _restore(job, job.resumed, step, pipeline.steps)
    if job.config.init_optimizer:
        return _branch(job, step)
    given = _given_weights(job, pipeline, step)
    if isinstance(pipeline, ExamplePipeline):
        return _state_for_a_task(job, pipeline, step, given, self_training), Progress()
    state = _new_state(job, step, given)
    if pipeline.token_vectors is not None:
        state = state._replace(params=with_vectors(state.params, pipeline.token_vectors))
    return state, Progress(rows=_rows_of_earlier_stages(job))


def _new_state(job: Job, step: TrainStep, given: Params) -> TrainState:
    # Each array replaces its copy on the host, so only one copy is left when the optimizer's state is made.
    for name, array in given.items():
        given[name] = on_devices(array, step.shardings.params[name])
    return step.init(job.config.seed, given)


def _state_for_a_task(
    job: Job, pipeline: ExamplePipeline, step: TrainStep, given: Params, self_training: SelfTraining | None
) -> TrainState:
    """Fits a new head. Cross-validation needs a start for each fold, so it happens here too."""

    def as_given(_: Selection | None = None) -> TrainState:
        return _new_state(job, step, dict(given))

    start: Callable[[Selection], TrainState] = as_given
    job.record["fitted_head"] = pipeline.task.can_fit_head and "classifier.output.kernel" not in given
    if job.record["fitted_head"]:
        job.monitor.note("The head starts as a linear model, fitted to the frozen encoder's vectors.")
        start = FittedStart(HeadFitter(pipeline, step), as_given, "classifier.dense.kernel" not in given)
    if job.config.evaluation.folds and pipeline.held_out is None:
        CrossValidation(job, pipeline, step).run(start, self_training)
    return start(lambda _: True)


def _restore(job: Job, run: RunDir, step: TrainStep, steps: int) -> tuple[TrainState, Progress]:
    note = job.monitor.note
    state, progress = read_state(run.checkpoints, None, step.abstract_state, job.hosts, note)
    if progress.step > steps:
        past = f"is at step {progress.step:,}, past the {steps:,} asked for"
        raise InputError(f"{run.path} {past}; set another run_dir")
    note(f"Resuming from the checkpoint of step {progress.step:,}.")
    planned = run.record["steps"]
    if planned != steps:
        old_rate = learning_rate(job.config.optimizer, progress.step, planned)
        new_rate = learning_rate(job.config.optimizer, progress.step, steps)
        note(
            f"The run now has {steps:,} steps, not {planned:,}, and its schedule follows the new "
            f"length: the next learning rate is {new_rate:.3g} instead of {old_rate:.3g}."
        )
        if job.record.pop(CROSS_VALIDATION, None):
            note("The cross-validation was for the earlier length, so the run now has no score.")
            progress = replace(progress, best_step=None, best_score=None)
    return state, migrations.with_comparable_best(run, progress, job.metric)


def _given_weights(job: Job, pipeline: InputPipeline, step: TrainStep) -> Params:
    """The NumPy parameters that do not start at random."""
    config = job.config
    shapes = step.model_def.shapes
    if config.init_from:
        given = _weights_of_init_from(job, shapes)
        _warn_of_a_high_rate(job)
    else:
        given = {name: array for name, array in job.objective.teacher_params().items() if name in shapes}
        if config.example_format:
            job.monitor.note("With no init_from, the weights start at random.")

    random = sorted(
        name for name in without_fitted(job.objective, shapes) if name not in given and not name.endswith(ADAPTERS)
    )
    _check_frozen(job, [name for name in random if name not in step.trainable_names])
    if job.metric:
        job.record["metric"] = job.metric
    elif config.init_from:
        job.record[CONTINUED] = job.objective.text_loss
    job.record["partly_random"] = bool(random)  # The score of step 0 then says little.
    if config.train.unigram_start and pipeline.unigram_losses is not None:
        given.setdefault("token_head.bias", _unigram_bias(pipeline.unigram_losses, config.model.padded_vocab))
    return given


def _weights_of_init_from(job: Job, shapes: Params) -> Params:
    config = job.config
    model = job.init_model
    job.init_model = None  # From here on, its weights would only take up memory.
    assert model is not None
    if config.data.tokenizer or config.data.add_tokens:
        model = with_tokenizer(model, job.tokenizer, config.model.vocab_size, job.monitor)
    return initial_params(model, job.objective, shapes, job.monitor)


def _unigram_bias(unigram_losses: np.ndarray, size: int) -> np.ndarray:
    """With the tokens' frequencies in its output bias `[size]`, the model need not spend its layers on learning them.

    See Meister et al., 2023 (arXiv:2212.09686).
    """
    bias = unigram_losses.mean() - unigram_losses
    return np.pad(bias, (0, size - len(bias)))


def _check_frozen(job: Job, names: list[str]) -> None:
    """`names` are the parameters that start at random and are never trained."""
    if not names:
        return
    require(not job.config.train.lora_rank, f"LoRA would leave {names[0]} random, because init_from does not have it")
    job.monitor.note(
        f"Warning: {len(names):,} parameters, such as {names[0]}, are frozen before they were ever trained."
    )


def _warn_of_a_high_rate(job: Job) -> None:
    config = job.config
    rate = config.optimizer.learning_rate
    usual = USUAL_FINE_TUNING.for_width(config.model.width, lora=bool(config.train.lora_rank)).learning_rate
    is_derived = "optimizer.learning_rate" in job.derivation.values
    if rate > 10 * usual and not is_derived and not job.later_stage and not job.objective.teacher:
        job.monitor.note(f"A learning rate of {rate:.3g} is high for a trained model; about {usual:.0e} is usual.")


def _rows_of_earlier_stages(job: Job) -> int:
    """A stage that pre-trains on the same text as the one before it reads on from there, so that no text repeats."""
    if not job.later_stage or job.config.example_format:
        return 0
    parent = RunDir(str(job.config.init_from))
    ours = [source["content"] for source in job.record["sources"][: len(job.config.data.train)]]
    theirs = [source["content"] for source in parent.training_sources]
    progress = read_progress(parent.checkpoints)
    if progress is None or ours != theirs:
        return 0
    return _converted_rows(job, parent.config, progress.rows)


def _converted_rows(job: Job, parent: RunConfig, rows: int) -> int:
    """At another length an epoch has another number of rows, so the share of an epoch is what carries over."""
    parent_objective = parent.objective_class(
        parent.objective, parent.model, job.tokenizer.vocabulary, parent.data.length
    )
    parent_epoch = job.corpus.training_rows(parent_objective.layout, job.config.seed).per_epoch
    our_epoch = job.corpus.training_rows(job.objective.layout, job.config.seed).per_epoch
    return rows * our_epoch // parent_epoch


def _branch(job: Job, step: TrainStep) -> tuple[TrainState, Progress]:
    """`init_optimizer`: the whole state of another run, and its place in the data."""
    job.init_model = None  # The checkpoint has the weights too.
    path, parent_step = stage_at(str(job.config.init_from), job.config.init_step)
    parent = RunDir(path)
    require(parent.is_run, "init_optimizer needs init_from to be a run, because other models keep no optimizer state")
    check_same_optimizer(job.config, parent.config)
    state, progress = read_state(parent.checkpoints, parent_step, step.abstract_state, job.hosts, job.monitor.note)
    job.monitor.note(f"Branching from step {progress.step:,} of {parent.path}, with its optimizer state.")
    return state, Progress(rows=_converted_rows(job, parent.config, progress.rows))


def check_same_optimizer(config: RunConfig, parent: RunConfig) -> None:
    """`init_optimizer` takes over a state for each trained parameter, so both runs must train the same ones."""
    ours, theirs = by_key(config), by_key(parent)
    for key in ("optimizer.kind", "objective.kind", "objective.teacher", "train.freeze", "train.lora_rank"):
        needed = theirs.get(key)
        require(ours.get(key) == needed, f"init_optimizer needs {key}={needed}, as in {parent.run_dir}")


def write_run_dir(job: Job, step: TrainStep, steps: int, progress: Progress) -> None:
    """Writes the config and the record. It comes last, so that a run that is refused changes nothing."""
    run_dir = job.run_dir
    job.hosts.barrier("read")  # No host may still be reading the folder when the first one changes it.
    if job.hosts.is_main:
        remove_unusable_steps(run_dir.checkpoints, progress.step if job.resumed else None)
        choices = {
            "steps": steps,
            "device": jax.local_devices()[0].device_kind,
            "dtype": step.execution.dtype.name,
            "attention": cast(ChosenKernels, step.execution.attention).names(),
        }
        run_dir.write(job.config, job.tokenizer, job.record | choices)
        for name, content in job.files.items():
            write_json(run_dir.path / name, content)
    job.hosts.barrier("written")
    require(run_dir.is_run, f"run_dir {run_dir.path} is not shared by all hosts; use a bucket (gs://...)")
    job.hosts.barrier("ready")
