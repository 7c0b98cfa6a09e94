"""`config.json` to `ModelConfig` and back: the families' tables, and what a table cannot say."""

from dataclasses import asdict
from typing import Any

from jax_mlm.batch import Vocabulary
from jax_mlm.errors import require
from jax_mlm.hub.families import FAMILIES
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Heads
from jax_mlm.models.heads import ClassifierConfig

ROBERTAS = ("roberta", "xlm-roberta")
_THEIR_ACTIVATIONS = {"gelu": "gelu", "gelu_tanh": "gelu_new", "relu": "relu", "silu": "silu"}
_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in _THEIR_ACTIVATIONS.items()}
_OUR_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}
_MODERN_BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")


def import_config(theirs: dict[str, Any]) -> ModelConfig:
    kind = theirs.get("model_type")
    require(
        kind in FAMILIES,
        f"the architecture {kind!r} is not supported; choose a model of the type {', '.join(FAMILIES)}",
    )
    family = FAMILIES[str(kind)]
    for key, value in family.assumed.items():
        require(theirs.get(key, value) == value, f"{key}={theirs.get(key)!r} is not supported, only {value!r}")
    ours = family.fixed | {name: theirs.get(key, default) for name, (key, default) in family.keys.items()}
    ours["init"] = {"t5": "fan_in", "modernbert": "depth_scaled"}.get(str(kind), "fixed")
    if kind in ROBERTAS:
        ours["position_offset"] = theirs.get("pad_token_id", 1) + 1
        ours["max_positions"] -= ours["position_offset"]
    elif kind == "modernbert":
        ours |= _modern_options(theirs, ours)
    elif kind == "t5":
        mlp = theirs.get("feed_forward_proj", "relu")
        ours["gated_mlp"] = mlp.startswith("gated-")
        ours["activation"] = "gelu_new" if mlp == "gated-gelu" else mlp.removeprefix("gated-")
        ours["decoder_layers"] = ours["decoder_layers"] or ours["layers"]
        ours["tied_output"] = ours["tied_output"] and theirs.get("scale_decoder_outputs", True)
        ours["attention_dropout"] = ours["dropout"]
    require(ours["activation"] in _OUR_ACTIVATIONS, f"the activation {ours['activation']!r} is not supported")
    ours["activation"] = _OUR_ACTIVATIONS[ours["activation"]]
    return ModelConfig(**ours)


