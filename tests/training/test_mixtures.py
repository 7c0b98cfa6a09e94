import random
from pathlib import Path

import numpy as np
import pytest

import helpers
from helpers import arguments, sentences, settings
from jax_mlm import InputError, train
from jax_mlm.cli.main import main
from jax_mlm.runs import read_metrics
from jax_mlm.runs.history import run_history
from jax_mlm.runs.run_dir import RunDir

GREEK = ["γάτα", "σκύλος", "κήπος", "ποτάμι", "δάσος", "βάτραχος", "κουζίνα", "μέλισσα"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("languages"), random.Random(0)
    (folder / "en.txt").write_text("\n".join(sentences(4000)))
    (folder / "el.txt").write_text("\n".join(" ".join(rng.choices(GREEK, k=8)) for _ in range(60)))
    return [str(folder / "en.txt"), str(folder / "el.txt")]


def mixed(sources, run_dir, **changes):
    return settings("", run_dir, **changes) | {"data.train": sources}


def job_of(overrides):
    return helpers.job_of(None, overrides)


@pytest.mark.parametrize("temperature", [0, 0.3, 1])
def test_the_rows_follow_the_formula_and_plan_counts_the_epochs(temperature, sources, tmp_path, run_json):
    overrides = mixed(sources, tmp_path / "run", data__temperature=temperature, train__steps=250)
    overrides["data.cache_dir"] = str(tmp_path / "cache")
    rough = run_json("plan", *arguments(overrides))["data"]["sources"]
    assert not any(source["prepared"] for source in rough) and not (tmp_path / "cache").exists()
    job = job_of(overrides)
    tokens = np.array([sum(x.tokens for x in cache.blocks if not x.held_out) for cache in job.corpus.caches])
    rows = job.corpus.training_rows(job.objective.layout, 0).take(np.arange(4000))["tokens"]
    greek = np.array([not job.tokenizer.backend.decode(row.tolist()).isascii() for row in rows])
    expected = tokens**temperature / np.sum(tokens**temperature)
    assert greek.mean() == pytest.approx(expected[1], abs=1e-3)
    planned = run_json("plan", *arguments(overrides))["data"]["sources"]
    seen = [np.isin(rows[own], job.tokenizer.vocabulary.special, invert=True).sum() for own in (~greek, greek)]
    assert [source["share"] for source in planned] == pytest.approx(expected) and planned[0]["prepared"]
    assert [source["epochs"] for source in planned] == pytest.approx(seen / tokens, rel=0.02)


def test_the_tokenizer_learns_from_the_mixture(sources, tmp_path):
    def greek_tokens(temperature):
        job = job_of(mixed(sources, tmp_path / "run", data__temperature=temperature, model__vocab_size=400))
        return len(job.tokenizer.backend.encode(" ".join(GREEK)).ids)

    assert greek_tokens(0) < 0.7 * greek_tokens(1)


@pytest.mark.long
def test_each_source_has_its_own_loss_in_the_log_and_the_report_but_not_in_a_model_card(sources, tmp_path, run_json):
    held_out = [str(tmp_path / Path(source).name) for source in sources]
    for source, path in zip(sources, held_out, strict=True):
        Path(path).write_text(Path(source).read_text().replace("\n", "!\n") + "!")
    overrides = mixed(sources, tmp_path / "run", data__temperature=0.5, data__validation=held_out, evaluation__rows=32)
    run = train(None, overrides)
    assert run.metrics == read_metrics(tmp_path / "run")[-1]
    only_greek = {"run_dir": tmp_path / "greek", "data.validation": held_out[1], "evaluation.rows": 64}
    alone = train(None, overrides | only_greek).metrics
    assert run.metrics["source/el.txt/loss"] == pytest.approx(alone["loss"], abs=1e-4)
    assert run.metrics["source/en.txt/loss_low"] < run.metrics["source/en.txt/loss"] != alone["loss"]
    run_json("report", run.folder, "--output", page := tmp_path / "report.html")
    assert all(f">{name}.txt/loss</text>" in page.read_text() for name in ("en", "el"))
    assert "el.txt" not in str(run_history(RunDir(run.folder), None))


def test_the_temperature_changes_between_stages(sources, tmp_path, run_json, capsys):
    stages = [{"name": "first", "data.temperature": 0.7}, {"name": "last", "data.temperature": 0}]
    words = arguments(mixed(sources, tmp_path / "run", stages=stages))
    first, last = run_json("prepare", *words)["stages"]
    assert first["caches"] == last["caches"] and first["sources"][1]["share"] < 0.2
    greek = run_json("plan", *words)["data"]["sources"][1]
    assert [use["share"] for use in greek["uses"]] == [first["sources"][1]["share"], 0.5] and greek["prepared"]
    assert greek["epochs"] == pytest.approx(160 * (first["sources"][1]["share"] + 0.5) / first["sources"][1]["rows"])
    assert main(["plan", *words]) == 0 and "50.0% of the rows" in capsys.readouterr().out


def test_prepare_checks_a_large_cache_once_for_all_stages(sources, tmp_path, run_json, monkeypatch):
    checked = []
    monkeypatch.setattr("jax_mlm.data.cache.builder.CHECKED_TOKENS", 0)
    monkeypatch.setattr("jax_mlm.data.Cache.is_whole", lambda cache, x: checked.append(cache.folder / x.file) or True)
    stages, cache = [{"name": "first"}, {"name": "last"}], str(tmp_path / "cache")
    words = arguments(mixed(sources, tmp_path / "run", stages=stages, data__cache_dir=cache))
    run_json("prepare", *words)
    assert not checked
    run_json("prepare", *words)
    assert len(checked) == len(set(checked)) >= 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.temperature": 3.3}, "1 over that power"),
        ({"data.temperature": -1}, "from 0"),
        ({"data.temperature": 0.3, "data.train": [{"path": "a", "weight": 1}]}, "not both"),
        ({"data.filters": ["gopher"]}, "The filters are gopher_quality"),
        ({"data.dedup": "fuzzy"}, "'exact' or 'near'"),
        ({"prepare.workers": 4}, "needs prepare.executor"),
        ({"data.dedup": "near", "objective.kind": "classify"}, "does not apply"),
    ],
)
def test_wrong_settings_are_explained(changes, message, sources, tmp_path):
    with pytest.raises(InputError, match=message):
        job_of(mixed(sources, tmp_path / "run") | changes)
