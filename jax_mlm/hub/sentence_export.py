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
    layout = {"dense": _dense_layout, "sparse": _sparse_layout, "tokens": _token_layout}[pooling.form]
    (classes, transformer, about), modules, dense = layout(model, pooling), [], iter(range(len(pooling.dense)))
    for i, (name, options) in enumerate(classes):
        path = f"{i}_{name.rpartition('.')[2]}" if i else ""
        modules.append({"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.{name}"})
        if name.endswith(".Dense"):
            _write_dense(pooling.dense[number := next(dense)], model.params, number, folder / path, options)
        elif options:
            write_json(folder / path / "config.json", options)
    write_json(folder / "modules.json", modules)
    lengths = {name: length for name in ("query_length", "document_length") if (length := getattr(pooling, name))}
    settings = {"max_seq_length": model.max_length, "do_lower_case": pooling.lowercase} | lengths | transformer
    write_json(folder / TRANSFORMER_FILES[0], settings)
    prompts = {"query": pooling.query_prefix, "document": pooling.document_prefix} | pooling.other_prompts
    default = next((name for name, text in prompts.items() if text == pooling.prompt), "default")
    prompts[default] = pooling.prompt
    names = {"prompts": prompts, "default_prompt_name": default if pooling.prompt else None}
    truncation = {"truncate_dim": pooling.truncate_dim} if pooling.truncate_dim else {}
    write_json(folder / MODEL_FILE, names | {"similarity_fn_name": pooling.similarity} | truncation | about)


def _dense_layout(model: Pretrained, pooling: Pooling) -> Layout:
    options: dict[str, Any]
    modes = [next(theirs for theirs in MODES if MODES[theirs] == ours) for ours in pooling.mode.split("+")]
    in_order = modes == [mode for mode in MODES if mode in modes]
    options = {flag: mode in modes for flag, mode in FLAGS.items()} if in_order else {"pooling_mode": modes}
    options |= {} if pooling.include_prompt else {"include_prompt": False}
    first = [
        ("models.Transformer", {}),
        ("models.Pooling", {"word_embedding_dimension": model.config.width, **options}),
    ]
    later = ["models.Dense"] * len(pooling.dense) + ["models.Normalize"] * pooling.normalize
    return Layout(first + [(name, {}) for name in later], {}, {})


def _sparse_layout(model: Pretrained, pooling: Pooling) -> Layout:
    options = {"pooling_strategy": "max", "activation_function": "relu"}
    classes = [("sparse_encoder.models.MLMTransformer", {}), ("sparse_encoder.models.SpladePooling", options)]
    return Layout(classes, {}, {"model_type": "SparseEncoder"})


def _token_layout(model: Pretrained, pooling: Pooling) -> Layout:
    on_tokens = dict.fromkeys(("module_input_name", "module_output_name"), TOKEN_FEATURE)
    classes: list[tuple[str, dict[str, Any]]] = [
        ("base.modules.transformer.Transformer", {}),
        *[("base.modules.dense.Dense", on_tokens)] * len(pooling.dense),
        ("multi_vector_encoder.modules.multi_vector_mask.MultiVectorMask", {"skiplist_words": []}),
        ("base.modules.normalize.Normalize", on_tokens),
    ]
    expansion = {"query_expansion": {"strategy": "min", "attend": True, "length": pooling.query_padding}}
    return Layout(classes, expansion if pooling.query_padding else {}, {"model_type": "MultiVectorEncoder"})


def _write_dense(dense: DenseConfig, params: Params, number: int, folder: Path, options: dict[str, Any]) -> None:
    settings = {"in_features": dense.inputs, "out_features": dense.outputs, "bias": dense.bias} | options
    activation = {"activation_function": f"torch.nn.modules.{ACTIVATIONS[dense.activation]}"}
    write_json(folder / "config.json", settings | activation | ({"use_residual": True} if dense.residual else {}))
    own = {their: params.get(f"dense.{number}.{our}") for our, their in DENSE_WEIGHTS.items()}
    tensors = {name: np.ascontiguousarray(np.asarray(x).T) for name, x in own.items() if x is not None}
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
