"""What needs no PyTorch. That transformers agrees is shown in parity/."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy as st

from helpers import BERT, MODERN, ROBERTA, T5, random_params, sentences, tokenizer_of
from jax_mlm import InputError, load
from jax_mlm.config.checking import validate
from jax_mlm.config.request import read_request
from jax_mlm.config.shipped import shipped_configs
from jax_mlm.hub.configs import export_config
from jax_mlm.hub.exporting import export_model
from jax_mlm.hub.families.base import family_of
from jax_mlm.hub.importing import import_model
from jax_mlm.models.encoder import Heads
from jax_mlm.models.pretrained import Pooling, Pretrained, model_def_of
from jax_mlm.utils.storage import as_path

TASK_CONFIGS = ("classify", "tag", "embed", "splade", "colbert", "adapt", "rerank", "seq2seq", "qa")
TOKENIZER = tokenizer_of(sentences(20), 384)
TOKENS = Heads(tokens=True)


def exported(folder, config=BERT, heads=TOKENS, **extras):
    config = replace(config, vocab_size=384)
    model = Pretrained("model", config, heads, random_params(model_def_of(config, heads)), TOKENIZER, 64, **extras)
    export_model(model, as_path(folder))
    return model


def assert_same(found, expected):
    assert found.keys() == expected.keys() and all(np.array_equal(found[name], expected[name]) for name in found)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "heads"),
    [
        (BERT, TOKENS),
        (BERT, Heads()),
        (replace(ROBERTA, position_offset=1), TOKENS),
        (replace(BERT, embedding_width=8), Heads(detector=True)),
        (replace(MODERN, bias=True, rotary_base=500.0), TOKENS),
        (replace(T5, head_size=8, tied_output=False), Heads()),
        (replace(T5, head_size=4, gated_mlp=False, activation="relu"), Heads()),
    ],
)
def test_importing_an_export_is_exact(config, heads, tmp_path):
    model = exported(tmp_path, config, heads)
    again = import_model(str(tmp_path))
    assert_same(again.params, model.params)
    assert (replace(again.config, init=config.init), again.heads, again.max_length) == (model.config, heads, 64)


def test_shards_half_precision_and_old_names(tmp_path):
    model = exported(tmp_path)
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.astype(ml_dtypes.bfloat16)
        for name, tensor in st.load_file(tmp_path / "model.safetensors").items()
    }
    tensors |= {"bert.pooler.dense.bias": np.zeros(16, "e"), "bert.embeddings.position_ids": np.arange(4)}
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        st.save_file({name: tensors[name] for name in tensors if places[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(
        import_model(str(tmp_path)).params,
        {n: x.astype(ml_dtypes.bfloat16).astype("f") for n, x in model.params.items()},
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bert.adapter.weight": np.zeros(2, "f")}, "unknown: adapter.weight"),
        ({"cls.predictions.bias": None}, "missing.*cls.predictions.bias"),
        ({"bert.embeddings.LayerNorm.bias": np.zeros(3, "f")}, r"LayerNorm.bias has shape \(3,\)"),
        ({"cls.predictions.decoder.weight": np.zeros((384, 16), "f")}, "must be tied"),
    ],
)
def test_wrong_weights_are_named(changes, message, tmp_path):
    exported(tmp_path)
    tensors = st.load((tmp_path / "model.safetensors").read_bytes()) | changes
    st.save_file({name: x for name, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_what_cannot_be_opened_is_refused_with_the_way_out(tmp_path):
    exported(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="save_pretrained"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", position_embedding_type="relative_key")
    with pytest.raises(InputError, match="position_embedding_type"):
        load(tmp_path)
    edit_json(tmp_path / "config.json", model_type="deberta")
    with pytest.raises(InputError, match=r"'deberta' is not supported.*modernbert"):
        load(tmp_path)
    with pytest.raises(InputError, match="no such file or folder"):
        load(tmp_path / "typo")
    with pytest.raises(InputError, match=r"config\.json is not in the cache"):
        load("some-team/some-model")


@pytest.mark.parametrize(
    ("config", "option"),
    [
        (replace(MODERN, causal=True), "causal"),
        (replace(BERT, gated_mlp=True), "gated_mlp"),
        (replace(MODERN, norm="rms"), "norm"),
    ],
)
def test_a_config_with_no_equivalent_is_refused_by_name(config, option, tmp_path):
    with pytest.raises(InputError, match=f"model.{option}="):
        exported(tmp_path, config)
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        exported(tmp_path)


@pytest.mark.parametrize("name", sorted(set(shipped_configs()) - {"continue", "distill", "causal_tiny", *TASK_CONFIGS}))
def test_every_shipped_config_has_an_equivalent(name):
    model = validate(read_request(name, []).settings).model
    heads = Heads(detector="electra" in name)
    theirs = export_config(family_of(model, heads), model, heads, TOKENIZER.vocabulary)
    is_modern = name == "electra_tiny" or name.startswith(("pretrain", "protein"))
    assert theirs["model_type"].startswith("modern" if is_modern else name.partition("_")[0])


def test_sentence_settings_survive_and_an_unknown_module_is_refused(tmp_path):
    model = exported(tmp_path, heads=Heads(), pooling=Pooling("first", normalize=True, prompt="query: "))
    assert import_model(str(tmp_path)).pooling == replace(model.pooling, other_prompts={"default": "query: "})
    modules = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*modules[:2], {"type": "sentence_transformers.models.LSTM"}]))
    with pytest.raises(InputError, match="LSTM"):
        load(tmp_path).embed(["text"])
    with pytest.raises(InputError, match="would embed differently"):
        export_model(import_model(str(tmp_path)), as_path(tmp_path / "again"))
