"""Finding an example's texts and label among a file's fields. What the whole file does not settle is an error."""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, NoReturn

from jax_mlm.data.readers.fields import (
    METADATA,
    MISSING,
    NO_VALUE,
    TEXT_NAMES,
    lookup,
    named_field,
    summarise,
    wrong_text,
)
from jax_mlm.data.readers.streams import File
from jax_mlm.text.examples import Example, ExampleFormat

Records = Callable[[File], Iterator[tuple[int, Any]]]  # Each call reads the numbered records again.
LABEL_NAMES, GRADE_NAMES = ("label", "labels", "gold_label"), ("score", "relevance")
LIKELY_NAMES = (*GRADE_NAMES, "class", "category", "sentiment", "rating", "target", "quality")
PAIR_NAMES = (
    *(("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"), ("question", "sentence")),
    *(("text1", "text2"), ("text_a", "text_b"), ("text", "text_pair"), ("source", "target"), ("input", "output")),
    *(("question", "passage"), ("question", "answer"), ("query", "document"), ("query", "passage"), ("query", "text")),
    ("#1 string", "#2 string"),
)
QUERY_NAMES, WORD_NAMES = ("query", "anchor", "question"), ("tokens", "words")
USUAL_NAMES = (*TEXT_NAMES, *LABEL_NAMES, *LIKELY_NAMES, *QUERY_NAMES, *chain(*PAIR_NAMES))
_POSITIVE, _NEGATIVE = (re.compile(rf"(^|_){stem}s?(?![a-z])") for stem in ("pos(itive)?", "neg(ative)?"))
_ID = re.compile(r"(^|[\W_])(q?id\d?|idx|index|url)$|^unnamed", re.I)
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum|average|mean|count):?\s*", re.I)
_FRACTION = re.compile(r"[-+−]?\d*([.,])\d+([eE][-+]?\d+|\s?%)?")


