"""Writes the files that sentence-transformers adds to a model's folder."""

from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from jax_mlm.hub.sentence_files import (
    ACTIVATIONS,
    DENSE_WEIGHTS,
    FLAGS,
    MODEL_FILE,
    MODES,
    TOKEN_FEATURE,
    TRANSFORMER_FILES,
)
from jax_mlm.models import DenseConfig, Params, Pooling, Pretrained
from jax_mlm.utils.storage import Path, write_bytes, write_json


class Layout(NamedTuple):
    """How one form of embedding model is saved."""

    modules: list[tuple[str, dict[str, Any]]]  # Each module's class, with the settings for its own folder.
    transformer: dict[str, Any]  # More settings for the Transformer module.
    model: dict[str, Any]  # More settings for `MODEL_FILE`.


def write_sentence_files(model: Pretrained, pooling: Pooling, folder: Path) -> None:
    """A dense model gets the layout that old versions of sentence-transformers read too."""
    make_layout = {"dense": _dense_layout, "sparse": _sparse_layout, "tokens": _token_layout}[pooling.form]
    layout = make_layout(model, pooling)
    _write_modules(layout, pooling, model.params, folder)
    write_json(folder / TRANSFORMER_FILES[0], _transformer_settings(pooling, model.max_length) | layout.transformer)
    write_json(folder / MODEL_FILE, _model_settings(pooling) | layout.model)


def _write_modules(layout: Layout, pooling: Pooling, params: Params, folder: Path) -> None:
    """Writes each module's own folder, and the list of the modules."""
    entries = []
    dense_number = 0
    for index, (name, options) in enumerate(layout.modules):
        class_name = name.rpartition(".")[2]
        path = f"{index}_{class_name}" if index > 0 else ""
        entries.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{name}"})
        if class_name == "Dense":
            _write_dense(pooling.dense[dense_number], params, dense_number, folder / path, options)
            dense_number += 1
        elif options:
            write_json(folder / path / "config.json", options)
    write_json(folder / "modules.json", entries)


def _transformer_settings(pooling: Pooling, max_length: int) -> dict[str, Any]:
    settings = {"max_seq_length": max_length, "do_lower_case": pooling.lowercase}
    if pooling.query_length:
        settings["query_length"] = pooling.query_length
    if pooling.document_length:
        settings["document_length"] = pooling.document_length
    return settings


def _model_settings(pooling: Pooling) -> dict[str, Any]:
    prompts = {"query": pooling.query_prefix, "document": pooling.document_prefix} | pooling.other_prompts
    # The file gives the default prompt by name. If no named prompt has its text, it is added as "default".
    default_name = next((name for name, text in prompts.items() if text == pooling.prompt), "default")
    prompts[default_name] = pooling.prompt
    settings: dict[str, Any] = {
        "prompts": prompts,
        "default_prompt_name": default_name if pooling.prompt else None,
        "similarity_fn_name": pooling.similarity,
    }
    if pooling.truncate_dim:
        settings["truncate_dim"] = pooling.truncate_dim
    return settings


def _dense_layout(model: Pretrained, pooling: Pooling) -> Layout:
    their_modes = {ours: theirs for theirs, ours in MODES.items()}
    modes = [their_modes[mode] for mode in pooling.mode.split("+")]
    options: dict[str, Any] = {"word_embedding_dimension": model.config.width}
    # The older flags always concatenate the poolings in the order of `MODES`. Any other order needs the newer key.
    if modes == [mode for mode in MODES if mode in modes]:
        options |= {flag: mode in modes for flag, mode in FLAGS.items()}
    else:
        options["pooling_mode"] = modes
    if not pooling.include_prompt:
        options["include_prompt"] = False

    modules = [("models.Transformer", {}), ("models.Pooling", options)]
    modules += [("models.Dense", {}) for _ in pooling.dense]
    if pooling.normalize:
        modules.append(("models.Normalize", {}))
    return Layout(modules, transformer={}, model={})


def _sparse_layout(model: Pretrained, pooling: Pooling) -> Layout:
    options = {"pooling_strategy": "max", "activation_function": "relu"}
    modules = [("sparse_encoder.models.MLMTransformer", {}), ("sparse_encoder.models.SpladePooling", options)]
    return Layout(modules, transformer={}, model={"model_type": "SparseEncoder"})


def _token_layout(model: Pretrained, pooling: Pooling) -> Layout:
    on_tokens = dict.fromkeys(("module_input_name", "module_output_name"), TOKEN_FEATURE)
    modules: list[tuple[str, dict[str, Any]]] = [
        ("base.modules.transformer.Transformer", {}),
        *[("base.modules.dense.Dense", on_tokens)] * len(pooling.dense),
        ("multi_vector_encoder.modules.multi_vector_mask.MultiVectorMask", {"skiplist_words": []}),
        ("base.modules.normalize.Normalize", on_tokens),
    ]
    transformer = {}
    if pooling.query_padding:
        transformer["query_expansion"] = {"strategy": "min", "attend": True, "length": pooling.query_padding}
    return Layout(modules, transformer, model={"model_type": "MultiVectorEncoder"})


def _write_dense(dense: DenseConfig, params: Params, number: int, folder: Path, options: dict[str, Any]) -> None:
    settings = {"in_features": dense.inputs, "out_features": dense.outputs, "bias": dense.bias} | options
    settings["activation_function"] = f"torch.nn.modules.{ACTIVATIONS[dense.activation]}"
    if dense.residual:
        settings["use_residual"] = True
    write_json(folder / "config.json", settings)
    tensors = {}
    for ours, theirs in DENSE_WEIGHTS.items():
        name = f"dense.{number}.{ours}"
        if name in params:
            tensors[theirs] = np.ascontiguousarray(np.asarray(params[name]).T)
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
