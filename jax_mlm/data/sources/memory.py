"""Data that a Python program holds: records, an Arrow table, a pandas frame or a `datasets.Dataset`.

It is saved as a file, and then read like any other source. The file's name is a hash of its content. So the same data
finds its cached tokens again, and its run can be resumed and evaluated later.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from jax_mlm.utils import InputError, one_line, require
from jax_mlm.utils.privacy import make_private
from jax_mlm.utils.storage import Path, is_remote

FOLDER = "sources"
_SAVED = re.compile(rf"/{FOLDER}/[0-9a-f]{{20}}\.(parquet|jsonl)$")


def saved_sources(value: Any, cache: Path, key: str) -> Any:
    """The `value` of the setting `key`, with a path in place of all data in memory."""
    if _is_table(value) or _is_list_of_records(value):
        return _save(value, cache / FOLDER, key)
    advice = 'Give records, as in [{"text": ...}, ...]'
    require(not hasattr(value, "tolist"), f"{key} is a single column. {advice}")
    if isinstance(value, list | tuple):
        are_texts = any(_is_prose(item) for item in value)
        require(not are_texts, f"{key} takes a list of strings for paths, and these are texts. {advice}")
        return [saved_sources(item, cache, key) for item in value]
    if isinstance(value, Mapping):
        if "path" in value:
            return {**value, "path": saved_sources(value["path"], cache, key)}
        is_splits = any(_is_table(split) for split in value.values())
        require(not is_splits, f"{key} holds the splits {', '.join(map(str, value))}. Give one of them")
        is_columns = all(isinstance(column, list) for column in value.values())
        require(not is_columns, f"{key} is a dictionary of columns. {advice}")
    return value


def was_in_memory(path: str) -> bool:
    return _SAVED.search(path) is not None


def _is_prose(value: Any) -> bool:
    """Whether a string reads like a sentence, and names no file."""
    if not isinstance(value, str) or value.count(" ") < 3:
        return False
    has_extension = os.path.splitext(value)[1][1:].isalnum()
    return not (has_extension or value.startswith(("/", "~")) or "://" in value or os.path.exists(value))


def _is_table(value: Any) -> bool:
    """It goes by what the object can do, so that neither pandas nor datasets has to be installed."""
    return hasattr(value, "to_parquet") or hasattr(value, "to_batches")


def _is_list_of_records(value: Any) -> bool:
    """A dictionary with a `path` and no `text` describes a source, and is not a record."""
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], Mapping):
        return False
    return "path" not in value[0] or "text" in value[0]


def _save(data: Any, folder: Path, key: str) -> str:
    if hasattr(data, "with_transform") and getattr(data, "format", {}).get("type") == "custom":
        data = list(data)  # A Dataset applies its transform to the rows that it gives, but not to those that it saves.
    folder.mkdir(parents=True, exist_ok=True)
    is_table = _is_table(data)
    suffix = ".parquet" if is_table else ".jsonl"
    with tempfile.TemporaryDirectory(dir=None if is_remote(folder) else folder) as scratch:
        draft = Path(scratch) / f"draft{suffix}"
        try:
            if is_table:
                _write_table(data, draft)
            else:
                _write_records(data, draft)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"{key}: the data cannot be saved as a file ({one_line(error)})") from error
        make_private(draft)  # Nobody has chosen to share this data.
        with draft.open("rb") as file:
            name = hashlib.file_digest(file, "sha256").hexdigest()[:20]  # type: ignore[arg-type]
        path = folder / f"{name}{suffix}"
        if path.exists():
            return str(path)
        if is_remote(folder):
            draft.copy(path)
        else:
            draft.replace(path)
    return str(path)


def _write_records(records: Sequence[Any], path: Path) -> None:
    with path.open("w") as file:
        for number, record in enumerate(records, 1):
            require(isinstance(record, Mapping), f"record {number} is not a dictionary")
            file.write(json.dumps(dict(record), default=_plain_value) + "\n")


def _plain_value(value: Any) -> Any:
    """What JSON can hold in place of a NumPy value or a date."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"a record holds a {type(value).__name__}")


def _write_table(table: Any, path: Path) -> None:
    import pyarrow.parquet

    if hasattr(table, "iloc"):  # A pandas frame, whose index is not data.
        table.rename(columns=str).to_parquet(str(path), index=False)
    elif hasattr(table, "to_parquet"):  # A Dataset, which stores the names of its classes too.
        table.to_parquet(str(path))
    else:
        pyarrow.parquet.write_table(table, str(path))
