"""The demo, from its first cell. COLAB_PYTHON names an interpreter that has Colab's packages and not ours."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import nbclient
import nbformat
import pytest

from helpers import ROOT


def demo(source):
    notebook = nbformat.read(ROOT / "colab/demo.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("STEPS = 650", "STEPS = 20").replace("The old ferry", "The <i> & ferry")
        cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {str(source)!r}")
    return notebook


def test_the_demo_runs_with_no_restart_and_shows_markup_as_text(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    notebook = demo(ROOT)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy, matplotlib  # As Colab does when it starts."))
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.create_kernel_manager().kernel_spec.argv[0] = os.environ.get("COLAB_PYTHON", sys.executable)
    client.execute(cleanup_kc=True)
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "<span" in outputs and "&amp;" in outputs and "<i>" not in outputs
    assert outputs.count("image/png") == 2 and "model.safetensors" in outputs and ".txt, characters" in outputs
    assert ("Installing for the CPU" in outputs) == ("COLAB_PYTHON" in os.environ)


def first_cell(monkeypatch, packages, gpu=False, source="jax_mlm.whl"):
    """Runs it on a make-believe runtime, and gives the commands that it started."""
    commands = []
    installed = {found.name: found.version for found in importlib.metadata.distributions()}
    installed = {name: version for name, version in installed.items() if name not in ("jax-mlm", "libtpu")} | packages
    found = [SimpleNamespace(name=name, version=version) for name, version in installed.items()]
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: found)
    monkeypatch.setattr(shutil, "which", lambda name: gpu)
    done = SimpleNamespace(returncode=0)
    monkeypatch.setattr(subprocess, "run", lambda command, **options: commands.append(" ".join(command)) or done)
    exec(demo(source).cells[1].source, {})
    return commands


@pytest.mark.parametrize(
    ("package", "gpu", "wanted"),
    [
        ("jax-cuda12-plugin", False, "jax"),
        ("jax-cuda12-plugin", True, "jax[cuda12]"),
        ("jax-cuda13-plugin", True, "jax[cuda13]"),
        ("libtpu", False, "jax[tpu]"),
    ],
)
def test_each_kind_of_runtime_gets_its_own_build_of_the_oldest_allowed_jax(package, gpu, wanted, monkeypatch):
    [oldest] = (line for line in importlib.metadata.requires("jax-mlm") if line.startswith("jax<"))
    commands = first_cell(monkeypatch, {package: "0.7.2"}, gpu)
    [install] = (command for command in commands if "pip install" in command)
    assert install.endswith(f"jax_mlm.whl {wanted}=={oldest.rpartition('>=')[2]}")
    assert any(f"uninstall --yes {package}" in command for command in commands) == (wanted == "jax")


def test_a_git_url_may_name_a_branch(monkeypatch):
    clone, checkout, _ = first_cell(monkeypatch, {}, source="ssh://git@localhost/jax_mlm.git@fix/one")
    assert clone.startswith("git clone ssh://git@localhost/jax_mlm.git /") and checkout.endswith("checkout fix/one")


def test_a_restart_is_asked_for_when_a_loaded_library_was_replaced(monkeypatch):
    with pytest.raises(SystemExit, match=r"replaced numpy\. Choose Runtime > Restart"):
        first_cell(monkeypatch, {"numpy": "99.0"})
