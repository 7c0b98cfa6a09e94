"""ESM-2, a masked model of proteins (Lin et al., 2023, doi:10.1126/science.ade2574)."""

from dataclasses import replace

import numpy as np
import tokenizers
from tokenizers import models

from jax_mlm.hub.families.base import ENCODER, HARMLESS, SIZE_KEYS, Family, Options
from jax_mlm.hub.families.roberta import Roberta
from jax_mlm.hub.settings import Settings
from jax_mlm.models import Heads, ModelConfig, Params, Pretrained
from jax_mlm.text.batch import Vocabulary
from jax_mlm.text.new_tokenizer import read_by_symbol
from jax_mlm.text.tokenizer import pair_template
from jax_mlm.utils import InputError, require

_VARIABLE = ("dropped_token", "rotary_float16")


class Esm(Family):
    name = "esm"
    prefix = "Esm"
    trunk = "esm"
    pooler = True
    token_activation = "gelu"
    fixed = {name: value for name, value in ENCODER.items() if name not in _VARIABLE} | {
        "positions": "rotary",
        "embedding_norm": False,
        "window": None,
        "norm_placement": "pre",
        "bias": True,
        "gated_mlp": False,
        "activation": "gelu",
        "token_types": 0,
    }
    keys = SIZE_KEYS | {
        "vocab_size": ("vocab_size", 33),
        "max_positions": ("max_position_embeddings", 1026),
        "norm_eps": ("layer_norm_eps", 1e-12),
        "rotary_base": ("rope_theta", 10_000.0),
        "dropout": ("hidden_dropout_prob", 0.1),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    }
    assumed = {
        "emb_layer_norm_before": False,
        "is_folding_model": False,
        "hidden_act": "gelu",
        "is_decoder": False,
        "is_encoder_decoder": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    }
    harmless = HARMLESS + " vocab_list"
    export_notes = ("The head that predicts contacts is not kept, so do not use transformers' predict_contacts.",)
    tokenizer_classes = ("EsmTokenizer",)
    tokenizer_model = models.WordPiece  # A vocab.txt is read as that, until `rebuild_tokenizer` replaces it.
    special_tokens = {"unk": "<unk>", "cls": "<cls>", "pad": "<pad>", "mask": "<mask>", "eos": "<eos>"}
    body = {
        "embeddings.tokens": "embeddings.word_embeddings.weight",
        "encoder.final_norm": "encoder.emb_layer_norm_after",
        "encoder.layers.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "encoder.layers.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "encoder.layers.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "encoder.layers.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "encoder.layers.{}.attention_norm": "encoder.layer.{}.attention.LayerNorm",
        "encoder.layers.{}.mlp.up": "encoder.layer.{}.intermediate.dense",
        "encoder.layers.{}.mlp.down": "encoder.layer.{}.output.dense",
        "encoder.layers.{}.mlp_norm": "encoder.layer.{}.LayerNorm",
    }
    tokens = Roberta.tokens
    sequence = Roberta.sequence
    tagger = Roberta.tagger
    answerer = {}
    tied = Roberta.tied
    # The head that predicts contacts reads the attention, and no other output depends on it.
    unused = r"pooler\..*|contact_head\..*|embeddings\.position_embeddings\.weight|.*\.inv_freq"

    def is_nearest(self, config: ModelConfig, heads: Heads) -> bool:
        only_rotary = config.positions == "rotary" and not config.learned_positions
        return only_rotary and not config.embedding_norm

    def import_options(self, theirs: Settings, ours: Options) -> Options:
        positions = theirs.typed("position_embedding_type", str, "absolute")
        require(positions == "rotary", f"position_embedding_type={positions} is not supported, only ESM-2's rotary")
        options: Options = {"local_rotary_base": ours["rotary_base"]}
        if theirs.typed("token_dropout", bool, False):
            options["dropped_token"] = theirs.typed("mask_token_id", int)
            require(options["dropped_token"] is not None, "token_dropout needs mask_token_id")
        return options

    def import_stored_options(self, config: ModelConfig, tensors: Params) -> Options:
        """transformers uses the stored rotary frequencies, and the released ones have been rounded to float16."""
        stored = [tensor for name, tensor in tensors.items() if name.endswith(".inv_freq")]
        for is_rounded in (False, True):
            ours = replace(config, rotary_float16=is_rounded).frequencies(config.rotary_base)
            if all(theirs.shape == ours.shape and np.allclose(theirs, ours, 1e-6, 0) for theirs in stored):
                return {"rotary_float16": is_rounded}
        raise InputError("the stored rotary frequencies (inv_freq) do not follow from rope_theta")

    def export_options(self, config: ModelConfig, heads: Heads, vocabulary: Vocabulary, theirs: Options) -> Options:
        return {
            "position_embedding_type": "rotary",
            "emb_layer_norm_before": False,
            "token_dropout": config.dropped_token is not None,
            "mask_token_id": vocabulary.mask,
        }

    def export_buffers(self, model: Pretrained) -> Params:
        """transformers' class always has the head for contacts. Ours is empty, and gives each pair the chance 0.5."""
        config = model.config
        trunk = "" if model.heads == Heads() else f"{self.trunk}."
        buffers = {
            "contact_head.regression.weight": np.zeros((1, config.layers * config.heads), np.float32),
            "contact_head.regression.bias": np.zeros(1, np.float32),
        }
        frequencies = config.frequencies(config.rotary_base)
        for layer in range(config.layers):
            buffers[f"encoder.layer.{layer}.attention.self.rotary_embeddings.inv_freq"] = frequencies
        return {trunk + name: array for name, array in buffers.items()}

    def export_files(self, model: Pretrained) -> dict[str, str]:
        """For `EsmTokenizer`, which does not read tokenizer.json."""
        tokenizer = model.tokenizer
        if not tokenizer.is_character_level:
            return {}
        ids = tokenizer.backend.get_vocab()
        return {"vocab.txt": "\n".join(sorted(ids, key=ids.__getitem__))}

    def rebuild_tokenizer(self, backend: tokenizers.Tokenizer, settings: Settings, roles: dict[str, str]) -> None:
        ids = backend.get_vocab(with_added_tokens=False)
        read_by_symbol(backend, ids, roles["unk"])
        # Placeholders such as <null_1> fill the vocabulary. They must not be drawn as random residues.
        settings.values["additional_special_tokens"] = [name for name in ids if name.startswith("<null")]
        eos = roles["eos"]
        backend.post_processor = pair_template(backend, f"{roles['cls']} $A {eos}", f"$B {eos}")
