"""How well a pre-trained model predicts held-out text."""

import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_mlm.batch import AXES
from jax_mlm.data.config import DataConfig
from jax_mlm.data.rows import Rows
from jax_mlm.errors import require
from jax_mlm.hub.pretrained import Pretrained, blueprint_of
from jax_mlm.models.config import Execution
from jax_mlm.models.params import Params
from jax_mlm.monitor import Hosts, Monitor, Silent
from jax_mlm.runs.folder import RunFolder
from jax_mlm.runs.job import Job
from jax_mlm.runs.origin import initial_params
from jax_mlm.runs.parsing import as_settings
from jax_mlm.runs.validation import evaluate
from jax_mlm.training.kernels import inference_execution
from jax_mlm.training.sharding import BatchPlacement, MeshConfig, make_mesh
from jax_mlm.training.step import Stepper

BATCH_PLACES = 2048  # On each device.
DEFAULT_LENGTH = 128


def language_metrics(
    model: Pretrained,
    text: RunFolder | DataConfig,
    length: int | None,
    rows: int,
    positions: int,
    dtype: str,
    monitor: Monitor,
) -> dict[str, Any]:
    """Scores `rows` rows of a run's own held-out text, or of `text.validation`, as training would."""
    own, folder = isinstance(text, RunFolder), RunFolder(model.name)
    filler = model.generator or model
    require(filler.heads.tokens or model.config.decoder_layers, f"{model.name} has no head that predicts tokens")
    if isinstance(text, RunFolder):
        require(length is None, "max_length needs data.validation; a run's own text is scored at its own length")
        job = Job(as_settings(text.config), Hosts(), monitor, text)
    else:
        length = length or (folder.config.data.length if folder.is_run else min(DEFAULT_LENGTH, model.max_length))
        data = replace(text, train=text.validation, validation=(), holdout=0, length=length, tokenizer=None)
        job = Job({"run_dir": "unused", "init_from": model.name, "data": as_settings(data)}, Hosts(), monitor)
        job.origin = model
    objective, mesh = job.objective, make_mesh(MeshConfig())
    held_out = job.corpus.validation_rows(objective.layout) if own else job.corpus.training_rows(objective.layout, 0)
    require(held_out, f"{model.name} held no text out; name some with data.validation")
    assert held_out is not None
    execution = inference_execution(model.config, dtype, monitor.note)
    stepper = Stepper(objective, execution, job.config.optimizer, mesh, 1)
    params = jax.device_put(initial_params(model, stepper.blueprint.shapes, Silent()), stepper.shardings.params)
    placement = BatchPlacement(mesh, mesh.size * max(BATCH_PLACES // objective.length, 1), 1)
    metrics = evaluate(stepper, placement, params, held_out, rows, job.corpus.surprisal(model.config.vocab_size))
    del metrics["scored_per_sequence"]
    if not own:  # The frequencies would be those of the scored text itself.
        del metrics["unigram_loss"]
    if model.config.causal:
        metrics["perplexity"] = math.exp(metrics["loss"])
    elif filler.heads.tokens:
        metrics["pseudo_perplexity"] = pseudo_perplexity(filler, execution, held_out, rows, positions, monitor)
    return {"rows": min(rows, held_out.per_epoch), "length": objective.length} | metrics


def pseudo_perplexity(
    model: Pretrained, execution: Execution, rows: Rows, limit: int, positions: int, monitor: Monitor
) -> float:
    """exp of the mean loss of a token that is masked alone, over `positions` drawn evenly from `limit` rows."""
    blueprint, vocabulary = blueprint_of(model.config, model.heads, execution), model.tokenizer.vocabulary
    mesh, whole, by_rows = make_mesh(MeshConfig()), PartitionSpec(), PartitionSpec(AXES)
    params = jax.device_put(model.params, NamedSharding(mesh, whole))
    batch = rows.take(np.arange(min(limit, rows.per_epoch)))
    ordinary = np.argwhere((batch["segments"] > 0) & ~np.isin(batch["tokens"], vocabulary.special))
    require(len(ordinary), "the text has no token that the model knows")
    chosen = np.random.RandomState(0).permutation(ordinary)[:positions]

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(whole, by_rows, by_rows, by_rows), out_specs=by_rows, check_vma=False)
    def losses(params: Params, tokens: jax.Array, segments: jax.Array, keep: jax.Array) -> jax.Array:
        module, at = blueprint.bind(params), (np.arange(len(tokens))[:, None], keep)
        hidden = module(tokens.at[at].set(vocabulary.mask), segments, keep=keep)
        return module.projection().score(module.token_head(hidden), tokens[at]).losses

    size, total = mesh.size * max(BATCH_PLACES // batch["tokens"].shape[1], 1), 0.0
    for first in range(0, len(chosen), size):
        monitor.progress("Masking tokens one by one", first, len(chosen))
        row, place = np.resize(chosen[first : first + size], (size, 2)).T
        found = losses(params, batch["tokens"][row], batch["segments"][row], place[:, None])
        total += np.asarray(found)[: len(chosen) - first].sum(dtype=float)
    return math.exp(total / len(chosen))
