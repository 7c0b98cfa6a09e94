"""Keeps the allowed versions equal to those that CI runs.

    python .ci/versions.py oldest    prints each direct dependency at its lower bound, for `pip install -r`
    python .ci/versions.py newest    prints each direct dependency at its upper bound
    python .ci/versions.py indirect  prints constraints.txt for the environment that runs this script

To allow a newer release, raise its bound in pyproject.toml. Then install the package alone in a new Python 3.12
environment, write constraints.txt from there, and run CI.
"""

import importlib.metadata
import re
import sys
import tomllib
from pathlib import Path

HEADER = """\
# The newest versions of our indirect dependencies that CI has run. Install with `-c constraints.txt`, and no later
# release of them can break the install. An accelerator's libraries are not here: jax chooses those.
# `python .ci/versions.py indirect` writes this file."""


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def bounds() -> dict[str, tuple[str, str]]:
    """The oldest and newest allowed version of each direct dependency."""
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
    found = {}
    for requirement in project["dependencies"]:
        match = re.fullmatch(r"([\w.-]+)(?:\[\w+\])?(?:==([\d.]+)|>=([\d.]+),<=([\d.]+))(?:;.*)?", requirement)
        if match is None:
            sys.exit(f"pyproject.toml must bound {requirement!r} as ==VERSION or as >=OLDEST,<=NEWEST")
        name, only, oldest, newest = match.groups()
        found[normalised(name)] = only or oldest, only or newest
    return found


def main(which: str) -> None:
    direct = bounds()
    if which == "indirect":
        installed = {normalised(package.name): package.version for package in importlib.metadata.distributions()}
        names = sorted(installed.keys() - {*direct, "jax-mlm", "jaxlib", "pip"})  # jax decides jaxlib's version.
        print(HEADER, *(f"{name}<={installed[name]}" for name in names), sep="\n")
    else:
        end = ["oldest", "newest"].index(which)
        print(*(f"{name}=={versions[end]}" for name, versions in direct.items()), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
