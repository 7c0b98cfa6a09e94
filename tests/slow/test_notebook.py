"""The demo and its installer. COLAB_PYTHON names an interpreter that has Colab's packages and not ours."""

import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import nbclient
import nbformat
import pytest

from helpers import ROOT

NOTEBOOK = ROOT / "colab/demo.ipynb"


def demo(source):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("STEPS = 650", "STEPS = 20").replace("The old ferry", "The <i> & ferry")
        cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {str(source)!r}")
    return notebook


def archive_of_the_project(path):
    with tarfile.open(path, "w:gz") as archive:
        for name in ("pyproject.toml", "constraints.txt", "README.md", "colab", "configs", "jax_mlm"):
            archive.add(ROOT / name, f"jax_mlm-main/{name}")
    return path


def test_the_demo_runs_with_no_restart_and_shows_markup_as_text(tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    notebook = demo(archive_of_the_project(tmp_path / "project.tar.gz"))
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy, matplotlib  # As Colab does when it starts."))
    client = nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.create_kernel_manager().kernel_spec.argv[0] = os.environ.get("COLAB_PYTHON", sys.executable)
    client.execute(cleanup_kc=True)
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    assert "<span" in outputs and "&amp;" in outputs and "<i>" not in outputs
    assert outputs.count("image/png") == 2 and "model.safetensors" in outputs and ".txt, characters" in outputs
    assert "by cross-validation" in outputs and "trained: " in outputs
    assert ("Installing for the CPU" in outputs) == ("COLAB_PYTHON" in os.environ)


def test_the_demo_is_saved_with_small_outputs_that_name_no_folder_of_a_machine():
    cells = [cell for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"]
    assert len(cells[0].source.splitlines()) <= 20
    assert all(cell.outputs for cell in cells[1:])
    printed = "".join(output.get("text", "") for cell in cells for output in cell.outputs)
    assert re.findall(r"(?:^|\s)/\w+/\S*", printed) == []
    assert NOTEBOOK.stat().st_size < 150_000


def test_the_first_cell_clones_a_git_url_and_runs_its_installer(tmp_path, monkeypatch, capsys):
    repository = tmp_path / "repository"
    (repository / "colab").mkdir(parents=True)
    (repository / "colab/install.py").write_text("print('Installing as', __name__)")
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    exec(demo(repository.as_uri()).cells[1].source, {})
    assert capsys.readouterr().out == "Installing as __main__\n"


def run_installer(monkeypatch, packages, gpu=False):
    """Runs it on a make-believe runtime that has these packages too, and gives the commands that it started."""
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    versions.pop("libtpu", None)
    installed = [SimpleNamespace(name=name, version=version) for name, version in (versions | packages).items()]
    commands = []

    def record(command, **options):
        commands.append(" ".join(command))
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(importlib.metadata, "distributions", lambda: installed)
    monkeypatch.setattr(shutil, "which", lambda name: gpu)
    monkeypatch.setattr(subprocess, "run", record)
    runpy.run_path(str(ROOT / "colab/install.py"), run_name="__main__")
    return commands


@pytest.mark.parametrize(
    ("package", "gpu", "jax"),
    [
        ("jax-cuda12-plugin", False, "jax"),
        ("jax-cuda12-plugin", True, "jax[cuda12]"),
        ("jax-cuda13-plugin", True, "jax[cuda13]"),
        ("libtpu", False, "jax[tpu]"),
    ],
)
def test_each_kind_of_runtime_gets_its_own_build_of_the_oldest_allowed_jax(package, gpu, jax, monkeypatch):
    [requirement] = (line for line in importlib.metadata.requires("jax-mlm") if line.startswith("jax<"))
    oldest = requirement.rpartition(">=")[2]
    commands = run_installer(monkeypatch, {package: "0.7.2"}, gpu)
    [install] = (command for command in commands if "pip install" in command)
    assert install.endswith(f"[search,documents] {jax}=={oldest}")
    assert any(f"uninstall --yes {package}" in command for command in commands) == (jax == "jax")


def test_a_restart_is_asked_for_when_a_loaded_library_was_replaced(monkeypatch):
    with pytest.raises(SystemExit, match=r"replaced numpy\. Choose Runtime > Restart"):
        run_installer(monkeypatch, {"numpy": "99.0"})
