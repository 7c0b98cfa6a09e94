"""Classifying by the labels' names, and the records' ids beside their results."""

from dataclasses import replace

import numpy as np
import pytest

from helpers import BERT, random_params, sentences, tokenizer_of, write_records
from jax_mlm import InputError, load
from jax_mlm.cli.main import main
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.inference.model import Model
from jax_mlm.models import Heads, Pooling, Pretrained, model_def_of

CONFIG = replace(BERT, vocab_size=384)
TOKENIZER = tokenizer_of(sentences(20), 384)


def exported(folder, labels=(), pooling=None):
    heads = Heads(classifier=FAMILIES["bert"].classifier(CONFIG, labels, pooling) if labels else None)
    params = random_params(model_def_of(CONFIG, heads))
    model = Pretrained("model", CONFIG, heads, params, TOKENIZER, 64, family="bert")
    Model(model, "float32").export(folder)
    return folder


@pytest.fixture
def embedder(tmp_path):
    folder = tmp_path / "embedder"
    model = replace(load(exported(tmp_path / "plain")).pretrained, pooling=Pooling())
    Model(model, "float32").export(folder)
    return folder


def test_an_embedding_model_takes_the_nearest_name(embedder, run_json):
    model = load(embedder)
    texts = ["owl hoots", "The cat purrs in the barn"]
    vectors = model.embed([*texts, "owl hoots", "cat"])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = np.exp(20 * vectors[:2] @ vectors[2:].T)
    found = run_json("predict", embedder, *texts, "--labels", "owl_hoots, cat")
    assert found[0]["label"] == "owl_hoots"
    probabilities = [[own["probabilities"][label] for label in ("owl_hoots", "cat")] for own in found]
    np.testing.assert_allclose(probabilities, expected / expected.sum(1, keepdims=True), atol=1e-4)
    assert model.predict([], labels=["a", "b"]) == []


@pytest.mark.parametrize(
    ("labels", "message"),
    [("a,b", "list of names"), (["a"], "at least two"), (["a", " "], "empty"), (["a", "b", "a"], "'a' is given twice")],
)
def test_bad_lists_of_labels_are_refused(labels, message, embedder):
    with pytest.raises(InputError, match=message):
        load(embedder).predict("The cat", labels=labels)


def test_a_model_that_cannot_compare_names_is_refused(tmp_path):
    with pytest.raises(InputError, match="is neither"):
        load(exported(tmp_path / "plain")).predict("The cat", labels=["a", "b"])
    with pytest.raises(InputError, match="labels of its own"):
        load(exported(tmp_path / "classifier", ("x", "y"), "first")).predict("The cat", labels=["a", "b"])


def test_each_result_has_its_records_id(embedder, tmp_path, run_json, capsys):
    classifier = exported(tmp_path / "classifier", ("x", "y"), "normed_mean")
    tagger = exported(tmp_path / "tagger", ("O", "B-x"))
    texts = write_records(tmp_path / "a.jsonl", [{"id": "k\t1", "text": "The cat"}, {"id": 0, "text": ""}])
    found = run_json("predict", classifier, "--input", texts)
    assert [own.pop("id") for own in found] == ["k\t1", 0]
    assert found == run_json("predict", classifier, "The cat", "")
    assert [(own["id"], len(own["words"])) for own in run_json("predict", tagger, "--input", texts)] == [
        ("k\t1", 2),
        (0, 0),
    ]
    assert [(own["id"], len(own["vector"])) for own in run_json("embed", embedder, "--input", texts)] == [
        ("k\t1", 16),
        (0, 16),
    ]
    assert main(["predict", str(classifier), "--input", texts]) == 0
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == ["k 1", "0"]

    pairs = [{"id": 5, "premise": "A", "hypothesis": "B"}, {"id": 6}, {"id": 7, "premise": "C", "hypothesis": "D"}]
    path = write_records(tmp_path / "b.jsonl", pairs)
    found = run_json("predict", classifier, "--input", path, "--pairs", "--skip-broken")
    assert [own["id"] for own in found] == [5, 7]
