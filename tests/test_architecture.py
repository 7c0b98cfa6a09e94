"""Objectives and model families keep their particulars to themselves."""

import ast
import re
import subprocess
import sys

from helpers import ROOT
from jax_mlm.config.shipped import shipped_configs
from jax_mlm.hub.families.base import FAMILIES
from jax_mlm.objectives import OBJECTIVES

PACKAGE = ROOT / "jax_mlm"
KINDS = {kind: cls for kind, cls in OBJECTIVES.items() if cls.__module__.startswith("jax_mlm.")}


def files_outside(*packages):
    return [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in packages]


def test_no_code_outside_objectives_names_an_objective():
    modules, found = {cls.__module__ for cls in KINDS.values()}, []
    for path in files_outside("objectives"):
        # Two commands share their names with objectives, and so do one model family and a column of tagging files.
        allowed = {"cli/arguments.py": {"embed", "rerank"}, "hub/families/electra.py": {"electra"}}
        allowed["data/readers/conll.py"] = {"tag"}
        names = KINDS.keys() - allowed.get(path.relative_to(PACKAGE).as_posix(), set())
        for node in ast.walk(ast.parse(path.read_text())):
            named = isinstance(node, ast.Constant) and node.value in names
            if named or (isinstance(node, ast.ImportFrom) and node.module in modules):
                found.append(f"{path}:{node.lineno}")
    assert len(KINDS) >= 9 and not found


def test_no_text_outside_hub_names_a_family():
    config_names, found = re.compile("|".join(name for name in shipped_configs() if "_" in name)), []
    for path in files_outside("hub"):
        names = FAMILIES.keys() - (KINDS.keys() if "objectives" in path.parts else set())
        text = re.sub("(?i)colbert|Robertson", "", config_names.sub("", path.read_text()))
        found += [f"{path}: {name}" for name in re.findall("|".join(names), text, re.IGNORECASE)]
    assert len(FAMILIES) >= 6 and not found


def test_each_family_is_named_only_in_its_own_files():
    shared = [*(PACKAGE / "hub").glob("*.py"), PACKAGE / "hub/families/base.py"]
    constants = [node for path in shared for node in ast.walk(ast.parse(path.read_text()))]
    assert not [node.value for node in constants if isinstance(node, ast.Constant) and node.value in FAMILIES]


def test_training_imports_neither_search_nor_its_libraries():
    program = "import sys; from jax_mlm import train; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert "jax_mlm.training.trainer" in modules
    assert not [name for name in modules if name.startswith(("jax_mlm.search", "jax_mlm.evaluation", "bm25s"))]
