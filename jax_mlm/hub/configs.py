"""Converts between a Hugging Face `config.json` ("theirs") and `ModelConfig` ("ours")."""

from dataclasses import asdict, replace

from jax_mlm.hub.families.base import FAMILIES, THEIR_ACTIVATIONS, Family, Options
from jax_mlm.hub.settings import Settings
from jax_mlm.models import (
    ANSWER_ENDS,
    MULTI_LABEL,
    RAW_SCORES,
    USUAL_LONGEST_ANSWER,
    ClassifierConfig,
    Heads,
    ModelConfig,
)
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import InputError, require

_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in THEIR_ACTIVATIONS.items()}
_OUR_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}

_ANSWERING = "question-answering"  # Under this name, transformers keeps how answers are decoded.
_PROBLEM_TYPES = ("single_label_classification", MULTI_LABEL, "regression")
_SIGMOID = "torch.nn.modules.activation.Sigmoid"  # What sentence-transformers applies to one output by default.
_MOST_LABELS = 1 << 20  # A wrong `num_labels` must not fill the memory with names.


def import_config(theirs: Settings) -> tuple[Family, ModelConfig]:
    name = theirs.typed("model_type", str)
    require(name in FAMILIES, f"the architecture {name!r} is not supported. These are: {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    for key, value in family.assumed.items():
        theirs.choice(key, value)
    ours = dict(family.fixed)
    for option, (key, default) in family.keys.items():
        ours[option] = theirs.typed(key, _type_for(default), default)
    ours |= family.import_options(theirs, ours)
    require(ours["activation"] in _OUR_ACTIVATIONS, f"the activation {ours['activation']!r} is not supported")
    ours["activation"] = _OUR_ACTIVATIONS[ours["activation"]]
    ours["init"] = family.init
    try:
        return family, ModelConfig(**ours)
    except InputError as error:
        raise InputError(f"{theirs.file}: {error}") from error


def _type_for(default: object) -> object:
    """The type that a key with this default may have in JSON."""
    if default is None:
        return int
    if isinstance(default, float):
        return int | float
    return type(default)


def import_classifier(
    family: Family, config: ModelConfig, theirs: Settings, architecture: str, activation: str | None
) -> ClassifierConfig | None:
    """The model's classifier, if it has one. `activation` is the one that sentence-transformers' own file names."""
    # These keys are read even if there is no classifier, so that they are not refused as unknown.
    count = theirs.typed("num_labels", int, 2)
    problem_type = theirs.choice("problem_type", None, *_PROBLEM_TYPES)
    names = theirs.typed("id2label", dict) or {str(i): f"LABEL_{i}" for i in range(min(count, _MOST_LABELS))}
    older_activation = theirs.typed("sbert_ce_default_activation_function", str)
    section = theirs.section("sentence_transformers")
    stored_activation = section.typed("activation_fn", str, older_activation)
    pooling = family.stored_pooling(theirs)
    section.refuse_others("version")
    if "Classification" not in architecture and "ForQuestionAnswering" not in architecture:
        return None

    require(not config.decoder_layers, f"the head of {architecture} is not supported")
    if "ForQuestionAnswering" in architecture:
        rules = theirs.section("task_specific_params").section(_ANSWERING)
        return replace(
            family.classifier(config, ANSWER_ENDS, None),
            longest_answer=max(rules.typed("max_answer_len", int, USUAL_LONGEST_ANSWER), 1),
            may_abstain=rules.typed("handle_impossible_answer", bool, False),
        )
    labels = tuple(str(names[str(i)]) for i in range(len(names)) if str(i) in names)
    require(len(set(labels)) == len(names), f"{theirs.file}: id2label must give each number from 0 its own name")
    if "ForToken" in architecture:
        return family.classifier(config, labels, None)
    default_activation = _SIGMOID if len(labels) == 1 else RAW_SCORES
    served_activation = activation or stored_activation or default_activation
    head = family.classifier(config, labels, pooling)
    return replace(head, problem_type=problem_type, served_activation=served_activation)


def export_config(family: Family, config: ModelConfig, heads: Heads, vocabulary: Vocabulary) -> Options:
    """The `config.json` of this model. It raises an `InputError` if the family would compute something else."""
    _check_architecture(family, config)
    family.check_heads(config, heads)
    ours = asdict(config)
    ours["head_size"] = config.head_width
    ours["embedding_width"] = config.table_width
    ours["activation"] = THEIR_ACTIVATIONS[config.activation]

    theirs = {key: ours[option] for option, (key, _) in family.keys.items()}
    theirs |= {
        "model_type": family.name,
        "architectures": [family.prefix + family.class_suffix(heads)],
        "pad_token_id": vocabulary.pad,
        "bos_token_id": vocabulary.prefix[0] if vocabulary.prefix else None,
        "eos_token_id": vocabulary.suffix[0] if vocabulary.suffix else None,
        "dtype": "float32",
    }
    if not config.decoder_layers:
        theirs["initializer_range"] = 0.02  # transformers' default, which text-embeddings-inference needs written out.
    if heads.classifier:
        theirs |= _export_classifier(family, config, heads.classifier)
    return theirs | family.export_options(config, heads, vocabulary, theirs)


def _check_architecture(family: Family, config: ModelConfig) -> None:
    require(not config.encoder, f"the custom encoder {config.encoder!r} has no Hugging Face equivalent; use `load`")
    ours = asdict(config)
    # A size that follows from the width is the same as none.
    ours["head_size"] = None if config.head_width * config.heads == config.width else config.head_width
    ours["embedding_width"] = None if config.table_width == config.width else config.table_width
    for name, value in family.fixed.items():
        nearest = f"the nearest architecture, {family.name}, has {name}={value}"
        require(ours[name] == value, f"model.{name}={ours[name]} has no Hugging Face equivalent: {nearest}")
    if "token_types" in family.keys and not config.token_types:
        _, default = family.keys["token_types"]
        require(default == 0, f"model.token_types=0 has no equivalent in {family.name}")


def _export_classifier(family: Family, config: ModelConfig, head: ClassifierConfig) -> Options:
    usual = family.classifier(config, head.labels, head.pooling)
    same_layers = head.activation == usual.activation and head.norm == usual.norm
    known_pooling = head.pooling is None or head.pooling in family.poolings
    require(same_layers and known_pooling, f"this classifier's head has no equivalent in {family.name}")
    if head.finds_answers:
        require(family.answerer, f"transformers has no head for question answering in {family.name}")
        rules = {"max_answer_len": head.longest_answer, "handle_impossible_answer": head.may_abstain}
        return {"task_specific_params": {_ANSWERING: rules}}
    options: Options = {
        "id2label": dict(enumerate(head.labels)),
        "label2id": {label: number for number, label in enumerate(head.labels)},
    }
    if head.problem_type:
        options["problem_type"] = head.problem_type
    if len(head.labels) == 1 or head.served_activation != RAW_SCORES:
        options["sentence_transformers"] = {"activation_fn": head.served_activation}
    return options
