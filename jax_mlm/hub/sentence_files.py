"""Reads and writes the files that sentence-transformers adds to a model's folder."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy

from jax_mlm.hub.repository import NotCachedError, Repository
from jax_mlm.hub.settings import Settings
from jax_mlm.models import SIMILARITIES, DenseConfig, Params, Pooling, Pretrained
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, write_bytes, write_json

MODEL_FILE = "config_sentence_transformers.json"
# The first of these that exists holds the settings of the Transformer module.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()  # noqa: SIM905
]
# Our names for their poolings. The older files have a flag for each, and concatenate in the order of the flags.
_MODES = {"cls": "first", "max": "max", "mean": "mean", "mean_sqrt_len_tokens": "sqrt", "weightedmean": "weighted"}
_MODES |= {"lasttoken": "last"}
_FLAG_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_FLAGS = {f"pooling_mode_{flag}": mode for flag, mode in zip(_FLAG_NAMES, _MODES, strict=True)}
_ACTIVATIONS: dict[str | None, str] = {None: "linear.Identity", "tanh": "activation.Tanh", "relu": "activation.ReLU"}
_ACTIVATIONS |= {"gelu": "activation.GELU", "silu": "activation.SiLU"}
_DENSE_WEIGHTS = {"linear.kernel": "linear.weight", "linear.bias": "linear.bias", "residual.kernel": "residual.weight"}


@dataclass
class SentenceSettings:
    """What those files say. A reranker has no `pooling`, and only a reranker has an `activation`."""

    limit: int | None = None
    lowercase: bool = False
    pooling: Pooling | None = None
    activation: str | None = None
    params: Params = field(default_factory=dict)  # The weights of the dense layers.
    notes: list[str] = field(default_factory=list)


def read_sentence_files(repository: Repository, classifier: bool, width: int) -> SentenceSettings:
    """An embedding model with a setting that is not implemented still opens, but refuses to embed and to export."""
    if not (modules := repository.json("modules.json")):
        return SentenceSettings()
    valid = isinstance(modules, list) and all(isinstance(module, dict) and "type" in module for module in modules)
    require(valid, "modules.json must be a list of modules, each with a type")
    model, found = repository.settings(MODEL_FILE), SentenceSettings()
    transformer = next((x for x in map(repository.settings, _TRANSFORMER_FILES) if x.values), Settings("", {}))
    found.limit, found.lowercase = transformer.typed("max_seq_length", int), bool(transformer.get("do_lower_case"))
    kinds = [_kind(module) for module in modules]
    try:
        if classifier and model.get("model_type") == "CrossEncoder":
            require(kinds == ["Transformer"], f"its modules are {kinds}, and a reranker may have only a Transformer")
            _check_transformer(transformer, found, "sequence-classification", "logits", "scores")
            require(not _prompts(model)[1], f"{MODEL_FILE}: default_prompt_name is not implemented for a reranker")
            found.activation = model.typed("activation_fn", str)
        else:
            implemented = re.fullmatch("Transformer Pooling( Dense| Dropout)*( Normalize)?", " ".join(kinds))
            require(implemented, f"its modules are {kinds}, and we implement Transformer, Pooling, Dense and Normalize")
            model.choice("model_type", "SentenceTransformer")
            _check_transformer(transformer, found, "feature-extraction", "last_hidden_state", "token_embeddings")
            folders = [f"{module.get('path')}/" for module in modules]
            found.pooling = _pooling(model, transformer, repository.settings(f"{folders[1]}config.json"), found)
            for kind, folder in zip(kinds[2:], folders[2:], strict=True):
                found.pooling = _with_module(found.pooling, kind, repository, folder, width, found.params)
        require(not modules[0].get("path"), "modules.json puts the Transformer in a subfolder")
        transformer.refuse_others("unpad_inputs")
        model.refuse_others("__version__ requirements keep_in_fp32_modules")
    except InputError as error:
        if model.get("model_type") == "CrossEncoder" or isinstance(error, NotCachedError):
            raise
        found.pooling, found.params = Pooling(lowercase=found.lowercase, refusal=str(error)), {}
    return found


def _kind(module: dict[str, Any]) -> str:
    """The class's name, or the whole path of a class from another package, whose code may do anything."""
    path = str(module["type"])
    return path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path


def _check_transformer(settings: Settings, found: SentenceSettings, task: str, output: str, name: str) -> None:
    settings.choice("transformer_task", task)
    settings.choice("modality_config", {"text": {"method": "forward", "method_output_name": output}})
    settings.choice("module_output_name", name)
    for key in ("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"):
        settings.section(key).refuse_others("trust_remote_code")
    text = (processing := settings.section("processing_kwargs")).section("text")
    text.choice("truncation", "longest_first", True)
    if limit := text.typed("max_length", int):  # It overrides all other lengths.
        found.limit = limit
        settings.values |= {"query_length": None, "document_length": None}
    text.refuse_others("padding pad_to_multiple_of")
    processing.refuse_others("audio image video chat_template")


def _prompts(model: Settings) -> tuple[dict[str, str], str]:
    """The prompts by name, and the text of the default one."""
    listed = model.section("prompts")
    prompts = {"query": "", "document": ""} | {name: listed.typed(name, str, "") for name in listed.values}
    return prompts, prompts.get(model.choice("default_prompt_name", None, *prompts), "")


