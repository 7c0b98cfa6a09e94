import json
import os
import shutil
import signal
from itertools import accumulate
from pathlib import Path

import numpy as np
import pytest
import yaml

from helpers import arguments, assert_same_weights, logged, settings, weights
from jax_mlm import InputError, load, train
from jax_mlm.config.request import read_request
from jax_mlm.runs import RunDir, read_progress
from jax_mlm.training.setup.stages import stages_of
from jax_mlm.utils import Hosts

STAGES = [
    {"name": "causal", "share": 0.4, "objective": {"kind": "next_token"}, "model": {"causal": True}},
    {"name": "masked", "share": 0.6},
    {"name": "pairs", "objective.kind": "embed", "train.steps": 2, "optimizer.learning_rate": 0},
]


def staged(corpus, folder, **changes):
    return settings(corpus, folder, stages=STAGES, checkpoint__every=2, evaluation__every=100, **changes)


def lengths(config, overrides):
    planned = stages_of(read_request(config, overrides), Hosts())
    return [stage.request.draft.train for stage in planned]


@pytest.fixture(scope="module")
def whole(corpus, tmp_path_factory):
    return train(None, staged(corpus, tmp_path_factory.mktemp("staged") / "run"))


def test_each_stage_is_a_run_that_starts_from_the_one_before(whole, corpus, tmp_path, run_json):
    first, second, third = (f"{whole.folder}/{stage['name']}" for stage in STAGES)
    assert (whole.step, logged(whole, name="step"), logged(second, name="step")[-1]) == (12, list(range(1, 13)), 6)
    assert logged(whole, name="stage") == ["causal"] * 4 + ["masked"] * 6 + ["pairs"] * 2
    assert read_progress(RunDir(second).checkpoints).rows == 10 * 16  # It reads on where the first stage stopped.
    # The last stage has a rate of 0, so it ends with the weights that it was handed.
    np.testing.assert_array_equal(*(weights(run)["embeddings.tokens"] for run in (second, third)))
    np.testing.assert_array_equal(load(whole, step=8).embed("The cat"), load(second, step=4).embed("The cat"))
    assert [RunDir(run).config.model.causal for run in (first, second)] == [True, False]
    assert np.linalg.norm(load(whole).embed("The cat")) == pytest.approx(1) and load(second).fill("The [MASK]")
    assert list(run_json("report", whole.folder, "--output", tmp_path / "a.html")["warnings"]) == [
        "causal",
        "masked",
        "pairs",
    ]
    prepared = run_json("prepare", *arguments(staged(corpus, tmp_path / "new")))
    assert [own["packing_efficiency"] is None for own in prepared["stages"]] == [False, False, True]


@pytest.mark.long
def test_stopping_inside_and_between_stages_changes_nothing(whole, corpus, tmp_path, monkeypatch):
    def stop_at(step):
        return lambda line: (line["split"], line["step"]) == step and os.kill(os.getpid(), signal.SIGTERM)

    overrides = staged(corpus, tmp_path / "run")
    with pytest.raises(SystemExit):  # The signal comes after the first stage's last step.
        train(None, overrides, on_metrics=stop_at(("validation", 4)))
    assert sorted(path.name for path in (tmp_path / "run").iterdir() if path.is_dir()) == ["causal"]
    with pytest.raises(ZeroDivisionError):  # Nothing is saved after step 2 of the second stage.
        train(None, overrides, on_metrics=lambda line: line["step"] == 7 and 1 / 0)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    resumed = train(tmp_path / "moved/config.yaml", {"run_dir": tmp_path / "moved"})
    for stage in STAGES:
        assert_same_weights(f"{resumed.folder}/{stage['name']}", f"{whole.folder}/{stage['name']}")
    assert logged(resumed) == logged(whole)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages.masked.optimizer.learning_rate": 1}, "stage masked: .* optimizer.learning_rate is"),
        ({"stages.masked.train.steps": 9}, "its length cannot change"),
        ({"stages.masked.name": "other"}, "its stages begin with causal, masked, pairs"),
        ({"stages": None}, "it has stages"),
        ({"train.steps": 50}, "stage masked: its length cannot change.*stages.pairs.train.steps"),
    ],
)
def test_a_stage_that_is_over_cannot_change(whole, corpus, changes, message):
    with pytest.raises(InputError, match=message):
        train(None, staged(corpus, whole.folder) | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stages.pairs.data.train": "missing.txt"}, "stage pairs: .*missing.txt"),
        ({"stages.masked.model.width": 32}, "stage masked: model.width=32 does not fit"),
        ({"stages.masked.train.step": 3}, "stage masked: unknown key train.step"),
        ({"stages.pairs.train.freeze": "encoderr"}, "stage pairs: train.freeze: 'encoderr' matches no"),
        ({"stages.masked.init_optimizer": True}, "stage masked: init_optimizer needs objective.kind=next_token"),
        ({"stages.masked.share": 0.7}, "add up to 1.1"),
        ({"stages.masked.share": "half"}, "share must be above 0"),
        ({"stages.masked.run_dir": "other"}, "only the whole run can"),
        ({"stages.masked.name": "../up"}, "only letters"),
        ({"stages.last.seed": 1}, "one of the names"),
        ({"stages": ["a", "b"]}, "must be a list with the keys"),
        ({"stages": [{"train.steps": 3}]}, "train.steps has no effect"),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_step(corpus, tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        train(None, staged(corpus, tmp_path / "run") | changes)
    assert not (tmp_path / "run").exists()


def test_shares_divide_the_length_and_overrides_reach_every_stage(whole, corpus):
    assert [train.tokens / 1e9 for train in lengths("modernbert_base", {})] == [1700, 250, 50]
    found = lengths("modernbert_base", ["train.steps=4", "train.batch_size=8", "stages.decay.train.batch_size=2"])
    assert [(train.steps, train.batch_size) for train in found] == [(2, 8), (1, 8), (1, 2)]
    for steps in (3, 7, 1001):
        assert (
            list(accumulate(train.steps for train in lengths("modernbert_base", {"train.steps": steps})))[-1] == steps
        )
    assert [train.steps for train in lengths(None, staged(corpus, whole.folder, train__steps=50))] == [4, 46, 2]


def test_what_an_override_leaves_alone(tmp_path):
    own = [{"name": "a", "data.length": 512, "data.train": "own.txt"}]
    (path := tmp_path / "mine.yaml").write_text(
        yaml.safe_dump({"stages": own, "init_layers": 0.5, "data.add_tokens": 9})
    )
    words = ["data.length=64", "data.train=all.txt", "init_from=model"]
    request = read_request(path, [*words, "stages.a.data.validation={path: dev.csv, field: body}"])
    assert request.stages == (own[0] | {"data.length": "64", "data.validation": {"path": "dev.csv", "field": "body"}},)
    assert request.notes == ("data.length=64 replaces the value of stage a too.",)
    assert (request.draft.init_layers, request.draft.data.add_tokens) == (0.5, 9)
    request = read_request("bert_base", [*words, f"stages={json.dumps(own)}"])
    assert request.stages == tuple(own)


def test_a_staged_run_resumes_from_its_folder_alone(whole, capsys):
    assert train(None, {"run_dir": whole.folder}).step == 12
    assert "pairs is finished" in capsys.readouterr().err


def test_a_refused_command_leaves_the_stored_settings_alone(whole, corpus):
    before = (Path(whole) / "config.yaml").read_text()
    with pytest.raises(InputError, match="past the 1 asked for"):
        train(None, staged(corpus, whole.folder) | {"stages.pairs.train.steps": 1})
    assert (Path(whole) / "config.yaml").read_text() == before
