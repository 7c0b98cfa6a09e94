"""A file's fields: what each holds, and which of them is the text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from jax_mlm.data.readers.streams import File
from jax_mlm.text.examples import SURROGATE
from jax_mlm.utils import MAX_CLASSES, MAX_FIELDS, MAX_RECORD, require

TEXT_NAMES = ("text", "content", "body", "document", "sentence", "article", "passage")
ID_NAMES, TITLE = ("id", "_id", "idx", "doc_id", "docid", "uid", "uuid"), "title"
METADATA = re.compile(r"(^|[\W_])(id|idx|index|url|label|lang|language|date|time|timestamp|source|split)$", re.I)
NO_VALUE = re.compile(r"(?i:#?n/?a|<na>|nan|null|nil)|None|\\N|--|[-.?—–]|#[A-Z/0]+[!?]")  # How tools write a gap.
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,:/\seE+-]*%?")  # Dates and times count too.
MISSING = object()


class Text(NamedTuple):
    text: str
    id: Any = None  # The value of the record's id field, if it has one.


def shape_of(text: str) -> str:
    """Whether stripped text is a "number", a "word", a "phrase" of up to three words, or a "sentence"."""
    return "number" if _NUMBER.fullmatch(text) else ("word", "phrase", "phrase", "sentence")[min(text.count(" "), 3)]


class Column:
    """Counts a field's values that are not empty. To bound memory, only the first distinct values are kept."""

    def __init__(self) -> None:
        self.count, self.wordy, self.shapes, self.values = 0, 0, Counter[str](), Counter[str]()

    def add(self, value: Any) -> None:
        if text := "" if value is None else str(value).strip()[:100]:
            self.shapes[shape := type(value).__name__ if isinstance(value, list | dict) else shape_of(text)] += 1
            self.count += 1
            self.wordy += shape in ("phrase", "sentence") or (shape == "word" and not text.isascii())
            if text in self.values or len(self.values) <= MAX_CLASSES:
                self.values[text] += 1

    @property
    def is_prose(self) -> bool:
        return 2 * self.wordy > self.count and 10 * len(self.values) > min(self.count, 200)  # Labels are few.

    @property
    def is_numeric(self) -> bool:
        return self.shapes["number"] == self.count > 0

    @property
    def counts_rows(self) -> bool:
        return self.values.total() == len(self.values) > 10 and all(map(str.isdigit, self.values))

    def is_rare_shape(self, text: str) -> bool:
        return 20 * self.shapes[shape_of(text)] < self.count

    def is_stray(self, text: str) -> bool:
        """Whether this value occurs at most once, although the others recur or have another shape."""
        recurring = 10 <= self.count == self.values.total() and sum(n == 1 for n in self.values.values()) <= 2
        return self.values[text] <= 1 and (recurring or (self.count >= 5 and self.shapes[shape_of(text)] <= 1))


def summarise(file: File, records: Iterable[Iterable[tuple[Any, Any]]]) -> dict[Any, Column]:
    """A `Column` for each name in the records' (name, value) pairs."""
    columns = defaultdict[Any, Column](Column)
    for name, value in chain.from_iterable(records):
        columns[name].add(value)
        if len(columns) > MAX_FIELDS:
            file.refuse(f"it is past the limit of {MAX_FIELDS:,} fields")
    return columns


def lookup(record: Any, name: str) -> Any:
    """The value of a field, or `MISSING`. The name's case is ignored, and "a.b" means the field b inside a."""
    if not isinstance(record, dict):
        return None if record is None else MISSING
    if name in record:
        return record[name]
    folded, (head, _, rest) = {key.strip().casefold(): x for key, x in record.items()}, name.casefold().partition(".")
    return folded.get(name.casefold(), lookup(folded[head], rest) if rest and head in folded else MISSING)


def named_field(file: File, names: list[str], name: str) -> str:
    """The field that the user chose: by its name, by a dotted path into it, or by its number from 1."""
    known = {str(n): key for n, key in enumerate(names, 1)} | {key.strip().casefold(): key for key in names}
    found = name if name in names else known.get(name.casefold(), name * (name.casefold().partition(".")[0] in known))
    return found or file.refuse(f"it has no field {name!r}; its fields are {names}")


