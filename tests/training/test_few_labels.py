"""Settings that follow the data, a head that starts from the labels, cross-validation and unlabelled texts."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from helpers import ROOT, assert_same_weights, job_of, logged, sentences, weights, write_records, write_tasks
from jax_mlm import InputError, evaluate, linear, load, plan, report, train
from jax_mlm.cli.main import main
from jax_mlm.config import recipe
from jax_mlm.models import ModelConfig
from jax_mlm.objectives.finetuning.classes import names_as_texts
from jax_mlm.runs import doubt
from jax_mlm.training.example_pipeline import ExamplePipeline
from jax_mlm.training.self_training import guessed_classes

TEXTS = list(dict.fromkeys(text.split(".")[0] for text in sentences(400)))  # Each animal in each place.
WRONG = 7


def labelled(texts):
    return [{"text": text, "label": "pet <b>" if text.split()[1] in ("cat", "dog") else "wild"} for text in texts]


def defaults(start, records, folder, **changes):
    data = write_records(folder / "labels.jsonl", records)
    settings = {"init_from": start, "data.train": data, "run_dir": folder / "run", "data.length": 32}
    return settings | {"compute.dtype": "float32"} | {key.replace("__", "."): value for key, value in changes.items()}


@pytest.fixture(scope="module")
def few(finished, tmp_path_factory):
    """A run on the defaults, from 36 labels of which one is wrong."""
    records = labelled(TEXTS)
    records[WRONG]["label"] = ({"pet <b>", "wild"} - {records[WRONG]["label"]}).pop()
    settings = defaults(finished, records, tmp_path_factory.mktemp("few"))
    return train("classify", settings), settings


def test_few_labels_are_all_trained_on_and_cross_validated(few):
    run, _ = few
    stored = yaml.safe_load(Path(run, "config.yaml").read_text())
    derived = json.loads(Path(run, "run.json").read_text())["derived"]
    assert (derived["data.holdout"], derived["evaluation.folds"], derived["train.steps"]) == (0, 3, run.step)
    assert all(stored[key.split(".")[0]][key.split(".")[1]] == value for key, value in derived.items())
    assert logged(run, "validation", "step") == [0, run.step]
    assert (run.metrics["examples"], run.metrics["folds"]) == (36, 3)
    assert run.metrics["frozen_accuracy"] > run.metrics["majority_accuracy"]
    assert 0.85 < run.metrics["accuracy"] < 1  # No fold's model can have learned its wrong label.


def test_evaluate_and_the_report_name_the_wrong_label(few, tmp_path, capsys):
    run, _ = few
    scores = evaluate(run)
    assert scores["accuracy"] == run.metrics["accuracy"]
    assert sum(entry["count"] for entry in scores["confusions"]) == round(36 * (1 - scores["accuracy"]))
    assert (WRONG + 1, TEXTS[WRONG]) in [(entry["example"], entry["text"]) for entry in scores["mislabelled"]]
    assert sum(entry["examples"] for entry in scores["classes"]) == 36
    other = [*labelled(TEXTS[:3]), {"text": "The owl hoots in the barn", "label": "pet <b>"}]
    [found] = evaluate(run, {"data.validation": other})["mislabelled"]
    assert (found["example"], found["label"], found["predicted"]) == (4, "pet <b>", "wild") and found["log_odds"] > 0
    assert main(["evaluate", run.folder]) == 0
    assert "Most likely mislabelled" in capsys.readouterr().out

    report(run, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.index("The result has accuracy") < page.index(TEXTS[WRONG]) < page.index("Loss and throughput")
    assert "pet &lt;b&gt;" in page and "<b>" not in page


def test_a_run_with_derived_settings_resumes_exactly_from_the_users_own_file(few, tmp_path, monkeypatch):
    run, settings = few
    config = tmp_path / "mine.yaml"
    config.write_text((ROOT / "configs/classify.yaml").read_text())
    again = settings | {"run_dir": tmp_path / "again", "checkpoint.every": 10}
    batch = ExamplePipeline.batch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ExamplePipeline, "batch", lambda self, step: batch(self, step) if step < 25 else 1 / 0)
        train(config, again)
    assert evaluate(again["run_dir"])["accuracy"] == run.metrics["frozen_accuracy"]  # `load` still gives step 0.
    resumed = train(config, again)
    assert_same_weights(resumed, run)
    assert resumed.metrics["accuracy"] == run.metrics["accuracy"]


def test_a_longer_run_does_not_keep_the_shorter_ones_score(few, tmp_path):
    run, settings = few
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    longer = train("classify", settings | {"run_dir": copy, "train.steps": run.step + 2})
    assert longer.metrics == {}
    np.testing.assert_equal(weights(longer), weights(longer, run.step + 2))
    with pytest.raises(InputError, match="no held-out data"):
        evaluate(longer)
    report(longer, tmp_path / "report.html")
    assert "cross-validation" not in (tmp_path / "report.html").read_text()


def test_the_frozen_model_is_kept_if_training_is_worse(finished, tmp_path, capsys):
    run = train("classify", defaults(finished, labelled(TEXTS), tmp_path, optimizer__learning_rate=30, train__steps=4))
    assert run.metrics["step"] == 0 and "No step beat the frozen model" in capsys.readouterr().err
    scores = evaluate(run, {"data.validation": labelled(TEXTS)})
    assert scores["accuracy"] > scores["majority_accuracy"]


@pytest.mark.long
def test_cross_validation_finds_nothing_in_random_labels_even_if_each_text_has_copies(finished, tmp_path):
    draws = random.Random(0)
    records = [{"text": text, "label": draws.choice("ab")} for text in dict.fromkeys(sentences(100))]
    settings = defaults(finished, records * 3, tmp_path, optimizer__learning_rate=0.02, train__steps=300)
    run = train("classify", settings | {"data.length": 64})
    assert evaluate(run, {"data.validation": settings["data.train"]}, step=300)["accuracy"] > 0.85
    assert logged(run, "validation", "accuracy")[-1] < 0.65


def test_the_derived_rates_are_those_that_the_models_authors_advise():
    def rate(layers, width, weight_size):
        model = ModelConfig(layers=layers, width=width)
        return recipe.fine_tuning_rate(model, weight_size, lora=False, classes=2, steps=300)

    assert 2e-5 <= rate(12, 768, weight_size=0.04) <= 5e-5  # BERT-base (Devlin et al., 2019).
    assert 1e-4 <= rate(2, 128, weight_size=0.09) <= 3.1e-4  # BERT-tiny (Turc et al., 2019).


@pytest.mark.long
def test_a_later_stage_is_not_scored_on_what_an_earlier_one_has_learned(finished, tmp_path):
    stages = {"stages": [{"name": "a"}, {"name": "b"}], "train.steps": 2}
    records = labelled(f"{text} {number}" for number in range(3) for text in TEXTS)
    run = train("classify", defaults(finished, records, tmp_path) | stages)
    [first_scored] = set(logged(Path(run, "a"), "validation", "examples"))
    assert "folds" not in run.metrics and first_scored + run.metrics["examples"] == len(records)


def test_a_result_that_is_no_better_than_one_answer_gets_a_warning():
    def warning(metric, score):
        line = {"split": "validation", "majority_accuracy": 0.6, metric: score}
        return doubt([line | {"step": 0}, line | {"step": 9}], {"metric": metric, "fitted_head": True}, 9)

    assert "no better" in warning("accuracy", 0.6) and "no better" in warning("entity_f1", 0)
    assert warning("accuracy", 0.7) == warning("entity_f1", 0.3) == ""


def test_a_head_for_scores_does_not_fit_noise_with_fewer_examples_than_features():
    for seed in range(20):
        draws = np.random.default_rng(seed)
        features, scores = draws.normal(size=(540, 128)), draws.normal(size=(540, 1))
        predicted = linear.fit(features[:40], scores[:40], "identity")(features[40:])
        assert np.square(predicted - scores[40:]).mean() < 1.4


@pytest.mark.parametrize(
    ("count", "changes", "holdout", "folds"),
    [
        (1999, {}, 0, 2),
        (2000, {}, 0.1, 0),
        (5000, {}, 0.05, 0),
        (2000, {"evaluation__folds": 5}, 0, 5),
        (100, {"data__holdout": 0}, 0, 0),
        (100, {"data__holdout": 0.2}, 0.2, 0),
    ],
)
def test_examples_are_held_out_only_where_there_are_enough(count, changes, holdout, folds, finished, tmp_path):
    records = labelled(f"{TEXTS[number % 36]} {number}" for number in range(count))
    config = job_of("classify", defaults(finished, records, tmp_path, **changes)).config
    assert (config.data.holdout, config.evaluation.folds) == (holdout, folds)
    assert config.train.steps * config.train.batch_size >= 2.7 * count * (1 - holdout)


@pytest.mark.long
@pytest.mark.parametrize(("task", "metric"), [("tag", "entity_f1"), ("embed", "mrr"), ("rerank", "mrr")])
def test_the_other_tasks_are_cross_validated_beside_their_start(task, metric, finished, tmp_path):
    triples = [{"query": text[:-4], "positive": text, "negative": "It is empty."} for text in TEXTS]
    settings = defaults(finished, triples, tmp_path)
    run = train(task, settings | {"data.train": write_tasks(tmp_path)[task]} if task == "tag" else settings)
    assert run.metrics["folds"] == 3 and f"frozen_{metric}" in run.metrics
    assert evaluate(run)[metric] == run.metrics[metric]
    if task == "tag":
        assert run.metrics["entity_f1"] == 1 and run.metrics["frozen_entity_f1"] > 0.7


@pytest.mark.long
def test_two_labels_a_class_are_enough_for_classes_scores_and_several_labels(finished, tmp_path):
    texts = ["The cat purrs in the barn", "The cat purrs in the field", "The owl hoots in the barn", "The owl hoots"]
    kinds = {"classes": ["a", "a", "b", "b"], "scores": [0.9, 0.8, 0.2, 0.1], "lists": [["a"], ["a"], ["a", "b"], []]}
    for kind, labels in kinds.items():
        records = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
        cat, owl = load(train("classify", defaults(finished, records, tmp_path / kind))).predict(texts[::2])
        if kind == "scores":
            assert cat.score > owl.score
        else:
            assert cat.probabilities["b"] < owl.probabilities["b"]


@pytest.mark.parametrize(
    ("labels", "texts"),
    [
        (["card_arrival", "LostCard", "iPhone"], ["card arrival", "Lost Card", "iPhone"]),
        (["好", "差"], ["好", "差"]),
        (["LABEL_0", "LABEL_1"], []),
        (["0", "1"], []),
        (["A", "B"], []),
        (["Yes", "No"], []),
    ],
)
def test_only_names_that_are_words_become_examples(labels, texts):
    assert list(names_as_texts(labels).values()) == texts


def test_neighbours_correct_the_guesses_of_a_linear_model():
    draws = np.random.default_rng(0)
    truth = np.arange(800) % 8
    features = (draws.normal(size=(8, 64))[truth] + 1.6 * draws.normal(size=(800, 64))).astype(np.float32)
    targets = np.eye(8, dtype=np.float32)  # One label a class.
    by_the_labels_alone = linear.fit(features[:8], targets, "softmax")(features[8:]).argmax(1)
    assert (by_the_labels_alone == truth[8:]).mean() < 0.85
    assert (guessed_classes(features, targets) == truth[8:]).mean() > 0.92


def test_unlabelled_texts_change_only_the_output_layer(few, tmp_path, capsys):
    run, settings = few
    (tmp_path / "more.txt").write_text("\n".join([*(text.replace("The", "A") for text in TEXTS), *TEXTS[:5]]))
    changes = {"data.unlabelled": tmp_path / "more.txt", "run_dir": tmp_path / "run"}
    without, with_them = weights(run, run.step), weights(train("classify", settings | changes), run.step)
    assert "With 36 unlabelled texts" in capsys.readouterr().err
    changed = {name for name in without if not np.array_equal(without[name], with_them[name])}
    assert changed == {"classifier.output.kernel", "classifier.output.bias"}

    (tmp_path / "more.txt").write_text("An owl")
    assert train("classify", settings | changes).step == run.step
    with pytest.raises(InputError, match="other texts than it began with"):
        train("classify", settings | changes | {"train.steps": run.step + 1})


def test_unlabelled_texts_are_refused_where_they_would_not_be_used(finished, corpus, tmp_path):
    scores = [{"text": text, "label": number / 7} for number, text in enumerate(TEXTS)]
    with pytest.raises(InputError, match="one class for each example"):
        train("classify", defaults(finished, scores, tmp_path, data__unlabelled=corpus))
    with pytest.raises(InputError, match="only for classify"):
        train("embed", defaults(finished, scores, tmp_path, data__unlabelled=corpus))


def test_continued_pre_training_reads_a_small_corpus_several_times_and_gives_a_verdict(finished, tmp_path, capsys):
    corpus = write_records(tmp_path / "more.jsonl", sentences(300, seed=3))
    settings = {"init_from": finished, "data.train": corpus, "data.length": 32, "data.holdout": 0.1}
    run = train(None, settings | {"run_dir": tmp_path / "run", "compute.dtype": "float32"})
    assert plan(None, settings)["data"]["sources"][0]["epochs"] == pytest.approx(5, abs=0.1)
    printed = capsys.readouterr().err
    assert "5.0" in printed.partition("passes over")[0][-8:] and "now predicts this text better" in printed
    first, *_, last = logged(run, "validation")
    assert run.metrics["loss_change"] == pytest.approx(last - first) and run.metrics["loss_change_high"] < 0
