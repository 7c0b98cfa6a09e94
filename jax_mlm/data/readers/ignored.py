"""Lists a folder as its owner sees it: without what git ignores, installed packages, or links that lead outside."""

import os
import shutil
import subprocess
from collections.abc import Iterable
from typing import Any

from jax_mlm.utils.storage import Path, as_path

IGNORED = "ignored by git"
_LINKS = "links that lead outside or nowhere, or to a folder"
_RULE_FILES = (".git/info/exclude", ".gitignore", ".ignore")  # A later one wins, and so does a deeper one.
_DEPENDENCIES = ("node_modules", "bower_components", "site-packages", "dist-packages", "__pycache__")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")

Rules = list[tuple[Path, Any]]  # Folders with their patterns, from the top down.


def owners_files(root: Path, depth: int | None) -> tuple[list[Path], dict[Path, str]]:
    """The files down to `depth` levels below `root`, and why each other file or whole folder is left out."""
    files: list[Path] = []
    left_out: dict[Path, str] = {}

    def visit(folder: Path, rules: Rules, level: int) -> None:
        rules = rules + _rules_in(folder)
        for child in sorted(folder.iterdir()):
            if reason := _why_left_out(child, rules):
                left_out[child] = reason
            elif os.path.islink(child) or os.path.isfile(child):
                files.append(child)
            elif child.is_dir() and level != depth:
                visit(child, rules, level + 1)

    visit(root, _inherited_rules(root), 1)
    listed = {os.path.realpath(file) for file in files if not os.path.islink(file)}
    left_out |= {file: _LINKS for file in files if os.path.realpath(file) not in listed}
    return [file for file in files if file not in left_out], left_out


def _why_left_out(path: Path, rules: Rules) -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if os.path.exists(path) and not os.access(path, os.R_OK):
        return "that you may not read"
    if path.name in _DEPENDENCIES or any(os.path.exists(path / mark) for mark in _ENVIRONMENT_MARKS):
        return "with installed packages"
    return IGNORED if _is_ignored(path, rules) else None


def _is_ignored(path: Path, rules: Rules) -> bool:
    ending = "/" if path.is_dir() else ""
    for folder, patterns in reversed(rules):
        ignored = patterns.check_file(f"{path.relative_to(folder)}{ending}").include
        if ignored is not None:  # None means that no pattern matches.
            return ignored
    return False


def _rules_in(folder: Path) -> Rules:
    files = [folder / name for name in _RULE_FILES]
    if os.path.exists(folder / ".git"):
        files.insert(0, _users_rule_file())
    return _read_rules(folder, files)


def _users_rule_file() -> Path:
    """What the user ignores in every repository. The repository's own config is not read, as it may be a stranger's."""
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
    if not shutil.which("git"):
        return as_path(default)
    command = ["git", "config", "--global", "--includes", "--path", "core.excludesFile"]
    configured = subprocess.run(command, capture_output=True, text=True, cwd="/").stdout.strip()
    return as_path(configured or default)


def _read_rules(folder: Path, files: Iterable[Path]) -> Rules:
    from pathspec import GitIgnoreSpec

    texts = (file.read_bytes().decode("utf-8-sig", "surrogateescape") for file in files if os.path.isfile(file))
    return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _inherited_rules(root: Path) -> Rules:
    """Those of the repository around `root`. If it ignores all of `root`, the user has chosen to read that anyway."""
    folders = [root, *root.parents]
    top = next((place for place, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    rules = [rule for folder in reversed(folders[1 : top + 1]) for rule in _rules_in(folder)]
    return [] if _is_ignored(root, rules) else rules
