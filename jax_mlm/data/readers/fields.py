"""Finding the text among a record's fields."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import is_number
from jax_mlm.text.examples import SURROGATE
from jax_mlm.utils import InputError, require

TEXT_NAMES = ("text", "content", "body", "document", "sentence", "article", "passage")
SAMPLE_RECORDS = 200
METADATA = re.compile(r"(^|[\W_])(id|idx|index|url|label|lang|language|date|time|timestamp|source)$")
MISSING = object()


def texts_of(file: File, records: Iterator[tuple[int, Any]], unit: str = "line") -> Iterator[str]:
    """Each record's text; "" where it is null. A record that is a string is its own text."""
    sample = list(islice(records, SAMPLE_RECORDS))
    objects = [record for _, record in sample if isinstance(record, dict)]
    name = _choose(file, objects) if objects else (*file.options.field_names, "text")[0]
    for number, record in chain(sample, records):
        text = lookup(record, name) if isinstance(record, dict) else record
        if isinstance(text, bytes):
            text = text.decode("utf-8", "surrogateescape")
        if text is MISSING:
            file.broken(number, f"no field {name!r}, only {list(record)}", unit)
        elif not isinstance(text, str | None):
            file.broken(number, f"the text is {type(text).__name__}, not a string", unit)
        elif text and not text.isascii() and SURROGATE.search(text):
            file.broken(number, "the text is not valid Unicode", unit)
        else:
            yield text or ""


def lookup(record: Any, name: str) -> Any:
    """The value of a field, or `MISSING`. The name's case is ignored, and "a.b" means the field b inside a."""
    if not isinstance(record, dict):
        return None if record is None else MISSING
    if name in record:
        return record[name]
    folded, name = {key.strip().casefold(): value for key, value in record.items()}, name.casefold()
    head, _, rest = name.partition(".")
    if name in folded or not rest:
        return folded.get(name, MISSING)
    return lookup(folded[head], rest) if head in folded else MISSING


def named_field(file: File, records: list[dict[str, Any]], name: str) -> str:
    """The name of the field that the user chose, either by name or by its number from 1."""
    names = list(dict.fromkeys(key for record in records for key in record))
    if any(lookup(record, name) is not MISSING for record in records):
        return next((key for key in names if name not in names and key.strip().casefold() == name.casefold()), name)
    if not (name.isdigit() and 1 <= int(name) <= len(names)):
        raise InputError(f"{file.path} has no field {name!r}; its fields are {names}")
    return names[int(name) - 1]


def _choose(file: File, records: list[dict[str, Any]]) -> str:
    names = list(dict.fromkeys(name for record in records for name in record))
    if named := file.options.field_names:
        require(len(named) == 1, f"data.field names {len(named)} fields, but only one text field is read here")
        return named_field(file, records, named[0])

    def holds_text(name: str) -> bool:
        values = [record.get(name) for record in records]
        return any(isinstance(v, bytes) or (isinstance(v, str) and v.strip() and not is_number(v)) for v in values)

    usual = [name for name in names if name.strip().casefold() in TEXT_NAMES]
    nested = any(isinstance(value, dict | list) for record in records for value in record.values())
    others = [name for name in names if not nested and holds_text(name) and not METADATA.search(name.casefold())]
    candidates = [name for name in usual if name.strip().casefold() == "text"] or usual or others
    if len({name.strip().casefold() for name in candidates}) != 1:
        raise InputError(f"{file.path}: which of the fields {names} holds the text? Name it with field=NAME")
    file.note(f"text taken from the field {candidates[0]!r}")
    return candidates[0]
