import importlib.metadata
import io
import subprocess
import sys

import numpy as np
import pytest
from rich.console import Console
from rich.progress import Progress

from helpers import ROOT, arguments, assert_close, settings
from jax_mlm import __version__, load
from jax_mlm.cli.display import Bars
from jax_mlm.cli.main import main
from jax_mlm.config.shipped import shipped_configs


def test_train_and_prepare_print_their_results(run_json, finished, corpus):
    overrides = arguments(settings(corpus, finished.folder))
    trained = run_json("train", *overrides)
    prepared = run_json("prepare", "modern_tiny", *overrides)
    assert trained["validation"] == finished.metrics
    assert "[MASK]" in trained["examples"][0]["text"]
    encodings = load(finished).tokenizer.encode_batch(corpus.read_text().split("\n"), add_special_tokens=False)
    assert prepared["tokens"] + prepared["validation"]["tokens"] == sum(map(len, encodings))
    assert prepared["documents"] + prepared["validation"]["documents"] == 150


def test_fill_and_embed(run_json, finished, tmp_path):
    model = load(finished)
    [[printed]] = run_json("fill", finished.folder, "--top-k", 1, "The [MASK].")
    assert printed["token"] == model.fill("The [MASK].")[0][0].token
    (tmp_path / "a.csv").write_text("id;text\n1;The cat\n2;\n3;The dog\n")
    expected = model.embed(["The cat", "", "The dog"])
    printed = run_json("embed", finished.folder, "--input", tmp_path / "a.csv")
    assert [row["id"] for row in printed] == ["1", "2", "3"]
    assert_close(np.array([row["vector"] for row in printed]), expected)
    assert run_json("embed", finished.folder, "The cat", "", "The dog", "--output", tmp_path / "v.npy")["texts"] == 3
    assert_close(np.load(tmp_path / "v.npy"), expected)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "train.step=1"], "train.steps"),
        (["train", "data.train=absent.txt"], "absent.txt: no such file"),
        (["train", "mesh.fsdp=3"], "must divide"),
        (["train", "data.tokenizer=absent.json"], "absent.json"),
        (["fill", "./absent", "[MASK]"], "no such file or folder"),
        (["plan", "--target", "v9"], "v5e-64"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(words) == 2
    out, err = capsys.readouterr()
    assert not out
    assert message in err


def test_the_help_of_train_lists_the_configs_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "train.py", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "pydantic"}
    unwrapped = "".join(done.stdout.split())
    for name, path in shipped_configs().items():
        comment = path.read_text().splitlines()[0]
        assert comment.startswith("# "), f"{name} needs a comment in its first line"
        assert name + "".join(comment[2:].split()) in unwrapped


@pytest.mark.parametrize(("installed", "expected"), [(True, "jax-mlm 1.2.3"), (False, f"jax-mlm {__version__}")])
def test_version(installed, expected, monkeypatch, capsys):
    def version(name):
        if not installed:
            raise importlib.metadata.PackageNotFoundError(name)
        return {"jax-mlm": "1.2.3"}[name]

    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert expected in capsys.readouterr().out


def test_notes_are_not_read_as_markup():
    console = Console(file=io.StringIO())
    Bars(Progress(console=console)).note("[/bold] [MASK] :smile:")
    assert console.file.getvalue() == "[/bold] [MASK] :smile:\n"
