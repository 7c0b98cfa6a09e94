"""Reading a Hugging Face or sentence-transformers model."""

from dataclasses import replace
from typing import Any

from jax_mlm.hub.configs import import_config
from jax_mlm.hub.families.base import Family, Options
from jax_mlm.hub.repository import Repository
from jax_mlm.hub.weights import Tensors, import_weights, plain_names
from jax_mlm.models import Heads, ModelConfig, Pooling, Pretrained, model_def_of
from jax_mlm.utils import InputError, require

GENERATOR_FOLDER = "generator"
MULTI_LABEL = "multi_label_classification"
POOLING_MODES = {"cls_token": "first", "mean_tokens": "mean", "max_tokens": "max"}


def import_model(name: str) -> Pretrained:
    """Reads the model in a folder, or downloads it by its name on the Hub."""
    repository = Repository(name)
    theirs = repository.json("config.json")
    require(theirs, f"{name} is neither a run (no run.json) nor a Hugging Face model (no config.json)")
    try:
        family, config = import_config(theirs)
    except (InputError, TypeError) as error:
        raise InputError(f"{name}: config.json: {error}") from error
    tensors, tokenizer = plain_names(family, repository.weights()), repository.tokenizer()
    heads = _heads(family, theirs, config, tensors)
    try:
        family.check_heads(config, heads)
        params = import_weights(family, config, heads, model_def_of(config, heads).shapes, tensors)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    if (size := tokenizer.vocabulary.size) > config.vocab_size:
        raise InputError(f"{name}: the tokenizer has {size} entries, but the model only {config.vocab_size}")
    pooling, limit = _sentence_settings(repository)
    limit = limit or repository.json("tokenizer_config.json").get("model_max_length") or config.max_positions
    limit = int(min(limit, config.max_positions))
    model = Pretrained(name, config, heads, params, tokenizer, limit, pooling, family.name)
    model = replace(model, multi_label=theirs.get("problem_type") == MULTI_LABEL)
    weight, bias = tensors.get("pooler.dense.weight"), tensors.get("pooler.dense.bias")
    if "pooler" in family.sequence.get("classifier.dense", "") and weight is not None and bias is not None:
        model = replace(model, pooler={"classifier.dense.kernel": weight.T, "classifier.dense.bias": bias})
    if repository.folder and repository.file(f"{GENERATOR_FOLDER}/config.json"):
        return replace(model, generator=import_model(str(repository.folder / GENERATOR_FOLDER)))
    return model


def _heads(family: Family, theirs: Options, config: ModelConfig, tensors: Tensors) -> Heads:
    """Finds the model's heads. One weight is enough to count, so that an incomplete head gives an error later."""
    architecture = " ".join(theirs.get("architectures") or [])

    def has(table: dict[str, str]) -> bool:
        return any(name.startswith(tuple(table.values())) for name in tensors)

    if "Classification" in architecture:
        labels = theirs.get("id2label") or {str(i): f"LABEL_{i}" for i in range(theirs.get("num_labels", 2))}
        pooling = None if "ForToken" in architecture else family.stored_pooling(theirs)
        names = tuple(labels[key] for key in sorted(labels, key=int))
        return Heads(classifier=family.classifier(config, names, pooling))
    return Heads(tokens=has(family.tokens) or "ForMaskedLM" in architecture, detector=has(family.detector))


def _sentence_settings(repository: Repository) -> tuple[Pooling | None, int | None]:
    """A sentence-transformers folder's pooling and length limit."""
    modules = repository.json("modules.json")
    if not modules:
        return None, None
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    settings = repository.json("sentence_bert_config.json")
    limit = settings.get("max_seq_length")
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        return Pooling(refusal=f"its modules are {kinds}, and we implement only Transformer, Pooling, Normalize"), limit
    pooling = repository.json(f"{modules[1]['path']}/config.json")
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    modes = pooling.get("pooling_mode") or flags
    mode = modes if isinstance(modes, str) else "+".join(modes)
    ours: Any = (POOLING_MODES | {"cls": "first", "mean": "mean", "max": "max"}).get(mode)
    extras = repository.json("config_sentence_transformers.json")
    prompts = extras.get("prompts") or {}
    prompt = prompts.get(extras.get("default_prompt_name")) or ""
    prefixes = prompts.get("query") or "", prompts.get("document") or prompts.get("passage") or ""
    refusal = None if ours else f"its pooling is {mode!r}, and only cls, mean and max are implemented"
    if (any((prompt, *prefixes)) and not pooling.get("include_prompt", True)) or extras.get("truncate_dim"):
        refusal = "include_prompt=false and truncate_dim are not implemented"
    lowercase = bool(settings.get("do_lower_case"))
    return Pooling(ours or "mean", len(kinds) == 3, lowercase, prompt, refusal, *prefixes), limit
