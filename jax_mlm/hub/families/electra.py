"""ELECTRA's discriminator and generator (Clark et al., 2020, arXiv:2003.10555)."""

from jax_mlm.hub.families.bert import Bert
from jax_mlm.hub.families.roberta import Roberta
from jax_mlm.models import Heads, ModelConfig


class Electra(Bert):
    name = "electra"
    prefix = "Electra"
    trunk = "electra"
    fixed = {name: value for name, value in Bert.fixed.items() if name != "embedding_width"}
    keys = Bert.keys | {
        "embedding_width": ("embedding_size", 128),
        "width": ("hidden_size", 256),
        "heads": ("num_attention_heads", 4),
        "mlp_width": ("intermediate_size", 1024),
    }
    body = Bert.body | {"encoder.projection": "embeddings_project"}
    tokens = {
        "token_head.dense": "generator_predictions.dense",
        "token_head.norm": "generator_predictions.LayerNorm",
        "token_head.bias": "generator_lm_head.bias",
    }
    detector = {
        "detector.dense": "discriminator_predictions.dense",
        "detector.output": "discriminator_predictions.dense_prediction",
    }
    tied = {"generator_lm_head.weight": "embeddings.word_embeddings.weight"}
    unused = r"embeddings_project\..*"  # transformers uses this projection only if the two widths differ.
    sequence = Roberta.sequence
    classifier_activation = "gelu"
    token_activation = "gelu"
    pooler = False

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        return config.positions == "learned" and (heads.detector or config.table_width != config.width)
