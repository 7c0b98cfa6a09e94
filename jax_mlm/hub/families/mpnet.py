"""MPNet (Song et al., 2020, arXiv:2004.09297). It has RoBERTa's positions and also T5's relative bias."""

import tokenizers
from tokenizers import models

from jax_mlm.hub.families.base import Options
from jax_mlm.hub.families.bert import Bert
from jax_mlm.hub.families.roberta import Roberta, roberta_template
from jax_mlm.hub.settings import Settings
from jax_mlm.models import Heads, ModelConfig
from jax_mlm.text.batch import Vocabulary
from jax_mlm.utils import require


class MpNet(Roberta):
    name = "mpnet"
    # All layers share one relative bias, so none can attend equally to all tokens.
    poolings = ("first",)
    mean_pooling = None
    prefix = "MPNet"
    trunk = "mpnet"
    fixed = Roberta.fixed | {
        "positions": "relative",
        "learned_positions": True,
        "token_types": 0,
        "relative_buckets": 32,
        "relative_max_distance": 128,
    }
    keys = {name: key for name, key in Bert.keys.items() if name != "token_types"}
    assumed = Bert.assumed | {"relative_attention_num_buckets": 32, "pad_token_id": 1}
    tokenizer_classes = ("MPNetTokenizer",)
    tokenizer_model = models.WordPiece
    special_tokens = Roberta.special_tokens | {"unk": "[UNK]"}
    body = Bert.body | {
        "encoder.relative_bias": "encoder.relative_attention_bias.weight",
        "encoder.layers.{}.attention.query": "encoder.layer.{}.attention.attn.q",
        "encoder.layers.{}.attention.key": "encoder.layer.{}.attention.attn.k",
        "encoder.layers.{}.attention.value": "encoder.layer.{}.attention.attn.v",
        "encoder.layers.{}.attention.output": "encoder.layer.{}.attention.attn.o",
        "encoder.layers.{}.attention_norm": "encoder.layer.{}.attention.LayerNorm",
    }

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        return config.learned_positions and config.positions != "disentangled"

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        Bert.rebuild_tokenizer(self, backend, settings, roles)
        backend.post_processor = roberta_template(backend, roles, trim_offsets=True, add_prefix_space=False)

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        require(vocabulary.pad == 1, f"{self.name} needs the padding id 1, and this tokenizer has {vocabulary.pad}")
        options = super().export_options(config, heads, vocabulary, theirs)
        return options | {"relative_attention_num_buckets": config.relative_buckets}
