import json

import jax
import numpy as np
import pytest

from helpers import logged, sentences, tuning, weights, write_tasks
from jax_mlm import InputError, load, train
from jax_mlm.search import retrieval
from jax_mlm.search.scores import unit
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.validation import HeldOutValidator
from jax_mlm.utils.progress import Silent


@pytest.fixture
def data(tmp_path):
    return write_tasks(tmp_path)


def test_a_classifier_learns_keeps_its_best_step_and_resumes_exactly(finished, data, tmp_path, run_json, monkeypatch):
    settings = tuning(finished, data["classify"], tmp_path / "run", train__steps=60, optimizer__learning_rate=0.005)
    validate, calls = HeldOutValidator.metrics, iter(range(9))
    with monkeypatch.context() as patch:  # Step 40 wins over step 20 by its loss, and step 60 seems to get worse.
        patch.setattr(
            HeldOutValidator, "metrics", lambda *args: validate(*args) | ({"accuracy": 0.5} if next(calls) == 3 else {})
        )
        run = train("classify", settings)
    assert (run.metrics["step"], logged(run, "validation", "accuracy")[1:3]) == (40, [1, 1])
    np.testing.assert_equal(weights(run), weights(run, run.metrics["step"]))
    assert sorted(int(path.name) for path in (tmp_path / "run/checkpoints").iterdir()) == [run.metrics["step"], 60]

    run_json("export", run.folder, tmp_path / "out")
    for model in (run.folder, tmp_path / "out"):
        found = run_json("predict", model, "The cat purrs in the barn", "The owl hoots in the barn")
        assert [item["label"] for item in found] == ["pet", "wild <b>"]
    found = run_json("evaluate", run.folder)
    assert [found[name] for name in ("task", "examples", "accuracy", "f1", "matthews")] == ["classify", 64, 1, 1, 1]
    assert (found["accuracy_low"], found["accuracy_high"]) == pytest.approx((0.9434, 1), abs=1e-4)  # Wilson's.
    with pytest.raises(InputError, match="single texts"):
        load(run).predict([("a", "b")])

    batch, again = ExamplePipeline.batch, settings | {"run_dir": str(tmp_path / "again")}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ExamplePipeline, "batch", lambda self, step: batch(self, step) if step < 45 else 1 / 0)
        train("classify", again | {"checkpoint.every": 30})
    data["classify"].unlink()
    train("classify", again)
    np.testing.assert_equal(weights(tmp_path / "again", 60), weights(run, 60))


def test_a_tagger_learns_and_tags_sentences_longer_than_its_rows(finished, data, tmp_path, run_json):
    held_out = tmp_path / "held_out.conll"
    held_out.write_text("\n\n".join(sorted(set(data["tag"].read_text().strip().split("\n\n")))[::3]))
    run = train("tag", tuning(finished, data["tag"], tmp_path / "run", data__validation=str(held_out)))
    assert run.metrics["entity_f1"] == run_json("evaluate", run.folder)["entity_f1"] == 1
    short, empty, long = load(run).predict(["The cow moos in the river", "", ["cat", "\u200b"] * 50])
    assert [(word.word, word.label) for word in short if word.label != "O"] == [
        ("cow", "B-animal"),
        ("river", "B-place"),
    ]
    assert (empty, len(long)) == ([], 100)
    assert len(run_json("predict", run.folder, "--input", data["tag"])) == 64


def test_entities_have_offsets_into_texts_of_any_length(finished, data, tmp_path, run_json):
    run = train("tag", tuning(finished, data["tag"], tmp_path / "run"))
    text = "The  cow moos in the\nriver"
    [found] = run_json("predict", run.folder, text, "--entities")
    assert [(x["start"], x["end"], x["text"], x["label"]) for x in found] == [
        (5, 8, "cow", "animal"),
        (21, 26, "river", "place"),
    ]
    long = load(run).entities(" ".join([text] * 200))
    assert [entity.text for entity in long] == ["cow", "river"] * 200 and long[-1].end == 27 * 200 - 1
    assert load(run).entities(["", " "]) == [[], []]


