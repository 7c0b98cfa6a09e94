"""JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import json_stream

from jax_mlm.data.readers import streams
from jax_mlm.data.readers.fields import TEXT_NAMES
from jax_mlm.data.readers.streams import File
from jax_mlm.utils import InputError

MAX_METADATA = 200  # In characters. A longer string beside a list may itself be the text.
_TOO_DEEP = "nested past the limit of about 1,000 levels"
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # This accepts raw tabs inside strings.


def json_records(file: File, by_line: bool) -> tuple[Iterator[tuple[int, Any]], str]:
    """Numbered records, and their unit ("line" or "record"). The layout is detected, with `by_line` as the default."""
    first, second, *_ = [*file.first_lines(), "", ""]
    if first.startswith("[") or first == "{":
        by_line = False
    elif first.endswith("}") and second.startswith("{"):
        by_line = True
    return (_lines(file), "line") if by_line else (enumerate(_records(file), 1), "record")


def _lines(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        if line.isspace() or not line:
            continue
        try:
            value = _DECODER.decode(line)
        except RecursionError:
            file.broken(number, _TOO_DEEP)
        except ValueError as error:
            file.broken(number, f"not valid JSON ({getattr(error, 'msg', error)})")
        else:
            yield number, value


def _records(file: File) -> Iterator[Any]:
    """The elements of top-level arrays, and any other top-level values."""
    try:
        chunks, start, size = file.chunks(), [], 0
        while size <= streams.MAX_RECORD and (chunk := next(chunks, None)) is not None:
            start.append(chunk)
            size += len(chunk)
        # json_stream needs little memory, but it refuses a whole file for one bad escape and names no line.
        for value in _parsed("".join(start)) if size <= streams.MAX_RECORD else _streamed(file, chain(start, chunks)):
            yield from value if isinstance(value, list) else _unwrapped(file, value)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        hint = "; is the file cut short?" * (error.pos >= len(error.doc.rstrip()))
        raise InputError(f"{file.path}, line {error.lineno}: not valid JSON ({error.msg}{hint})") from None
    except (ValueError, EOFError, RecursionError) as error:
        problem = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise InputError(f"{file.path}: not valid JSON, or cut short ({problem})") from None


def _parsed(text: str) -> Iterator[Any]:
    end = 0
    while (end := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        value, end = _DECODER.raw_decode(text, end)
        yield value


def _streamed(file: File, chunks: Iterator[str]) -> Iterator[Any]:
    """The same values as `_parsed`, except that an array comes as one list for each of its elements."""
    size, count, failures = 0, 0, list[Exception]()

    def limited() -> Iterator[bytes]:
        nonlocal size
        try:
            for chunk in chunks:
                file.check_size(count + 1, size := size + len(chunk), "record")
                yield from filter(None, [chunk.removeprefix("\ufeff").encode()])
        except Exception as error:  # json_stream would turn it into an OSError, so it is raised again below.
            failures.append(error)

    try:
        for value in json_stream.load_many(limited()):
            is_array = isinstance(value, json_stream.base.StreamingJSONList)
            for item in map(json_stream.to_standard_types, value if is_array else [value]):
                size, count = 0, count + 1
                yield [item] if is_array else item
    finally:
        if failures:
            raise failures[0]


def _unwrapped(file: File, value: Any) -> list[Any]:
    """The records of {"version": 1, "data": [{...}, ...]}, which would otherwise be read as one record."""
    if not isinstance(value, dict):
        return [value]
    wanted = [name.casefold().partition(".")[0] for name in file.options.field_names] or TEXT_NAMES
    if any(name.casefold() in wanted and not isinstance(item, list) for name, item in value.items()):
        return [value]
    lists = [name for name, item in value.items() if isinstance(item, list) and item]
    # A list of strings beside other fields is more often tags than texts.
    kinds = (dict, str) if len(value) == 1 else dict
    prose = any(isinstance(item, str) and len(item) > MAX_METADATA for item in value.values())
    if prose or not (lists := [name for name in lists if isinstance(value[name][0], kinds)]):
        return [value]
    if len(lists) > 1:
        raise InputError(f"{file.path} is an object with several lists {lists}; keep only the list of records")
    file.note(f"records taken from the list {lists[0]!r}")
    return value[lists[0]]
