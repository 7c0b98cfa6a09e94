"""Finding an example's texts and label among a file's fields. What the whole file does not settle is an error."""

import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NoReturn

from jax_mlm.data.readers.fields import METADATA, MISSING, TEXT_NAMES, lookup, named_field, summarise, wrong_text
from jax_mlm.data.readers.labels import FRACTION, LabelReader, label_text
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
FEW_VALUES = 6  # A field with no more values than this may say whether pairs match.
_POSITIVE, _NEGATIVE = (re.compile(rf"(^|_){stem}s?(?![a-z])") for stem in ("pos(itive)?", "neg(ative)?"))
_ID = re.compile(r"(^|[\W_])(q?id\d?|idx|index|url)$|^unnamed", re.IGNORECASE)


class Fields:
    """Reads a file once to learn its fields, and then again for its examples."""

    def __init__(self, file: File, records: Records) -> None:
        ahead, label = file.preview(), file.options.label or ""
        objects = (record for _, record in records(ahead) if isinstance(record, dict))
        flat = ((record | {label: lookup(record, label)} if "." in label else record).items() for record in objects)
        self.columns = summarise(file, flat) or file.refuse("it has no records with fields")
        self.file, self.records, file.delimiter = file, records, ahead.delimiter
        self.headed, self.rows = "1" not in self.columns, max(column.count for column in self.columns.values())
        self.by_name = {name.strip().casefold(): name for name in self.columns}
        self.filled = [name for name, column in self.columns.items() if 2 * column.count > self.rows]
        self.given = [named_field(file, list(self.columns), name) for name in file.options.field_names]
        self.given_label = named_field(file, list(self.columns), label) if label else None

    def usual(self, names: tuple[str, ...]) -> list[str]:
        return [self.by_name[name] for name in names if name in self.by_name]

    def matching(self, pattern: re.Pattern) -> list[str]:
        named = [name for key, name in self.by_name.items() if pattern.search(key) and not METADATA.search(key)]
        return [name for name in named if not self.columns[name].is_numeric]

    def texts(self, counts: range, label: str | None) -> list[str]:
        """The text fields, by their names. Without a header, they are the columns of prose in their order."""
        queries, positives = self.usual(QUERY_NAMES), self.matching(_POSITIVE)
        negatives = self.matching(_NEGATIVE) if len(counts) > 2 else []
        pairs = [pair for pair in map(self.usual, PAIR_NAMES) if len(pair) == 2 and label not in pair]
        pairs = [queries + positives] if len(queries) == len(positives) == 1 else pairs
        singles = [[name] for name in self.usual(TEXT_NAMES) if name not in chain([label], *pairs) and 1 in counts]
        if choices := [pair + negatives for pair in pairs] + singles:
            return choices[0] if len(choices) == 1 else []
        rest = [name for name in self.filled if name != label and not METADATA.search(name)]
        prose = rest if len(rest) == 1 else [name for name in rest if self.columns[name].is_prose]
        return prose if len(prose) == 1 or not self.headed else []

    def sure_label(self, wanted: ExampleFormat) -> str | None:
        """The field that the user or its name makes the label."""
        if wanted.labelled is False or self.file.options.label is not None:
            return None if wanted.labelled is False else self.given_label
        # Beside chosen texts, such as a post's title and body, a score need not say whether they match.
        graded = wanted.graded and (wanted.labelled or not self.given)
        return next(iter(self.usual(LABEL_NAMES + GRADE_NAMES if graded else LABEL_NAMES)), None)

    def other_label(self, texts: list[str], needed: bool) -> str | None:
        """The label's field, if none has a sure name. Even if no label is `needed`, a possible one is not ignored."""
        names = (name for name in (self.columns if self.headed else self.filled) if name not in texts)
        rest = {
            name: x for name in names if (x := self.columns[name]).count and not (_ID.search(name) or x.counts_rows)
        }
        about = [name for name in rest if METADATA.search(name) and not name.casefold().endswith("label")]
        possible = [name for name, column in rest.items() if not column.is_prose and name not in about]
        scores = [name for name in possible if any(map(FRACTION.fullmatch, rest[name].values))]
        if scores and not self.headed and len(texts) == 2:  # STS-B has no header, and its other numbers are whole.
            possible = scores
        if len(possible) == 1 and (not self.headed or (needed and possible[0] in self.usual(LIKELY_NAMES))):
            return possible[0]
        if needed:
            return next(iter(rest)) if len(rest) == 1 else self.unclear("holds the label", "data.label")
        for name, column in ((name, rest[name]) for name in possible):
            few = 1 < len(column.values) <= FEW_VALUES and (column.count > len(column.values) or "0" in column.values)
            if few or ((name in scores or (column.is_numeric and not self.given)) and not self.matching(_POSITIVE)):
                self.file.refuse(
                    f"{name!r} may say whether pairs match. Name it with data.label, or leave data.label= empty"
                )
        return None

    def unclear(self, what: str, key: str) -> NoReturn:
        if len(self.columns) == 1 and self.file.delimiter:
            if any("__label__" in value for column in self.columns.values() for value in column.values):
                self.file.refuse("it is in fastText's format. Save it as a table with the columns text and label")
            self.file.refuse("it has one column, and the task needs more. If commas separate them, set data.format=csv")
        self.file.refuse(f"it is unclear which of the fields {list(self.columns)} {what}. Set {key}")

    def examples(self, wanted: ExampleFormat) -> Iterator[Example]:
        file, counts, label = self.file, wanted.texts, self.sure_label(wanted)
        if len(names := self.given or self.texts(counts, label)) not in counts:
            self.unclear("hold the texts", f"data.field, as in data.field={'text' if 1 in counts else '[title,body]'}")
        if label is None or label in names:
            open_question = wanted.labelled or (wanted.labelled is None and file.options.label is None)
            label = self.other_label(names, bool(wanted.labelled)) if open_question else None
        file.note(f"texts taken from {names}" + (f", and labels from {label!r}" if label else ""))
        reader = LabelReader(file, self.columns, label, wanted.multi_label) if label else None
        for number, record in self.records(file):
            first, *others = found = [lookup(record, name) for name in names]
            lists = [x if isinstance(x, list) and len(counts) > 2 else [x] for x in others]  # Positives and negatives.
            if MISSING in found[:2]:
                file.broken(number, f"no field {names[found.index(MISSING)]!r}")
            elif problem := wrong_text(*(text for text in chain([first], *lists) if text not in (None, MISSING))):
                file.broken(number, problem)
            elif (labels := reader.read(number, record) if reader else ()) is not None:
                negatives = [text for text in chain(*lists[1:]) if isinstance(text, str) and text.strip()]
                for pair in ([first, positive] for positive in lists[0]) if lists else [[first]]:
                    yield Example([text or "" for text in pair] + negatives, labels)

    def tagged(self, with_tags: bool) -> Iterator[Example]:
        """Sentences from records that hold a list of words and, if `with_tags`, a list of tags."""
        if len(words := self.given or self.usual(WORD_NAMES)) != 1:
            self.unclear("holds the list of words", "data.field")
        lists = [name for name, column in self.columns.items() if column.shapes["list"] and name not in words]
        if len(tags := words if not with_tags else [self.given_label] if self.given_label else lists) != 1:
            self.unclear("holds the list of tags", "data.label")
        self.file.note(f"words taken from {words[0]!r}" + (f", and tags from {tags[0]!r}" if with_tags else ""))
        for number, record in self.records(self.file):
            texts, labels = lookup(record, words[0]), lookup(record, tags[0])
            if not (isinstance(texts, list) and isinstance(labels, list)):
                self.file.broken(number, "the words and the tags must be lists")
            elif with_tags and not (count := sum(map(bool, map(label_text, labels)))) == len(texts) == len(labels):
                self.file.broken(number, f"{len(texts)} words, but {count} tags")
            elif problem := wrong_text(*texts):
                self.file.broken(number, problem)
            else:
                yield Example(texts, list(map(label_text, labels)) if with_tags else [])
