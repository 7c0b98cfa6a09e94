"""Keeps what we store of a text no more readable than the files that it came from."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path

from jax_mlm.utils.storage import is_remote


def are_private(sources: Iterable[os.PathLike], destination: os.PathLike) -> bool:
    """Whether some user who can reach `destination` may not read all of `sources`. A bucket has rules of its own."""
    if is_remote(destination):
        return False
    files = [Path(source).resolve() for source in sources if not is_remote(source) and os.path.exists(source)]
    folders = {folder for file in files for folder in file.parents} - set(Path(destination).resolve().parents)
    hidden = any(not folder.stat().st_mode & stat.S_IXOTH for folder in folders)
    return hidden or any(not file.stat().st_mode & stat.S_IROTH for file in files)


def make_private(path: os.PathLike) -> None:
    """Lets only the owner read a file, or a folder and all that is in it."""
    for entry in (Path(path), *Path(path).rglob("*")):
        try:
            entry.chmod(entry.stat().st_mode & stat.S_IRWXU)
        except (FileNotFoundError, PermissionError):  # Another writer has removed its draft, or owns the file.
            continue


def protect(folder: os.PathLike, sources: Iterable[os.PathLike]) -> None:
    """Makes `folder` private if its `sources` are. Call it before writing there, and again for the new files."""
    if are_private(sources, folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        make_private(folder)
