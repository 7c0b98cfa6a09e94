"""RoBERTa (Liu et al., 2019, arXiv:1907.11692) and XLM-RoBERTa (Conneau et al., 2020, arXiv:1911.02116)."""

import numpy as np

from jax_mlm.hub.families.base import Options
from jax_mlm.hub.families.bert import Bert
from jax_mlm.models import Heads, ModelConfig, Params, Pretrained
from jax_mlm.text.batch import Vocabulary


class Roberta(Bert):
    """RoBERTa's position table begins with unused rows: the first position is the padding id plus 1."""

    name, prefix, trunk = "roberta", "Roberta", "roberta"
    token_activation = "gelu"
    fixed = {name: value for name, value in Bert.fixed.items() if name != "position_offset"}
    tokens = {
        "token_head.dense": "lm_head.dense",
        "token_head.norm": "lm_head.layer_norm",
        "token_head.bias": "lm_head.bias",
    }
    sequence = {"classifier.dense": "classifier.dense", "classifier.output": "classifier.out_proj"}
    tied = {"lm_head.decoder.weight": "embeddings.word_embeddings.weight", "lm_head.decoder.bias": "lm_head.bias"}

    def import_options(self, theirs: Options, ours: Options) -> Options:
        offset = theirs.get("pad_token_id", 1) + 1
        return {"position_offset": offset, "max_positions": ours["max_positions"] - offset}

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        return {"max_position_embeddings": config.max_positions + vocabulary.pad + 1}

    def export_params(self, model: Pretrained) -> Params:
        shift = model.tokenizer.vocabulary.pad + 1 - model.config.position_offset
        table = np.pad(model.params["embeddings.positions"], ((max(shift, 0), 0), (0, 0)))
        return model.params | {"embeddings.positions": table[max(-shift, 0) :]}


class XlmRoberta(Roberta):
    name, prefix = "xlm-roberta", "XLMRoberta"
