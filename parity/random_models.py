"""A small model of each family in transformers, with random weights."""

import json

import tokenizers
import torch
import transformers as hf

from helpers import sentences, tokenizer_of
from jax_mlm.text.tokenizer import Tokenizer
from jax_mlm.utils.storage import as_path

TOKENIZER = tokenizer_of(sentences(20), 400)
SIZES = {
    "vocab_size": 403,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 40,
}
T5_SIZES = {
    "vocab_size": 403,
    "d_model": 24,
    "d_kv": 8,
    "d_ff": 40,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 2,
}
T5_SIZES |= {"relative_attention_max_distance": 40, "decoder_start_token_id": 0}
MODERN = SIZES | {
    "pad_token_id": 0,
    "bos_token_id": 1,
    "cls_token_id": 1,
    "eos_token_id": 2,
    "sep_token_id": 2,
    "local_attention": 8,
}
DEBERTA = SIZES | {
    "relative_attention": True,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
}
DEBERTA |= {"position_buckets": 16, "max_relative_positions": 64, "position_biased_input": False}
DISTIL = {"vocab_size": 403, "dim": 24, "n_layers": 3, "n_heads": 2, "hidden_dim": 40}
ESM = SIZES | {"position_embedding_type": "rotary", "pad_token_id": 0, "token_dropout": True, "mask_token_id": 3}
CASES = {
    "esm": (hf.EsmForMaskedLM, ESM),
    "distilbert": (hf.DistilBertForMaskedLM, DISTIL),
    "camembert": (hf.CamembertForMaskedLM, SIZES | {"pad_token_id": 0, "type_vocab_size": 1}),
    "mpnet": (hf.MPNetForMaskedLM, SIZES),
    "deberta v3": (hf.DebertaV2ForMaskedLM, DEBERTA),
    "deberta v2": (
        hf.DebertaV2ForMaskedLM,
        DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu", "position_biased_input": True, "legacy": False},
    ),
    "bert": (hf.BertForMaskedLM, SIZES),
    "roberta": (hf.RobertaForMaskedLM, SIZES | {"pad_token_id": 0, "type_vocab_size": 1}),
    "xlm-roberta": (hf.XLMRobertaForMaskedLM, SIZES | {"pad_token_id": 0}),
    "electra generator": (hf.ElectraForMaskedLM, SIZES | {"embedding_size": 16}),
    "electra discriminator": (hf.ElectraForPreTraining, SIZES | {"embedding_size": 24}),
    "modernbert": (hf.ModernBertForMaskedLM, MODERN),
    "modernbert with biases": (
        hf.ModernBertForMaskedLM,
        MODERN
        | dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
        | {"global_attn_every_n_layers": 2},
    ),
    "t5 1.0": (hf.T5ForConditionalGeneration, T5_SIZES),
    "t5 1.1": (
        hf.T5ForConditionalGeneration,
        T5_SIZES | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
}


def saved(cls, options, folder):
    torch.manual_seed(0)
    model = cls(cls.config_class(**options)).eval()
    if options.get("tie_word_embeddings") is False:
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.detach().clone())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    # MPNet's padding id is always 1, so [PAD] and [CLS] change places for it.
    swapped = (
        TOKENIZER.backend.to_str().replace('"[PAD]"', '"[X]"').replace('"[CLS]"', '"[PAD]"').replace('"[X]"', '"[CLS]"')
    )
    swapped = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(json.loads(swapped) | {"post_processor": None})))
    (swapped if model.config.pad_token_id == 1 else TOKENIZER).save(as_path(folder))
    return model


def reloaded(cls, folder):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()
