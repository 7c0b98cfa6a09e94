import shutil

import pytest

from helpers import reworded, settings, tuning, write_tasks
from jax_mlm import InputError, train
from jax_mlm.cli.main import main
from jax_mlm.evaluation.compare import compare_models
from jax_mlm.utils import Silent


@pytest.fixture
def data(tmp_path):
    return write_tasks(tmp_path)


def compare(a, b, *overrides):
    return compare_models([str(a), str(b)], [None, None], overrides, Silent())


@pytest.mark.long
def test_a_classifier_beats_its_own_start(finished, data, tmp_path, run_json, capsys):
    start = train("classify", tuning(finished, data["classify"], tmp_path / "a", optimizer__learning_rate=1e-9)).folder
    run = train("classify", tuning(finished, data["classify"], tmp_path / "b")).folder
    where = f"data.validation={reworded(data['classify'])}"
    a, b = (run_json("evaluate", model, where)["accuracy"] for model in (start, run))
    found = run_json("compare", start, run, where)
    assert [found[key] for key in ("metric", "a", "b", "examples", "better")] == ["accuracy", a, b, 64, "b"]
    assert 0 < found["low"] < found["difference"] == b - a < found["high"]
    turned = compare(run, start, where)
    assert (turned["low"], turned["better"]) == (pytest.approx(-found["high"]), "a")
    assert main(["compare", run, run, where, "metric=f1"]) == 0 and "cannot tell" in capsys.readouterr().out
    for arguments, message in [
        (("bm25", "bm25"), "data.validation=PATH"),
        ((start, run, where, "metric=bleu"), "accuracy, f1, matthews"),
        ((finished.folder, run, where), "task=language, and .* task=classify"),
        ((start, run, f"data.validation={data['embed']}"), "retriever="),
    ]:
        with pytest.raises(InputError, match=message):
            compare(*arguments)


@pytest.mark.long
def test_a_lower_perplexity_wins_and_another_tokenizer_is_refused(finished, corpus, tmp_path, run_json):
    keys = (f"data.validation={reworded(shutil.copy(corpus, tmp_path))}", "rows=16", "positions=256")
    found = run_json("compare", finished.folder, finished.folder, *keys, "--step-a", 4)
    assert (found["metric"], found["examples"], found["better"]) == ("pseudo_perplexity", 256, "b")
    assert found["high"] < 0 and found["b"] == run_json("evaluate", finished.folder, *keys)["pseudo_perplexity"]
    (tmp_path / "other.txt").write_text(corpus.read_text().upper())
    other = train(None, settings(tmp_path / "other.txt", tmp_path / "run"))
    with pytest.raises(InputError, match="split or corrupt the text in different ways"):
        compare(finished.folder, other.folder, *keys)


@pytest.mark.long
def test_retrievers_and_rerankers_are_compared_query_by_query(finished, data, tmp_path, run_json):
    where = f"data.validation={data['embed']}"
    embedder = train("embed", tuning(finished, data["embed"], tmp_path / "e")).folder
    found = compare(finished.folder, embedder, where)
    assert (found["metric"], found["examples"]) == ("ndcg@10", 6)
    assert found["a"] == run_json("evaluate", finished.folder, where)["ndcg@10"] < found["b"]
    mining = {"data__negatives_from": embedder, "data__negatives": 5, "train__batch_size": 6, "train__steps": 2}
    reranker = train("rerank", tuning(finished, data["embed"], tmp_path / "r", **mining)).folder
    found = compare(reranker, reranker, where, f"retriever={embedder}")
    assert found["a"] == found["b"] == run_json("evaluate", embedder, where, f"reranker={reranker}")["reranked_ndcg@10"]
    assert found["low"] < 0 < found["high"] and found["better"] is None
