"""Finding an example's texts and label among a record's fields."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from jax_mlm.data.readers.fields import METADATA, MISSING, SAMPLE_RECORDS, SURROGATE, TEXT_NAMES, lookup, named_field
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import is_number
from jax_mlm.errors import InputError, require
from jax_mlm.examples import Example

Records = Iterator[tuple[int, Any]]
LABEL_NAMES = ("label", "labels", "gold_label", "class", "category", "sentiment", "score", "relevance", "rating")
PAIR_NAMES = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("text_a", "text_b"), ("text", "text_pair"), ("source", "target"), ("input", "output")),
    *(("query", "positive"), ("query", "pos"), ("anchor", "positive"), ("question", "answer")),
    *(("query", "document"), ("query", "passage"), ("query", "text")),
)
USUAL_NAMES = (*TEXT_NAMES, *LABEL_NAMES, *chain(*PAIR_NAMES))
WORD_NAMES = ("tokens", "words")
_NEGATIVE = re.compile(r"(hard_)?neg(ative)?s?(_?\d+)?")
_WHOLE = re.compile(r"([-+]?\d+)\.0+")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")


class _Columns:
    """A file's fields, judged by its first records."""

    def __init__(self, file: File, records: Records) -> None:
        sample = list(islice(records, SAMPLE_RECORDS))
        self.file, self.records = file, chain(sample, records)
        self.sample = [record for _, record in sample if isinstance(record, dict)]
        require(self.sample, f"{file.path} has no records with fields")
        self.names = list(dict.fromkeys(name for record in self.sample for name in record))
        self.by_name = {name.strip().casefold(): name for name in self.names}

    def values(self, name: str) -> list[Any]:
        return [value for record in self.sample if (value := lookup(record, name)) not in (MISSING, None, "")]

    def is_prose(self, name: str) -> bool:
        values = self.values(name)
        wordy = [v for v in values if isinstance(v, str) and not is_number(v) and (" " in v.strip() or not v.isascii())]
        varied = len(values) < 10 or 10 * len(set(wordy)) > len(values)  # Labels may have spaces too.
        return 2 * len(wordy) > len(self.sample) and varied and not METADATA.search(name.casefold())

    def texts(self, label: str | None) -> list[str]:
        if named := self.file.options.field_names:
            return [named_field(self.file, self.sample, name) for name in named]
        for pair in PAIR_NAMES:
            if all(name in self.by_name and self.by_name[name] != label for name in pair):
                negatives = [name for key, name in self.by_name.items() if _NEGATIVE.fullmatch(key)]
                return [self.by_name[name] for name in pair] + negatives
        rest = [name for name in self.names if name != label]
        usual = [name for name in rest if name.strip().casefold() in TEXT_NAMES]
        found = [name for name in rest if name in usual or self.is_prose(name)]
        return found or (rest if len(rest) == 1 else [])

    def usual_label(self) -> str | None:
        if self.file.options.label is not None:
            return named_field(self.file, self.sample, self.file.options.label)
        usual = [self.by_name[name] for name in LABEL_NAMES if name in self.by_name]
        return usual[0] if len(usual) == 1 or "label" in self.by_name else None

    def remaining_label(self, texts: list[str]) -> str | None:
        """The only other column, less ids; or the only one with fractions."""

        def counts_rows(name: str) -> bool:
            values = list(map(str, self.values(name)))
            return len(set(values)) == len(values) > 10 and all(map(str.isdigit, values))

        rest = [name for name in self.names if name not in texts and 2 * len(self.values(name)) > len(self.sample)]
        if len(rest) > 1:
            rest = [name for name in rest if not METADATA.search(name.casefold()) and not counts_rows(name)]
        if len(rest) > 1:
            rest = [n for n in rest if any(re.fullmatch(r"-?\d+[.,]\d+", str(v).strip()) for v in self.values(n))]
        return rest[0] if len(rest) == 1 else None

    def unclear(self, what: str, how: str) -> InputError:
        return InputError(f"{self.file.path}: which of the fields {self.names} {what}? Name or number {how}")


def examples_of(file: File, records: Records, unit: str, texts: range, labelled: bool | None) -> Iterator[Example]:
    """Examples from a number of text fields in `texts`. With `labelled=None`, a label is taken if one is named."""
    columns = _Columns(file, records)
    label = columns.usual_label()
    fields = columns.texts(label)
    if file.options.field_names:
        wanted = " or ".join(map(str, texts[:3]))
        require(len(fields) in texts, f"data.field names {len(fields)} field(s), and this task takes {wanted}")
    elif len(fields) not in texts:
        raise columns.unclear("hold the texts", "them, as in data.field=" + ("text" if 1 in texts else "[title,body]"))
    if label in fields or labelled is False:
        label = None
    if label is None and (labelled or (labelled is None and "1" in columns.names and len(fields) == 2)):
        label = columns.remaining_label(fields)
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


def tagged_of(file: File, records: Records, unit: str) -> Iterator[Example]:
    """Sentences from records that hold a list of words and a list of tags."""
    columns = _Columns(file, records)
    lists = [name for name in columns.names if any(isinstance(value, list) for value in columns.values(name))]
    usual = [name for name in lists if name.casefold() in WORD_NAMES]
    words = [named_field(file, columns.sample, name) for name in file.options.field_names] or usual
    if len(words) != 1:
        raise columns.unclear("holds the list of words", "it with data.field")
    named = file.options.label
    tags = (
        [name for name in lists if name not in words] if named is None else [named_field(file, columns.sample, named)]
    )
    if len(tags) != 1:
        raise columns.unclear("holds the list of tags", "it with data.label")
    file.note(f"words taken from {words[0]!r}, and tags from {tags[0]!r}")
    for number, record in columns.records:
        texts, labels = lookup(record, words[0]), lookup(record, tags[0])
        if not (isinstance(texts, list) and isinstance(labels, list)):
            file.broken(number, f"{words[0]!r} and {tags[0]!r} must be lists", unit)
        elif len(texts) != (count := sum(bool(label_text(label)) for label in labels)) or count != len(labels):
            file.broken(number, f"{len(texts)} words, but {count} tags", unit)
        elif problem := _wrong_text(texts):
            file.broken(number, problem, unit)
        else:
            yield Example(texts, list(map(label_text, labels)))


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
        not all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value) for value in written),
        f"{file.path}: the comma in the label {written[0]!r} may mark decimals or thousands; write a point or none",
    )
    return True


def _wrong_text(texts: list[Any]) -> str | None:
    for text in texts:
        if not isinstance(text, str):
            return f"a text is {type(text).__name__}, not a string"
        if not text.isascii() and SURROGATE.search(text):
            return "a text is not valid Unicode"
    return None
