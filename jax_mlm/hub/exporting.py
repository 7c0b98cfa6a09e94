"""Writing a folder that transformers loads."""

from collections.abc import Sequence
from dataclasses import replace

import safetensors.numpy

from jax_mlm.hub.configs import export_config
from jax_mlm.hub.families.base import Family, family_of
from jax_mlm.hub.importing import GENERATOR_FOLDER
from jax_mlm.hub.model_card import model_card
from jax_mlm.hub.pooling_layer import with_pooling_layer
from jax_mlm.hub.sentence_export import write_sentence_files
from jax_mlm.hub.weights import export_weights
from jax_mlm.models import Heads, Pretrained, parameter_count, without
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, write_bytes, write_json

_FILE_SUFFIXES = (".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".gguf", ".tflite", ".zip", ".gz")


def check_destination(folder: Path) -> None:
    suffix = folder.suffix.lower()
    if suffix in _FILE_SUFFIXES:
        advice = "Name a folder, and add --onnx" if suffix == ".onnx" else "Name a folder"
        raise InputError(f"export writes a folder in Hugging Face's format, not a {suffix} file. {advice}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty; export to a new folder")


def export_model(model: Pretrained, folder: Path, name: str | None = None, about: Sequence[str] = ()) -> list[str]:
    """Writes `model` into a new or empty folder, and returns notes on what had to be left out.

    For the model card, `name` is the model's name on the Hub, and `about` holds sentences on other files.
    """
    check_destination(folder)
    family = family_of(model.config, model.heads, model.family)
    notes = list(family.export_notes)
    if model.heads.detector and not family.detector:
        model = replace(model, heads=replace(model.heads, detector=False), params=without(model.params, "detector"))
        notes.append(f"The replaced-token head is left out, because {family.name} has none.")
    params = without(model.params, "head")
    if len(params) < len(model.params):
        model = replace(model, params=params)
        notes.append(f"The objective's own head is left out, because {family.name} has no place for it.")
    if model.pooling and model.pooling.refusal:
        raise InputError(f"{model.name} would embed differently once exported: {model.pooling.refusal}")
    if family.pooler and model.heads == Heads():
        notes.append("transformers will warn that the model has no pooler. Embeddings do not use it.")
    _write(model, family, folder, name, about)
    if model.generator is not None:
        # The run's history is not the generator's own. `history` is a function, so `dict` gives an empty one.
        generator = replace(model.generator, history=dict, base_model=None)
        try:
            _write(generator, family, folder / GENERATOR_FOLDER, name=None, about=())
        except InputError as error:
            notes.append(f"The generator is left out: {error}.")
    return notes


def _write(model: Pretrained, family: Family, folder: Path, name: str | None, about: Sequence[str]) -> None:
    model = with_pooling_layer(model)
    config = model.config
    theirs = export_config(family, config, model.heads, model.tokenizer.vocabulary)
    # The dense layers after the pooling go into sentence-transformers' own files.
    tensors = export_weights(family, config, model.heads, without(family.export_params(model), "dense"))
    card = model_card(model, theirs["architectures"][0], parameter_count(tensors), name, list(about))
    tensors |= family.export_buffers(model)
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
    for file, text in family.export_files(model).items():
        write_bytes(folder / file, text.encode())
    model.tokenizer.save(folder, model_max_length=model.max_length, model_input_names=model.input_names)
    if model.pooling is not None:
        write_sentence_files(model, model.pooling, folder)
    write_bytes(folder / "README.md", card.encode())
    write_json(folder / "config.json", theirs)
