"""A resumed run starts from its stored config, with only what the user wrote laid over it."""

import json
import shutil

import pytest
import yaml

from helpers import ROOT, config_of, settings
from jax_mlm import InputError, train
from jax_mlm.config import checking, request
from jax_mlm.config.request import StoredRun, read_request
from jax_mlm.config.settings import with_changes
from jax_mlm.runs import RunDir
from jax_mlm.runs.stages import find_run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_the_folder_alone_names_the_run_and_the_kept_keys_are_listed(run, finished, capsys):
    assert train(None, {"run_dir": run}).metrics == finished.metrics
    assert "keeps its saved checkpoint.every, compute.dtype" in capsys.readouterr().err


def test_a_shipped_config_that_has_changed_does_not_reach_the_run(run, corpus, tmp_path, monkeypatch):
    changed = yaml.safe_load((ROOT / "configs/modern_tiny.yaml").read_text())
    changed["objective"]["rate"] = 0.5
    changed["stages"] = [{"name": "first"}, {"name": "second"}]
    (tmp_path / "modern_tiny.yaml").write_text(yaml.safe_dump(changed))
    monkeypatch.setattr(request, "shipped_configs", lambda: {"modern_tiny": tmp_path / "modern_tiny.yaml"})

    assert read_request("modern_tiny", settings(corpus, tmp_path / "new"), find_run).stages
    assert not read_request("modern_tiny", settings(corpus, run), find_run).stages
    assert config_of("modern_tiny", settings(corpus, run)).objective.rate == 0.3


def test_the_users_own_file_is_laid_over_the_stored_config(run, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"run_dir: {run}\ntrain: {{epochs: 9}}")
    config = config_of(tmp_path / "mine.yaml", [])
    assert (config.train.epochs, config.train.steps, config.model.width) == (9, None, 16)
    (tmp_path / "mine.yaml").write_text(f"run_dir: {run}\nobjective: {{rate: 0.2}}")
    with pytest.raises(InputError, match=r"objective\.rate is 0\.3 there, not 0\.2"):
        config_of(tmp_path / "mine.yaml", [])


def test_another_shipped_config_is_another_run(run):
    with pytest.raises(InputError, match="it began from the config modern_tiny, not bert_tiny"):
        config_of("bert_tiny", {"run_dir": run})
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format": 1}))  # That format did not record the config's name.
    with pytest.raises(InputError, match=r"objective\.kind is masked there"):
        config_of("electra_tiny", {"run_dir": run})


def test_where_a_run_began_does_not_decide_where_it_resumes(run):
    stored = yaml.safe_load((run / "config.yaml").read_text())
    stored["distributed"] = {"coordinator": "127.0.0.1:1", "processes": 2, "process": 0}
    stored["prepare"]["executor"] = "slurm"
    (run / "config.yaml").write_text(yaml.safe_dump(stored))
    config = config_of(None, {"run_dir": run})
    assert config.distributed.coordinator is None and config.prepare != RunDir(run).config.prepare


def test_a_new_run_checks_its_settings_once(corpus, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(request, "validate", lambda given: calls.append(given) or checking.validate(given))
    monkeypatch.setattr("jax_mlm.config.resolve.validate", None)
    train(None, settings(corpus, tmp_path / "run", train__steps=1, data__holdout=0))
    assert len(calls) == 1


def test_only_a_run_of_format_1_may_name_the_code_page_that_it_guessed(run):
    overrides = {"run_dir": run, "data.encoding": "cp1252"}
    with pytest.raises(InputError, match=r"data\.encoding is None there"):
        config_of(None, overrides)
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format": 1}))
    assert config_of(None, overrides).data.encoding == "cp1252"


def test_a_stored_run_chooses_no_tracker_cache_or_cluster_for_itself_or_a_stage(tmp_path):
    elsewhere = {"train.trackers": ["wandb"], "data.cache_dir": "theirs", "prepare.executor": "ray"}
    stored = with_changes({"stages": [elsewhere | {"name": "a", "data.length": 64}]}, elsewhere | {"data.length": "32"})
    found = read_request(None, ["data.length=32"], lambda folder: StoredRun(tmp_path, stored, None, []))
    assert (found.draft.train.trackers, found.draft.data.cache_dir) == ((), None)
    assert found.draft.prepare.executor != "ray" and found.stages == ({"name": "a", "data.length": 64},)


def test_an_override_of_a_shipped_configs_objective_keeps_the_stored_keys(tmp_path):
    stored = StoredRun(tmp_path, {"objective": {"kind": "electra", "generator_layers": 1}}, "modern_tiny", [])
    found = read_request("modern_tiny", ["objective.kind=electra"], lambda folder: stored)
    assert found.draft.objective.generator_layers == 1
