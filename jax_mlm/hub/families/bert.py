"""BERT (Devlin et al., 2019, arXiv:1810.04805)."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from jax_mlm.hub.families.base import ENCODER, HARMLESS, SIZE_KEYS, Family
from jax_mlm.hub.settings import Settings
from jax_mlm.models import NORMED_MEAN, Heads, ModelConfig, Params
from jax_mlm.text.tokenizer import pair_template


class Bert(Family):
    name = "bert"
    prefix = "Bert"
    trunk = "bert"
    pooler = True
    poolings: tuple[str, ...] = ("first", NORMED_MEAN)
    mean_pooling: str | None = NORMED_MEAN
    fixed = ENCODER | {
        "positions": "learned",
        "position_offset": 0,
        "window": None,
        "norm_placement": "post",
        "bias": True,
        "gated_mlp": False,
    }
    keys = SIZE_KEYS | {
        "vocab_size": ("vocab_size", 30522),
        "activation": ("hidden_act", "gelu"),
        "max_positions": ("max_position_embeddings", 512),
        "token_types": ("type_vocab_size", 2),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    }
    assumed = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
        "add_cross_attention": False,
        "is_encoder_decoder": False,
        "is_causal": False,
        "pruned_heads": {},
    }
    # These keys are left over from the original TensorFlow code, and transformers does not read them.
    harmless = HARMLESS + " directionality pooler_.* summary_.* embedding_size"
    tokenizer_classes: tuple[str, ...] = ("BertTokenizer", "ElectraTokenizer")
    tokenizer_model: type = models.WordPiece
    special_tokens = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
    inputs: tuple[str, ...] = ("token_type_ids",)
    body = {
        "embeddings.tokens": "embeddings.word_embeddings.weight",
        "embeddings.positions": "embeddings.position_embeddings.weight",
        "embeddings.types": "embeddings.token_type_embeddings.weight",
        "embeddings.norm": "embeddings.LayerNorm",
        "encoder.layers.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "encoder.layers.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "encoder.layers.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "encoder.layers.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "encoder.layers.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "encoder.layers.{}.mlp.up": "encoder.layer.{}.intermediate.dense",
        "encoder.layers.{}.mlp.down": "encoder.layer.{}.output.dense",
        "encoder.layers.{}.mlp_norm": "encoder.layer.{}.output.LayerNorm",
    }
    tokens = {
        "token_head.dense": "cls.predictions.transform.dense",
        "token_head.norm": "cls.predictions.transform.LayerNorm",
        "token_head.bias": "cls.predictions.bias",
    }
    sequence = {"classifier.dense": "bert.pooler.dense", "classifier.output": "classifier"}
    tagger = {"classifier.output": "classifier"}
    tied = {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    unused = r"pooler\..*|cls\.seq_relationship\..*"

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        # The families that inherit this method must not say yes too.
        return type(self) is Bert and self.is_plain(config, heads) and not config.position_offset

    @staticmethod
    def is_plain(config: ModelConfig, heads: Heads) -> bool:
        """Whether the model has learned positions, and neither narrow embeddings nor a detector."""
        return config.positions == "learned" and config.table_width == config.width and not heads.detector

    def import_pooler(self, tensors: Params) -> Params:
        weight = tensors.get("pooler.dense.weight")
        bias = tensors.get("pooler.dense.bias")
        # Some families that inherit this method have a classifier that does not use the pooler.
        if "pooler" not in self.sequence["classifier.dense"] or weight is None or bias is None:
            return {}
        return {"classifier.dense.kernel": weight.T, "classifier.dense.bias": bias}

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        vocabulary = backend.get_vocab(with_added_tokens=False)
        backend.model = models.WordPiece(vocabulary, unk_token=roles.get("unk", "[UNK]"))
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.typed("tokenize_chinese_chars", bool, True),
            strip_accents=settings.typed("strip_accents", bool),
            lowercase=settings.typed("do_lower_case", bool, True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        backend.post_processor = pair_template(backend, f"{roles['cls']} $A {roles['sep']}", f"$B:1 {roles['sep']}:1")
