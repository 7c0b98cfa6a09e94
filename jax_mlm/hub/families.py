"""Each Hugging Face family as data: its config keys and its weight names, both read in both directions."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """Attributes:
    prefix: of transformers' class names.
    trunk: the attribute under which a model with a head keeps its body.
    fixed: our options that the architecture settles.
    keys: our option to (their key, their default).
    assumed: their keys of which we implement one value only.
    body, tokens, detector, sequence, tagger: our module or parameter to theirs, for the body and for each
        head. "{}" is the layer's number; "#n/m" is the nth of m blocks in a fused matrix.
    tied: their second names for one tensor.
    unused: a pattern for their weights that no output of ours depends on.
    """

    prefix: str
    trunk: str
    fixed: dict[str, Any]
    keys: dict[str, tuple[str, Any]]
    assumed: dict[str, Any]
    body: dict[str, str]
    tokens: dict[str, str] = field(default_factory=dict)
    detector: dict[str, str] = field(default_factory=dict)
    sequence: dict[str, str] = field(default_factory=dict)
    tagger: dict[str, str] = field(default_factory=dict)
    tied: dict[str, str] = field(default_factory=dict)
    unused: str = r"pooler\..*"


def _layers(ours: str, theirs: str, names: dict[str, str]) -> dict[str, str]:
    return {f"{ours}.{{}}.{our}": f"{theirs}.{{}}.{their}" for our, their in names.items()}


_ENCODER = {"decoder_layers": 0, "causal": False, "head_size": None, "norm": "layer", "embedding_norm": True}
_ENCODER |= {"scale_attention": True, "tied_output": True, "embedding_width": None}
_SIZES = {
    "layers": ("num_hidden_layers", 12),
    "width": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "mlp_width": ("intermediate_size", 3072),
}

BERT = Family(
    prefix="Bert",
    trunk="bert",
    fixed=_ENCODER
    | {"positions": "learned", "norm_placement": "post", "bias": True, "gated_mlp": False, "window": None},
    keys=_SIZES
    | {
        "vocab_size": ("vocab_size", 30522),
        "activation": ("hidden_act", "gelu"),
        "max_positions": ("max_position_embeddings", 512),
        "token_types": ("type_vocab_size", 2),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    },
    assumed={"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True},
    body={
        "embeddings.tokens": "embeddings.word_embeddings.weight",
        "embeddings.positions": "embeddings.position_embeddings.weight",
        "embeddings.types": "embeddings.token_type_embeddings.weight",
        "embeddings.norm": "embeddings.LayerNorm",
        **_layers(
            "encoder.layers",
            "encoder.layer",
            {
                "attention.query": "attention.self.query",
                "attention.key": "attention.self.key",
                "attention.value": "attention.self.value",
                "attention.output": "attention.output.dense",
                "attention_norm": "attention.output.LayerNorm",
                "mlp.up": "intermediate.dense",
                "mlp.down": "output.dense",
                "mlp_norm": "output.LayerNorm",
            },
        ),
    },
    tokens={
        "token_head.dense": "cls.predictions.transform.dense",
        "token_head.norm": "cls.predictions.transform.LayerNorm",
        "token_head.bias": "cls.predictions.bias",
    },
    sequence={"classifier.dense": "bert.pooler.dense", "classifier.output": "classifier"},
    tagger={"classifier.output": "classifier"},
    tied={
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    unused=r"pooler\..*|cls\.seq_relationship\..*",
)

ROBERTA = replace(
    BERT,
    prefix="Roberta",
    trunk="roberta",
    tokens={
        "token_head.dense": "lm_head.dense",
        "token_head.norm": "lm_head.layer_norm",
        "token_head.bias": "lm_head.bias",
    },
    sequence={"classifier.dense": "classifier.dense", "classifier.output": "classifier.out_proj"},
    tied={"lm_head.decoder.weight": "embeddings.word_embeddings.weight", "lm_head.decoder.bias": "lm_head.bias"},
)

ELECTRA = replace(
    ROBERTA,
    prefix="Electra",
    trunk="electra",
    fixed={name: value for name, value in BERT.fixed.items() if name != "embedding_width"},
    keys=BERT.keys | {"embedding_width": ("embedding_size", 128)},
    body=BERT.body | {"encoder.projection": "embeddings_project"},
    tokens={
        "token_head.dense": "generator_predictions.dense",
        "token_head.norm": "generator_predictions.LayerNorm",
        "token_head.bias": "generator_lm_head.bias",
    },
    detector={
        "detector.dense": "discriminator_predictions.dense",
        "detector.output": "discriminator_predictions.dense_prediction",
    },
    tied={"generator_lm_head.weight": "embeddings.word_embeddings.weight"},
    # transformers builds this projection only where the two widths differ.
    unused=r"embeddings_project\..*",
)

_MODERN_HEAD = {"classifier.dense": "head.dense", "classifier.norm": "head.norm", "classifier.output": "classifier"}
MODERNBERT = Family(
    prefix="ModernBert",
    trunk="model",
    fixed=_ENCODER | {"positions": "rotary", "norm_placement": "pre", "gated_mlp": True, "token_types": 0},
    keys=_SIZES
    | {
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
    },
    assumed={"decoder_bias": True, "tie_word_embeddings": True, "rope_scaling": None},
    body={
        "embeddings.tokens": "embeddings.tok_embeddings.weight",
        "embeddings.norm": "embeddings.norm",
        "encoder.final_norm": "final_norm",
        **_layers(
            "encoder.layers",
            "layers",
            {
                "attention.query": "attn.Wqkv#0/3",
                "attention.key": "attn.Wqkv#1/3",
                "attention.value": "attn.Wqkv#2/3",
                "attention.output": "attn.Wo",
                "attention_norm": "attn_norm",
                "mlp.gate": "mlp.Wi#0/2",
                "mlp.up": "mlp.Wi#1/2",
                "mlp.down": "mlp.Wo",
                "mlp_norm": "mlp_norm",
            },
        ),
    },
    tokens={"token_head.dense": "head.dense", "token_head.norm": "head.norm", "token_head.bias": "decoder.bias"},
    sequence=_MODERN_HEAD,
    tagger=_MODERN_HEAD,
    tied={"decoder.weight": "embeddings.tok_embeddings.weight"},
)


def _t5_stack(stack: str, branches: dict[str, str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for n, (ours, theirs) in enumerate(branches.items()):
        parts = {"query": "q", "key": "k", "value": "v", "output": "o"}
        parts = {"gate": "wi_0", "up": "wi_1", "down": "wo"} if ours == "mlp" else parts
        names |= {f"{ours}.{our}": f"layer.{n}.{theirs}.{their}" for our, their in parts.items()}
        names[f"{ours}_norm"] = f"layer.{n}.layer_norm"
    return _layers(f"{stack}.layers", f"{stack}.block", names) | {
        f"{stack}.relative_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        f"{stack}.final_norm": f"{stack}.final_layer_norm",
    }


T5 = Family(
    prefix="T5",
    trunk="",
    fixed={"positions": "relative", "norm": "rms", "norm_placement": "pre", "bias": False, "token_types": 0}
    | {"embedding_norm": False, "scale_attention": False, "window": None, "causal": False},
    keys={
        "vocab_size": ("vocab_size", 32128),
        "layers": ("num_layers", 6),
        "decoder_layers": ("num_decoder_layers", None),
        "width": ("d_model", 512),
        "heads": ("num_heads", 8),
        "head_size": ("d_kv", 64),
        "mlp_width": ("d_ff", 2048),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_max_distance": ("relative_attention_max_distance", 128),
        "dropout": ("dropout_rate", 0.1),
        "tied_output": ("tie_word_embeddings", True),
    },
    assumed={},
    body={"embeddings.tokens": "shared.weight", "output": "lm_head.weight"}
    | _t5_stack("encoder", {"attention": "SelfAttention", "mlp": "DenseReluDense"})
    | _t5_stack("decoder", {"attention": "SelfAttention", "cross": "EncDecAttention", "mlp": "DenseReluDense"}),
    tied=dict.fromkeys(
        ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"], "shared.weight"
    ),
    unused=r".*EncDecAttention\.relative_attention_bias\.weight",
)

FAMILIES = {
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, prefix="XLMRoberta"),
    "electra": ELECTRA,
    "modernbert": MODERNBERT,
    "t5": T5,
}
