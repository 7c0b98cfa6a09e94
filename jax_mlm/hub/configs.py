"""Converts between a Hugging Face `config.json` and `ModelConfig`."""

from dataclasses import asdict

from jax_mlm.hub.families.base import FAMILIES, THEIR_ACTIVATIONS, Family, Options
from jax_mlm.models import Heads, ModelConfig
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import require

_OUR_ACTIVATIONS = {theirs: ours for ours, theirs in THEIR_ACTIVATIONS.items()}
_OUR_ACTIVATIONS |= {"gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "swish": "silu"}


def import_config(theirs: Options) -> tuple[Family, ModelConfig]:
    name = theirs.get("model_type")
    require(name in FAMILIES, f"the architecture {name!r} is not supported. These are: {', '.join(FAMILIES)}")
    family = FAMILIES[str(name)]
    for key, value in family.assumed.items():
        require(theirs.get(key, value) == value, f"{key}={theirs.get(key)!r} is not supported, only {value!r}")
    ours = family.fixed | {option: theirs.get(key, default) for option, (key, default) in family.keys.items()}
    ours |= family.import_options(theirs, ours)
    require(ours["activation"] in _OUR_ACTIVATIONS, f"the activation {ours['activation']!r} is not supported")
    ours |= {"activation": _OUR_ACTIVATIONS[ours["activation"]], "init": family.init}
    return family, ModelConfig(**ours)


def export_config(family: Family, config: ModelConfig, heads: Heads, vocabulary: Vocabulary) -> Options:
    """The `config.json` of this model. It raises an `InputError` if the family would compute something else."""
    require(not config.encoder, f"the custom encoder {config.encoder!r} has no Hugging Face equivalent; use `load`")
    ours = asdict(config)
    ours["head_size"] = None if config.head_width * config.heads == config.width else config.head_width
    ours["embedding_width"] = None if config.table_width == config.width else config.table_width
    for name, value in family.fixed.items():
        nearest = f"the nearest architecture, {family.name}, has {name}={value}"
        require(ours[name] == value, f"model.{name}={ours[name]} has no Hugging Face equivalent: {nearest}")
    typed = config.positions != "learned" or config.token_types
    require(typed, f"model.token_types=0 has no equivalent in {family.name}")
    family.check_heads(config, heads)
    ours |= {"head_size": config.head_width, "embedding_width": config.table_width}
    ours["activation"] = THEIR_ACTIVATIONS[config.activation]
    theirs = {key: ours[name] for name, (key, _) in family.keys.items()}
    theirs |= {"model_type": family.name, "architectures": [family.prefix + family.class_suffix(heads)]}
    first, last = (ids[0] if ids else None for ids in (vocabulary.prefix, vocabulary.suffix))
    theirs |= {"pad_token_id": vocabulary.pad, "bos_token_id": first, "eos_token_id": last, "dtype": "float32"}
    if head := heads.classifier:
        same = head == family.classifier(config, head.labels, head.pooling) and head.pooling in (None, *family.poolings)
        require(same, f"this classifier's head has no equivalent in {family.name}")
        theirs |= {"id2label": dict(enumerate(head.labels)), "label2id": {n: i for i, n in enumerate(head.labels)}}
        if len(head.labels) == 1:  # Without this, a CrossEncoder would apply a sigmoid to the score.
            theirs["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
    return theirs | family.export_options(config, heads, vocabulary, theirs)
