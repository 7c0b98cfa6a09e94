"""BERT (Devlin et al., 2019, arXiv:1810.04805)."""

import re
from typing import Any

import tokenizers

from jax_mlm.hub.families.base import ENCODER, SIZE_KEYS, Family
from jax_mlm.models import Heads, ModelConfig
from jax_mlm.utils import require


class Bert(Family):
    name, prefix, trunk = "bert", "Bert", "bert"
    pooler = True
    fixed = ENCODER | {"positions": "learned", "position_offset": 0, "window": None}
    fixed |= {"norm_placement": "post", "bias": True, "gated_mlp": False}
    keys = SIZE_KEYS | {
        "vocab_size": ("vocab_size", 30522),
        "activation": ("hidden_act", "gelu"),
        "max_positions": ("max_position_embeddings", 512),
        "token_types": ("type_vocab_size", 2),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    }
    assumed = {"position_embedding_type": "absolute", "is_decoder": False, "tie_word_embeddings": True}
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
        plain = config.positions == "learned" and config.table_width == config.width and not heads.detector
        return plain and self.name == ("roberta" if config.position_offset else "bert")


def wordpiece_tokenizer(text: str, settings: dict[str, Any], added: dict[str, int]) -> tokenizers.Tokenizer:
    """The tokenizer of a `vocab.txt`, with the settings and the added tokens of the files beside it."""
    kind = (settings.get("tokenizer_class") or "BertTokenizer").removesuffix("Fast")
    require(
        re.fullmatch(r"(Bert|DistilBert|Electra)Tokenizer", kind),
        f"{kind} splits text in a way that we do not implement",
    )
    entries = text.replace("\r\n", "\n").removesuffix("\n").split("\n")
    cased = any(entry.isalpha() and not entry.islower() and entry.isascii() for entry in entries)
    bert = tokenizers.BertWordPieceTokenizer(
        {entry: i for i, entry in enumerate(entries)},
        lowercase=settings.get("do_lower_case", not cased),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    backend = tokenizers.Tokenizer.from_str(bert.to_str())
    extras = {i: {"content": name} for name, i in added.items()}
    extras |= {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    for i, token in sorted(extras.items()):
        backend.add_tokens([tokenizers.AddedToken(**token)])
        require(backend.token_to_id(token["content"]) == i, f"the added token {token['content']!r} cannot have id {i}")
    return backend
