"""The default install, which lacks the extra `search`."""

import subprocess
import sys

import pytest

from helpers import ROOT, write_records
from jax_mlm import InputError, build_index, load, open_index
from jax_mlm.cli.main import main
from jax_mlm.search.keywords import TermWeights
from jax_mlm.search.retrieval import as_passages, keyword_search, search
from jax_mlm.utils import Silent

MODULES = ("bm25s", "Stemmer", "anyascii", "py3langid", "semantic_text_splitter", "faiss", "pathspec")
INSTALL = r"needs the extra `search`: pip install 'jax-mlm\[search\]'"
DOCUMENTS = {"cat": "The cat purrs.", "owl": "The owl hoots."}


def block_the_extra(monkeypatch):
    for name in MODULES:
        monkeypatch.setitem(sys.modules, name, None)


def test_every_module_that_searches_or_runs_a_command_imports():
    program = f"""
import sys
sys.modules.update(dict.fromkeys({MODULES}))
import jax_mlm.cli, jax_mlm.search
from jax_mlm.utils import import_submodules
import_submodules("jax_mlm.search")
import_submodules("jax_mlm.cli")
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_a_model_is_used_and_scored(finished, run_json, monkeypatch):
    block_the_extra(monkeypatch)
    assert run_json("fill", finished.folder, "The [MASK].")
    assert run_json("embed", finished.folder, "The cat.")
    assert run_json("evaluate", finished.folder)["task"] == "language"
    results = search(load(finished), {"query": "The owl hoots."}, DOCUMENTS.items(), 2, Silent())
    assert list(results["query"]) == ["owl", "cat"]


def test_what_needs_the_extra_names_its_install_command(finished, beir, tmp_path, monkeypatch, capsys):
    source = write_records(tmp_path / "a.jsonl", list(DOCUMENTS.values()))
    build_index(finished, source, tmp_path / "index")
    block_the_extra(monkeypatch)
    index = open_index(tmp_path / "index")
    assert index.search("The owl hoots.", mode="dense")[0].text == "The owl hoots."
    for call in (
        lambda: index.search("owl"),
        lambda: build_index("bm25", source, tmp_path / "new"),
        lambda: keyword_search({"query": "owl"}, DOCUMENTS.items(), 2, Silent()),
        lambda: list(as_passages(DOCUMENTS.items(), load(finished).pretrained)),
        lambda: TermWeights(list(DOCUMENTS.values()), "english"),
    ):
        with pytest.raises(InputError, match=INSTALL):
            call()
    assert main(["evaluate", "bm25", f"data.validation={beir}"]) == 2
    assert capsys.readouterr().err.endswith("pip install 'jax-mlm[search]'\n")
