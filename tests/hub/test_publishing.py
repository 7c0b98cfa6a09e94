"""Publishing, against a stand-in for the Hub. `parity/test_tasks.py` runs the cards' code."""

from dataclasses import replace

import pytest
import yaml

from helpers import tuning, write_tasks
from hub_stand_in import serve
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main
from jax_mlm.hub.publishing import without_private_names
from jax_mlm.inference.load import read_model
from jax_mlm.utils import Silent


def test_a_model_is_published_privately_with_a_true_card(finished, tmp_path, monkeypatch):
    run = train("classify", tuning(finished, write_tasks(tmp_path)["classify"], tmp_path / "run", train__steps=2))
    with serve(monkeypatch) as hub:
        hub.token = "hf_secret"
        hub.fault = lambda *request: None
        with pytest.raises(InputError, match="HF_TOKEN"):
            load(run).export("hf://team/topics")
        monkeypatch.setenv("HF_TOKEN", hub.token)
        assert main(["export", run.folder, "hf://team/topics"]) == 0
        private, files = hub.models["team/topics"]
        others = {"2024_results/report.pdf", "checkpoints/3/model.safetensors"}
        files |= dict.fromkeys(["modules.json", "pytorch_model.bin", *others], b"[]")
        load(run).export("hf://team/topics")
        load(run).export("hf://team/open", public=True)
        assert private and not hub.models["team/open"][0] and others <= files.keys()
        assert not {"modules.json", "pytorch_model.bin"} & files.keys()
        assert main(["export", run.folder, "hf:/team/topics"]) == 2
        assert main(["export", run.folder, "hf://team/open"]) == 2

    (tmp_path / "copy").mkdir()
    for name, content in ((name, files[name]) for name in files.keys() - others):
        (tmp_path / "copy" / name).write_bytes(content)
        assert b"hf_secret" not in content and str(tmp_path.parent).encode() not in content
    assert load(tmp_path / "copy").predict("The cat") == load(run).predict("The cat")
    _, about, card = files["README.md"].decode().split("---\n", 2)
    assert yaml.safe_load(about) == {
        "library_name": "transformers",
        "pipeline_tag": "text-classification",
        "tags": ["jax-mlm"],
    }
    accuracy = "{accuracy:.4f} ({accuracy_low:.4f} to {accuracy_high:.4f})".format_map(run.metrics)
    facts = [
        'MODEL = "team/topics"',
        r"pet, wild \<b\>",
        "`optimizer.learning_rate` | 0.02",
        "private data (1 file",
        accuracy,
    ]
    assert [fact for fact in facts if fact not in card] == []


def test_a_published_card_names_only_what_anyone_can_look_up(finished, monkeypatch):
    source = "hf://datasets/farm/animals@main/a.parquet (1 file)"
    model = read_model(finished.folder, None, Silent())
    facts = model.history() | {"datasets": ["farm/animals"], "train": [source]}
    model = replace(model, base_model="farm/secret", history=facts.copy)
    with serve(monkeypatch) as hub:
        hub.commits["farm/animals"] = {"0" * 40: {}}
        hub.fault = lambda *request: None
        assert without_private_names(model).history() == facts
        hub.token = "a-token-for-tests"  # The user has it, and a visitor does not.
        shown = without_private_names(model)
    assert shown.base_model is None and "farm" not in str(shown.history())
