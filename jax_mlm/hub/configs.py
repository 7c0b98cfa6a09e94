"""Converts between a Hugging Face `config.json` and `ModelConfig`."""

from dataclasses import asdict, replace

from jax_mlm.hub.families.base import FAMILIES, THEIR_ACTIVATIONS, Family, Options
from jax_mlm.hub.settings import Settings
from jax_mlm.models import MULTI_LABEL, RAW_SCORES, ClassifierConfig, Heads, ModelConfig
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import InputError, require

_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in THEIR_ACTIVATIONS.items()}
_OUR_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}

_PROBLEM_TYPES = ("single_label_classification", MULTI_LABEL, "regression")
_SIGMOID = "torch.nn.modules.activation.Sigmoid"  # What sentence-transformers applies to one output by default.


def import_config(theirs: Settings) -> tuple[Family, ModelConfig]:
    name = theirs.typed("model_type", str)
    require(name in FAMILIES, f"the architecture {name!r} is not supported. These are: {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    for key, value in family.assumed.items():
        theirs.choice(key, value)
    ours = dict(family.fixed)
    for option, (key, default) in family.keys.items():
        kind = int | float if isinstance(default, float) else int if default is None else type(default)
        ours[option] = theirs.typed(key, kind, default)
    ours |= family.import_options(theirs, ours)
    require(ours["activation"] in _OUR_ACTIVATIONS, f"the activation {ours['activation']!r} is not supported")
    ours |= {"activation": _OUR_ACTIVATIONS[ours["activation"]], "init": family.init}
    try:
        return family, ModelConfig(**ours)
    except InputError as error:
        raise InputError(f"{theirs.file}: {error}") from error


def import_classifier(
    family: Family, config: ModelConfig, theirs: Settings, architecture: str, activation: str | None
) -> ClassifierConfig | None:
    """The model's classifier, if it has one. `activation` is the one that sentence-transformers' own file names."""
    count, problem = theirs.typed("num_labels", int, 2), theirs.choice("problem_type", None, *_PROBLEM_TYPES)
    names = theirs.typed("id2label", dict) or {str(i): f"LABEL_{i}" for i in range(min(count, 1 << 20))}
    older, section = theirs.typed("sbert_ce_default_activation_function", str), theirs.section("sentence_transformers")
    stored, pooling = section.typed("activation_fn", str, older), family.stored_pooling(theirs)
    section.refuse_others("version")
    if "Classification" not in architecture:
        return None
    require(not config.decoder_layers, f"the head of {architecture} is not supported")
    labels = tuple(str(names[key]) for key in map(str, range(len(names))) if key in names)
    require(len(set(labels)) == len(names), f"{theirs.file}: id2label must give each number from 0 its own name")
    if "ForToken" in architecture:
        return family.classifier(config, labels, None)
    activation = activation or stored or (_SIGMOID if len(labels) == 1 else RAW_SCORES)
    return replace(family.classifier(config, labels, pooling), problem_type=problem, served_activation=activation)


def export_config(family: Family, config: ModelConfig, heads: Heads, vocabulary: Vocabulary) -> Options:
    """The `config.json` of this model. It raises an `InputError` if the family would compute something else."""
    require(not config.encoder, f"the custom encoder {config.encoder!r} has no Hugging Face equivalent; use `load`")
    ours = asdict(config)
    ours["head_size"] = None if config.head_width * config.heads == config.width else config.head_width
    ours["embedding_width"] = None if config.table_width == config.width else config.table_width
    for name, value in family.fixed.items():
        nearest = f"the nearest architecture, {family.name}, has {name}={value}"
        require(ours[name] == value, f"model.{name}={ours[name]} has no Hugging Face equivalent: {nearest}")
    typed = config.token_types or not family.keys.get("token_types", (None, 0))[1]  # 0 is allowed if it is the default.
    require(typed, f"model.token_types=0 has no equivalent in {family.name}")
    family.check_heads(config, heads)
    ours |= {"head_size": config.head_width, "embedding_width": config.table_width}
    ours["activation"] = THEIR_ACTIVATIONS[config.activation]
    theirs = {key: ours[name] for name, (key, _) in family.keys.items()}
    theirs |= {"model_type": family.name, "architectures": [family.prefix + family.class_suffix(heads)]}
    first, last = (ids[0] if ids else None for ids in (vocabulary.prefix, vocabulary.suffix))
    theirs |= {"pad_token_id": vocabulary.pad, "bos_token_id": first, "eos_token_id": last, "dtype": "float32"}
    if not config.decoder_layers:
        theirs["initializer_range"] = 0.02  # transformers' default, which text-embeddings-inference needs written out.
    if head := heads.classifier:
        usual = family.classifier(config, head.labels, head.pooling)
        same = (head.activation, head.norm) == (usual.activation, usual.norm) and head.pooling in (
            None,
            *family.poolings,
        )
        require(same, f"this classifier's head has no equivalent in {family.name}")
        theirs |= {"id2label": dict(enumerate(head.labels)), "label2id": {n: i for i, n in enumerate(head.labels)}}
        theirs |= {"problem_type": head.problem_type} if head.problem_type else {}
        if len(head.labels) == 1 or head.served_activation != RAW_SCORES:
            theirs["sentence_transformers"] = {"activation_fn": head.served_activation}
    return theirs | family.export_options(config, heads, vocabulary, theirs)