def _with_module(
    pooling: Pooling, kind: str, repository: Repository, folder: str, width: int, params: Params
) -> Pooling:
    """`pooling` with one more module. The weights of a dense layer are added to `params`."""
    if kind == "Dropout":
        return pooling
    # The older Normalize has no settings, and asking for them would fail offline.
    settings = repository.settings(f"{folder}config.json", optional=kind == "Normalize")
    settings.choice("module_input_name", "sentence_embedding")
    settings.choice("module_output_name", "sentence_embedding")
    if kind == "Normalize":
        settings.refuse_others()
        return replace(pooling, normalize=True)
    by_class = {name.partition(".")[2]: ours for ours, name in _ACTIVATIONS.items()}
    activation = settings.typed("activation_function", str, "torch.nn.Tanh")
    known = activation.startswith("torch.") and activation.rpartition(".")[2] in by_class
    require(known, f"{settings.file}: activation_function={activation} is not supported, only {', '.join(by_class)}")
    inputs, outputs = replace(pooling, truncate_dim=None).size(width), settings.typed("out_features", int, 0)
    bias, residual = settings.typed("bias", bool, True), settings.typed("use_residual", bool, False)
    settings.refuse_others("in_features")
    shapes = {"linear.weight": (outputs, inputs)} | ({"linear.bias": (outputs,)} if bias else {})
    shapes |= {"residual.weight": (outputs, inputs)} if residual and inputs != outputs else {}
    tensors = repository.weights(folder)
    require({name: x.shape for name, x in tensors.items()} == shapes, f"the weights in {folder} must be {shapes}")
    params |= {
        f"dense.{len(pooling.dense)}.{our}": tensors[their].T
        for our, their in _DENSE_WEIGHTS.items()
        if their in tensors
    }
    dense = DenseConfig(inputs, outputs, bias, by_class[activation.rpartition(".")[2]], residual)
    return replace(pooling, dense=(*pooling.dense, dense))


def _pooling(model: Settings, transformer: Settings, pooling: Settings, found: SentenceSettings) -> Pooling:
    flagged = [mode for flag, mode in _FLAGS.items() if pooling.get(flag)]
    modes: Any = pooling.typed("pooling_mode", str | list) or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else list(map(str, modes))
    require(set(modes) <= _MODES.keys(), f"{pooling.file}: pooling_mode={modes} is not among {list(_MODES)}")
    (prompts, default), include_prompt = _prompts(model), pooling.typed("include_prompt", bool, True)
    pooling.refuse_others("(word_)?embedding_dimension")
    query, document = prompts.pop("query"), prompts.pop("document")
    if unused := [name for name in ("passage", "corpus") if prompts.get(name) and not document]:
        found.notes.append(
            f"Warning: as in sentence-transformers' encode_document, documents do not get the prompt {unused[0]!r}. "
            "To use it, embed with that prompt's name, or train with objective.document_prefix"
        )
    return Pooling(
        mode="+".join(_MODES[mode] for mode in modes),
        include_prompt=include_prompt,
        truncate_dim=model.typed("truncate_dim", int),
        lowercase=found.lowercase,
        prompt=default,
        query_prefix=query,
        document_prefix=document,
        other_prompts=prompts,
        query_length=transformer.typed("query_length", int),
        document_length=transformer.typed("document_length", int),
        similarity=model.choice("similarity_fn_name", *SIMILARITIES),
    )


def write_sentence_files(model: Pretrained, pooling: Pooling, folder: Path) -> None:
    """Uses the layout that old versions of sentence-transformers read too."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(pooling.dense), *["Normalize"] * pooling.normalize]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    options: dict[str, Any]
    modes = [next(theirs for theirs in _MODES if _MODES[theirs] == ours) for ours in pooling.mode.split("+")]
    in_order = modes == [mode for mode in _MODES if mode in modes]
    options = {flag: mode in modes for flag, mode in _FLAGS.items()} if in_order else {"pooling_mode": modes}
    options |= {} if pooling.include_prompt else {"include_prompt": False}
    write_json(folder / "modules.json", modules)
    for number, dense in enumerate(pooling.dense):
        _write_dense(dense, model.params, number, folder / f"{number + 2}_Dense")
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": model.config.width, **options})
    lengths = {name: length for name in ("query_length", "document_length") if (length := getattr(pooling, name))}
    settings = {"max_seq_length": model.max_length, "do_lower_case": pooling.lowercase} | lengths
    write_json(folder / _TRANSFORMER_FILES[0], settings)
    prompts = {"query": pooling.query_prefix, "document": pooling.document_prefix} | pooling.other_prompts
    default = next((name for name, text in prompts.items() if text == pooling.prompt), "default")
    prompts[default] = pooling.prompt
    names = {"prompts": prompts, "default_prompt_name": default if pooling.prompt else None}
    truncation = {"truncate_dim": pooling.truncate_dim} if pooling.truncate_dim else {}
    write_json(folder / MODEL_FILE, names | {"similarity_fn_name": pooling.similarity} | truncation)


def _write_dense(dense: DenseConfig, params: Params, number: int, folder: Path) -> None:
    settings = {"in_features": dense.inputs, "out_features": dense.outputs, "bias": dense.bias}
    activation = {"activation_function": f"torch.nn.modules.{_ACTIVATIONS[dense.activation]}"}
    write_json(folder / "config.json", settings | activation | ({"use_residual": True} if dense.residual else {}))
    own = {their: params.get(f"dense.{number}.{our}") for our, their in _DENSE_WEIGHTS.items()}
    tensors = {name: np.ascontiguousarray(np.asarray(x).T) for name, x in own.items() if x is not None}
    write_bytes(folder / "model.safetensors", safetensors.numpy.save(tensors, {"format": "pt"}))
