import nbclient
import nbformat

from helpers import ROOT


def test_the_demo_runs_and_shows_markup_as_text(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    notebook = nbformat.read(ROOT / "colab/demo.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("STEPS = 650", "STEPS = 20").replace("The old ferry", "The <i> & ferry")
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "<span" in outputs and "&amp;" in outputs and "<i>" not in outputs
    assert outputs.count("image/png") == 2 and "model.safetensors" in outputs