def wrong_text(*texts: Any) -> str | None:
    """Why one of the values cannot be used as a text, if that is so."""
    if others := [type(text).__name__ for text in texts if not isinstance(text, str)]:
        return f"the text is {others[0]}, not a string"
    require(all(len(text) <= MAX_RECORD for text in texts), f"a text is past the limit of {MAX_RECORD:,} characters")
    return "the text is not valid Unicode" if any(not x.isascii() and SURROGATE.search(x) for x in texts) else None


def texts_of(file: File, records: Iterator[tuple[int, Any]]) -> Iterator[Text]:
    """Each record's text; "" where it is null. A record that is a string is its own text."""
    sample = list(islice(records, 200))  # A later record that lacks the chosen field is an error.
    columns = summarise(file, (record.items() for _, record in sample if isinstance(record, dict)))
    names = _text_fields(file, columns, len(sample)) if columns else (*file.options.field_names, "text")[:1]
    id_name = _id_field(list(columns))
    for number, record in chain(sample, records):
        if not isinstance(record, dict):
            record = {names[0]: record}
        values = [value for value in (lookup(record, name) for name in names) if value is not MISSING]
        texts = [_decoded(value) for value in values if value is not None]
        problem = wrong_text(*texts) if values else f"no field {names[-1]!r}, only {list(record)}"
        if problem:
            file.broken(number, problem)
        else:
            yield Text("\n\n".join(filter(None, texts)), record.get(id_name))


def _decoded(value: Any) -> Any:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def _id_field(names: list[str]) -> str | None:
    known = [name for name in names if name.strip().casefold() in ID_NAMES]
    return next(iter(known or [name for name in names if re.search(r"[\W_](id|ID)$|[a-z]I[dD]$", name)]), None)


def _text_fields(file: File, columns: dict[str, Column], records: int) -> list[str]:
    if named := file.options.field_names:
        one = len(named) == 1 or file.options.joins_fields
        require(one, f"data.field names {len(named)} fields, but only one text field is read here")
        return [named_field(file, list(columns), name) for name in named]
    titles = [name for name, column in columns.items() if name.strip().casefold() == TITLE and _holds_words(column)]
    titles = titles[:1] if file.options.joins_fields else []
    others = {name: column for name, column in columns.items() if name not in titles}
    if titles and not _possible_texts(others):
        found = titles
    elif file.options.joins_fields and records > 1 and (unnamed := _unnamed_texts(others)):
        found = [*titles, *unnamed]
    else:
        found = [*titles, _text_field(file, others, records)]
    file.note(f"text taken from the field {' and '.join(map(repr, found))}")
    return found


def _unnamed_texts(columns: dict[str, Column]) -> list[str]:
    """A flat table's columns of phrases, if none has a usual name for a text. A lone word may be a password."""
    named = any(name.strip().casefold() in TEXT_NAMES for name in columns)
    if named or _are_nested(columns):
        return []
    return [name for name, column in columns.items() if column.wordy and not METADATA.search(name)]


def _are_nested(columns: dict[str, Column]) -> bool:
    return any(column.shapes["list"] or column.shapes["dict"] for column in columns.values())


def _possible_texts(columns: dict[str, Column]) -> list[str]:
    return [name for name, column in columns.items() if _holds_words(column) and not METADATA.search(name)]


def _holds_words(column: Column) -> bool:
    return column.count > column.shapes["number"]


def _text_field(file: File, columns: dict[str, Column], records: int) -> str:
    usual = {key: name for name in columns if (key := name.strip().casefold()) in TEXT_NAMES}
    if "text" in usual or len(usual) == 1:
        return usual.get("text") or next(iter(usual.values()))
    nested = _are_nested(columns)
    others = _possible_texts(columns)
    # One object is more often a program's settings than a corpus, so a lone word in it is not taken for a text.
    if len(others) == 1 and not (usual or nested) and (records > 1 or columns[others[0]].wordy):
        return others[0]
    question = f"which of the fields {list(columns)} holds the text? Name it with field=NAME"
    return file.unreadable(question) if records == 1 or not others else file.refuse(question)
