"""CoNLL and CoNLL-U: one word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby, islice
from typing import Any, NamedTuple

from jax_mlm.data.readers.fields import named_field, summarise
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import Row
from jax_mlm.metrics import names_entities, split_tag
from jax_mlm.text.examples import Example
from jax_mlm.utils import require

CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = ("word", "words", "token", "tokens", "form", "text")
_TAG_NAMES = ("ner_tags", "ner_tag", "ner", "tag", "tags", "label", "labels", "upos")
_EXTENSION = re.compile(r"\.(conllu?|iob2?|bio)(\.\w+)?$")
_NEW_DOCUMENT = "-DOCSTART-"
_SENTENCE = "sentence"  # The name under which the sentences' numbers are counted, beside the numbered columns.


class _Layout(NamedTuple):
    gap: str  # The pattern between two cells.
    width: int  # The usual number of cells in a line.
    looks_like_conll: bool


def _layout_of(file: File) -> _Layout:
    sample = [line.strip() for _, line in islice(file.preview().lines(), 2000)]
    lines = [line for line in sample if line and not line.startswith(("#", _NEW_DOCUMENT))] or [""]
    has_tabs = 2 * sum("\t" in line for line in lines) > len(lines)
    gap = " *\t *" if has_tabs else "[ \t]+"
    widths = Counter(len(_cells(line, gap)) for line in lines)
    [(width, _)] = widths.most_common(1)
    is_regular = len(widths) == 1 and len(lines) > 1
    # Prose has spaces too, so without tabs it takes few columns and a blank line to show CoNLL.
    has_short_lines = 1 < width <= 4 and "" in sample
    return _Layout(gap, width, is_regular and (has_tabs or has_short_lines))


def is_conll(file: File) -> bool:
    return bool(_EXTENSION.search(file.path.name.lower())) or _layout_of(file).looks_like_conll


def conll_sentences(file: File, tagged: bool) -> Iterator[Example]:
    """By default, the words are the first column that is not an id. The tags are the last, or UPOS in CoNLL-U."""
    layout = _layout_of(file)
    columns = _Columns(file, layout)
    note = f"CoNLL of {layout.width} columns: words taken from column {columns.word + 1}"
    if tagged:
        columns.check_tags()
        note += f", and tags from {columns.tag + 1}"
    file.note(note)

    header_is_next = columns.has_header
    for rows in _sentences(file, layout):
        rows = list(dropwhile(columns.is_comment, rows))
        if header_is_next and rows:
            del rows[0]
            header_is_next = False
        broken = [(number, cells) for number, cells in rows if len(cells) != layout.width or not cells[columns.tag]]
        if broken:
            number, cells = broken[0]
            file.broken(number, f"{len(cells) - cells.count('')} columns, where other lines have {layout.width}")
            continue
        # In CoNLL-U, the ids 3-4 and 8.1 mark lines that are not words.
        lines = [cells for _, cells in rows if not columns.is_conllu or cells[0].isdigit()]
        if lines:
            words = [cells[columns.word] for cells in lines]
            tags = [cells[columns.tag] for cells in lines] if tagged else []
            yield Example(words, tags)


def _cells(line: str, gap: str) -> list[str]:
    return re.split(gap, line.strip(" \t\n"), maxsplit=100)


def _ends_sentence(row: Row) -> bool:
    _, cells = row
    return not cells[0].strip() or cells[0] == _NEW_DOCUMENT


def _begins_with_hash(row: Row) -> bool:
    _, cells = row
    return cells[0].startswith("#")


def _sentences(file: File, layout: _Layout) -> Iterator[list[Row]]:
    """The rows of each sentence. A line that begins with "#" and has another number of cells is a comment."""
    rows = ((number, _cells(line, layout.gap)) for number, line in file.lines())
    for is_gap, group in groupby(rows, _ends_sentence):
        if is_gap:
            continue
        sentence = [row for row in group if len(row[1]) == layout.width or not _begins_with_hash(row)]
        if sentence:
            yield sentence


def _word_lines(file: File, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    """The cells of each line that surely holds a word or the header, with its sentence's number."""
    for sentence, rows in enumerate(_sentences(file, layout)):
        for _, cells in dropwhile(_begins_with_hash, rows):
            if len(cells) == layout.width:
                yield sentence, cells


