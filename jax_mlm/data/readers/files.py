"""Tells a file's format, and reads its texts or records."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from jax_mlm.data.config import ReadOptions
from jax_mlm.data.readers import fasta
from jax_mlm.data.readers.documents import INSTALL, KINDS, can_convert, converted_text
from jax_mlm.data.readers.fields import ID_NAMES, TEXT_NAMES, TITLE, Text, texts_of
from jax_mlm.data.readers.json_records import json_records
from jax_mlm.data.readers.plain import plain_documents
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import table_records
from jax_mlm.utils import InputError
from jax_mlm.utils.storage import Path

_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_EXTENSIONS = {
    "text": ("", "txt", "text", "md", "rst", "raw"),
    "json": ("json",),
    "jsonl": ("jsonl", "ndjson", "jsonlines"),
    "csv": ("csv",),
    "tsv": ("tsv", "tab"),
    "parquet": ("parquet", "pq"),
    "fasta": fasta.EXTENSIONS,
}
_HEADER_NAMES = (*TEXT_NAMES, "sequence")
_FORMATS = {extension: form for form, extensions in _EXTENSIONS.items() for extension in extensions}


def extension_of(path: Path) -> str:
    stem, _, extension = _COMPRESSED.sub("", path.name.lower()).rpartition(".")
    return extension if stem and not extension.isdigit() else ""


def document_kind(path: Path) -> str | None:
    """The kind of markup that the file's name stands for, if any."""
    return KINDS.get(extension_of(path))


def is_converted(path: Path, options: ReadOptions) -> bool:
    return bool(options.converts and not options.format and document_kind(path) and can_convert())


def format_by_name(path: Path, options: ReadOptions) -> str | None:
    """Markdown counts as text, because it can be read without being converted."""
    if is_converted(path, options):
        return "text" if document_kind(path) == "Markdown" else "document"
    return _FORMATS.get(extension_of(path))


def format_of(file: File) -> str:
    kind = file.options.format or format_by_name(file.path, file.options)
    if kind is None and file.options.converts and document_kind(file.path) in ("PDF", "Word"):
        file.refuse(INSTALL)
    if kind in (None, "text") and not file.options.format and not file.options.documents:
        return _format_by_content(file.preview())
    return kind or "text"


def read_records(
    file: File, form: str, header_names: Collection[str], only: Sequence[str] = ()
) -> Iterator[tuple[int, Any]]:
    """The numbered records. A table's header is recognised by the lower-case `header_names`.

    If a Parquet file has the columns `only`, its other columns are not read.
    """
    if form == "parquet":
        return _parquet_records(file, only)
    if form == "fasta":
        file.refuse("FASTA holds single sequences with no labels. Save the examples as a table, such as CSV")
    if form in ("csv", "tsv"):
        return table_records(file, form == "tsv", header_names)
    return json_records(file, by_line=form == "jsonl")


def read_texts(file: File, default_unit: str | None = None) -> Iterator[str]:
    """One string per record, empty ones too. For plain text, `default_unit` applies if `documents` is not set."""
    return (record.text for record in read_texts_with_ids(file, default_unit))


def read_texts_with_ids(file: File, default_unit: str | None = None) -> Iterator[Text]:
    """Like `read_texts`. A file that is one text has its path as the id."""
    options = file.options
    form = format_of(file)
    if form == "fasta":
        return fasta.fasta_records(file)
    if form not in ("text", "document"):
        named = [name.casefold() for name in options.field_names]
        return texts_of(file, read_records(file, form, named or _HEADER_NAMES, only=named or ["text"]))
    if options.field is not None and not (options.format or options.documents or options.joins_fields):
        raise InputError(f"{file.path} is read as plain text, which has no field {options.field!r}. Set data.format")
    unit = options.documents or default_unit
    texts: Iterable[str]
    # A command that answers line by line must keep a Markdown file's own lines.
    if is_converted(file.path, options) and (form == "document" or unit != "line"):
        texts = _converted_documents(file, unit)
    else:
        texts = (text for _, text in plain_documents(file, default_unit))
    text_id = file.printable_path if unit == "file" else None
    return (Text(text, text_id) for text in texts)


def _converted_documents(file: File, unit: str | None) -> list[str]:
    """The whole text, its lines if the user asks for those, or else its paragraphs."""
    text = converted_text(file, document_kind(file.path) or "")
    if unit == "file":
        return [text]
    if file.options.documents == "line":
        return re.split("\n+", text)
    return text.split("\n\n")


def _format_by_content(file: File) -> str:
    with (file.copy or file.path).open("rb") as stored:
        if stored.read(5) == b"PAR1\x15":  # Parquet's magic number, and the first byte of a page's header.
            return "parquet"
    first, second = file.first_two_lines()
    if fasta.START.match(f"{first}\n{second}"):
        return "fasta"
    if fasta.OTHER_ALIGNMENT.match(first):
        file.refuse("Stockholm and Clustal alignments are not read. Convert it to FASTA, A2M or A3M")
    try:
        return "jsonl" if isinstance(json.loads(first), dict) else "text"
    except (ValueError, RecursionError):
        return "text"


def _parquet_records(file: File, only: Sequence[str]) -> Iterator[tuple[int, Any]]:
    import pyarrow  # Slow to import, and seldom needed.
    import pyarrow.parquet

    file.unit = "row"
    rows_read = 0
    bytes_before = file.stats.bytes_read
    with file.open() as (stream, stored):
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = _columns_to_read(table.schema_arrow.names, only)
            classes = {} if only else _class_names(table.schema_arrow.metadata or {})
            for batch in table.iter_batches(batch_size=256, columns=columns):
                for row in batch.to_pylist():
                    rows_read += 1
                    yield rows_read, {name: _plain(value, classes.get(name)) for name, value in row.items()}
                file.stats.bytes_read = bytes_before + stored.size * rows_read // table.metadata.num_rows
        except (pyarrow.ArrowException, OSError, EOFError, UnicodeError) as error:
            if getattr(error, "errno", None):  # The system failed to read it, so the file itself may be sound.
                raise InputError(f"{file.path}: {error}") from error
            file.broken(rows_read + 1, f"not Parquet, or cut short or damaged from here on ({error})")


def _columns_to_read(names: Sequence[str], only: Sequence[str]) -> list[str] | None:
    """Other columns may be large (images, embeddings), so they are not read if the text's are known. None is all."""
    by_folded_name = {name.casefold(): name for name in names}
    if not only or any(name not in by_folded_name for name in only):
        return None
    return [name for folded, name in by_folded_name.items() if folded in (*only, *ID_NAMES, TITLE)]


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
