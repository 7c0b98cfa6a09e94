"""Opens a trained model, whether it is one of our runs or in Hugging Face's format, and builds new encoders."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp

from jax_mlm.hub.importing import import_model
from jax_mlm.inference.model import Model
from jax_mlm.kernels.choice import choose_execution
from jax_mlm.models import DOCUMENT_PROMPTS, ClassifierConfig, Execution, Heads, ModelConfig, Params, without
from jax_mlm.models.pretrained import TEACHER, Pooling, Pretrained, model_def_of
from jax_mlm.optim.lora import merge_adapters
from jax_mlm.parallel.devices import ComputeConfig
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils import Monitor, import_plugins, require
from jax_mlm.utils.storage import as_path

if TYPE_CHECKING:
    from jax_mlm.config.schema import RunConfig


def load(
    model: str | os.PathLike,
    *,
    step: int | None = None,
    dtype: str = "float32",
    revision: str | None = None,
    truncate_dim: int | None = None,
    plugins: str | Iterable[str] = (),
) -> Model:
    """Opens a run folder, a Hugging Face folder or a model on the Hub.

    Args:
        model: a folder, a Hub name, or what `train` returned.
        step: one of a run's kept steps, instead of the newest (or, after fine-tuning, the best).
        dtype: "float32", "bfloat16", or "auto" for bfloat16 where the device has it.
        revision: a branch, tag or commit of a model on the Hub.
        truncate_dim: `embed` keeps only this many of a vector's first entries, as a Matryoshka model allows.
        plugins: modules to import first, which register the run's own objective or encoder.
    """
    ComputeConfig(cast(Any, dtype))  # This checks the name before a long download.
    import_plugins([plugins] if isinstance(plugins, str) else plugins)
    pretrained = read_model(os.fspath(model), step, Monitor(), revision)
    return Model(truncated(pretrained, truncate_dim), dtype)


def truncated(model: Pretrained, size: int | None) -> Pretrained:
    """The model whose vectors are the first `size` entries of `model`'s. With None, it is `model`."""
    if size is None:
        return model
    pooling = model.pooling or Pooling()
    is_dense = pooling.form == "dense"
    require(is_dense, f"truncate_dim needs a model that gives one dense vector, and {model.name} does not")
    full_size = replace(pooling, truncate_dim=None).size(model.config.width)
    require(1 <= size <= full_size, f"truncate_dim must be from 1 to {full_size}, got {size}")
    return replace(model, pooling=replace(pooling, truncate_dim=size))


def with_prefixes(model: Pretrained, prefixes: Mapping[str, Any]) -> Pretrained:
    """`model` with another "query_prefix" or "document_prefix". One that is None stays as it is."""
    given = {name: prefix for name, prefix in prefixes.items() if prefix is not None}
    if not given:
        return model
    return replace(model, pooling=replace(model.pooling or Pooling(), **given))


def implied_prefixes(model: Pretrained) -> dict[str, str]:
    """The prefix that a search gives documents, if the model has it under another name than "document"."""
    pooling = model.pooling or Pooling()
    if pooling.document_prefix:
        return {}
    for name in DOCUMENT_PROMPTS:
        if prompt := pooling.other_prompts.get(name):
            return {"document_prefix": prompt}
    return {}


def build_encoder(
    source: ModelConfig | Model, key: Any = None, *, dtype: Any = "float32", attention: Any = "auto", length: int = 512
) -> Any:
    """A Flax NNX encoder for your own training loop. Call it on `(tokens, segments)`, then call its `logits`.

    Args:
        source: a config, for random weights; or what `load` returned, for a copy of its weights and heads.
        key: the PRNG key for random weights.
        dtype, attention: as the keys `compute.dtype` and `compute.attention`.
        length: the length of your rows. The attention kernels are tried at this length.
    """
    compute = ComputeConfig(dtype, attention)

    def execution_for(config: ModelConfig) -> Execution:
        return choose_execution(compute, config, length=length, device=jax.local_devices()[0], note=Monitor().note)

    if isinstance(source, Model):
        require(key is None, "a loaded model has its weights already, so leave out the key")
        model = source.pretrained
        copied_params = jax.tree.map(jnp.array, model.params)
        return model.model_def(execution_for(model.config)).bind(copied_params)
    require(isinstance(source, ModelConfig), "build_encoder needs a ModelConfig, or a model from jax_mlm.load")
    require(isinstance(key, jax.Array), "random weights need a key, such as jax.random.key(0)")
    model_def = model_def_of(source, Heads(tokens=True), execution_for(source))
    return model_def.bind(jax.jit(model_def.init)(key))


