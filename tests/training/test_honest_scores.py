"""Held-out text stays out of training, and a score shows what it rests on."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from helpers import arguments, sentences, settings, tuning, write_records
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.data import Cache
from jax_mlm.losses import label_scores
from jax_mlm.metrics import class_outcomes
from jax_mlm.models.projection import Projection
from jax_mlm.text.tokenizer import read_tokenizer

TEXTS = list(dict.fromkeys(sentences(130, 5)))[:120]


def labelled(texts):
    return [{"text": text, "label": "cat" if "cat" in text else "other"} for text in texts]


def test_copies_of_validation_examples_are_left_out_of_training(finished, tmp_path, run_json, capsys):
    training = write_records(tmp_path / "a.jsonl", labelled(TEXTS))
    copies = [own | {"text": f" {own['text'].upper()}"} for own in labelled(TEXTS[:50])]
    overrides = tuning(
        finished, training, tmp_path / "run", data__validation=write_records(tmp_path / "v.jsonl", copies)
    )
    found = run_json("prepare", "classify", *arguments(overrides))
    assert (found["documents"], found["removed"], found["validation"]["documents"]) == (70, {"held_out": 50}, 50)
    assert main(["prepare", "classify", *arguments(overrides)]) == 0
    assert "50 record(s) are left out of training" in capsys.readouterr().err
    with pytest.raises(InputError, match="nothing is left to train on"):
        train("classify", overrides | {"data.validation": training})


def test_a_pair_with_two_labels_is_not_taken_for_a_tagged_sentence(finished, tmp_path, run_json):
    def pairs(texts, labels):
        return [{"text": text, "text_pair": "The barn", "labels": labels} for text in texts]

    training = write_records(tmp_path / "a.jsonl", pairs(TEXTS, ["cat", "dog"]))
    validation = write_records(tmp_path / "v.jsonl", pairs(TEXTS[:50], ["cat"]))
    overrides = tuning(finished, training, tmp_path / "run", data__validation=validation)
    assert run_json("prepare", "classify", *arguments(overrides))["removed"] == {"held_out": 50}


def splits(prepared, tokenizer):
    """The texts that a stage trains on, and those that it validates on."""
    caches = [Cache.open(Path(folder)) for folder in prepared["caches"]]
    found = set(), set()
    for number, cache in enumerate(caches):
        for block in cache.blocks:
            is_held_out = block.held_out or number >= len(prepared["sources"])
            found[is_held_out].update(tokenizer.decode(ids) for ids in cache.read(block).documents())
    return found


@pytest.mark.parametrize(
    "stages",
    [
        [{"data.train": "all", "data.validation": "some"}],
        [{"data.train": ["all", "some"], "data.holdout": 0.001}],
        [{"data.train": "all", "data.holdout": 0.001}, {"data.train": "some", "data.holdout": 0.001}],
        [{"data.train": "all"}, {"data.train": "all", "data.validation": "some"}],
        [{"data.train": "all", "data.validation": "some"}, {"data.train": "all", "data.holdout": 0.3}],
    ],
    ids=["validation", "two sources", "a subset later", "validation later", "a share later"],
)
def test_no_source_or_stage_trains_on_what_is_held_out(stages, tmp_path, run_json, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "all", TEXTS), write_records(tmp_path / "some", TEXTS[:9])
    prepared = run_json("prepare", *arguments(settings("all", "run", stages=stages)))
    tokenizer, trained = read_tokenizer(Path(prepared["tokenizer"])), set()
    for stage in prepared["stages"]:
        training, held_out = splits(stage, tokenizer)
        trained |= training
        assert held_out and training and not held_out & trained


@pytest.fixture(scope="module")
def classifier(finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    own = {
        "data__validation": None,
        "data__holdout": 0.25,
        "train__steps": 8,
        "evaluation__every": 4,
        "checkpoint__every": 8,
    }
    return train(
        "classify", tuning(finished, write_records(folder / "a.jsonl", labelled(TEXTS)), folder / "run", **own)
    )


def test_a_comparison_on_training_data_has_no_verdict(classifier, tmp_path, run_json, capsys):
    run, held_out = classifier.folder, classifier.metrics["examples"]
    load(run, step=8).export(tmp_path / "a")
    copy = f"data.validation={write_records(tmp_path / 'copy.jsonl', labelled(TEXTS))}"
    found = run_json("compare", tmp_path / "a", run, copy)
    assert found["b_trained_share"] == pytest.approx(1 - held_out / 120) and found["better"] is None
    assert main(["compare", str(tmp_path / "a"), run, copy]) == 0 and "B was trained on" in capsys.readouterr().out
    assert run_json("evaluate", run, copy)["trained_share"] == found["b_trained_share"]

    found = run_json("compare", tmp_path / "a", run)
    assert (found["examples"], found["b"]) == (held_out, pytest.approx(classifier.metrics["accuracy"]))
    assert "b_trained_share" not in found


@pytest.mark.long
def test_pre_trained_steps_are_compared_on_the_held_out_text(finished, corpus, run_json):
    steps = finished.folder, finished.folder, "--step-a=4", "positions=32", "rows=4"
    assert "b_trained_share" not in run_json("compare", *steps)
    assert run_json("compare", *steps, f"data.validation={corpus}")["b_trained_share"] > 0.7


def test_a_failure_on_a_rare_class_shows_and_is_named():
    truth = [0] * 5 + [1] * 95
    for labels, numbers in ((["fraud", "normal"], truth), (["normal", "fraud"], [1 - own for own in truth])):
        halves = [class_outcomes(own, [labels.index("normal")] * 50, labels) for own in (numbers[50:], numbers[:50])]
        scores = halves[0].joined(halves[1:]).with_intervals()
        assert (scores["f1"], scores["f1_class"], scores["never_found"]) == (0, "fraud", ["fraud"])


def test_training_and_evaluate_warn_of_a_class_that_is_never_found(finished, tmp_path, capsys):
    rows = [{"text": text, "label": "normal" if number % 10 else "fraud"} for number, text in enumerate(TEXTS)]
    held_out = write_records(tmp_path / "v.jsonl", rows[:40])
    own = {"data__validation": held_out, "train__steps": 12}
    run = train("classify", tuning(finished, write_records(tmp_path / "a.jsonl", rows[40:]), tmp_path / "run", **own))
    assert run.metrics["f1"] == 0 and "finds no example of 'fraud'" in capsys.readouterr().err
    assert main(["evaluate", run.folder]) == 0 and "finds no example of 'fraud'" in capsys.readouterr().err


def test_constant_logits_score_chance():
    labels = jnp.arange(8)
    assert label_scores(jnp.zeros((8, 20)), labels)[1].mean() == pytest.approx(1 / 20)
    projection = Projection(jnp.zeros((128, 4)), None, 20, jnp.float32)
    in_training = jax.vjp(lambda features: projection.score(features, labels), jnp.ones((8, 4)))[0]
    assert in_training.correct.mean() == pytest.approx(1 / 20)


def test_a_rare_class_does_not_widen_the_interval_of_matthews():
    draws = np.random.default_rng(0)
    truth = np.repeat(np.arange(6), [9, 138, 94, 65, 81, 113])  # The classes of TREC's test questions.
    guesses = np.where(draws.random(500) < 0.8, truth, draws.integers(6, size=500))
    outcomes = class_outcomes(truth, guesses, "abcdef")
    scores, samples = outcomes.with_intervals(), draws.integers(500, size=(2000, 500))
    plain = np.percentile([outcomes.summarise(outcomes.rows[own])["matthews"] for own in samples], [2.5, 97.5])
    assert [scores["matthews_low"], scores["matthews_high"]] == pytest.approx(plain, abs=0.006)


def test_one_held_out_example_does_not_throw_the_training_away(finished, tmp_path):
    pairs = [{"query": text[:20], "positive": text} for text in TEXTS]
    own = {"data__validation": write_records(tmp_path / "v.jsonl", pairs[:1]), "train__steps": 4}
    run = train("embed", tuning(finished, write_records(tmp_path / "a.jsonl", pairs[1:]), tmp_path / "run", **own))
    assert run.metrics["step"] == 4
    np.testing.assert_array_equal(load(run).embed("cat"), load(run, step=4).embed("cat"))


def test_the_report_shows_the_step_that_load_gives(finished, tmp_path):
    own = {
        "data__validation": None,
        "data__holdout": 0.25,
        "train__steps": 8,
        "evaluation__every": 2,
        "evaluation__metric": "loss",
    }
    overrides = tuning(finished, write_records(tmp_path / "a.jsonl", labelled(TEXTS)), tmp_path / "run", **own)
    run = train("classify", overrides | {"optimizer.learning_rate": 9.0})
    assert main(["report", run.folder, "--output", str(tmp_path / "a.html")]) == 0 and run.metrics["step"] < 8
    assert f"Step {run.metrics['step']}: loss {run.metrics['loss']:.4f}" in (tmp_path / "a.html").read_text()


@pytest.mark.long
def test_the_card_of_a_staged_run_tells_of_all_stages(corpus, tmp_path):
    other = write_records(tmp_path / "b.jsonl", TEXTS)
    stages = [{"train.steps": 3}, {"train.steps": 2, "data.train": other, "objective.rate": 0.45}]
    overrides = {key: value for key, value in settings(corpus, tmp_path / "run").items() if key != "train.steps"}
    load(train(None, overrides | {"stages": stages})).export(tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text()
    assert "from random weights" in card and "after step 5 of 5" in card and card.count("private data") == 2
    assert re.search(r"Setting of stage 2.*`objective.rate` \| 0.45", card, re.DOTALL)


def test_a_validation_file_within_the_training_folder_is_not_trained_on(tmp_path, run_json):
    (tmp_path / "texts").mkdir()
    for number in range(4):
        (tmp_path / f"texts/{number}.txt").write_text("\n\n".join(TEXTS[number::4]))
    overrides = settings(tmp_path / "texts", tmp_path / "run", data__validation=str(tmp_path / "texts/0.txt"))
    found = run_json("prepare", *arguments(overrides))
    assert (found["documents"], found["removed"]) == (3, {"held_out": 1})


def test_a_tokenizer_does_not_learn_from_the_copies_of_held_out_text(tmp_path, run_json):
    held_out = [f"{text} zzqqzzqq" for text in TEXTS[:9]]
    training = write_records(tmp_path / "a.jsonl", TEXTS + held_out)
    validation = write_records(tmp_path / "v.jsonl", held_out)
    overrides = settings(training, tmp_path / "run", data__validation=validation, model__vocab_size=4096)
    tokenizer = read_tokenizer(Path(run_json("prepare", *arguments(overrides))["tokenizer"]))
    assert not any("zq" in token for token in tokenizer.backend.get_vocab())


@pytest.mark.long
def test_a_score_on_what_an_earlier_run_was_trained_on_is_marked(finished, tmp_path, run_json, capsys):
    first, second = (write_records(tmp_path / f"{n}.jsonl", labelled(TEXTS[n::2])) for n in range(2))
    train("classify", tuning(finished, first, tmp_path / "parent", data__validation=second))
    assert "was trained on" not in capsys.readouterr().err
    train("classify", tuning(tmp_path / "parent", second, tmp_path / "child", data__validation=first))
    assert "parent was trained on 100% of data.validation" in capsys.readouterr().err
    assert run_json("evaluate", str(tmp_path / "child"))["trained_share"] == 1
    assert run_json("evaluate", str(tmp_path / "child"), f"data.validation={first}")["trained_share"] == 1
