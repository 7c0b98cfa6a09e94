"""A model folder's settings, without PyTorch. `parity/test_folder_settings.py` compares them with their libraries."""

import json
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants, errors

from helpers import BERT, random_params, sentences, tokenizer_of
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.hub.exporting import export_model
from jax_mlm.models import ClassifierConfig, DenseConfig, Heads, Pooling, Pretrained, model_def_of
from jax_mlm.utils.storage import as_path


def folder_with(path, files, labels=(), pooling=None):
    config = replace(BERT, vocab_size=384)
    heads = Heads(classifier=(labels and ClassifierConfig(labels, "first", "tanh", False)) or None)
    heads = replace(heads, dense=pooling.dense if pooling else ())
    params = random_params(model_def_of(config, heads))
    tokenizer = tokenizer_of(sentences(20), 384)
    export_model(
        Pretrained("", config, heads, params, tokenizer, 64, None if labels else pooling or Pooling()), as_path(path)
    )
    for name, changes in files.items():
        (path / name).write_text(json.dumps(json.loads((path / name).read_text()) | changes))
    return path


@pytest.mark.long
def test_an_embedding_models_settings_survive_fine_tuning_and_export(tmp_path):
    prompts = {"prompts": {"query": "q: ", "document": ""}, "default_prompt_name": "query", "similarity_fn_name": "dot"}
    files = {
        "sentence_bert_config.json": {"do_lower_case": True, "query_length": 8, "max_seq_length": 20},
        "config_sentence_transformers.json": prompts,
    }
    start = load(folder_with(tmp_path / "model", files))
    texts = ["Red Cat", "red cat", "The cat " * 30]
    (tmp_path / "pairs.csv").write_text("query,positive\nThe cat,purrs\nThe dog,barks\n")
    still = {"train.steps": 1, "optimizer.learning_rate": 0, "data.holdout": 0, "data.train": tmp_path / "pairs.csv"}
    tuned = load(train("embed", still | {"init_from": tmp_path / "model", "run_dir": tmp_path / "run"}))
    tuned.export(tmp_path / "out")
    with pytest.warns(match="cut off"):
        for model in (tuned, load(tmp_path / "out")):
            assert (model.similarity, model.max_length) == ("dot", 20)
            for role in (None, "query", "document"):
                np.testing.assert_allclose(model.embed(texts, role=role), start.embed(texts, role=role), atol=1e-6)
    np.testing.assert_array_equal(*start.embed(texts[:2]))
    np.testing.assert_allclose(start.embed("q: cat", role="document"), start.embed("cat"), atol=1e-6)


@pytest.mark.long
def test_dense_layers_prompts_and_truncation_survive_fine_tuning_and_export(tmp_path):
    dense = (DenseConfig(32, 12, residual=True), DenseConfig(12, 12, bias=False, activation=None))
    pooling = Pooling(
        "last+weighted", True, other_prompts={"sts": "The dog "}, include_prompt=False, dense=dense, truncate_dim=5
    )
    start = load(folder_with(tmp_path / "model", {}, pooling=pooling))
    texts = sentences(3)
    (tmp_path / "pairs.csv").write_text("query,positive\nThe cat,purrs\nThe dog,barks\n")
    still = {"train.steps": 1, "optimizer.learning_rate": 0, "data.holdout": 0, "data.train": tmp_path / "pairs.csv"}
    load(train("embed", still | {"init_from": tmp_path / "model", "run_dir": tmp_path / "run"})).export(
        tmp_path / "out"
    )
    expected = start.embed(texts, prompt_name="sts")
    assert expected.shape == (3, 5) and not np.allclose(expected, start.embed([f"The dog {text}" for text in texts]))
    np.testing.assert_allclose(
        load(tmp_path / "out").embed(texts, prompt_name="sts", batch_size=1), expected, atol=1e-5
    )


def test_numbers_as_label_names_and_several_regression_outputs(tmp_path, run_json):
    folder = folder_with(tmp_path / "model", {"config.json": {"id2label": {"0": 0, "1": 1}}}, ("a", "b"))
    (tmp_path / "a.csv").write_text("text,label\nThe cat,0\nThe cat,1\n")
    assert run_json("evaluate", folder, f"data.validation={tmp_path / 'a.csv'}")["accuracy"] == 0.5
    raw = load(folder_with(tmp_path / "raw", {"config.json": {"problem_type": "regression"}}, ("0", "1"))).predict(
        "cat"
    )
    chances = np.exp([*raw.probabilities.values()])
    np.testing.assert_allclose(
        chances / chances.sum(), [*load(folder).predict("cat").probabilities.values()], atol=1e-6
    )


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "a_new_mechanism", True),
        ("config.json", "hidden_size", "16"),
        ("config.json", "id2label", ["a"]),
        ("tokenizer_config.json", "split_special_tokens", True),
        ("tokenizer_config.json", "tokenizer_class", "HerbertTokenizer"),
        ("sentence_bert_config.json", "query_expansion", {"length": 8}),
        ("1_Pooling/config.json", "temperature", 2),
        ("config_sentence_transformers.json", "default_prompt_name", "absent"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(tmp_path, file, key, value):
    with pytest.raises(InputError, match=key):
        load(folder_with(tmp_path, {file: {key: value}})).embed("cat")


def test_export_does_not_write_a_folder_under_the_name_of_a_file(tmp_path):
    assert main(["export", str(folder_with(tmp_path / "model", {})), str(tmp_path / "model.safetensors")]) == 2
    assert not (tmp_path / "model.safetensors").exists()


def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    root = tmp_path / "models--team--model"
    commit = "a" * 40
    snapshot = folder_with(root / "snapshots" / commit, {})
    (root / "refs").mkdir()
    (root / "refs/main").write_text(commit)
    (snapshot / ".gitattributes").touch()  # A download of the whole repository.
    assert load("team/model").embed("cat").shape == (16,)
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is not in the cache"):
        load("team/model")
    for name in (".gitattributes", "modules.json"):
        (snapshot / name).unlink()
    with pytest.raises(InputError, match=r"modules\.json is not in the cache"):
        load("team/model")


def test_a_revision_is_loaded_from_its_own_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    refs = tmp_path / "models--team--model/refs"
    refs.mkdir(parents=True)
    for name, commit, length in (("main", "a" * 40, 30), ("v1", "b" * 40, 20)):
        files = {"sentence_bert_config.json": {"max_seq_length": length}}
        (folder_with(refs.parent / "snapshots" / commit, files) / ".gitattributes").touch()
        (refs / name).write_text(commit)
    assert [load("team/model", revision=name).max_length for name in (None, "v1", "b" * 40)] == [30, 20, 20]


def test_a_gated_or_mistyped_model_names_the_token(monkeypatch):
    def refuse(*args, **options):
        cause = OSError("401 Client Error")
        cause.response = type("Response", (), {"status_code": 401})
        raise errors.LocalEntryNotFoundError("no file") from cause

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"private or gated.*HF_TOKEN"):
        load("team/model")
