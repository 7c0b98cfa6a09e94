"""Writing a folder that transformers loads."""

from dataclasses import replace

import safetensors.numpy

from jax_mlm.hub.configs import export_config
from jax_mlm.hub.families.base import Family, family_of
from jax_mlm.hub.importing import GENERATOR_FOLDER
from jax_mlm.hub.sentence_files import write_sentence_files
from jax_mlm.hub.weights import export_weights
from jax_mlm.models import Heads, Pretrained, parameter_count, without
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, write_bytes, write_json

_FILE_SUFFIXES = (".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".gguf", ".tflite", ".zip", ".gz")
_CARD = """---
library_name: transformers
tags: [jax-mlm]
---

# {architecture}

A {parameters:,}-parameter model, exported from jax-mlm: {model.config.layers} layers of width {model.config.width},
a vocabulary of {model.config.vocab_size:,}, and texts of up to {model.max_length:,} tokens.

```python
from transformers import AutoTokenizer, {architecture}

tokenizer = AutoTokenizer.from_pretrained(FOLDER)
model = {architecture}.from_pretrained(FOLDER)
```

This card does not know the training data, its licence or that of any model that training started from. Add
them before you publish.
"""


def export_model(model: Pretrained, folder: Path) -> list[str]:
    """Writes `model` into a new or empty folder, and returns notes on what had to be left out."""
    if folder.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"export writes a folder in Hugging Face's format, not a {folder.suffix} file. Name a folder")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty; export to a new folder")
    family, notes = family_of(model.config, model.heads, model.family), []
    if model.heads.detector and not family.detector:
        model = replace(model, heads=replace(model.heads, detector=False), params=without(model.params, "detector"))
        notes.append(f"The replaced-token head is left out, because {family.name} has none.")
    if len(params := without(model.params, "head")) < len(model.params):
        model = replace(model, params=params)
        notes.append(f"The objective's own head is left out, because {family.name} has no place for it.")
    if model.pooling and model.pooling.refusal:
        raise InputError(f"{model.name} would embed differently once exported: {model.pooling.refusal}")
    if family.pooler and model.heads == Heads():
        notes.append("transformers will warn that the model has no pooler. Embeddings do not use it.")
    _write(model, family, folder)
    if model.generator is not None:
        try:
            _write(model.generator, family, folder / GENERATOR_FOLDER)
        except InputError as error:
            notes.append(f"The generator is left out: {error}.")
    return notes


def _write(model: Pretrained, family: Family, folder: Path) -> None:
    config, tokenizer = model.config, model.tokenizer
    theirs = export_config(family, config, model.heads, tokenizer.vocabulary)
    tensors = export_weights(family, config, model.heads, family.export_params(model))
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
    typed = config.token_types > 1 and tokenizer.usage.token_types
    inputs = ["input_ids", *["token_type_ids"] * typed, "attention_mask"]
    tokenizer.save(folder, model_max_length=model.max_length, model_input_names=inputs)
    if model.pooling is not None:
        write_sentence_files(model, model.pooling, folder)
    card = _CARD.format(architecture=theirs["architectures"][0], parameters=parameter_count(tensors), model=model)
    write_bytes(folder / "README.md", card.encode())
    write_json(folder / "config.json", theirs)