@pytest.mark.long
def test_a_classifier_learns_several_labels_for_an_example(finished, tmp_path, run_json):
    texts = [sentence.split(".")[0] for sentence in sentences(96)]
    labels = [["pet"] * ("cat" in text or "dog" in text) + ["wet"] * ("river" in text) for text in texts]
    rows = [json.dumps({"text": text, "labels": own}) for text, own in zip(texts, labels, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    (tmp_path / "a.csv").write_text(
        "text,labels\n" + "".join(f"{a},{'|'.join(b)}\n" for a, b in zip(texts, labels, strict=True))
    )
    changes = {"train__steps": 100, "evaluation__every": 100, "optimizer__learning_rate": 0.005}
    run = train("classify", tuning(finished, tmp_path / "a.jsonl", tmp_path / "run", **changes))
    load(run).export(tmp_path / "out")
    assert [sorted(found["labels"]) for found in run_json("predict", tmp_path / "out", *texts)] == labels
    found = run_json("evaluate", run.folder, f"data.validation={tmp_path / 'a.csv'}", "data.label_separator=|")
    assert (run.metrics["micro_f1"], found["micro_f1"], found["examples"]) == (1, 1, 96)
    (tmp_path / "one.csv").write_text("text,labels\nThe cat,pet\nThe river,wet\nThe dog,pet\nA river,wet\n")
    assert "micro_f1" in run_json("evaluate", run.folder, f"data.validation={tmp_path / 'one.csv'}")
    for n, vector in enumerate([[0, 1], [0.2, 0.8]]):
        (path := tmp_path / f"{n}.jsonl").write_text(f'{{"text": "The cat", "labels": {vector}}}\n' * 9)
        with pytest.raises(InputError, match="one-hot or soft"):
            train("classify", tuning(finished, path, tmp_path / "other"))
    (tmp_path / "b.csv").write_text("text,labels\nThe a,pet\nThe b,wet\nThe c,pet|wet\n")
    with pytest.raises(InputError, match="label_separator"):
        train("classify", tuning(finished, tmp_path / "b.csv", tmp_path / "other"))


@pytest.mark.several_devices
def test_an_embedding_model_mines_negatives_for_a_reranker(finished, data, tmp_path, run_json, monkeypatch):
    beir = data["embed"]
    embedder = train(
        "embed", tuning(finished, beir, tmp_path / "e", objective__query_prefix="in ", train__microbatches=2)
    )
    model = load(embedder)
    np.testing.assert_allclose(model.embed("cat", role="query"), model.embed("in cat"))
    mining = {"data__negatives_from": embedder.folder, "data__negatives": 5, "train__batch_size": 6}
    reranker = train("rerank", tuning(finished, beir, tmp_path / "r", **mining, train__steps=60))
    losses = logged(reranker, "validation")
    assert losses[-1] < losses[0] - 0.3
    monkeypatch.setattr(retrieval, "DOCUMENT_CHUNK", 4)
    found = run_json("evaluate", embedder.folder, f"reranker={reranker.folder}", f"run_file={tmp_path / 'trec'}")
    assert (found["queries"], found["ndcg@10"]) == (6, 1)
    assert run_json("evaluate", reranker.folder)["mrr"] == pytest.approx(reranker.metrics["mrr"])
    assert found["reranked_mrr@10"] == pytest.approx(reranker.metrics["mrr"])
    assert len((tmp_path / "trec").read_text().splitlines()) == 36

    model, text = load(reranker), "The" + " cat" * 40 + " purrs" * 13
    parts = ["The" + " cat" * 26, " cat" * 27, " cat" * 15 + " purrs" * 12, " cat" * 14 + " purrs" * 13]
    assert model.rerank("The cat", [text], windows=True)[0].score == pytest.approx(
        model.rerank("The cat", parts)[0].score, abs=1e-5
    )
    assert model.truncated == 0


def test_search_in_chunks_finds_what_a_whole_matrix_does(monkeypatch):
    class Fixed:
        similarity = "cosine"

        def embed(self, texts, role):
            return vectors[list(map(int, texts))]

    vectors = unit(np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32))
    monkeypatch.setattr(retrieval, "DOCUMENT_CHUNK", 7)
    monkeypatch.setattr(retrieval, "QUERY_CHUNK", 4)
    texts = {str(n): str(n) for n in range(60)}
    found = retrieval.search(Fixed(), dict(list(texts.items())[:10]), texts.items(), 9, Silent())
    # The nearest is the query itself, which is left out.
    assert [list(map(int, keys)) for keys in found.values()] == np.argsort(-vectors[:10] @ vectors.T)[:, 1:10].tolist()
    assert next(iter(retrieval.search(Fixed(), {"0": "0"}, texts.items(), 9, Silent(), {"0": {"0": 1}})["0"])) == "0"


@pytest.mark.long
def test_a_t5_learns_to_copy_a_word(data, tmp_path, run_json):
    model = {"vocab_size": 420, "layers": 1, "decoder_layers": 1, "width": 32, "mlp_width": 16, "positions": "relative"}
    settings = tuning("", data["seq2seq"], tmp_path / "run", model=model, init_from=None, objective__target_length=8)
    run = train("seq2seq", settings | {"train.steps": 300, "evaluation.every": 300})
    assert run_json("evaluate", run.folder, f"data.validation={data['seq2seq']}")["exact_match"] == 1


def test_evaluate_gives_a_runs_own_loss_and_the_plain_pseudo_perplexity(finished, tmp_path, run_json):
    found = run_json("evaluate", finished.folder, "positions=8")
    assert (found["loss"], found["unigram_loss"]) == pytest.approx(
        (finished.metrics["loss"], finished.metrics["unigram_loss"]), abs=1e-4
    )
    (tmp_path / "one.txt").write_text(text := "The cat purrs in the barn.")
    model = load(finished)
    ids = np.array(model.tokenizer.encode(text).ids)
    places = np.arange(1, len(ids) - 1)
    masked = np.where(np.eye(len(ids), dtype=bool), model.tokenizer.token_to_id("[MASK]"), ids)[places]
    logits = np.asarray(jax.jit(lambda x: model.module.logits(model.module(x)))(masked))[places - 1, places]
    expected = np.exp(np.mean(np.log(np.exp(logits).sum(-1)) - logits[places - 1, ids[places]]))
    found = run_json("evaluate", finished.folder, f"data.validation={tmp_path / 'one.txt'}")
    assert found["pseudo_perplexity"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("config", "source", "changes", "message"),
    [
        (
            "classify",
            "classify",
            {"data.validation": "other.csv"},
            r"other.csv has labels that were not seen in training: \['fish'\]",
        ),
        ("classify", "classify", {"data.validation": "pairs.csv"}, "pairs.csv has 2 text"),
        ("classify", "classify", {"objective.regression": True}, "'pet' is not a number"),
        ("rerank", "rerank", {}, "needs wrong documents too"),
        ("rerank", "rerank", {"data.train": "triples.csv"}, "beir has no negatives"),
        ("classify", "classify", {"data.train": "dirty.csv"}, r"are numbers, but not \['unrated'\]"),
        ("seq2seq", "seq2seq", {}, "needs an encoder-decoder"),
        ("embed", "embed", {"data.train": "beir@dev"}, r"no qrels for dev.*\['test', 'train'\]"),
    ],
)
def test_unsuitable_examples_are_refused_before_anything_is_written(
    finished, data, tmp_path, monkeypatch, config, source, changes, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.csv").write_text("text,label\nThe cod,fish\n")
    (tmp_path / "triples.csv").write_text("query,positive,negative\nThe cat,purrs,barks\n")
    (tmp_path / "dirty.csv").write_text("text,label\nThe cat,0.5\nThe dog,unrated\nThe owl,2\n")
    (tmp_path / "pairs.csv").write_text("text1,text2,label\nThe cat,The dog,pet\n")
    with pytest.raises(InputError, match=message):
        train(config, tuning(finished, data[source], tmp_path / "run") | changes)
    assert not (tmp_path / "run/run.json").exists()
