"""JSON lines, which may have any size, and JSON files, which are read whole."""

import json
from collections.abc import Iterator
from typing import Any

from jax_mlm.data.readers.fields import TEXT_NAMES
from jax_mlm.data.readers.streams import File, UnreadableFileError
from jax_mlm.utils import MAX_RECORD, InputError

MAX_METADATA = 200  # In characters. A longer string beside a list may itself be the text.
_TOO_DEEP = "nested past the limit of about 1,000 levels"
_SAVE_AS_LINES = "save it as JSON lines, with one record on each line"
_DECODER = json.JSONDecoder(strict=False)  # This accepts raw tabs inside strings.


def json_records(file: File, by_line: bool) -> Iterator[tuple[int, Any]]:
    """Yields each record with its number. Files are often misnamed, so their first lines may overrule `by_line`."""
    first, second = file.first_two_lines()
    if first.startswith("[") or first == "{":
        return _whole_file(file)
    if by_line or (first.endswith("}") and second.startswith("{")):
        return _lines(file)
    return _whole_file(file)


def _lines(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        try:
            if line and not line.isspace():
                yield number, _DECODER.decode(line)
        except RecursionError:
            file.broken(number, _TOO_DEEP)
        except ValueError as error:
            file.broken(number, f"not valid JSON ({getattr(error, 'msg', error)})")


def _whole_file(file: File) -> Iterator[tuple[int, Any]]:
    try:
        text = file.text()
    except UnreadableFileError:
        file.refuse(f"as one JSON value, it is past the limit of {MAX_RECORD:,} characters. Please {_SAVE_AS_LINES}")
    if not text or text.isspace():
        return
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        advice = f"Is it cut short, or has it a comment or a stray comma? If it has several values, {_SAVE_AS_LINES}"
        raise InputError(f"{file.path}, line {error.lineno}: not valid JSON ({error.msg}). {advice}") from None
    except ValueError as error:  # A number has too many digits.
        file.refuse(f"not valid JSON ({error})")
    except RecursionError:
        file.refuse(f"it is {_TOO_DEEP}")
    file.unit = "record"
    yield from enumerate(_records_in(file, value), 1)


def _records_in(file: File, value: Any) -> list[Any]:
    """The elements of an array, or of the list in {"version": 1, "data": [...]}. Any other value is one record."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict):
        return [value]
    if len(value) > 1 and all(map(_is_pandas_column, value.values())):
        file.refuse("it is stored by column. In pandas, save it with to_json(orient='records')")
    lists = _lists_of_records(value)
    if not lists or _has_text(file, value):
        return [value]
    if len(lists) > 1:
        file.refuse(f"it is an object with several lists {lists}; keep only the list of records")
    file.note(f"records taken from the list {lists[0]!r}")
    return value[lists[0]]


def _is_pandas_column(value: Any) -> bool:
    """Whether it is an object whose keys are row numbers."""
    return isinstance(value, dict) and len(value) > 0 and all(key.isdigit() for key in value)


def _lists_of_records(fields: dict[str, Any]) -> list[str]:
    """The names of the fields that hold records. A list of strings beside other fields is more often tags."""
    record_types = (dict, str) if len(fields) == 1 else (dict,)
    lists = {name: value for name, value in fields.items() if isinstance(value, list) and value}
    return [name for name, items in lists.items() if isinstance(items[0], record_types)]


def _has_text(file: File, fields: dict[str, Any]) -> bool:
    """Whether the object has a text of its own, and so is itself a record."""
    text_names = [name.casefold().partition(".")[0] for name in file.options.field_names] or TEXT_NAMES
    for name, value in fields.items():
        if name.casefold() in text_names and not isinstance(value, list):
            return True
        if isinstance(value, str) and len(value) > MAX_METADATA:
            return True
    return False
