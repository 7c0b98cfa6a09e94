"""Models and tokenizers from a stand-in for the Hub, and configs that other programs wrote or read."""

import json

import numpy as np
import pytest

import hub_stand_in
from jax_mlm import InputError, load
from jax_mlm.hub.repository import Repository


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with hub_stand_in.serve(monkeypatch) as hub:
        hub.fault = lambda *request: None
        yield hub


@pytest.fixture
def exported(finished, tmp_path):
    load(finished).export(tmp_path / "model")
    return tmp_path / "model"


def files_of(folder, *without):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name not in without}


@pytest.mark.parametrize("without", [(), ("config.json", "tokenizer_config.json")])
def test_a_tokenizer_loads_through_a_mirror_into_an_empty_cache(without, hub, exported):
    hub.served["served/model"] = {"main": files_of(exported, *without)}
    assert Repository("served/model").tokenizer().backend.get_vocab() == load(exported).tokenizer.get_vocab()
    with pytest.raises(InputError, match="does not exist"):
        Repository("served/typo").tokenizer()


def test_pickled_weights_are_read_from_the_hubs_own_conversion(hub, exported, monkeypatch):
    pickled = files_of(exported, "model.safetensors") | {"pytorch_model.bin": b"today"}
    wrong = pickled | {"model.safetensors": b"other weights"}
    revisions = {"main": pickled, "refs/pr/1": wrong, "refs/pr/2": wrong | {"pytorch_model.bin": b"earlier"}}
    hub.served["served/model"] = revisions
    hub.authors = {1: "a-stranger", 2: "SFconvertbot"}
    with pytest.raises(InputError, match="Pickled weights can run code"):
        load("served/model")
    revisions["refs/pr/3"] = pickled | files_of(exported)
    hub.authors[3] = "SFconvertbot"
    expected = load(exported).embed("A cat")
    np.testing.assert_array_equal(load("served/model").embed("A cat"), expected)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(load("served/model").embed("A cat"), expected)


def test_keys_that_only_a_missing_head_would_read_are_passed_over(exported):
    expected = load(exported).embed("A cat")
    config = json.loads((exported / "config.json").read_text())
    config |= {"classifier_activation": "silu", "hidden_act": "gelu", "hidden_dropout_prob": 0.1}
    config |= {"attention_probs_dropout_prob": 0.1}
    (exported / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="classifier_activation"):
        load(exported)
    (exported / "config.json").write_text(json.dumps(config | {"architectures": ["ModernBertModel"]}))
    np.testing.assert_array_equal(load(exported).embed("A cat"), expected)


def test_an_export_has_the_keys_that_text_embeddings_inference_requires(exported):
    required = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_activation
        max_position_embeddings initializer_range initializer_cutoff_factor norm_eps norm_bias pad_token_id eos_token_id
        bos_token_id cls_token_id sep_token_id global_rope_theta attention_bias attention_dropout local_attention
        global_attn_every_n_layers local_rope_theta classifier_activation"""
    config = json.loads((exported / "config.json").read_text())
    assert [key for key in required.split() if config.get(key) is None] == []
