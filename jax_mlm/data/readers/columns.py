"""Finding an example's texts and label among a record's fields."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from jax_mlm.data.readers.fields import METADATA, MISSING, SAMPLE_RECORDS, TEXT_NAMES, lookup, named_field
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import is_number
from jax_mlm.text.examples import SURROGATE, Example
from jax_mlm.utils import InputError, require

Records = Iterator[tuple[int, Any]]
GRADE_NAMES = ("label", "score", "relevance")
LABEL_NAMES = (*GRADE_NAMES, "labels", "gold_label", "class", "category", "sentiment", "rating", "target", "quality")
PAIR_NAMES = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("text_a", "text_b"), ("text", "text_pair"), ("source", "target"), ("input", "output")),
    *(("question", "passage"), ("question", "answer"), ("query", "document"), ("query", "passage"), ("query", "text")),
    ("#1 string", "#2 string"),
)
QUERY_NAMES = ("query", "anchor", "question")
USUAL_NAMES = (*TEXT_NAMES, *LABEL_NAMES, *QUERY_NAMES, *chain(*PAIR_NAMES))
WORD_NAMES = ("tokens", "words")
_POSITIVE = re.compile(r"(^|_)pos(itive)?s?(?![a-z])")
_NEGATIVE = re.compile(r"(^|_)neg(ative)?s?(?![a-z])")
_WHOLE = re.compile(r"([-+]?\d+)\.0+")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")


class _Columns:
    """Guesses the role of each field in a file from the first records."""

    def __init__(self, file: File, records: Records) -> None:
        sample = list(islice(records, SAMPLE_RECORDS))
        self.file, self.records = file, chain(sample, records)
        self.sample = [record for _, record in sample if isinstance(record, dict)]
        require(self.sample, f"{file.path} has no records with fields")
        self.names = list(dict.fromkeys(name for record in self.sample for name in record))
        self.by_name = {name.strip().casefold(): name for name in self.names}
        self.headed = "1" not in self.names

    def values(self, name: str) -> list[Any]:
        return [value for record in self.sample if (value := lookup(record, name)) not in (MISSING, None, "")]

    def is_prose(self, name: str) -> bool:
        values = self.values(name)
        wordy = [v for v in values if isinstance(v, str) and not is_number(v) and (" " in v.strip() or not v.isascii())]
        varied = len(values) < 10 or 10 * len(set(wordy)) > len(values)  # Labels may have spaces too.
        return 2 * len(wordy) > len(self.sample) and varied and not METADATA.search(name.casefold())

    def matching(self, pattern: re.Pattern) -> list[str]:
        return [name for key, name in self.by_name.items() if pattern.search(key) and not METADATA.search(key)]

    def texts(self, label: str | None, counts: range, labelled: bool | None) -> list[str]:
        """The text fields. The field names say which is the query. Without a header, the column order does."""
        if named := self.file.options.field_names:
            return [named_field(self.file, self.sample, name) for name in named]
        rest = {key: name for key, name in self.by_name.items() if name != label}
        queries, positives = [rest[key] for key in QUERY_NAMES if key in rest], self.matching(_POSITIVE)
        pairs = [[rest[key] for key in pair] for pair in PAIR_NAMES if set(pair) <= rest.keys()]
        pairs = [queries + positives] * (len(queries) == len(positives) == 1) + pairs
        if pairs:
            return pairs[0] + self.matching(_NEGATIVE) * (len(counts) > 2)
        usual = [name for key, name in rest.items() if key in TEXT_NAMES]
        if 1 in counts and (len(usual) == 1 or len(rest) == 1):
            return usual or list(rest.values())
        return [name for name in rest.values() if self.is_prose(name)] if labelled or not self.headed else []

    def usual_label(self, labelled: bool | None) -> str | None:
        """The field with a usual name for labels. Where labels are optional, it must hold relevance grades."""
        named = self.file.options.label
        if named is not None or labelled is False:
            return named_field(self.file, self.sample, named) if named and labelled is not False else None
        names = LABEL_NAMES if labelled else GRADE_NAMES[: 1 if self.file.options.field_names else None]
        usual = [self.by_name[name] for name in names if name in self.by_name]
        usual = [name for name in usual if labelled or self.is_grade(name)]
        return usual[0] if len(usual) == 1 or (usual and usual[0] == self.by_name.get("label")) else None

    def is_grade(self, name: str) -> bool:
        return all(is_number(text) or text in ("true", "false") for text in map(label_text, self.values(name)))

    def remaining_label(self, texts: list[str]) -> str | None:
        """The only column that is neither text nor an id. Without a header, one with decimals is preferred."""

        def is_id(name: str) -> bool:
            values = list(map(str, self.values(name)))
            counts_rows = len(set(values)) == len(values) > 10 and all(map(str.isdigit, values))
            return counts_rows or bool(re.search(r"(^|[\W_])(id|idx|index|url)$|^unnamed", name.casefold()))

        rest = [name for name in self.names if name not in texts and 2 * len(self.values(name)) > len(self.sample)]
        rest = [name for name in rest if not is_id(name)]
        if len(rest) > 1 and not self.headed:
            rest = [n for n in rest if any(re.fullmatch(r"-?\d+[.,]\d+", str(v).strip()) for v in self.values(n))]
        return rest[0] if len(rest) == 1 else None

    def unclear(self, what: str, how: str) -> InputError:
        hint = ". Only one column was found. If commas separate the columns, set data.format=csv" * (
            self.names == ["1"]
        )
        return InputError(f"{self.file.path}: it is unclear which of the fields {self.names} {what}. Name {how}{hint}")


def examples_of(file: File, records: Records, unit: str, texts: range, labelled: bool | None) -> Iterator[Example]:
    """Yields examples. `texts` is the allowed number of text fields. With `labelled=None`, a label is optional."""
    columns = _Columns(file, records)
    label = columns.usual_label(labelled)
    fields = columns.texts(label, texts, labelled)
    if file.options.field_names:
        wanted = " or ".join(map(str, texts[:3]))
        require(len(fields) in texts, f"data.field names {len(fields)} field(s), and this task takes {wanted}")
    elif len(fields) not in texts:
        raise columns.unclear("hold the texts", "them, as in data.field=" + ("text" if 1 in texts else "[title,body]"))
    if label in fields:
        label = None
    if label is None and labelled:
        label = columns.remaining_label(fields)
    elif labelled is None and file.options.label is None and not columns.headed and len(fields) == 2:
        label = columns.remaining_label(fields)
        label = label if label and columns.is_grade(label) else None
    if label is None and labelled:
        raise columns.unclear("holds the label", "it with data.label")
    file.note(f"texts taken from {fields}" + f", and labels from {label!r}" * (label is not None))
    commas = label is not None and _has_decimal_commas(file, columns.values(label))
    for number, record in columns.records:
        found = [lookup(record, name) for name in fields]
        value = None if label is None else lookup(record, label)
        strings = [text for item in found for text in (item if isinstance(item, list) else [item])]
        if len(found) > 1 and isinstance(found[1], list):  # Several positives, each with the same negatives.
            groups = [[found[0], positive, *strings[1 + len(found[1]) :]] for positive in found[1]]
        else:
            groups = [strings]
        if MISSING in found[:2]:
            file.broken(number, f"no field {fields[found.index(MISSING)]!r}", unit)
        elif any(isinstance(item, list) for item in found[: 1 if len(texts) > 2 else None]):
            file.broken(number, "a text is a list, not a string", unit)
        elif problem := _wrong_text([text for text in strings if text not in (None, MISSING)]):
            file.broken(number, problem, unit)
        elif label is not None and (isinstance(value, list | dict) or not label_text(value)):
            file.broken(number, f"{label!r} must hold one label", unit)
        else:
            labels = () if label is None else (label_text(str(value).replace(",", ".") if commas else value),)
            for group in groups:
                negatives = [text for text in group[2:] if isinstance(text, str) and text.strip()]
                yield Example([text or "" for text in group[:2]] + negatives, labels)


def tagged_of(file: File, records: Records, unit: str, tagged: bool) -> Iterator[Example]:
    """Sentences from records that hold a list of words and, if `tagged`, a list of tags."""
    columns = _Columns(file, records)
    lists = [name for name in columns.names if any(isinstance(value, list) for value in columns.values(name))]
    usual = [name for name in lists if name.casefold() in WORD_NAMES]
    words = [named_field(file, columns.sample, name) for name in file.options.field_names] or usual
    if len(words) != 1 or words[0] not in lists:
        raise columns.unclear("holds the list of words", "it with data.field")
    tags = [name for name in lists if name not in words] if tagged else words
    if file.options.label:
        tags = [named_field(file, columns.sample, file.options.label)]
    if len(tags) != 1:
        raise columns.unclear("holds the list of tags", "it with data.label")
    file.note(f"words taken from {words[0]!r}" + f", and tags from {tags[0]!r}" * tagged)
    for number, record in columns.records:
        texts, labels = lookup(record, words[0]), lookup(record, tags[0])
        if not (isinstance(texts, list) and isinstance(labels, list)):
            file.broken(number, "the words and the tags must be lists", unit)
        elif tagged and not (count := sum(bool(label_text(tag)) for tag in labels)) == len(texts) == len(labels):
            file.broken(number, f"{len(texts)} words, but {count} tags", unit)
        elif problem := _wrong_text(texts):
            file.broken(number, problem, unit)
        else:
            yield Example(texts, list(map(label_text, labels)) * tagged)


def label_text(value: Any) -> str:
    """One spelling for 1, 1.0 and "1", and for true and "TRUE"; "" for a label that is missing."""
    text = "" if value is None or value is MISSING or value != value else str(value).strip()
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text.lower() if text.lower() in ("true", "false") else text


def _has_decimal_commas(file: File, values: list[Any]) -> bool:
    written = [value.strip() for value in values if isinstance(value, str) and "," in value]
    if not written or not all(map(_DECIMAL_COMMA.fullmatch, written)):
        return False
    require(
        file.semicolons and not all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value) for value in written),
        f"{file.path}: the comma in the label {written[0]!r} may mark decimals or thousands, or separate several "
        "labels. An example has one label, and a score needs a decimal point",
    )
    return True


def _wrong_text(texts: list[Any]) -> str | None:
    for text in texts:
        if not isinstance(text, str):
            return f"a text is {type(text).__name__}, not a string"
        if not text.isascii() and SURROGATE.search(text):
            return "a text is not valid Unicode"
    return None
