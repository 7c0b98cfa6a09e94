"""Real English that every Python has: the language reference and the standard library's docstrings."""

import ast
import pathlib
import re
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator

MIN_CHARACTERS = 60
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


def python_documents() -> Iterator[str]:
    """Each distinct text once. Modules are parsed, not imported: importing some of them has side effects."""
    seen = set()
    for text in (*_topics(), *_docstrings()):
        # Remove repeated spaces and lines of dashes, which are easy to predict and teach no language.
        text = " ".join(re.sub(r"([-=*~+|_])(?:\s*[-=*~+|_]){3,}", " ", text).split())
        if len(text) >= MIN_CHARACTERS and text not in seen:
            seen.add(text)
            yield text


def _topics() -> Iterator[str]:
    from pydoc_data.topics import topics

    # Topics share paragraphs. Splitting them lets the copies be removed, so no held-out text is also trained on.
    for name in sorted(topics):
        yield from topics[name].split("\n\n")


def _docstrings() -> Iterator[str]:
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    for entry in sorted(entry for entry in root.iterdir() if entry.name not in _LEFT_OUT):
        for path in sorted(entry.rglob("*.py")) if entry.is_dir() else [entry]:
            if path.suffix == ".py" and not _LEFT_OUT.intersection(path.relative_to(root).parts):
                yield from _file_docstrings(path)


def _file_docstrings(path: pathlib.Path) -> Iterator[str]:
    try:
        with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
            pending: list[ast.AST] = [ast.parse(file.read())]
    except (SyntaxError, ValueError, OSError):
        return
    for node in pending:
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            docstring = ast.get_docstring(node) or ""
            yield docstring.encode(errors="ignore").decode()  # A few hold surrogates, which are not valid Unicode.
        pending += [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt)]