class _Columns:
    """Reads a file once, and finds its header, its words and its tags. Columns are numbered from 0."""

    def __init__(self, file: File, layout: _Layout) -> None:
        self.file = file
        options = file.options
        lines = _word_lines(file.preview(), layout)
        _, self.first = next(lines, (0, [""] * layout.width))
        below_first: Iterator[Any] = ([*enumerate(cells), (_SENTENCE, sentence)] for sentence, cells in lines)
        self.columns = summarise(file, below_first)
        self.has_header = self._looks_like_header() if options.header is None else options.header

        # The last two columns are never taken for ids, because the words and the tags need two.
        ids = [column for column in range(layout.width - 2) if self._holds_ids(column)]
        self.is_conllu = layout.width == len(CONLLU) and 0 in ids
        if self.is_conllu:
            self.names = CONLLU
        elif self.has_header:
            self.names = [cell.casefold() for cell in self.first]
        else:
            self.names = [str(column + 1) for column in range(layout.width)]

        require(len(options.field_names) <= 1, "a tagger reads one column of words; data.field names several")
        first_after_ids = next(column for column in range(layout.width) if column not in ids)
        self.word = self._choose(options.field_names, _WORD_NAMES, first_after_ids)

        others = [column for column in range(layout.width) if column != self.word] or [self.word]
        # After an id column, the last one is often a remark. Without one, CoNLL-2003 has chunks and then entities.
        self.entities = []  # The columns whose tags name entities.
        if self.word > 0:
            self.entities = [column for column in others if names_entities(self.columns[column].values)]
        default_tag = self.entities[0] if self.entities else others[-1]
        self.tag = self._choose([options.label] if options.label else [], _TAG_NAMES, default_tag)

    def _looks_like_header(self) -> bool:
        """Whether the first line names a column, and its last cell is not a tag."""
        given = (*self.file.options.field_names, self.file.options.label or "")
        known_names = {*_WORD_NAMES, *(name.casefold() for name in given if not name.isdigit())}
        has_name = any(cell.casefold() in known_names for cell in self.first)
        last = self.first[-1]
        return has_name and last not in self.columns[len(self.first) - 1].values and not split_tag(last)

    def _holds_ids(self, column: int) -> bool:
        cells = list(self.columns[column].values)
        if not self.has_header:
            cells.append(self.first[column])
        return all(re.search(r"\d", cell) for cell in cells)

    def _choose(self, given: Sequence[str], usual_names: Sequence[str], default: int) -> int:
        """The column that the user has named, or else one with a usual name, or else the default."""
        if given:
            return self.names.index(named_field(self.file, self.names, given[0]))
        for name in usual_names:
            if name in self.names:
                return self.names.index(name)
        return default

    def check_tags(self) -> None:
        """Refuses a file in which the chosen columns do not look like words and their tags."""
        file = self.file
        words = self.columns[self.word]
        tags = self.columns[self.tag]
        with_spaces = tags.shapes["phrase"] + tags.shapes["sentence"] + words.shapes["sentence"]
        if self.word == self.tag or 2 * with_spaces > tags.count:
            file.refuse("it is not CoNLL, in which each line has one word and its tag")
        is_one_sentence = list(self.columns[_SENTENCE].values) == ["0"]
        if is_one_sentence and len(self.names) > 2 and not self.is_conllu:
            file.refuse("no blank line separates its sentences, as one must in CoNLL")
        if not file.options.field_names and (len(words.values) < len(tags.values) or names_entities(words.values)):
            file.refuse(f"its column {self.word + 1} seems to hold tags, and not words. Set data.field and data.label")
        if len(self.entities) > 1 and not file.options.label and self.names[self.tag] not in _TAG_NAMES:
            numbers = [column + 1 for column in self.entities]
            file.refuse(f"its columns {numbers} all hold entities. Choose one with data.label")
        first_tag = self.first[self.tag]
        if (
            file.options.header is None
            and not self.has_header
            and tags.is_stray(first_tag)
            and not split_tag(first_tag)
        ):
            file.refuse(f"its first line {self.first} may be a header. Set data.header to true or false")

    def is_comment(self, row: Row) -> bool:
        """A sentence may begin with a word such as "#fun", but that has a tag which other words could have."""
        if not _begins_with_hash(row):
            return False
        if self.word > 0:
            return True
        tag = row[1][self.tag]
        return tag not in self.columns[self.tag].values and not split_tag(tag)
