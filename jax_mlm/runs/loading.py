"""Opening a trained model, ours or Hugging Face's."""

import os
from dataclasses import replace

from jax_mlm.errors import require
from jax_mlm.hub.importing import import_model
from jax_mlm.hub.pretrained import Pooling, Pretrained
from jax_mlm.models.electra import split_towers
from jax_mlm.models.encoder import Heads
from jax_mlm.monitor import Monitor
from jax_mlm.objectives.electra import ElectraConfig
from jax_mlm.runs.model import Model
from jax_mlm.storage import as_path


def load(model: str | os.PathLike, *, step: int | None = None, dtype: str = "float32") -> Model:
    """Opens a run folder, a Hugging Face folder or a model on the Hub.

    Args:
        model: a folder, a Hub name, or what `train` returned.
        step: one of a run's kept steps, instead of the newest (or, after fine-tuning, the best).
        dtype: "float32", "bfloat16", or "auto" for bfloat16 where the device has it.
    """
    require(dtype in ("auto", "float32", "bfloat16"), f"dtype must be auto, float32 or bfloat16, got {dtype!r}")
    return Model(read_model(os.fspath(model), step, Monitor()), dtype)


def read_model(name: str, step: int | None, monitor: Monitor) -> Pretrained:
    if (as_path(name) / "run.json").exists():
        return _read_run(name, step, monitor)
    require(step is None, f"{name} is not a run, so it has no step {step}")
    return import_model(name)


def _read_run(name: str, step: int | None, monitor: Monitor) -> Pretrained:
    # Orbax, Grain and pydantic take seconds to import, and a Hugging Face model needs none of them.
    from jax_mlm.runs.folder import RunFolder
    from jax_mlm.training.checkpoints import read_params

    folder = RunFolder(name)
    config, params = folder.config, read_params(folder.checkpoints, step, monitor.note)
    seq2seq = bool(config.model.decoder_layers)
    tokenizer = folder.tokenizer.closed_by_eos() if seq2seq else folder.tokenizer
    heads, record = Heads(tokens=not (seq2seq or config.is_task), classifier=folder.classifier), folder.record
    pooling = record["pooling"] and Pooling(**record["pooling"])
    model = Pretrained(name, config.model, heads, params, tokenizer, record["max_length"], pooling, record["family"])
    if not isinstance(config.objective, ElectraConfig):
        return replace(
            model,
            texts=record.get("texts"),
            target_length=getattr(config.objective, "target_length", model.target_length),
        )
    discriminator, generator = split_towers(params)
    small = replace(model, config=config.objective.generator(config.model), params=generator)
    return replace(model, heads=Heads(detector=True), params=discriminator, generator=small)
