"""Stopping and resuming, in the cases that each need several compilations."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from helpers import assert_same_weights, logged, settings
from jax_mlm import InputError, load, train
from jax_mlm.data.config import Source
from jax_mlm.runs.run_dir import RunDir


def stop_after(step):
    """The signal comes while a later step is already on its way."""
    return lambda line: line["split"] == "train" and line["step"] == step and os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("config", ["electra_tiny", "t5_tiny", "causal_tiny"])
def test_every_objective_resumes_bitwise_and_can_be_used(config, corpus, tmp_path):
    extra = {
        "electra_tiny": {"objective__generator_width": 8, "optimizer__kind": "muon"},
        "t5_tiny": {"model__decoder_layers": 1},
    }.get(config, {})
    extra |= {
        "mesh__fsdp": 2,
        "train__microbatches": 2,
        "train__ramp_steps": 5,
        "evaluation__every": 10,
        "checkpoint__every": None,
    }
    whole, stopped = (
        train(config, settings(corpus, tmp_path / "whole", **extra)),
        settings(corpus, tmp_path / "b", **extra),
    )
    with pytest.raises(SystemExit) as exit_:
        train(config, stopped, on_metrics=stop_after(1))
    assert exit_.value.code == 143 and os.listdir(tmp_path / "b" / "checkpoints") == ["4"]
    resumed = train(config, stopped)
    assert_same_weights(whole, resumed)
    assert logged(whole) == logged(resumed)
    model = load(whole)
    assert model.embed(["The cat purrs."]).shape == (1, 16)
    if config == "causal_tiny":
        with pytest.raises(InputError, match="cannot fill"):
            model.fill("The [MASK].")
    else:
        assert [len(mask) for mask in model.fill("The [MASK] barks in the <mask>.", 2)] == [2, 2]


def test_a_finished_run_is_left_alone_and_can_be_extended_on_another_mesh(finished, corpus, tmp_path, capsys):
    copy = Path(shutil.copytree(finished, tmp_path / "run"))
    assert train(None, settings(corpus, copy)).metrics == finished.metrics and "is finished" in capsys.readouterr().err
    run = train(
        None, settings(corpus, copy, train__steps=12, mesh__fsdp=8, checkpoint__keep=2, train__profile_steps=[11, 11])
    )
    assert (
        logged(run, name="step") == list(range(1, 13)) and "schedule follows the new length" in capsys.readouterr().err
    )
    assert sorted(os.listdir(copy / "checkpoints")) == ["10", "12"] and list(copy.rglob("*.xplane.pb"))


def test_a_run_keeps_its_own_corpus_and_not_that_of_todays_config(corpus, tmp_path, capsys):
    overrides = settings(corpus, tmp_path / "run", train__steps=4, train__microbatches=1)
    run = Path(train("bert_base", overrides))
    for name in ("config.yaml", "run.json"):
        (run / name).write_text((run / name).read_text().replace(str(corpus), "tfds:wikipedia/20230601.en"))
    del overrides["data.train"]
    assert train("bert_base", overrides | {"train.steps": 6}).step == 6
    assert "keeps its saved data.train" in capsys.readouterr().err
    assert RunDir(run).config.data.train == (Source("tfds:wikipedia/20230601.en"),)
