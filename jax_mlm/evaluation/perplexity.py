"""How well a pre-trained model predicts held-out text."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jax_mlm.data.config import DataConfig
from jax_mlm.inference.runner import InferenceRunner
from jax_mlm.losses import masked_cross_entropy
from jax_mlm.models.pretrained import Pretrained
from jax_mlm.optim.optimizers import OptimizerConfig
from jax_mlm.parallel.attention_kernels import inference_execution
from jax_mlm.parallel.sharding import BatchPlacement, MeshConfig, make_mesh
from jax_mlm.runs.config_parser import RunRequest, as_settings
from jax_mlm.runs.run_dir import RunDir
from jax_mlm.text.batch import Batch
from jax_mlm.text.examples import EncodedSequence
from jax_mlm.training.builder import build_job
from jax_mlm.training.step import TrainStep
from jax_mlm.training.validation import evaluate, held_out_rows
from jax_mlm.training.warm_start import initial_params
from jax_mlm.utils.errors import InputError, require
from jax_mlm.utils.hosts import Hosts
from jax_mlm.utils.progress import Monitor, Silent

BATCH_TOKENS = 2048  # On each device.
DEFAULT_LENGTH = 128
MASKED_AT_ONCE = 64  # Each masked token needs a row of logits over the whole vocabulary.


def language_metrics(
    model: Pretrained,
    data: DataConfig | None,
    length: int | None,
    rows: int,
    positions: int,
    dtype: str,
    monitor: Monitor,
) -> dict[str, Any]:
    """Scores `rows` rows as validation in training does. They come from `data.validation`, or from the run's own."""
    run = RunDir(model.name)
    if data is None:
        require(length is None, "max_length needs data.validation; a run's own text is scored at its own length")
        job = build_job(run.request, Hosts(), monitor, run)
    else:
        length = length or (run.config.data.length if run.is_run else min(DEFAULT_LENGTH, model.max_length))
        text = replace(data, train=data.validation, validation=(), holdout=0, length=length, tokenizer=None)
        request = RunRequest({"run_dir": "unused", "init_from": model.name, "data": as_settings(text)})
        job = build_job(request, Hosts(), monitor, init_model=model)
    objective, layout, corpus, mesh = job.objective, job.objective.layout, job.corpus, make_mesh(MeshConfig())
    text_rows = corpus.training_rows(layout, 0) if data else corpus.validation_rows(layout)
    if text_rows is None:
        raise InputError(f"{model.name} held no text out. Name the text to score it on with data.validation")
    execution = inference_execution(model.config, dtype, monitor.note)
    train_step = TrainStep(objective, execution, OptimizerConfig(), mesh, 1)
    params = initial_params(model, objective, train_step.model_def.shapes, Silent())
    placement = BatchPlacement(mesh, mesh.size * max(BATCH_TOKENS // objective.length, 1), 1)
    # For other text there is no unigram baseline, because its frequencies would come from the scored text itself.
    unigram_losses = None if data else corpus.unigram_losses(model.config.vocab_size)
    held_out = held_out_rows(text_rows, rows, placement, unigram_losses)
    metrics = evaluate(train_step, jax.device_put(params, train_step.shardings.params), held_out)
    del metrics["scored_per_sequence"]
    rows, predictor = min(rows, text_rows.per_epoch), model.generator or model
    if model.config.causal and predictor.heads.tokens:
        metrics["perplexity"] = math.exp(metrics[objective.text_loss])
    elif predictor.heads.tokens and model.tokenizer.vocabulary.mask is not None:
        runner, batch = InferenceRunner(predictor, dtype), text_rows.take(np.arange(rows))
        metrics["pseudo_perplexity"] = pseudo_perplexity(runner, batch, positions, monitor)
    return {"rows": rows, "length": objective.length} | metrics


def pseudo_perplexity(runner: InferenceRunner, batch: Batch, positions: int, monitor: Monitor) -> float:
    """exp of the mean loss of a token that is masked alone (Salazar et al., 2020), at `positions` random positions."""
    vocabulary, tokens, segments = runner.model.tokenizer.vocabulary, batch["tokens"], batch["segments"]
    ordinary = np.argwhere((segments > 0) & ~np.isin(tokens, vocabulary.special))
    require(len(ordinary), "the text has no token that the model knows")
    chosen, total = np.random.RandomState(0).permutation(ordinary)[:positions], 0.0
    for first in range(0, len(chosen), MASKED_AT_ONCE):
        monitor.progress("Masking tokens one by one", first, len(chosen))
        sequences, masks, part = [], [], chosen[first : first + MASKED_AT_ONCE]
        for row, column in part:
            own = np.flatnonzero(segments[row] == segments[row, column])
            sequences.append(EncodedSequence(np.where(own == column, vocabulary.mask or 0, tokens[row, own]), len(own)))
            masks.append(np.flatnonzero(own == column))
        logits = runner.logits_at(sequences, masks, tokens.shape[1], classify=False)
        total += float(masked_cross_entropy(logits, tokens[tuple(part.T)], reduction="sum"))
    return math.exp(total / len(chosen))
