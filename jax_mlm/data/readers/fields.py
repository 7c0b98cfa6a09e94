"""A file's fields: what each holds, and which of them is the text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from jax_mlm.data.readers.streams import File
from jax_mlm.text.examples import is_valid_unicode
from jax_mlm.utils import MAX_CLASSES, MAX_FIELDS, MAX_RECORD, InputError, require

TEXT_NAMES = ("text", "content", "body", "document", "sentence", "article", "passage")
ID_NAMES = ("id", "_id", "idx", "doc_id", "docid", "uid", "uuid")
TITLE = "title"
METADATA = re.compile(r"(^|[\W_])(id|idx|index|url|label|lang|language|date|time|timestamp|source|split)$", re.I)
NO_VALUE = re.compile(r"(?i:#?n/?a|<na>|nan|null|nil)|None|\\N|--|[-.?—–]|#[A-Z/0]+[!?]")  # How tools write a gap.
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,:/\seE+-]*%?")  # Dates and times count too.
_ENDS_IN_ID = re.compile(r"[\W_](id|ID)$|[a-z]I[dD]$")
SAMPLE_RECORDS = 200  # The text's field is chosen from so many records. A later record that lacks it is an error.
MISSING = object()  # The value of a field that a record does not have. It differs from null.


class Text(NamedTuple):
    text: str
    id: Any = None  # The value of the record's id field, if it has one.


def shape_of(text: str) -> str:
    """Whether stripped text is a "number", a "word", a "phrase" of up to three words, or a "sentence"."""
    if _NUMBER.fullmatch(text):
        return "number"
    spaces = text.count(" ")
    if spaces == 0:
        return "word"
    return "phrase" if spaces < 3 else "sentence"


class Column:
    """Counts a field's values that are not empty. To bound memory, only the first distinct values are kept."""

    def __init__(self) -> None:
        self.count = 0
        self.wordy = 0  # Values that may have several words. Outside ASCII, words need no spaces between them.
        self.shapes: Counter[str] = Counter()  # By `shape_of`, "list" or "dict".
        self.values: Counter[str] = Counter()  # By their first 100 characters.

    def add(self, value: Any) -> None:
        text = "" if value is None else str(value).strip()[:100]
        if not text:
            return
        shape = type(value).__name__ if isinstance(value, list | dict) else shape_of(text)
        self.count += 1
        self.shapes[shape] += 1
        if shape in ("phrase", "sentence") or (shape == "word" and not text.isascii()):
            self.wordy += 1
        if text in self.values or len(self.values) <= MAX_CLASSES:
            self.values[text] += 1

    @property
    def is_prose(self) -> bool:
        """Whether most values have several words, and there are more distinct values than labels would have."""
        return 2 * self.wordy > self.count and 10 * len(self.values) > min(self.count, 200)

    @property
    def is_numeric(self) -> bool:
        return self.count > 0 and self.shapes["number"] == self.count

    @property
    def counts_rows(self) -> bool:
        """Whether it looks like row numbers: many whole numbers, none of them twice."""
        all_distinct = self.values.total() == len(self.values)
        return all_distinct and len(self.values) > 10 and all(value.isdigit() for value in self.values)

    def is_rare_shape(self, text: str) -> bool:
        return 20 * self.shapes[shape_of(text)] < self.count

    def is_stray(self, text: str) -> bool:
        """Whether this value occurs at most once, although the others recur or have another shape."""
        if self.values[text] > 1:
            return False
        if self.count >= 5 and self.shapes[shape_of(text)] <= 1:
            return True
        all_are_kept = self.count == self.values.total()
        lone_values = sum(count == 1 for count in self.values.values())
        return self.count >= 10 and all_are_kept and lone_values <= 2


def summarise(file: File, records: Iterable[Iterable[tuple[Any, Any]]]) -> dict[Any, Column]:
    """A `Column` for each name in the records' (name, value) pairs."""
    columns: dict[Any, Column] = defaultdict(Column)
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
    name = name.casefold()
    folded = {key.strip().casefold(): value for key, value in record.items()}
    if name in folded:
        return folded[name]
    outer, _, inner = name.partition(".")
    if inner and outer in folded:
        return lookup(folded[outer], inner)
    return MISSING


