import nbclient
import nbformat

from helpers import ROOT


def test_the_demo_runs(tmp_path):
    notebook = nbformat.read(ROOT / "colab/demo.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("STEPS = 1200", "STEPS = 20")
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "<span" in outputs and "image/png" in outputs and "unigram" in outputs
