"""ModernBERT (Warner et al., 2024, arXiv:2412.13663)."""

from typing import Any

from jax_mlm.hub.families.base import ENCODER, HARMLESS, SIZE_KEYS, Family, Options
from jax_mlm.hub.settings import Settings
from jax_mlm.models import ClassifierConfig, Heads, ModelConfig, Params
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import InputError, require

BODY_BIAS_KEYS = ("attention_bias", "mlp_bias", "norm_bias")
BIAS_KEYS = (*BODY_BIAS_KEYS, "classifier_bias")


class ModernBert(Family):
    name = "modernbert"
    prefix = "ModernBert"
    trunk = "model"
    init = "depth_scaled"
    poolings = ("mean", "first")
    mean_pooling = "mean"
    fixed = ENCODER | {"positions": "rotary", "norm_placement": "pre", "gated_mlp": True, "token_types": 0}
    keys = SIZE_KEYS | {
        "layers": ("num_hidden_layers", 22),
        "mlp_width": ("intermediate_size", 1152),
        "vocab_size": ("vocab_size", 50368),
        "activation": ("hidden_activation", "gelu"),
        "max_positions": ("max_position_embeddings", 8192),
        "norm_eps": ("norm_eps", 1e-5),
        "bias": ("attention_bias", False),
        "window": ("local_attention", 128),
        "global_every": ("global_attn_every_n_layers", 3),
        "rotary_base": ("global_rope_theta", 160_000.0),
        "local_rotary_base": ("local_rope_theta", 10_000.0),
        "dropout": ("mlp_dropout", 0.0),
        "attention_dropout": ("attention_dropout", 0.0),
    }
    assumed = {
        "tie_word_embeddings": True,
        "rope_scaling": None,
        "is_causal": False,
        "causal_mask": False,
        "is_decoder": False,
        "is_encoder_decoder": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    }
    # Choices of speed, and keys that the released configs have but transformers does not read.
    harmless = f"""{HARMLESS} embedding_dropout deterministic_flash_attn sparse_pred.* reference_compile
        repad_logits_with_grad layer_norm_eps position_embedding_type hidden_act type_vocab_size"""
    body = {
        "embeddings.tokens": "embeddings.tok_embeddings.weight",
        "embeddings.norm": "embeddings.norm",
        "encoder.final_norm": "final_norm",
        "encoder.layers.{}.attention.query": "layers.{}.attn.Wqkv#0/3",
        "encoder.layers.{}.attention.key": "layers.{}.attn.Wqkv#1/3",
        "encoder.layers.{}.attention.value": "layers.{}.attn.Wqkv#2/3",
        "encoder.layers.{}.attention.output": "layers.{}.attn.Wo",
        "encoder.layers.{}.attention_norm": "layers.{}.attn_norm",
        "encoder.layers.{}.mlp.gate": "layers.{}.mlp.Wi#0/2",
        "encoder.layers.{}.mlp.up": "layers.{}.mlp.Wi#1/2",
        "encoder.layers.{}.mlp.down": "layers.{}.mlp.Wo",
        "encoder.layers.{}.mlp_norm": "layers.{}.mlp_norm",
    }
    tokens = {"token_head.dense": "head.dense", "token_head.norm": "head.norm", "token_head.bias": "decoder.bias"}
    sequence = {"classifier.dense": "head.dense", "classifier.norm": "head.norm", "classifier.output": "classifier"}
    tagger = sequence
    answerer = sequence
    tied = {"decoder.weight": "embeddings.tok_embeddings.weight"}

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        is_esm = config.positions == "rotary" and not config.embedding_norm
        has_no_table = config.positions in ("rotary", "relative") and not config.learned_positions
        return has_no_table and not config.decoder_layers and not is_esm

    def import_options(self, theirs: Settings, ours: Options) -> Options:
        """transformers 5 writes the layer pattern and the rotary bases under new keys."""
        biases = {theirs.get(key, False) for key in BODY_BIAS_KEYS}
        require(len(biases) == 1, f"{BODY_BIAS_KEYS} must be equal")
        problem = _head_problem(theirs)
        if problem and theirs.get("architectures") != [f"{self.prefix}Model"]:
            raise InputError(problem)
        options = _rotary_bases(theirs, ours)
        options["global_every"] = _global_every(theirs, ours["global_every"])
        if options["global_every"] == 1:
            options["window"] = None
        return options

    def import_tensors(self, theirs: Settings, tensors: Params) -> Params:
        """A model without a head may have kept the weights of one that we would compute differently."""
        if not _head_problem(theirs):
            return tensors
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(("head.", "decoder."))}

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        options: Options = dict.fromkeys(BIAS_KEYS, config.bias)
        options |= {
            "classifier_activation": theirs["hidden_activation"],
            "embedding_dropout": config.dropout,
            "cls_token_id": theirs["bos_token_id"],
            "sep_token_id": theirs["eos_token_id"],
            "initializer_cutoff_factor": 2.0,
        }
        if heads.classifier:
            options["classifier_pooling"] = "mean" if heads.classifier.pooling == "mean" else "cls"
        if config.window is None:  # Every layer is global, so the window's size is only their default.
            options |= {"local_attention": 128, "global_attn_every_n_layers": 1}
        return options

    def classifier(self, config: ModelConfig, labels: tuple[str, ...], pooling: Any) -> ClassifierConfig:
        return ClassifierConfig(labels, pooling, config.activation, norm=True)

    def stored_pooling(self, theirs: Settings) -> str:
        return "mean" if theirs.choice("classifier_pooling", "cls", "mean") == "mean" else "first"


def _rotary_bases(theirs: Settings, ours: Options) -> Options:
    bases = {"rotary_base": ours["rotary_base"], "local_rotary_base": ours["local_rotary_base"]}
    if theirs.get("local_rope_theta", True) is None:  # Unlike a missing key, a null means the global base.
        bases["local_rotary_base"] = ours["rotary_base"]
    ropes = theirs.section("rope_parameters")
    for name, layer_type in (("rotary_base", "full_attention"), ("local_rotary_base", "sliding_attention")):
        rope = ropes.section(layer_type)
        rope.choice("rope_type", "default")
        bases[name] = rope.typed("rope_theta", int | float, bases[name])
        rope.refuse_others()
    ropes.refuse_others()
    return bases


def _global_every(theirs: Settings, default: int) -> int:
    layer_types = theirs.typed("layer_types", list)
    if not layer_types:
        return default
    global_layers = [number for number, layer_type in enumerate(layer_types) if layer_type == "full_attention"]
    period = global_layers[1] if len(global_layers) > 1 else max(len(layer_types), default)
    require(global_layers == list(range(0, len(layer_types), period)), "layer_types must make every nth layer global")
    return period


def _head_problem(theirs: Settings) -> str | None:
    """Why our heads would compute something else than the config says, if they would."""
    activation = theirs.get("classifier_activation", "gelu")
    bias = theirs.get("classifier_bias", False)
    has_decoder_bias = theirs.get("decoder_bias", True)
    if activation != theirs.get("hidden_activation", "gelu"):
        return "classifier_activation must equal hidden_activation"
    if bias != theirs.get("attention_bias", False):
        return "classifier_bias must equal attention_bias"
    return None if has_decoder_bias else "decoder_bias=false is not supported, only true"
