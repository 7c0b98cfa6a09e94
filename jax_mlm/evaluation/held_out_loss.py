"""Scoring a model with the trainer's own validation: on text, or on the examples that its run held out."""

import math
from dataclasses import replace

import jax
import numpy as np

from jax_mlm.config.checking import as_settings
from jax_mlm.config.request import RunRequest, without_command_keys
from jax_mlm.config.settings import with_changes, without_keys
from jax_mlm.evaluation.cached_examples import held_out_breakdown
from jax_mlm.evaluation.config import EvaluateConfig, Scores
from jax_mlm.evaluation.perplexity import pseudo_perplexity
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.kernels.choice import inference_execution
from jax_mlm.models import Pretrained
from jax_mlm.objectives import Task
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.sharding import MeshConfig, make_mesh
from jax_mlm.runs import RunDir
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.features import data_hooks
from jax_mlm.training.held_out import HeldOutSet, held_out_rows
from jax_mlm.training.setup.job import Job, build_job
from jax_mlm.training.setup.start import resolve_run
from jax_mlm.training.setup.starting_model import initial_params
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import Evaluated, run_batches
from jax_mlm.utils import Hosts, InputError, Monitor, Silent, require
from jax_mlm.utils.storage import digest

BATCH_TOKENS = 2048  # For each device.
DEFAULT_LENGTH = 128
HIGHEST_LOSS = 700  # The exponential of a higher one would overflow.


def default_length(model: Pretrained) -> int:
    """The length of the rows in which a model's text is scored."""
    run = RunDir(model.name)
    return run.config.data.length if run.is_run else min(DEFAULT_LENGTH, model.max_length)


def scores_as_in_training(model: Pretrained, run: RunDir, dtype: str, monitor: Monitor) -> Scores:
    """The scores of a fine-tuned run on its own held-out examples."""
    job = _job_of_run(run, monitor)
    assert isinstance(job.objective, Task)
    pipeline = ExamplePipeline(job, job.objective, make_mesh(MeshConfig()))
    evaluated = _validate(model, job, pipeline.held_out, dtype)
    details = held_out_breakdown(run, evaluated.decisions, pipeline.held_out_examples)
    return Scores(evaluated.metrics, evaluated.by_group, evaluated.size, breakdown=details)


def language_scores(model: Pretrained, on_own_data: bool, config: EvaluateConfig, monitor: Monitor) -> Scores:
    """Scores text under the model's pre-training objective: what its run held out, or `data.validation`."""
    if on_own_data:
        require(not config.max_length, "max_length needs data.validation; a run's own text is scored at its own length")
        job = _job_of_run(RunDir(model.name), monitor)
        rows = job.corpus.validation_rows(job.objective.layout)
        unigram_losses = job.corpus.unigram_losses(model.config.vocab_size)
    else:
        job = _job_on_text(model, config, monitor)
        rows = job.corpus.training_rows(job.objective.layout, seed=0)
        unigram_losses = None  # Its frequencies would come from the scored text itself.
    length = job.objective.length
    held_out = held_out_rows(rows, config.rows, make_mesh(MeshConfig()), BATCH_TOKENS // length, unigram_losses)
    evaluated = _validate(model, job, held_out, config.dtype)
    scores = Scores(evaluated.metrics, evaluated.by_group, evaluated.size)
    assert rows is not None
    batch = rows.take(np.arange(scores.count))
    metrics = {"rows": scores.count, "length": length} | without_keys(scores.metrics, "scored_per_sequence")

    predictor = model.generator or model  # Beside a replaced-token detector, the generator predicts the tokens.
    if model.config.causal and predictor.heads.tokens:
        for ending in ("", "_low", "_high"):
            loss = metrics.get(job.objective.text_loss + ending)
            if loss is not None:
                metrics[f"perplexity{ending}"] = math.exp(min(loss, HIGHEST_LOSS))
    elif predictor.heads.tokens and model.tokenizer.vocabulary.mask is not None:
        # Unlike the loss, this does not depend on how the model's objective masks, so it is what `compare` uses.
        outcomes = pseudo_perplexity(InferenceRunner(predictor, config.dtype), batch, config.positions, monitor)
        perplexity = outcomes.with_intervals()
        metrics["positions"] = perplexity.pop("examples")
        return Scores(metrics | perplexity, outcomes, len(outcomes.rows), digest(batch["tokens"].tolist()))
    inputs = digest([batch["tokens"].tolist(), as_settings(job.config.objective)])
    return replace(scores, metrics=metrics, inputs=inputs)


def _job_of_run(run: RunDir, monitor: Monitor) -> Job:
    """The run's job again, built here and not on the cluster that its config names."""
    folders = {"run_dir": str(run.path), "data.cache_dir": run.config.data.cache_dir}
    request = RunRequest(with_changes(without_command_keys(as_settings(run.config)), folders))
    start = resolve_run(request, run, monitor)
    return build_job(start, data_hooks(start.config, monitor), Hosts(), monitor)


def _job_on_text(model: Pretrained, config: EvaluateConfig, monitor: Monitor) -> Job:
    """The job of a run that would go on pre-training `model` on all of `data.validation`."""
    length = config.max_length or default_length(model)
    data = replace(config.data, train=config.data.validation, validation=(), holdout=0, length=length)
    request = RunRequest({"run_dir": "unused", "init_from": model.name, "data": as_settings(data)})
    start = resolve_run(request, None, monitor, init_model=model)
    return build_job(start, data_hooks(start.config, monitor), Hosts(), monitor)


def _validate(model: Pretrained, job: Job, held_out: HeldOutSet | None, dtype: str) -> Evaluated:
    if held_out is None:
        raise InputError(f"{model.name} has no held-out data. Name the data to score it on with data.validation")
    execution = inference_execution(model.config, dtype, job.monitor.note)
    step = TrainStep(job.objective, execution, OptimizerConfig(), make_mesh(MeshConfig()))
    params = initial_params(model, job.objective, step.model_def.shapes, Silent())
    return run_batches(step, jax.device_put(params, step.shardings.params), held_out)
