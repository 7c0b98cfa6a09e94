"""CoNLL and CoNLL-U: one word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, groupby, islice

from jax_mlm.data.readers.fields import named_field, summarise
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import Row
from jax_mlm.metrics import names_entities, split_tag
from jax_mlm.text.examples import Example
from jax_mlm.utils import require

CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = ("word", "words", "token", "tokens", "form", "text")
_TAG_NAMES = ("ner_tags", "ner_tag", "ner", "tag", "tags", "label", "labels", "upos")


def _layout(file: File) -> tuple[str, int, bool]:
    """The pattern between cells, the usual number of cells, and whether all of the first lines have that many."""
    sample = [line.strip() for _, line in islice(file.preview().lines(), 2000)]
    lines = [line for line in sample if line and not line.startswith(("#", "-DOCSTART-"))] or [""]
    tabs = 2 * sum("\t" in line for line in lines) > len(lines)
    gap = " *\t *" if tabs else "[ \t]+"
    [(width, count)] = Counter(len(re.split(gap, line, maxsplit=100)) for line in lines).most_common(1)
    return gap, width, count == len(lines) > 1 and (tabs or (1 < width <= 4 and "" in sample))


def is_conll(file: File) -> bool:
    return bool(re.search(r"\.(conllu?|iob2?|bio)(\.\w+)?$", file.path.name.lower())) or _layout(file)[2]


def _sentences(file: File, gap: str, width: int) -> Iterator[list[Row]]:
    """The rows of each sentence. A line that begins with "#" and has another number of cells is a comment."""
    rows = ((number, re.split(gap, line.strip(" \t\n"), maxsplit=100)) for number, line in file.lines())
    for blank, group in groupby(rows, lambda row: not row[1][0].strip() or row[1][0] == "-DOCSTART-"):
        if not blank and (kept := [row for row in group if row[1][0][0] != "#" or len(row[1]) == width]):
            yield kept


class _Columns:
    """Reads a file once, and finds its header, its words and its tags. Columns are numbered from 0."""

    def __init__(self, file: File, gap: str, width: int) -> None:
        bodies = (dropwhile(lambda row: row[1][0][0] == "#", rows) for rows in _sentences(file.preview(), gap, width))
        rows = ((n, cells) for n, body in enumerate(bodies) for _, cells in body if len(cells) == width)
        self.file, self.first, options = file, next(rows, (0, [""] * width))[1], file.options
        self.values = summarise(file, ([*enumerate(cells), ("sentence", n)] for n, cells in rows))
        lowered, last = [cell.casefold() for cell in self.first], self.first[-1]
        known = {
            *_WORD_NAMES,
            *(name.casefold() for name in (*options.field_names, options.label or "") if not name.isdigit()),
        }
        named = not known.isdisjoint(lowered) and last not in self.values[width - 1].values and not split_tag(last)
        self.headed = named if options.header is None else options.header
        ids = [n for n in range(width - 2) if self._holds_ids(n)]
        self.universal = width == len(CONLLU) and 0 in ids
        self.names = CONLLU if self.universal else lowered if self.headed else [str(n + 1) for n in range(width)]
        require(len(options.field_names) <= 1, "a tagger reads one column of words; data.field names several")
        self.word = self._chosen(options.field_names, _WORD_NAMES, next(n for n in range(width) if n not in ids))
        others = [n for n in range(width) if n != self.word] or [self.word]
        # After an id column, the last one is often a remark. Without one, CoNLL-2003 has chunks and then entities.
        self.entities = [n for n in others if self.word and names_entities(self.values[n].values)]
        self.tag = self._chosen(
            [options.label] if options.label else [], _TAG_NAMES, (self.entities or others[::-1])[0]
        )

    def _holds_ids(self, column: int) -> bool:
        cells = [*self.values[column].values, *([] if self.headed else [self.first[column]])]
        return all(re.search(r"\d", cell) for cell in cells)

    def _chosen(self, given: Sequence[str], usual: Sequence[str], default: int) -> int:
        names = [named_field(self.file, self.names, name) for name in given] or [x for x in usual if x in self.names]
        return self.names.index(names[0]) if names else default

    def check_tags(self) -> None:
        """Refuses a file in which the chosen columns do not look like words and their tags."""
        file, words, tags, first_tag = self.file, self.values[self.word], self.values[self.tag], self.first[self.tag]
        spaced = tags.shapes["phrase"] + tags.shapes["sentence"] + words.shapes["sentence"]
        if self.word == self.tag or 2 * spaced > tags.count:
            file.refuse("it is not CoNLL, in which each line has one word and its tag")
        if len(self.names) > 2 and not self.universal and list(self.values["sentence"].values) == ["0"]:
            file.refuse("no blank line separates its sentences, as one must in CoNLL")
        if not file.options.field_names and (len(words.values) < len(tags.values) or names_entities(words.values)):
            file.refuse(f"its column {self.word + 1} seems to hold tags, and not words. Set data.field and data.label")
        if len(self.entities) > 1 and not file.options.label and self.names[self.tag] not in _TAG_NAMES:
            file.refuse(f"its columns {[n + 1 for n in self.entities]} all hold entities. Choose one with data.label")
        if file.options.header is None and not self.headed and tags.is_stray(first_tag) and not split_tag(first_tag):
            file.refuse(f"its first line {self.first} may be a header. Set data.header to true or false")

    def is_comment(self, row: Row) -> bool:
        """A sentence may begin with a word such as "#fun", but that has a tag which other words could have."""
        cells, tags = row[1], self.values[self.tag].values
        return cells[0][0] == "#" and (self.word > 0 or not (cells[self.tag] in tags or split_tag(cells[self.tag])))


def conll_sentences(file: File, tagged: bool) -> Iterator[Example]:
    """By default, the words are the first column that is not an id. The tags are the last, or UPOS in CoNLL-U."""
    gap, width, _ = _layout(file)
    columns = _Columns(file, gap, width)
    word, tag, header_ahead = columns.word, columns.tag, columns.headed
    if tagged:
        columns.check_tags()
    file.note(f"CoNLL of {width} columns: words taken from column {word + 1}" + f", and tags from {tag + 1}" * tagged)
    for sentence in (list(dropwhile(columns.is_comment, rows)) for rows in _sentences(file, gap, width)):
        if header_ahead and sentence:
            sentence, header_ahead = sentence[1:], False
        if wrong := [(number, cells) for number, cells in sentence if len(cells) != width or not cells[tag]]:
            file.broken(wrong[0][0], f"{sum(map(bool, wrong[0][1]))} columns, where other lines have {width}")
        elif kept := [cells for _, cells in sentence if not columns.universal or cells[0].isdigit()]:  # Not 3-4 or 8.1.
            yield Example([cells[word] for cells in kept], [cells[tag] for cells in kept] if tagged else [])