def named_field(file: File, names: list[str], name: str) -> str:
    """The field that the user chose: by its name, by its number from 1, or by a dotted path into it."""
    if name and name in names:
        return name
    by_number = {str(number): field for number, field in enumerate(names, 1) if field}
    known = by_number | {field.strip().casefold(): field for field in names if field}
    if name.casefold() in known:
        return known[name.casefold()]
    outer = name.casefold().partition(".")[0]
    if outer not in known:
        file.refuse(f"it has no field {name!r}; its fields are {names}")
    return name


def wrong_text(*texts: Any) -> str | None:
    """Why one of the values cannot be used as a text, if that is so."""
    for text in texts:
        if not isinstance(text, str):
            return f"the text is {type(text).__name__}, not a string"
        if len(text) > MAX_RECORD:
            raise InputError(f"a text is past the limit of {MAX_RECORD:,} characters")
    if not all(map(is_valid_unicode, texts)):
        return "the text is not valid Unicode"
    return None


def texts_of(file: File, records: Iterator[tuple[int, Any]]) -> Iterator[Text]:
    """Each record's text; "" where it is null. A record that is a string is its own text."""
    sample = list(islice(records, SAMPLE_RECORDS))
    columns = summarise(file, (record.items() for _, record in sample if isinstance(record, dict)))
    names = _text_fields(file, columns, len(sample))
    id_name = id_field(list(columns))
    for number, record in chain(sample, records):
        if not isinstance(record, dict):
            record = {names[0]: record}
        values = [lookup(record, name) for name in names]
        present = [value for value in values if value is not MISSING]
        texts = [_decoded(value) for value in present if value is not None]
        if not present:
            file.broken(number, f"no field {names[-1]!r}, only {list(record)}")
        elif problem := wrong_text(*texts):
            file.broken(number, problem)
        else:
            yield Text("\n\n".join(filter(None, texts)), record.get(id_name))


def _decoded(value: Any) -> Any:
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else value


def id_field(names: list[str]) -> str | None:
    usual = [name for name in names if name.strip().casefold() in ID_NAMES]
    candidates = usual or [name for name in names if _ENDS_IN_ID.search(name)]
    return candidates[0] if candidates else None


def _text_fields(file: File, columns: dict[str, Column], records: int) -> list[str]:
    """The fields that make a record's text, given the `columns` of so many `records`."""
    options = file.options
    if not columns:  # The first records are bare strings.
        return list(options.field_names[:1]) or ["text"]
    if named := options.field_names:
        allowed = len(named) == 1 or options.joins_fields
        require(allowed, f"data.field names {len(named)} fields, but only one text field is read here")
        return [named_field(file, list(columns), name) for name in named]
    names = _joined_fields(file, columns, records) if options.joins_fields else [_text_field(file, columns, records)]
    file.note(f"text taken from the field {' and '.join(map(repr, names))}")
    return names


def _joined_fields(file: File, columns: dict[str, Column], records: int) -> list[str]:
    """The title, if there is one, and then the text or texts."""
    titles = [name for name, column in columns.items() if name.strip().casefold() == TITLE and _holds_words(column)][:1]
    others = {name: column for name, column in columns.items() if name not in titles}
    if titles and not _possible_texts(others):
        return titles
    unnamed = _unnamed_texts(others)
    if records > 1 and unnamed:
        return titles + unnamed
    return [*titles, _text_field(file, others, records)]


def _unnamed_texts(columns: dict[str, Column]) -> list[str]:
    """A flat table's columns of phrases, if none has a usual name for a text.

    A column of lone words is left out, because they may be passwords.
    """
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
    usual = {name.strip().casefold(): name for name in columns if name.strip().casefold() in TEXT_NAMES}
    if "text" in usual:
        return usual["text"]
    if len(usual) == 1:
        return next(iter(usual.values()))
    possible = _possible_texts(columns)
    is_only_choice = len(possible) == 1 and not usual and not _are_nested(columns)
    # One object is more often a program's settings than a corpus, so a lone word in it is not taken for a text.
    if is_only_choice and (records > 1 or columns[possible[0]].wordy):
        return possible[0]
    question = f"which of the fields {list(columns)} holds the text? Name it with field=NAME"
    # Among other files, one that is hardly a corpus is left out. For a corpus, the user must answer.
    is_corpus = records > 1 and len(possible) > 0
    return file.refuse(question) if is_corpus else file.unreadable(question)
