"""What a release promises: its public surface stays, and what it stored still opens.

Lines may be added to `released/surface.txt`, but never changed or removed. The files under `released/format_*` are
never made again; a new format gets a folder of its own.
"""

import dataclasses
import inspect
import json
import shutil

import numpy as np
import pytest

import jax_mlm
from helpers import ROOT, logged
from jax_mlm.cli.main import main, parsers
from jax_mlm.config.checking import config_class, known_keys
from jax_mlm.config.shipped import shipped_configs
from jax_mlm.data.config import Source
from jax_mlm.evaluation.config import EvaluateConfig
from jax_mlm.inference import model
from jax_mlm.inference.generate import Candidate
from jax_mlm.models.encoder import Encoder
from jax_mlm.models.encoder_decoder import EncoderDecoder
from jax_mlm.objectives.registry import OBJECTIVES
from jax_mlm.runs.run_dir import Run
from jax_mlm.search.index import Hit, Index

RELEASED = ROOT / "tests/released"


def signature(name, function):
    """A line for each parameter, so that adding one changes no other."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else place
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({where}: {parameter.name}{default})"


def surface():
    for name in jax_mlm.__all__:
        yield f"jax_mlm.{name}"
        if inspect.isfunction(value := getattr(jax_mlm, name)):
            yield from signature(name, value)
    for name, value in vars(model.Model).items():
        if not name.startswith("_"):
            yield from signature(f"Model.{name}", value) if inspect.isfunction(value) else [f"Model.{name}"]
    for method in (
        Encoder.__call__,
        Encoder.logits,
        EncoderDecoder.__call__,
        EncoderDecoder.decode,
        EncoderDecoder.logits,
    ):
        yield from signature(f"module {method.__qualname__}", method)
    yield from signature("Index.search", Index.search)
    for cls in (Source, Run, Candidate, model.Ranked, model.Prediction, model.Tagged, Hit):
        yield from (f"{cls.__name__}.{field.name}" for field in dataclasses.fields(cls))
    for name, command in parsers()[1].items():
        yield from (f"jax-mlm {name} {(action.option_strings or [action.dest])[-1]}" for action in command._actions[1:])
    yield from (f"config {name}" for name in shipped_configs())
    yield from (f"key {key}" for kind in OBJECTIVES for key in known_keys(config_class(kind)))
    yield from ("key stages", "key stages.name", "key stages.share")
    yield from (f"evaluate key {key}" for key in known_keys(EvaluateConfig) if not key.startswith("data."))


def test_the_public_surface_is_the_pinned_one():
    assert set(surface()) == set((RELEASED / "surface.txt").read_text().splitlines())


@pytest.mark.parametrize("name", ["masked", "classifier"])
def test_a_format_1_run_opens_resumes_from_its_cache_and_gives_the_recorded_outputs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format_1", tmp_path / "copy"))
    recorded, opened = json.loads((tmp_path / "copy/outputs.json").read_text())[name], jax_mlm.load(name)
    np.testing.assert_allclose(opened.embed(recorded["text"]), recorded["embedding"], atol=1e-4)
    best = opened.fill(recorded["text"])[0][0] if name == "masked" else opened.predict(recorded["text"])
    assert dataclasses.astuple(best)[0] == recorded["best"]
    assert best.score == pytest.approx(recorded["score"], abs=1e-4)
    assert opened.tokenizer.encode(recorded["text"]).ids == recorded["ids"]
    assert (opened.max_length, opened.truncated, list(opened.labels)) == (32, 0, recorded["labels"])

    jax_mlm.train(f"{name}/config.yaml", {"train.steps": 12})  # The source files are gone.
    np.testing.assert_allclose(logged(name), recorded["losses"], atol=1e-4)


def test_a_format_1_index_opens_with_its_model_and_its_vectors_are_the_models(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format_1", tmp_path / "copy"))
    index = jax_mlm.open_index("index")
    best = index.search("violins", mode="bm25")[0]
    assert best.source.endswith("violin.txt") and (best.start, best.text) == (0, "A violin has four strings.")
    assert index.search("A", mode="bm25")  # The terms of format 1 had no stop words.
    assert jax_mlm.open_index("index").search("violins", mode="bm25")[0] == best
    same = index.search(best.text, mode="dense")[0]
    assert same.text == best.text and same.score == pytest.approx(1, abs=1e-4)


def test_an_index_without_token_vectors_gives_a_hybrid_ranking_and_says_what_it_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(RELEASED / "format_1", tmp_path / "copy"))
    assert jax_mlm.open_index("index").search("violins")[0].text == "A violin has four strings."
    assert "has no token vectors" in capsys.readouterr().err


def test_a_format_2_index_answers_in_each_of_its_scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "copy") / "format_2")
    index = jax_mlm.open_index("index")
    answers = {"violins": "A violin has four strings.", "река": "Реки несут воду", "大海": "河流把水带到大海。"}
    for query, answer in answers.items():
        assert index.search(query, mode="bm25")[0].text == answer
    same = index.search(answers["violins"], mode="dense")[0]
    assert same.text == answers["violins"] and same.score == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("version", ["format_1", "format_2"])
@pytest.mark.long
def test_a_run_stopped_in_its_second_stage_resumes_with_the_command_that_began_it(version, tmp_path, monkeypatch):
    """Its cache is gone. The recorded losses are those of the version that wrote it, without a stop."""
    monkeypatch.chdir(shutil.copytree(RELEASED / version, tmp_path / "copy"))
    recorded = json.loads((tmp_path / "copy/staged.json").read_text())
    assert main(recorded["command"]) == 0
    np.testing.assert_allclose(logged("staged"), recorded["losses"], atol=1e-4)
    assert (tmp_path / "copy/staged/long/checkpoints/4").exists()