def read_model(name: str, step: int | None, monitor: Monitor, revision: str | None = None) -> Pretrained:
    """Reads a staged run, a run, or a model in Hugging Face's format. Only a model on the Hub has a `revision`."""
    if (as_path(name) / "stages.json").exists() and not revision:
        return _read_stage(name, step, monitor)
    if (as_path(name) / "run.json").exists() and not revision:
        return _read_run(name, step, monitor)
    require(step is None, f"{name} is not a run, so it has no step {step}")
    model = import_model(name, revision)
    for note in model.notes:
        monitor.note(f"{name}: {note}")
    return model


def _read_stage(name: str, step: int | None, monitor: Monitor) -> Pretrained:
    from jax_mlm.runs.stages import StagedRun, stage_at

    path, stage_step = stage_at(name, step)
    require((path / "run.json").exists(), f"{name} holds no checkpoint yet")
    if step is not None:
        monitor.note(f"Step {step:,} of {name} is step {stage_step:,} of its stage {path.name}.")
    elif path != StagedRun(name).stages[-1].path:
        monitor.note(f"{name} has not reached its last stage, so its stage {path.name} is used.")
    return _read_run(str(path), stage_step, monitor)


def _read_run(name: str, step: int | None, monitor: Monitor) -> Pretrained:
    # Orbax and pydantic take seconds to import, and a Hugging Face model needs neither.
    from jax_mlm.runs.checkpoints import read_params
    from jax_mlm.runs.history import run_history
    from jax_mlm.runs.run_dir import RunDir

    run = RunDir(name)
    config = run.config  # A run whose config is refused must fail before its weights are read.
    params = read_params(run.checkpoints, step, monitor.note)
    model = run_as_model(name, config, run.record, run.tokenizer, params)
    history = partial(run_history, run, step)
    if model.generator is not None:
        model = replace(model, generator=replace(model.generator, history=history))
    return replace(model, history=history)


def tokenizer_for(tokenizer: Tokenizer, model: ModelConfig, pooling: Pooling | None) -> Tokenizer:
    """`tokenizer` with the special tokens of an encoder-decoder, and the lowercasing of an embedding model."""
    if model.decoder_layers:
        tokenizer = tokenizer.with_eos_suffix()
    if pooling and pooling.lowercase:
        tokenizer = tokenizer.lowercased()
    return tokenizer


def run_as_model(
    name: str, config: "RunConfig", record: dict[str, Any], tokenizer: Tokenizer, params: Params
) -> Pretrained:
    """The model that a run's NumPy `params` make. `record` is what its `run.json` holds."""
    from jax_mlm.config.checking import as_settings

    objective = config.objective_class
    pooling = Pooling.from_record(record["pooling"])
    heads = Heads(
        tokens=objective.token_head,
        classifier=ClassifierConfig.from_record(record.get("classifier")),
        custom=partial(objective.make_head, config.objective),
        dense=pooling.dense if pooling else (),
    )
    model = Pretrained(
        name=name,
        config=config.model,
        heads=heads,
        params=merge_adapters(without(params, TEACHER)),
        tokenizer=tokenizer_for(tokenizer, config.model, pooling),
        max_length=record["max_length"],
        pooling=pooling,
        family=record["family"],
        texts=record.get("texts"),
        base_model=record.get("base_model"),
        objective=as_settings(config.objective),
    )
    return objective.to_pretrained(config.objective, model)