class Fields:
    """Reads a file once to learn its fields, and then again for its examples."""

    def __init__(self, file: File, records: Records) -> None:
        self.file, self.records, self.ahead, label = file, records, file.preview(), file.options.label or ""
        objects = (record for _, record in records(self.ahead) if isinstance(record, dict))
        flat = ((record | {label: lookup(record, label)} if "." in label else record).items() for record in objects)
        self.columns = summarise(file, flat) or file.refuse("it has no records with fields")
        self.by_name, self.headed = {name.strip().casefold(): name for name in self.columns}, "1" not in self.columns
        self.rows = max(column.count for column in self.columns.values())
        self.filled = {name: column for name, column in self.columns.items() if 2 * column.count > self.rows}
        self.given = [named_field(file, list(self.columns), name) for name in file.options.field_names]
        self.given_label = [named_field(file, list(self.columns), label)] if label else []

    def usual(self, names: tuple[str, ...]) -> list[str]:
        return [self.by_name[name] for name in names if name in self.by_name]

    def matching(self, pattern: re.Pattern) -> list[str]:
        return [name for key, name in self.by_name.items() if pattern.search(key) and not METADATA.search(key)]

    def texts(self, counts: range, label: str | None) -> list[str]:
        """The text fields, by their names. Without a header, they are the columns of prose in their order."""
        queries, positives, negatives = self.usual(QUERY_NAMES), self.matching(_POSITIVE), self.matching(_NEGATIVE)
        pairs = [pair for pair in map(self.usual, PAIR_NAMES) if len(pair) == 2 and label not in pair]
        pairs = [queries + positives] if len(queries) == len(positives) == 1 else pairs
        singles = [[name] for name in self.usual(TEXT_NAMES) if name not in chain([label], *pairs) and 1 in counts]
        if choices := [pair + negatives * (len(counts) > 2) for pair in pairs] + singles:
            return choices[0] if len(choices) == 1 else []
        rest = [name for name in self.filled if name != label and not METADATA.search(name)]
        prose = rest if len(rest) == 1 else [name for name in rest if self.columns[name].is_prose]
        return prose if len(prose) == 1 or not self.headed else []

    def other_label(self, texts: list[str], needed: bool) -> str | None:
        """The label's field, if none has a sure name. Even if no label is `needed`, a possible one is not ignored."""
        rest = {n: x for n, x in self.filled.items() if n not in texts and not _ID.search(n) and not x.counts_rows}
        possible = [name for name, x in rest.items() if not x.is_prose and not METADATA.search(name)]
        scores = [name for name in possible if any(map(_FRACTION.fullmatch, rest[name].values))]
        possible = scores if scores and not self.headed and len(texts) == 2 else possible  # STS-B has no header.
        if len(possible) == 1 and (not self.headed or (needed and possible[0] in self.usual(LIKELY_NAMES))):
            return possible[0]
        if needed and len(rest) == 1:
            return next(iter(rest))
        few = any(1 < len(rest[name].values) <= 3 and (self.rows > 3 or "0" in rest[name].values) for name in possible)
        graded = not self.given and any(rest[name].shapes["number"] == rest[name].count for name in possible)
        if needed or ((few or graded) and not self.matching(_POSITIVE)):
            self.unclear("holds the label", "data.label" + ". If every pair matches, leave that empty" * (not needed))
        return None

    def unclear(self, what: str, key: str) -> NoReturn:
        if len(self.columns) == 1 and self.ahead.delimiter:
            if "__label__" in str(self.columns["1"].values if "1" in self.columns else self.columns):
                self.file.refuse("it is in fastText's format. Save it as a table with the columns text and label")
            self.file.refuse("it has one column, and the task needs more. If commas separate them, set data.format=csv")
        self.file.refuse(f"it is unclear which of the fields {list(self.columns)} {what}. Set {key}")

    def examples(self, wanted: ExampleFormat) -> Iterator[Example]:
        file, counts, unnamed = (
            self.file,
            wanted.texts,
            self.file.options.label is None and wanted.labelled is not False,
        )
        sure = self.usual(LABEL_NAMES + GRADE_NAMES * (wanted.graded and bool(wanted.labelled or not self.given)))
        label = next(iter(sure if unnamed else self.given_label * (wanted.labelled is not False)), None)
        if len(names := self.given or self.texts(counts, label)) not in counts:
            self.unclear(
                "hold the texts", "data.field, as in data.field=" + ("text" if 1 in counts else "[title,body]")
            )
        if label in (None, *names):
            label = self.other_label(names, bool(wanted.labelled)) if unnamed or wanted.labelled else None
        file.note(f"texts taken from {names}" + f", and labels from {label!r}" * (label is not None))
        for (number, record), labels in self._labelled(label):
            first, *others = found = [lookup(record, name) for name in names]
            lists = [x if isinstance(x, list) and len(counts) > 2 else [x] for x in others]  # Positives and negatives.
            texts = [text for text in chain([first], *lists) if text not in (None, MISSING)]
            absent = MISSING in found[:2] and f"no field {names[found.index(MISSING)]!r}"
            if problem := absent or wrong_text(*texts):
                file.broken(number, problem)
                continue
            negatives = [text for text in chain(*lists[1:]) if isinstance(text, str) and text.strip()]
            for pair in ([first, positive] for positive in lists[0]) if lists else [[first]]:
                yield Example([text or "" for text in pair] + negatives, labels)

    def _labelled(self, name: str | None) -> Iterator[tuple[tuple[int, Any], tuple[str, ...]]]:
        """Each record with its label, unless that is skipped or is more likely a gap, a header or a total."""
        file, table = self.file, self.ahead.delimiter
        if name is None:
            yield from ((record, ()) for record in self.records(file))
            return
        column, skipped, seen = self.columns[name], {label_text(x).casefold() for x in file.options.skipped_labels}, 0
        commas = [value for value in column.values if "," in value and _FRACTION.fullmatch(value)]
        if commas and (table != ";" or all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", value) for value in commas)):
            file.refuse(
                f"the comma in the label {commas[0]!r} may mark decimals or thousands, or separate several labels"
            )
        for number, record in self.records(file):
            value = found[0] if isinstance(found := lookup(record, name), list) and len(found) == 1 else found
            fraction = _FRACTION.fullmatch(written := str(value).strip())
            label = label_text(written.replace(",", ".") if fraction else value)
            seen += bool(label)
            gap = NO_VALUE.fullmatch(written) and not (written == "-" and "+" in column.values)
            last = table and seen > column.count - 2
            stray = (last or (table and seen <= 2)) and not fraction and column.is_stray(written)
            if label.casefold() in skipped:
                file.note(f"{{:,}} record(s) with the label {label!r} left out")
            elif isinstance(value, list | dict) or not label:
                file.broken(number, f"{name!r} must hold one label")
            elif file.options.skip_labels is None and (
                gap or stray or (last and any(map(_TOTAL.fullmatch, record.values())))
            ):
                advice = f"Leave it out with data.skip_labels=['{label}'], or keep it with data.skip_labels=[]"
                file.broken(number, f"the label {label!r} looks like a missing value, a header or a total. {advice}")
            else:
                yield (number, record), (label,)

    def tagged(self, with_tags: bool) -> Iterator[Example]:
        """Sentences from records that hold a list of words and, if `with_tags`, a list of tags."""
        if len(words := self.given or self.usual(WORD_NAMES)) != 1:
            self.unclear("holds the list of words", "data.field")
        lists = [name for name, column in self.columns.items() if column.shapes["list"] and name not in words]
        if len(tags := (self.given_label or lists) if with_tags else words) != 1:
            self.unclear("holds the list of tags", "data.label")
        self.file.note(f"words taken from {words[0]!r}" + f", and tags from {tags[0]!r}" * with_tags)
        for number, record in self.records(self.file):
            texts, labels = lookup(record, words[0]), lookup(record, tags[0])
            if not (isinstance(texts, list) and isinstance(labels, list)):
                self.file.broken(number, "the words and the tags must be lists")
            elif with_tags and not (count := sum(map(bool, map(label_text, labels)))) == len(texts) == len(labels):
                self.file.broken(number, f"{len(texts)} words, but {count} tags")
            elif problem := wrong_text(*texts):
                self.file.broken(number, problem)
            else:
                yield Example(texts, list(map(label_text, labels)) * with_tags)


def label_text(value: Any) -> str:
    """One spelling for 1, 1.0 and "1", for 45% and 0.45, and for true and "TRUE". A label that is absent gives ""."""
    text = "" if value is None or value is MISSING or value != value else str(value).strip()
    if number := re.fullmatch(r"([-+]?\d*\.?\d+(?:e[-+]?\d\d?)?)(\s?%)?", text.replace("−", "-").lower()):
        return re.sub(r"(?<=\d)\.0+$", "", str(Decimal(number[1]) / 100) if number[2] else number[1])
    return text.lower() if text.lower() in ("true", "false") else text
