"""JSON Lines, and JSON arrays of any size."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from jax_mlm.data.readers.fields import TEXT_NAMES
from jax_mlm.data.readers.streams import CHUNK, File
from jax_mlm.utils import InputError

MAX_METADATA = 200  # In characters. A longer string beside a list may itself be the text.
_TOO_DEEP = "nested past the limit of about 1,000 levels"
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)  # This accepts raw tabs inside strings.


def json_records(file: File, by_line: bool) -> Iterator[tuple[int, Any]]:
    """Yields each record with its line number. The layout is detected, with `by_line` as the default."""
    first, second, *_ = [*file.first_lines(), "", ""]
    by_line = by_line or (first.endswith("}") and second.startswith("{"))
    return _lines(file) if by_line and first[:1] != "[" and first != "{" else _values(file)


def _lines(file: File) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        try:
            if line and not line.isspace():
                yield number, _DECODER.decode(line)
        except RecursionError:
            file.broken(number, _TOO_DEEP)
        except ValueError as error:
            file.broken(number, f"not valid JSON ({getattr(error, 'msg', error)})")


def _values(file: File) -> Iterator[tuple[int, Any]]:
    """The elements of top-level arrays, and any other top-level values, each parsed by Python's `json` on its own.

    Streaming parsers (ijson, json-stream) would refuse a whole file for one NaN, half an emoji or a trailing comma.
    """
    chunks, text, done, line, in_array = filter(None, file.chunks()), "", 0, 1, False
    try:
        while True:
            start = _BETWEEN_VALUES.match(text, done).end()  # type: ignore[union-attr]
            line, done = line + text.count("\n", done, start), start
            if text.startswith("]" if in_array else "[", start):
                in_array, done = not in_array, start + 1
                continue
            try:
                value, done = _DECODER.raw_decode(text, start)
            except json.JSONDecodeError as error:
                file.check_size(line, len(text) - start)
                at_end = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                # The value may go on in the file. Reading as much again keeps the time linear in its length.
                if at_end and (more := "".join(islice(chunks, 1 + (len(text) - start) // CHUNK))):
                    text, done = text[start:] + more, 0
                    continue
                if start == len(text) and not in_array:
                    return
                line += text.count("\n", start, error.pos)
                raise ValueError(error.msg + "; is the file cut short?" * at_end) from None
            yield from ((line, record) for record in ([value] if in_array else _unwrapped(file, value)))
            line += text.count("\n", start, done)
    except (ValueError, EOFError, RecursionError) as error:
        problem = _TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})"
        raise error if isinstance(error, InputError) else InputError(f"{file.path}, line {line}: {problem}") from None


def _unwrapped(file: File, value: Any) -> list[Any]:
    """The records of {"version": 1, "data": [{...}, ...]}, which would otherwise be read as one record."""
    if not isinstance(value, dict):
        return [value]
    if len(value) > 1 and all(isinstance(x, dict) and x and all(map(str.isdigit, x)) for x in value.values()):
        file.refuse("it is stored by column. In pandas, save it with to_json(orient='records')")
    wanted = [name.casefold().partition(".")[0] for name in file.options.field_names] or TEXT_NAMES
    if any(name.casefold() in wanted and not isinstance(item, list) for name, item in value.items()):
        return [value]
    kinds = (dict, str) if len(value) == 1 else dict  # A list of strings beside other fields is more often tags.
    lists = [name for name, item in value.items() if isinstance(item, list) and item and isinstance(item[0], kinds)]
    if not lists or any(isinstance(item, str) and len(item) > MAX_METADATA for item in value.values()):
        return [value]
    if len(lists) > 1:
        file.refuse(f"it is an object with several lists {lists}; keep only the list of records")
    file.note(f"records taken from the list {lists[0]!r}")
    return value[lists[0]]
