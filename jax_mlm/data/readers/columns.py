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
LABEL_NAMES = ("label", "labels", "gold_label")
GRADE_NAMES = ("score", "relevance")
LIKELY_LABEL_NAMES = (*GRADE_NAMES, "class", "category", "sentiment", "rating", "target", "quality")
PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text", "text_pair"),
    ("source", "target"),
    ("input", "output"),
    ("question", "passage"),
    ("question", "answer"),
    ("query", "document"),
    ("query", "passage"),
    ("query", "text"),
    ("#1 string", "#2 string"),  # MRPC.
)
QUERY_NAMES = ("query", "anchor", "question")
WORD_NAMES = ("tokens", "words")
USUAL_NAMES = (*TEXT_NAMES, *LABEL_NAMES, *LIKELY_LABEL_NAMES, *QUERY_NAMES, *chain(*PAIR_NAMES))
FEW_VALUES = 6  # A field with no more values than this may say whether pairs match.
_POSITIVE = re.compile(r"(^|_)pos(itive)?s?(?![a-z])")
_NEGATIVE = re.compile(r"(^|_)neg(ative)?s?(?![a-z])")
_ID = re.compile(r"(^|[\W_])(q?id\d?|idx|index|url)$|^unnamed", re.IGNORECASE)


class Fields:
    """Reads a file once to learn its fields, and then again for its examples."""

    def __init__(self, file: File, records: Records) -> None:
        self.file = file
        self.records = records
        label = file.options.label or ""
        preview = file.preview()
        objects = (record for _, record in records(preview) if isinstance(record, dict))
        self.columns = summarise(file, (_with_nested_field(record, label).items() for record in objects))
        if not self.columns:
            file.refuse("it has no records with fields")
        file.delimiter = preview.delimiter

        self.has_header = "1" not in self.columns  # Without a header, the columns are named "1", "2" and so on.
        self.by_folded_name = {name.strip().casefold(): name for name in self.columns}
        rows = max(column.count for column in self.columns.values())
        self.mostly_filled = [name for name, column in self.columns.items() if 2 * column.count > rows]
        # What the user has named with data.field and data.label.
        self.given_texts = [named_field(file, list(self.columns), name) for name in file.options.field_names]
        self.given_label = named_field(file, list(self.columns), label) if label else None

    def examples(self, task: ExampleFormat) -> Iterator[Example]:
        """Texts with their labels, or queries with their documents."""
        names, label = self._texts_and_label(task)
        reader = None
        if label:
            self.file.note(f"texts taken from {names}, and labels from {label!r}")
            reader = LabelReader(self.file, self.columns, label, task.multi_label)
        else:
            self.file.note(f"texts taken from {names}")

        # `task.texts` is the range of allowed numbers of texts. Only that of a task with negatives is so long.
        takes_negatives = len(task.texts) > 2
        for number, record in self.records(self.file):
            values = [lookup(record, name) for name in names]
            if MISSING in values[:2]:
                self.file.broken(number, f"no field {names[values.index(MISSING)]!r}")
                continue
            first = values[0]
            # The positives, and then the negatives. Each of their fields may hold a list.
            others = [value if takes_negatives and isinstance(value, list) else [value] for value in values[1:]]
            texts = [text for text in chain([first], *others) if text not in (None, MISSING)]
            if problem := wrong_text(*texts):
                self.file.broken(number, problem)
                continue
            labels = reader.read(number, record) if reader else ()
            if labels is None:
                continue
            if not others:
                yield Example([first or ""], labels)
                continue
            negatives = [text for text in chain(*others[1:]) if isinstance(text, str) and text.strip()]
            for positive in others[0]:
                yield Example([first or "", positive or "", *negatives], labels)

    def tagged(self, with_tags: bool) -> Iterator[Example]:
        """Sentences from records that hold a list of words and, if `with_tags`, a list of tags."""
        word_fields = self.given_texts or self.present(WORD_NAMES)
        if len(word_fields) != 1:
            self._refuse_as_unclear("holds the list of words", "data.field")
        word_field = word_fields[0]
        tag_field = self._tag_field(word_field) if with_tags else None
        if tag_field is None:
            self.file.note(f"words taken from {word_field!r}")
        else:
            self.file.note(f"words taken from {word_field!r}, and tags from {tag_field!r}")

        for number, record in self.records(self.file):
            words = lookup(record, word_field)
            values = [] if tag_field is None else lookup(record, tag_field)
            if not (isinstance(words, list) and isinstance(values, list)):
                self.file.broken(number, "the words and the tags must be lists")
                continue
            tags = [label_text(value) for value in values]
            if with_tags and (len(tags) != len(words) or "" in tags):
                self.file.broken(number, f"{len(words)} words, but {len(tags) - tags.count('')} tags")
            elif problem := wrong_text(*words):
                self.file.broken(number, problem)
            else:
                yield Example(words, tags)

    def present(self, names: tuple[str, ...]) -> list[str]:
        """Those of the lower-case `names` that the file has, in its own spelling."""
        return [self.by_folded_name[name] for name in names if name in self.by_folded_name]

    def text_fields(self, counts: range, label: str | None) -> list[str]:
        """The fields that hold the texts of a task with one of these `counts` of texts. It is empty if that is unclear.

        Usual names decide. Without a header, they are the columns of prose in their order.
        """
        if self.given_texts:
            return self.given_texts
        pairs = self._named_pairs(label)
        negatives = self._matching(_NEGATIVE) if len(counts) > 2 else []
        choices = [pair + negatives for pair in pairs]
        if 1 in counts:
            taken = {label, *chain(*pairs)}
            choices += [[name] for name in self.present(TEXT_NAMES) if name not in taken]
        if choices:
            return choices[0] if len(choices) == 1 else []

        rest = [name for name in self.mostly_filled if name != label and not METADATA.search(name)]
        if len(rest) == 1:
            return rest
        prose = [name for name in rest if self.columns[name].is_prose]
        return prose if len(prose) == 1 or not self.has_header else []

    def _named_pairs(self, label: str | None) -> list[list[str]]:
        queries = self.present(QUERY_NAMES)
        positives = self._matching(_POSITIVE)
        if len(queries) == 1 and len(positives) == 1:
            return [queries + positives]
        return [pair for pair in map(self.present, PAIR_NAMES) if len(pair) == 2 and label not in pair]

    def _matching(self, pattern: re.Pattern) -> list[str]:
        """The fields of text whose names match."""
        names = [name for key, name in self.by_folded_name.items() if pattern.search(key) and not METADATA.search(key)]
        return [name for name in names if not self.columns[name].is_numeric]

    def _texts_and_label(self, task: ExampleFormat) -> tuple[list[str], str | None]:
        label = self._named_label(task)
        texts = self.text_fields(task.texts, label)
        if len(texts) not in task.texts:
            example = "text" if 1 in task.texts else "[title,body]"
            self._refuse_as_unclear("hold the texts", f"data.field, as in data.field={example}")
        if label is not None and label not in texts:
            return texts, label
        if task.labelled:
            return texts, self._required_label(texts)
        if task.labelled is None and self.file.options.label is None:
            return texts, self._optional_label(texts)
        return texts, None

    def _named_label(self, task: ExampleFormat) -> str | None:
        """The field that the user or its name makes the label."""
        if task.labelled is False:
            return None
        if self.file.options.label is not None:
            return self.given_label
        names = self.present(LABEL_NAMES)
        # Beside chosen texts, such as a post's title and body, a score need not say whether they match.
        if task.graded and (task.labelled or not self.given_texts):
            names += self.present(GRADE_NAMES)
        return names[0] if names else None

    def _required_label(self, texts: list[str]) -> str:
        """The label's field, if none has a sure name."""
        possible = self._possible_labels(texts)
        if len(possible) == 1 and (not self.has_header or possible[0] in self.present(LIKELY_LABEL_NAMES)):
            return possible[0]
        others = self._other_fields(texts)
        if len(others) != 1:
            self._refuse_as_unclear("holds the label", "data.label")
        return others[0]

    def _optional_label(self, texts: list[str]) -> str | None:
        """The label's field in a task that can do without one. A field that may be the label is never ignored."""
        possible = self._possible_labels(texts)
        if len(possible) == 1 and not self.has_header:
            return possible[0]
        has_positives = bool(self._matching(_POSITIVE))
        for name in possible:
            column = self.columns[name]
            values_recur = column.count > len(column.values)
            has_classes = 1 < len(column.values) <= FEW_VALUES and (values_recur or "0" in column.values)
            has_scores = self._has_fractions(name) or (column.is_numeric and not self.given_texts)
            if has_classes or (has_scores and not has_positives):
                advice = "Name it with data.label, or leave data.label= empty"
                self.file.refuse(f"{name!r} may say whether pairs match. {advice}")
        return None

    def _other_fields(self, texts: list[str]) -> list[str]:
        """The fields that are not the `texts`, empty, ids or row numbers."""
        names = []
        for name in self.columns if self.has_header else self.mostly_filled:
            column = self.columns[name]
            if name not in texts and column.count and not _ID.search(name) and not column.counts_rows:
                names.append(name)
        return names

    def _possible_labels(self, texts: list[str]) -> list[str]:
        possible = []
        for name in self._other_fields(texts):
            is_metadata = METADATA.search(name) and not name.casefold().endswith("label")
            if not is_metadata and not self.columns[name].is_prose:
                possible.append(name)
        scores = [name for name in possible if self._has_fractions(name)]
        if scores and not self.has_header and len(texts) == 2:  # STS-B has no header, and its other numbers are whole.
            return scores
        return possible

    def _has_fractions(self, name: str) -> bool:
        return any(map(FRACTION.fullmatch, self.columns[name].values))

    def _tag_field(self, word_field: str) -> str:
        if self.given_label:
            return self.given_label
        lists = [name for name, column in self.columns.items() if column.shapes["list"] and name != word_field]
        if len(lists) != 1:
            self._refuse_as_unclear("holds the list of tags", "data.label")
        return lists[0]

    def _refuse_as_unclear(self, what: str, key: str) -> NoReturn:
        if len(self.columns) == 1 and self.file.delimiter:
            [column] = self.columns.values()
            if any("__label__" in value for value in column.values):
                self.file.refuse("it is in fastText's format. Save it as a table with the columns text and label")
            self.file.refuse("it has one column, and the task needs more. If commas separate them, set data.format=csv")
        self.file.refuse(f"it is unclear which of the fields {list(self.columns)} {what}. Set {key}")


def _with_nested_field(record: dict[str, Any], name: str) -> dict[str, Any]:
    """The record, in which a dotted `name` such as "meta.label" is also a field at the top."""
    if "." not in name:
        return record
    return record | {name: lookup(record, name)}
