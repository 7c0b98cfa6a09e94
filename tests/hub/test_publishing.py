"""Publishing, against a stand-in for the Hub. `parity/test_tasks.py` runs the cards' code."""

import pytest
import yaml

from helpers import tuning, write_tasks
from hub_stand_in import serve
from jax_mlm import InputError, load, train
from jax_mlm.cli.main import main


def test_a_model_is_published_privately_with_a_true_card(finished, tmp_path, monkeypatch):
    run = train("classify", tuning(finished, write_tasks(tmp_path)["classify"], tmp_path / "run", train__steps=2))
    with serve(monkeypatch) as hub:
        hub.token, hub.fault = "hf_secret", lambda *request: None
        with pytest.raises(InputError, match="HF_TOKEN"):
            load(run).export("hf://team/topics")
        monkeypatch.setenv("HF_TOKEN", hub.token)
        assert main(["export", run.folder, "hf://team/topics"]) == 0
        private, files = hub.models["team/topics"]
        files["modules.json"] = b"[]"  # As if an embedding model had been there before.
        load(run).export("hf://team/topics")
        load(run).export("hf://team/open", public=True)
        assert private and not hub.models["team/open"][0] and "modules.json" not in files
        assert main(["export", run.folder, "hf://team/open"]) == 2

    (tmp_path / "copy").mkdir()
    for name, content in files.items():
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
