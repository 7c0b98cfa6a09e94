"""Lists the files that a path names, and reads the texts in each."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from fsspec.utils import glob_translate

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.readers.documents import INSTALL, KINDS, can_convert, converted_text
from jax_mlm.data.readers.fields import TEXT_NAMES, texts_of
from jax_mlm.data.readers.json_records import json_records
from jax_mlm.data.readers.plain import plain_documents
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import table_records
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path, as_path, walk

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_FORMATS = dict.fromkeys(["", "txt", "text", "md", "rst", "raw"], "text") | {"json": "json", "csv": "csv"}
_FORMATS |= dict.fromkeys(["jsonl", "ndjson", "jsonlines"], "jsonl") | dict.fromkeys(["tsv", "tab"], "tsv")
_FORMATS |= dict.fromkeys(["parquet", "pq"], "parquet")
_README = re.compile(r"(readme|license|licence|copying)(\.\w+)?")
_HIDDEN = re.compile(r"_success|__macosx|~\$.*|\..*")
INDEX_FILE = "jax_mlm_index.json"


def _extension(path: Path) -> str:
    stem, _, extension = _COMPRESSED.sub("", path.name.lower()).rpartition(".")
    return extension if stem and not extension.isdigit() else ""


def document_kind(path: Path) -> str | None:
    """The kind of markup that the file's name stands for, if any."""
    return KINDS.get(_extension(path))


def is_converted(path: Path, options: ReadOptions) -> bool:
    return bool(options.converts and not options.format and document_kind(path) and can_convert())


def _format_by_name(path: Path, options: ReadOptions) -> str | None:
    """Markdown counts as text, because it can be read without being converted."""
    if is_converted(path, options):
        return "text" if document_kind(path) == "Markdown" else "document"
    return _FORMATS.get(_extension(path))


def find_files(pattern: str, options: ReadOptions, any_extension: bool = False) -> tuple[list[Path], list[Path]]:
    """Lists a file, folder or glob in a fixed order. Returns the files to read, and the files that are left out."""
    path = as_path(pattern)
    if path.is_dir():
        return filter_data_files(walk(path), path, options, any_extension)
    if path.exists():
        return [path], []
    fixed = re.split(r"[*?[]", str(path))[0]
    root = Path(fixed.rpartition("/")[0] or "/")
    if fixed == str(path) or not root.is_dir():
        return [], []
    matches = re.compile(glob_translate(str(path)))
    depth = None if "**" in str(path) else len(path.parts) - len(root.parts)
    return filter_data_files([file for file in walk(root, depth) if matches.match(str(file))], root, options, True)


def filter_data_files(
    files: list[Path], root: Path, options: ReadOptions, any_extension: bool
) -> tuple[list[Path], list[Path]]:
    """Splits files into those to read and those to leave out. A run or an index inside a corpus is in neither list."""
    if saved := [file.parent for file in files if file.suffix == ".arrow" and (file.parent / "state.json").exists()]:
        raise InputError(f"{saved[0]} was written by save_to_disk, whose Arrow files are not read. Use to_parquet")
    records = (file for file in files if file.name in ("run.json", "stages.json"))
    runs = {file.parent for file in records if (file.parent / "config.yaml").exists()}
    ours = runs | {file.parent for file in files if file.name == INDEX_FILE}
    kept, left_out = list[Path](), list[Path]()
    for file in files:
        names = [part.lower() for part in file.relative_to(root).parts]
        about = any(_HIDDEN.fullmatch(name) or (options.skips_readmes and _README.fullmatch(name)) for name in names)
        if not any(file.is_relative_to(folder) for folder in ours):
            (kept if not about and (any_extension or _format_by_name(file, options)) else left_out).append(file)
    return kept, left_out


def format_of(file: File) -> str:
    kind = file.options.format or _format_by_name(file.path, file.options)
    if kind is None and file.options.converts and document_kind(file.path) in ("PDF", "Word"):
        file.refuse(INSTALL)
    if kind in (None, "text") and not file.options.format and not file.options.documents:
        return _format_by_content(file.preview())
    return kind or "text"


def read_records(file: File, form: str, wanted: Collection[str], only: str | None = None) -> Iterator[tuple[int, Any]]:
    """The numbered records. `wanted` is as for `table_records`, and `only` names the one column that is needed."""
    if form == "parquet":
        return _parquet_records(file, only)
    if form in ("csv", "tsv"):
        return table_records(file, form == "tsv", wanted)
    return json_records(file, by_line=form == "jsonl")


def read_texts(file: File, default_unit: str | None = None) -> Iterator[str]:
    """One string per record, empty ones too. For plain text, `default_unit` applies if `documents` is not set."""
    named = [name.casefold() for name in file.options.field_names]
    if (form := format_of(file)) not in ("text", "document"):
        return texts_of(file, read_records(file, form, named or TEXT_NAMES, (*named, "text")[0]))
    if (field := file.options.field) is not None and not (file.options.format or file.options.documents):
        raise InputError(f"{file.path} is read as plain text, which has no field {field!r}. Set data.format")
    unit = file.options.documents or default_unit
    # A command that answers line by line must keep a Markdown file's own lines.
    if is_converted(file.path, file.options) and (form == "document" or unit != "line"):
        text = converted_text(file, document_kind(file.path) or "")
        return iter([text] if unit == "file" else re.split("\n+" if file.options.documents == "line" else "\n\n", text))
    return (text for _, text in plain_documents(file, default_unit))


def _format_by_content(file: File) -> str:
    with (file.copy or file.path).open("rb") as stored:
        if stored.read(5) == b"PAR1\x15":
            return "parquet"
    first = next(iter(file.first_lines()), "")
    try:
        return "jsonl" if isinstance(json.loads(first), dict) else "text"
    except (ValueError, RecursionError):
        return "text"


def _parquet_records(file: File, only: str | None) -> Iterator[tuple[int, Any]]:
    import pyarrow  # Slow to import, and seldom needed.
    import pyarrow.parquet

    number, file.unit, start = 0, "row", file.stats.bytes_read
    with file.open() as (stream, stored):
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            # Other columns may be large (images, embeddings), so only the text column is read if it is known.
            columns = [name for name in table.schema_arrow.names if name.casefold() == only] or None
            classes = {} if only else _class_names(table.schema_arrow.metadata or {})
            for batch in table.iter_batches(batch_size=256, columns=columns):
                records = ({k: _plain(x, classes.get(k)) for k, x in row.items()} for row in batch.to_pylist())
                yield from enumerate(records, number + 1)
                number += len(batch)
                file.stats.bytes_read = start + stored.size * number // table.metadata.num_rows
        except (pyarrow.ArrowException, OSError, EOFError, UnicodeError) as error:
            if getattr(error, "errno", None):
                raise InputError(f"{file.path}: {error}") from error
            file.broken(number + 1, f"not Parquet, or cut short or damaged from here on ({error})")


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    """Hugging Face's data sets store labels as numbers, and their names beside the table."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    inner = {name: kind.get("feature", kind) for name, kind in features.items() if isinstance(kind, dict)}
    return {name: kind["names"] for name, kind in inner.items() if "names" in kind}


def _plain(value: Any, names: list[str] | None) -> Any:
    """A value as JSON would hold it. A label is its name, or None for Hugging Face's -1."""
    if isinstance(value, list):
        return [_plain(item, names) for item in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value
