"""ELECTRA's discriminator and generator (Clark et al., 2020, arXiv:2003.10555)."""

from typing import Any

from jax_mlm.hub.families.bert import Bert
from jax_mlm.hub.families.roberta import Roberta
from jax_mlm.models.config import ModelConfig
from jax_mlm.models.encoder import Heads
from jax_mlm.models.heads import ClassifierConfig


class Electra(Bert):
    name, prefix, trunk = "electra", "Electra", "electra"
    fixed = {name: value for name, value in Bert.fixed.items() if name != "embedding_width"}
    keys = Bert.keys | {"embedding_width": ("embedding_size", 128)}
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
    sequence, check_heads = Roberta.sequence, Roberta.check_heads

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        return config.positions == "learned" and (heads.detector or config.table_width != config.width)

    def classifier(self, config: ModelConfig, labels: tuple[str, ...], pooling: Any) -> ClassifierConfig:
        return ClassifierConfig(labels, pooling, pooling and "gelu", norm=False)