def _modern_options(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 spells the layer pattern and the rotary bases in a new way."""
    require(len({theirs.get(key, False) for key in _MODERN_BIASES}) == 1, f"{_MODERN_BIASES} must be equal")
    require(
        theirs.get("classifier_activation", "gelu") == ours["activation"],
        "classifier_activation must equal hidden_activation",
    )
    options = {"local_rotary_base": ours["local_rotary_base"] or ours["rotary_base"]}
    for name, kind in (("rotary_base", "full_attention"), ("local_rotary_base", "sliding_attention")):
        rope = (theirs.get("rope_parameters") or {}).get(kind) or {}
        require(rope.get("rope_type", "default") == "default", f"rope_type={rope.get('rope_type')} is not supported")
        if "rope_theta" in rope:
            options[name] = rope["rope_theta"]
    if kinds := theirs.get("layer_types"):
        full = [i for i, kind in enumerate(kinds) if kind == "full_attention"]
        options["global_every"] = period = full[1] if len(full) > 1 else max(len(kinds), ours["global_every"])
        require(full == list(range(0, len(kinds), period)), "layer_types must make every nth layer global")
    return options | ({"window": None} if (ours | options)["global_every"] == 1 else {})


def classifier_of(kind: str, config: ModelConfig, labels: tuple[str, ...], pooling: Any) -> ClassifierConfig:
    """The head that transformers puts on this family; with no `pooling`, the one that labels tokens."""
    if kind == "modernbert":
        return ClassifierConfig(labels, pooling, config.activation, norm=True)
    return ClassifierConfig(labels, pooling, pooling and ("gelu" if kind == "electra" else "tanh"), norm=False)


def family_of(config: ModelConfig, heads: Heads, known: str | None = None) -> str:
    """The nearest Hugging Face model type. `export_config` says whether it fits."""
    if config.decoder_layers:
        return "t5"
    if config.positions != "learned":
        return "modernbert"
    if heads.detector or config.table_width != config.width:
        return "electra"
    return known or ("roberta" if config.position_offset else "bert")


def check_token_head(kind: str, config: ModelConfig, heads: Heads) -> None:
    require(
        not heads.tokens or config.activation == "gelu" or kind not in (*ROBERTAS, "electra"),
        f"model.activation={config.activation} has no equivalent: {kind}'s token head always uses gelu",
    )


def export_config(kind: str, config: ModelConfig, heads: Heads, vocabulary: Vocabulary) -> dict[str, Any]:
    family, ours = FAMILIES[kind], asdict(config)
    ours["head_size"] = None if config.head_width * config.heads == config.width else config.head_width
    ours["embedding_width"] = None if config.table_width == config.width else config.table_width
    needed = family.fixed | ({} if kind in ROBERTAS or config.positions != "learned" else {"position_offset": 0})
    for name, value in needed.items():
        require(
            ours[name] == value,
            f"model.{name}={ours[name]} has no Hugging Face equivalent: the nearest architecture, {kind}, "
            f"has {name}={value}",
        )
    require(config.positions != "learned" or config.token_types, f"model.token_types=0 has no equivalent in {kind}")
    check_token_head(kind, config, heads)
    ours |= {"head_size": config.head_width, "embedding_width": config.table_width}
    ours["activation"] = activation = _THEIR_ACTIVATIONS[config.activation]
    theirs = {key: ours[name] for name, (key, _) in family.keys.items()}
    theirs |= {"model_type": kind, "architectures": [family.prefix + _class_suffix(kind, heads)]}
    first, last = (ids[0] if ids else None for ids in (vocabulary.prefix, vocabulary.suffix))
    theirs |= {"pad_token_id": vocabulary.pad, "bos_token_id": first, "eos_token_id": last, "dtype": "float32"}
    if kind in ROBERTAS:
        theirs["max_position_embeddings"] += vocabulary.pad + 1
    elif kind == "modernbert":
        theirs |= dict.fromkeys(_MODERN_BIASES, config.bias) | {"classifier_activation": activation}
        theirs |= {"cls_token_id": first, "sep_token_id": last, "embedding_dropout": config.dropout}
        theirs |= {"local_attention": 128, "global_attn_every_n_layers": 1} if config.window is None else {}
    elif kind == "t5":
        require(
            not config.gated_mlp or activation != "gelu",
            "model.activation=gelu has no equivalent in a gated T5; it has gelu_tanh",
        )
        mlp = "gated-" + activation.removesuffix("_new") if config.gated_mlp else activation
        theirs |= {"feed_forward_proj": mlp, "is_encoder_decoder": True, "decoder_start_token_id": vocabulary.pad}
        theirs |= {"bos_token_id": None, "eos_token_id": vocabulary.eos}
    if heads.classifier:
        labels = heads.classifier.labels
        theirs_is_ours = heads.classifier == classifier_of(kind, config, labels, heads.classifier.pooling)
        require(
            theirs_is_ours and (kind == "modernbert" or heads.classifier.pooling != "mean"),
            f"this classifier's head has no equivalent in {kind}",
        )
        theirs |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
        if len(labels) == 1:  # A CrossEncoder would otherwise squash the score that `rerank` gives raw.
            theirs["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        if kind == "modernbert":
            theirs["classifier_pooling"] = "mean" if heads.classifier.pooling == "mean" else "cls"
    return theirs


def _class_suffix(kind: str, heads: Heads) -> str:
    if kind == "t5":
        return "ForConditionalGeneration"
    if heads.classifier:
        return "ForSequenceClassification" if heads.classifier.pooling else "ForTokenClassification"
    return "ForMaskedLM" if heads.tokens else "ForPreTraining" if heads.detector else "Model"
