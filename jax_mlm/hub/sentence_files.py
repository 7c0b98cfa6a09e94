"""Reads the files that sentence-transformers adds to a model's folder."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from jax_mlm.hub.repository import NotCachedError, Repository
from jax_mlm.hub.settings import Settings
from jax_mlm.models import DOCUMENT_PROMPTS, SIMILARITIES, DenseConfig, Params, Pooling
from jax_mlm.utils import InputError, require

MODEL_FILE = "config_sentence_transformers.json"
# The first of these that exists holds the settings of the Transformer module.
TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()  # noqa: SIM905
]
# Our names for their poolings. The older files have a flag for each, and concatenate in the order of the flags.
MODES = {"cls": "first", "max": "max", "mean": "mean", "mean_sqrt_len_tokens": "sqrt", "weightedmean": "weighted"}
MODES |= {"lasttoken": "last"}
_FLAG_NAMES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
FLAGS = {f"pooling_mode_{flag}": mode for flag, mode in zip(_FLAG_NAMES, MODES, strict=True)}
ACTIVATIONS: dict[str | None, str] = {None: "linear.Identity", "tanh": "activation.Tanh", "relu": "activation.ReLU"}
ACTIVATIONS |= {"gelu": "activation.GELU", "silu": "activation.SiLU"}
DENSE_WEIGHTS = {"linear.kernel": "linear.weight", "linear.bias": "linear.bias", "residual.kernel": "residual.weight"}
TOKEN_FEATURE = "token_embeddings"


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
    transformer = next((x for x in map(repository.settings, TRANSFORMER_FILES) if x.values), Settings("", {}))
    found.limit, found.lowercase = transformer.typed("max_seq_length", int), bool(transformer.get("do_lower_case"))
    kinds, folders = [_kind(module) for module in modules], [f"{module.get('path')}/" for module in modules]
    try:
        if classifier and model.get("model_type") == "CrossEncoder":
            require(kinds == ["Transformer"], f"its modules are {kinds}, and a reranker may have only a Transformer")
            _check_transformer(transformer, found, "sequence-classification", "logits", "scores")
            require(not _prompts(model)[1], f"{MODEL_FILE}: default_prompt_name is not implemented for a reranker")
            found.activation = model.typed("activation_fn", str)
        elif model.get("model_type") == "SparseEncoder":
            implemented = re.fullmatch("(MLM)?Transformer SpladePooling", " ".join(kinds))
            require(implemented, f"its modules are {kinds}, and we implement Transformer and SpladePooling")
            _check_transformer(transformer, found, "fill-mask", "logits", "token_embeddings")
            found.pooling = _sparse_pooling(model, transformer, repository.settings(f"{folders[1]}config.json"), found)
        elif model.get("model_type") == "MultiVectorEncoder":
            implemented = re.fullmatch("Transformer( Dense)*( MultiVectorMask)? Normalize", " ".join(kinds))
            require(implemented, f"its modules are {kinds}, and we implement Dense, MultiVectorMask and Normalize")
            _check_transformer(transformer, found, "feature-extraction", "last_hidden_state", "token_embeddings")
            found.pooling = _token_pooling(model, transformer, found)
            for kind, folder in zip(kinds[1:], folders[1:], strict=True):
                found.pooling = _with_module(found.pooling, kind, repository, folder, width, found.params)
        else:
            implemented = re.fullmatch("Transformer Pooling( Dense| Dropout)*( Normalize)?", " ".join(kinds))
            require(implemented, f"its modules are {kinds}, and we implement Transformer, Pooling, Dense and Normalize")
            model.choice("model_type", "SentenceTransformer")
            _check_transformer(transformer, found, "feature-extraction", "last_hidden_state", "token_embeddings")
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
    if kind == "MultiVectorMask":
        settings.choice("skiplist_words", [])
        settings.refuse_others("skiplist_tasks")
        return pooling
    feature = TOKEN_FEATURE if pooling.form == "tokens" else "sentence_embedding"
    acts_on = settings.get("module_input_name") or "sentence_embedding"
    require(acts_on == feature, f"{settings.file}: module_input_name={acts_on} is not supported, only {feature}")
    settings.choice("module_output_name", feature)
    if kind == "Normalize":
        settings.refuse_others()
        return replace(pooling, normalize=True)
    by_class = {name.partition(".")[2]: ours for ours, name in ACTIVATIONS.items()}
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
        for our, their in DENSE_WEIGHTS.items()
        if their in tensors
    }
    dense = DenseConfig(inputs, outputs, bias, by_class[activation.rpartition(".")[2]], residual)
    return replace(pooling, dense=(*pooling.dense, dense))


def _pooling(model: Settings, transformer: Settings, pooling: Settings, found: SentenceSettings) -> Pooling:
    flagged = [mode for flag, mode in FLAGS.items() if pooling.get(flag)]
    modes: Any = pooling.typed("pooling_mode", str | list) or flagged or "mean"
    modes = [modes] if isinstance(modes, str) else list(map(str, modes))
    require(set(modes) <= MODES.keys(), f"{pooling.file}: pooling_mode={modes} is not among {list(MODES)}")
    include_prompt = pooling.typed("include_prompt", bool, True)
    pooling.refuse_others("(word_)?embedding_dimension")
    return replace(
        _text_settings(model, transformer, found),
        mode="+".join(MODES[mode] for mode in modes),
        include_prompt=include_prompt,
        truncate_dim=model.typed("truncate_dim", int),
        similarity=model.choice("similarity_fn_name", *SIMILARITIES),
    )


def _sparse_pooling(model: Settings, transformer: Settings, pooling: Settings, found: SentenceSettings) -> Pooling:
    pooling.choice("pooling_strategy", "max")
    pooling.choice("activation_function", "relu")
    pooling.refuse_others("(word_)?embedding_dimension chunk_size")
    similarity = model.choice("similarity_fn_name", "dot")
    return replace(_text_settings(model, transformer, found), form="sparse", similarity=similarity)


def _token_pooling(model: Settings, transformer: Settings, found: SentenceSettings) -> Pooling:
    expansion = transformer.section("query_expansion")
    if expansion.values:
        expansion.choice("strategy", "min")
        require(expansion.get("attend"), f"{expansion.file}: attend=false is not supported, only true")
    padding, similarity = expansion.typed("length", int, 0), model.choice("similarity_fn_name", "maxsim")
    expansion.refuse_others()
    return replace(
        _text_settings(model, transformer, found), form="tokens", similarity=similarity, query_padding=padding
    )


def _text_settings(model: Settings, transformer: Settings, found: SentenceSettings) -> Pooling:
    """What happens to a text before it is encoded: its prompt, its case and its length."""
    prompts, default = _prompts(model)
    query, document = prompts.pop("query"), prompts.pop("document")
    if unused := [name for name in DOCUMENT_PROMPTS if prompts.get(name) and not document]:
        found.notes.append(
            f"index and evaluate give documents the prompt {unused[0]!r}. As in sentence-transformers, embed uses it "
            "only by that name, and training only as objective.document_prefix"
        )
    return Pooling(
        lowercase=found.lowercase,
        prompt=default,
        query_prefix=query,
        document_prefix=document,
        other_prompts=prompts,
        query_length=transformer.typed("query_length", int),
        document_length=transformer.typed("document_length", int),
    )
