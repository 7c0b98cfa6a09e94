"""Lists the files that a path names, and says why each of the others is left out."""

import os
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from fsspec.utils import glob_translate

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.readers.files import extension_of, format_by_name
from jax_mlm.data.readers.ignored import owners_files
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, as_path, is_remote, read_json, walk

INDEX_FILE = "jax_mlm_index.json"
_README = re.compile(r"(readme|license|licence|copying)(\.\w+)?")
_HIDDEN = re.compile(r"_success|__macosx|~\$.*|\..*")
# A file with one of these names, and with its JSON keys, marks the folder of a run.
_RUN_KEYS = {"run.json": {"format", "sources"}, "stages.json": {"format", "stages"}}


class Listing(NamedTuple):
    files: list[Path]
    left_out: dict[Path, str]  # The reason for each file, or for a whole folder.

    @property
    def notes(self) -> list[str]:
        reasons = Counter(self.left_out.values())
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
        return [f"files or folders left out: {counts}"] if counts else []


def find_files(pattern: str, options: ReadOptions, any_extension: bool = False) -> Listing:
    """Lists a file, folder or glob in a fixed order."""
    path = as_path(pattern)
    if path.is_dir():
        return data_files(_below(path, None, options), path, options, any_extension)
    if path.exists():
        return Listing([path], {})
    before_wildcard = re.split(r"[*?[]", str(path))[0]
    root = Path(before_wildcard.rpartition("/")[0] or "/")
    if before_wildcard == str(path) or not root.is_dir():
        return Listing([], {})
    glob = re.compile(glob_translate(str(path)))
    depth = None if "**" in str(path) else len(path.parts) - len(root.parts)
    files, left_out = _below(root, depth, options)
    matching = [file for file in files if glob.match(str(file))]
    missed = {entry: reason for entry, reason in left_out.items() if glob.match(str(entry)) or entry.is_dir()}
    return data_files(Listing(matching, missed), root, options, any_extension=True)


def _below(root: Path, depth: int | None, options: ReadOptions) -> Listing:
    if is_remote(root):
        return Listing(walk(root, depth), {})
    if options.skips_ignored:
        return Listing(*owners_files(root, depth))
    files = walk(root, depth)
    broken = {file: "broken links or special files" for file in files if not os.path.isfile(file)}
    return Listing([file for file in files if file not in broken], broken)


def data_files(candidates: Listing, root: Path, options: ReadOptions, any_extension: bool) -> Listing:
    """Leaves out of `candidates` the files that are hidden, are about the data, are ours, or have no known format."""
    for file in candidates.files:
        if file.suffix == ".arrow" and (file.parent / "state.json").exists():
            raise InputError(
                f"{file.parent} was written by save_to_disk, whose Arrow files are not read. Use to_parquet"
            )
    our_folders = {file.parent for file in candidates.files if _marks_our_folder(file)}
    listing = Listing([], dict(candidates.left_out))
    for file in candidates.files:
        names = file.relative_to(root).parts
        hidden = [place for place, name in enumerate(names) if _HIDDEN.fullmatch(name.lower())]
        is_readme = any(_README.fullmatch(name.lower()) for name in names)
        enclosing = [folder for folder in our_folders if file.is_relative_to(folder)]
        if hidden:
            listing.left_out[root.joinpath(*names[: hidden[0] + 1])] = "hidden"
        elif enclosing:
            listing.left_out[min(enclosing)] = "runs or indexes"
        elif options.skips_readmes and is_readme:
            listing.left_out[file] = "READMEs or licences"
        elif any_extension or format_by_name(file, options):
            listing.files.append(file)
        else:
            listing.left_out[file] = f".{extension_of(file)}"
    return listing


def _marks_our_folder(file: Path) -> bool:
    """Other programs write a run.json too, so its keys decide."""
    if file.name in _RUN_KEYS and not str(file).startswith("hf:"):
        with suppress(InputError, TypeError):
            return _RUN_KEYS[file.name] <= set(read_json(file))
    return file.name == INDEX_FILE
