"""CoNLL and CoNLL-U: one word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import dropwhile, groupby, islice

from jax_mlm.data.readers.fields import named_field, summarise
from jax_mlm.data.readers.streams import File
from jax_mlm.data.readers.tables import Row
from jax_mlm.metrics import names_entities, split_tag
from jax_mlm.text.examples import Example

CONLLU = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_WORD_NAMES = ("word", "words", "token", "tokens", "form", "text")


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


def conll_sentences(file: File, tagged: bool) -> Iterator[Example]:
    """By default, the words are the first column that is not an id. The tags are the last, or UPOS in CoNLL-U."""
    (gap, width, _), options = _layout(file), file.options
    bodies = (dropwhile(lambda row: row[1][0][0] == "#", rows) for rows in _sentences(file.preview(), gap, width))
    rows = (
        [*enumerate(cells), ("sentence", n)] for n, own in enumerate(bodies) for _, cells in own if len(cells) == width
    )
    first, columns = [str(cell) for _, cell in next(rows, [(0, "")] * (width + 1))[:-1]], summarise(file, rows)
    known = {*_WORD_NAMES, *map(str.casefold, (*options.field_names, options.label or ""))}
    header = (
        any(x.casefold() in known and not x.isdigit() for x in first) and first[-1] not in columns[width - 1].values
    )
    header = header if options.header is None else options.header
    ids = [
        n for n in range(width - 2) if all(re.search(r"\d", x) for x in (*columns[n].values, "0" * header + first[n]))
    ]
    universal = width == len(CONLLU) and 0 in ids
    names = CONLLU if universal else list(map(str.casefold, first)) if header else [str(n + 1) for n in range(width)]
    words = [names.index(named_field(file, names, name)) for name in options.field_names]
    word = (words or [n for n in range(width) if names[n] in _WORD_NAMES] or [n for n in range(width) if n not in ids])[
        0
    ]
    others = [n for n in range(width) if n != word] or [word]
    entities = [n for n in others if word and names_entities(columns[n].values)]
    tag = 3 if universal else entities[0] if len(entities) == 1 else others[-1]
    tags = columns[tag := names.index(named_field(file, names, options.label)) if options.label else tag]

    spaced = tags.shapes["phrase"] + tags.shapes["sentence"] + columns[word].shapes["sentence"]
    if len(words) > 1 or (tagged and (width < 2 or 2 * spaced > tags.count)):
        file.refuse("it is not CoNLL, in which each line has one word and its tag")
    if tagged and width > 2 and not universal and list(columns["sentence"].values) == ["0"]:
        file.refuse("no blank line separates its sentences, as one must in CoNLL")
    if tagged and not words and (len(columns[word].values) < len(tags.values) or names_entities(columns[word].values)):
        file.refuse(f"its column {word + 1} seems to hold tags, and not words. Set data.field and data.label")
    if tagged and options.header is None and not header and tags.is_stray(first[tag]) and not split_tag(first[tag]):
        file.refuse(f"its first line {first} may be a header. Set data.header to true or false")
    file.note(f"CoNLL of {width} columns: words taken from column {word + 1}" + f", and tags from {tag + 1}" * tagged)

    def is_comment(row: Row) -> bool:
        """A sentence may begin with a word such as "#fun", but that has a tag which other words could have."""
        return row[1][0][0] == "#" and bool(word or not (row[1][tag] in tags.values or split_tag(row[1][tag])))

    for sentence in (list(dropwhile(is_comment, rows)) for rows in _sentences(file, gap, width)):
        sentence, header = sentence[header:], header and not sentence
        if wrong := [(number, cells) for number, cells in sentence if len(cells) != width or not cells[tag]]:
            file.broken(wrong[0][0], f"{sum(map(bool, wrong[0][1]))} columns, where other lines have {width}")
        elif kept := [cells for _, cells in sentence if not universal or cells[0].isdigit()]:  # Not 3-4 or 8.1.
            yield Example([cells[word] for cells in kept], [cells[tag] for cells in kept] * tagged)
