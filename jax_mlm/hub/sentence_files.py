"""Reads and writes the files that sentence-transformers adds to a model's folder."""

from dataclasses import dataclass, field
from typing import Any

from jax_mlm.hub.repository import Repository
from jax_mlm.hub.settings import Settings
from jax_mlm.models import SIMILARITIES, Pooling, Pretrained
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, write_json

MODEL_FILE = "config_sentence_transformers.json"
# The first of these that exists holds the settings of the Transformer module.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in "bert roberta distilbert camembert albert xlm-roberta xlnet".split()  # noqa: SIM905
]
_POOLING_FLAGS = {"cls_token": "first", "mean_tokens": "mean", "max_tokens": "max"}
_POOLING_MODES = _POOLING_FLAGS | {"cls": "first", "mean": "mean", "max": "max"}


@dataclass
class SentenceSettings:
    """What those files say. A reranker has no `pooling`, and only a reranker has an `activation`."""

    limit: int | None = None
    lowercase: bool = False
    pooling: Pooling | None = None
    activation: str | None = None
    notes: list[str] = field(default_factory=list)


def read_sentence_files(repository: Repository, classifier: bool) -> SentenceSettings:
    """An embedding model with a setting that is not implemented still opens, but refuses to embed and to export."""
    if not (modules := repository.json("modules.json")):
        return SentenceSettings()
    valid = isinstance(modules, list) and all(isinstance(module, dict) and "type" in module for module in modules)
    require(valid, "modules.json must be a list of modules, each with a type")
    model, found = repository.settings(MODEL_FILE), SentenceSettings()
    transformer = next((x for x in map(repository.settings, _TRANSFORMER_FILES) if x.values), Settings("", {}))
    found.limit, found.lowercase = transformer.typed("max_seq_length", int), bool(transformer.get("do_lower_case"))
    kinds = [_kind(module) for module in modules]
    own = [repository.settings(f"{module.get('path')}/config.json") for module in modules[1:] if kinds[1] == "Pooling"]
    try:
        if classifier and model.get("model_type") == "CrossEncoder":
            require(kinds == ["Transformer"], f"its modules are {kinds}, and a reranker may have only a Transformer")
            _check_transformer(transformer, found, "sequence-classification", "logits", "scores")
            require(not _prompts(model)[1], f"{MODEL_FILE}: default_prompt_name is not implemented for a reranker")
            found.activation = model.typed("activation_fn", str)
        else:
            implemented = kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
            require(implemented, f"its modules are {kinds}, and we implement only Transformer, Pooling, Normalize")
            model.choice("model_type", "SentenceTransformer")
            _check_transformer(transformer, found, "feature-extraction", "last_hidden_state", "token_embeddings")
            found.pooling = _pooling(model, transformer, own, found)
        require(not modules[0].get("path"), "modules.json puts the Transformer in a subfolder")
        transformer.refuse_others("unpad_inputs")
        model.refuse_others("__version__ requirements keep_in_fp32_modules")
    except InputError as error:
        if model.get("model_type") == "CrossEncoder":
            raise
        found.pooling = Pooling(lowercase=found.lowercase, refusal=str(error))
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


def _pooling(model: Settings, transformer: Settings, modules: list[Settings], found: SentenceSettings) -> Pooling:
    pooling, *normalize = modules
    flags = [key for key in pooling.values if key.startswith("pooling_mode_") and pooling.get(key)]
    modes = pooling.typed("pooling_mode", str | list) or [key.removeprefix("pooling_mode_") for key in flags] or "mean"
    mode: Any = modes if isinstance(modes, str) else "+".join(map(str, modes))
    require(mode in _POOLING_MODES, f"its pooling is {mode!r}, and only cls, mean and max are implemented")
    prompts, default = _prompts(model)
    pooling.choice("include_prompt", True, any(prompts.values()))
    pooling.refuse_others("(word_)?embedding_dimension")
    for module in normalize:
        module.choice("module_input_name", "sentence_embedding")
        module.choice("module_output_name", "sentence_embedding")
        module.refuse_others()
    query, document = prompts.pop("query"), prompts.pop("document")
    if unused := [name for name in ("passage", "corpus") if prompts.get(name) and not document]:
        found.notes.append(
            f"Warning: as in sentence-transformers' encode_document, documents do not get the prompt {unused[0]!r}. "
            f"To use it, rename it to 'document' in {MODEL_FILE}, or train with objective.document_prefix"
        )
    return Pooling(
        mode=_POOLING_MODES[mode],  # type: ignore[arg-type]
        normalize=bool(normalize),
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
    kinds = ["Transformer", "Pooling", *["Normalize"] * pooling.normalize]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    modes = {f"pooling_mode_{theirs}": ours == pooling.mode for theirs, ours in _POOLING_FLAGS.items()}
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": model.config.width, **modes})
    lengths = {name: length for name in ("query_length", "document_length") if (length := getattr(pooling, name))}
    settings = {"max_seq_length": model.max_length, "do_lower_case": pooling.lowercase} | lengths
    write_json(folder / _TRANSFORMER_FILES[0], settings)
    prompts = {"query": pooling.query_prefix, "document": pooling.document_prefix} | pooling.other_prompts
    default = next((name for name, text in prompts.items() if text == pooling.prompt), "default")
    prompts[default] = pooling.prompt
    names = {"prompts": prompts, "default_prompt_name": default if pooling.prompt else None}
    write_json(folder / MODEL_FILE, names | {"similarity_fn_name": pooling.similarity})
