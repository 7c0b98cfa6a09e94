"""CoNLL and CoNLL-U: one word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise

from jax_mlm.data.readers.streams import File
from jax_mlm.metrics import names_entities
from jax_mlm.text.examples import Example
from jax_mlm.utils import InputError, require

CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
SAMPLE_LINES = 2000
_HEADER_WORDS = ("word", "token", "form")
_EXTENSION = re.compile(r"\.(conllu?|iob2?|bio)(\.\w+)?$", re.IGNORECASE)


class _Layout:
    """Guesses a file's columns from its first lines."""

    def __init__(self, file: File) -> None:
        sample = [line.strip() for _, line in islice(file.preview().lines(), SAMPLE_LINES)]
        lines = [line for line in sample if line and not line.startswith(("#", "-DOCSTART-"))] or [""]
        self.tabs = 2 * sum("\t" in line for line in lines) > len(lines)
        self.width = Counter(len(self.cells(line)) for line in lines).most_common(1)[0][0]
        first, *others = rows = [cells for line in lines if len(cells := self.cells(line)) == self.width]
        self.regular = len(rows) == len(lines) > 1 and (self.tabs or (self.width > 1 and "" in sample))
        self.universal = self.width == len(CONLLU) and re.fullmatch(r"\d+(-\d+)?", first[0]) is not None
        self.headed = first[0].casefold() in _HEADER_WORDS and all(first[-1] != cells[-1] for cells in others)
        self.names = CONLLU if self.universal else tuple(map(str.casefold, first)) if self.headed else ()
        counting = all(a[0].isdigit() and b[0] in ("0", "1", str(int(a[0]) + 1)) for a, b in pairwise(rows))
        self.word = 2 if self.universal or (counting and others and self.width > 2) else 1
        body = rows[self.headed :]
        entities = [n + 1 for n in range(self.word, self.width) if names_entities(row[n] for row in body)]
        self.tag = 4 if self.universal else entities[0] if len(entities) == 1 and self.word == 2 else self.width

    def cells(self, line: str) -> list[str]:
        return [cell.strip(" ") for cell in re.split("\t" if self.tabs else "[ \t]+", line.strip(" \t\n"))]

    def column(self, file: File, name: str) -> int:
        if name.casefold() in self.names:
            return self.names.index(name.casefold())
        known = f"1 to {self.width}" + f", or {', '.join(self.names)}" * bool(self.names)
        if not (name.isdigit() and 1 <= int(name) <= self.width):
            raise InputError(f"{file.path} has no column {name!r}; its columns are {known}")
        return int(name) - 1


def is_conll(file: File) -> bool:
    """Whether the file has a CoNLL extension, or has the same columns on all its lines."""
    if _EXTENSION.search(file.path.name):
        return True
    layout = _Layout(file)
    return layout.regular and (layout.tabs or layout.width <= 4)


def conll_sentences(file: File, tagged: bool) -> Iterator[Example]:
    """By default, the words are the first column that is not a counter. The tags are the last, or UPOS in CoNLL-U."""
    layout, named = _Layout(file), file.options.field_names
    if tagged and layout.width < 2:
        raise InputError(f"{file.path} is not CoNLL: a line needs a word and a tag, separated by a tab or space")
    require(len(named) <= 1, "a tagger reads one column of words; data.field names several")
    word = layout.column(file, named[0] if named else str(layout.word))
    tag = layout.column(file, file.options.label or str(layout.tag))
    tags_note = f", and tags from {tag + 1}" if tagged else ""
    file.note(f"CoNLL of {layout.width} columns: words taken from column {word + 1}{tags_note}")

    words, tags, whole, header = list[str](), list[str](), True, layout.headed
    for number, line in file.lines():
        cells = layout.cells(line)
        if not line.strip() or cells[0] == "-DOCSTART-":
            if words and whole:
                yield Example(words, tags * tagged)
            words, tags, whole = [], [], True
        elif line.startswith("#") and (layout.word == 2 or len(cells) != layout.width):
            continue  # This is a comment, and not a word that begins with "#".
        elif header:
            header = False
        elif len(cells) != layout.width or not cells[tag]:
            file.broken(number, f"{sum(map(bool, cells))} columns, where other lines have {layout.width}")
            whole = False
        elif not layout.universal or cells[0].isdigit():  # Not a range of words (3-4) or an empty node (8.1).
            words.append(cells[word])
            tags.append(cells[tag])
    if words and whole:
        yield Example(words, tags * tagged)
