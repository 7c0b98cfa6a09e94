"""DistilBERT (Sanh et al., 2019, arXiv:1910.01108). It is BERT without token types, under other names."""

from jax_mlm.hub.families.base import HARMLESS
from jax_mlm.hub.families.bert import Bert

_LAYER = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "mlp.up": "ffn.lin1",
    "mlp.down": "ffn.lin2",
    "mlp_norm": "output_layer_norm",
}


class DistilBert(Bert):
    name = "distilbert"
    prefix = "DistilBert"
    trunk = "distilbert"
    classifier_activation = "relu"
    pooler = False
    fixed = Bert.fixed | {"token_types": 0, "norm_eps": 1e-12}
    keys = {name: Bert.keys[name] for name in ("vocab_size", "max_positions")} | {
        "layers": ("n_layers", 6),
        "width": ("dim", 768),
        "heads": ("n_heads", 12),
        "mlp_width": ("hidden_dim", 3072),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
    }
    # Sinusoidal positions are stored like learned ones, and transformers does not read the last two keys.
    harmless = HARMLESS + " qa_dropout seq_classif_dropout sinusoidal_pos_embds tie_weights_ hidden_act"
    tokenizer_classes = ("DistilBertTokenizer",)
    inputs = ()
    body = {ours: theirs for ours, theirs in Bert.body.items() if ours.startswith("embeddings.")}
    body |= {f"encoder.layers.{{}}.{ours}": f"transformer.layer.{{}}.{theirs}" for ours, theirs in _LAYER.items()}
    tokens = {
        "token_head.dense": "vocab_transform",
        "token_head.norm": "vocab_layer_norm",
        "token_head.bias": "vocab_projector.bias",
    }
    sequence = {"classifier.dense": "pre_classifier", "classifier.output": "classifier"}
    tied = {"vocab_projector.weight": "embeddings.word_embeddings.weight"}
