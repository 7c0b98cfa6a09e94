"""CoNLL and CoNLL-U: a word a line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from jax_mlm.data.readers.streams import File
from jax_mlm.errors import require
from jax_mlm.examples import Example

CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
SAMPLE_LINES = 2000
_HEADER_WORDS = ("word", "token", "form")


def conll_sentences(file: File) -> Iterator[Example]:
    """By default the words are the first column and the tags the last; in CoNLL-U, FORM and UPOS."""
    sample = [line.strip() for _, line in islice(file.preview().lines(), SAMPLE_LINES) if line.strip()]
    plain = [line for line in sample if not line.startswith("#")] or sample or [""]
    separator = "\t" if 2 * sum("\t" in line for line in plain) > len(plain) else " "

    def cells_of(line: str) -> list[str]:
        return [cell.strip(" ") for cell in re.split("\t" if separator == "\t" else "[ \t]+", line.strip(" \t\n"))]

    width = Counter(len(cells_of(line)) for line in plain).most_common(1)[0][0]
    require(
        width > 1 or not sample, f"{file.path} is not CoNLL: a line needs a word and a tag, parted by a tab or space"
    )
    first = [cell.casefold() for cell in cells_of(plain[0])]
    universal = width == len(CONLLU) and re.fullmatch(r"\d+(-\d+)?", first[0]) is not None
    headed = (
        not universal
        and first[0] in _HEADER_WORDS
        and sum(cells_of(line)[-1] == cells_of(plain[0])[-1] for line in plain) == 1
    )
    names = CONLLU if universal else tuple(first) if headed else ()
    require(len(file.options.field_names) <= 1, "a tagger reads one column of words; data.field names several")
    word = _column(file, next(iter(file.options.field_names), "form" if universal else "1"), names, width)
    tag = _column(file, file.options.label or ("upos" if universal else str(width)), names, width)
    file.note(f"CoNLL{'-U' * universal}: words taken from column {word + 1}, and tags from column {tag + 1} of {width}")

    words, tags, whole = list[str](), list[str](), True
    for number, line in file.lines():
        cells = cells_of(line)
        if not line.strip() or cells[0] == "-DOCSTART-":
            if words and whole:
                yield Example(words, tags)
            words, tags, whole = [], [], True
        elif line.startswith("#") and (universal or len(cells) != width):  # Elsewhere "#" may begin a word.
            continue
        elif headed:
            headed = False
        elif len(cells) != width or not cells[tag]:
            file.broken(number, f"{sum(map(bool, cells))} columns, where other lines have {width}")
            whole = False
        elif not universal or cells[0].isdigit():  # Not a range of words (3-4) or an empty node (8.1).
            words.append(cells[word])
            tags.append(cells[tag])
    if words and whole:
        yield Example(words, tags)


def _column(file: File, name: str, names: tuple[str, ...], width: int) -> int:
    if name.casefold() in names:
        return names.index(name.casefold())
    known = f"1 to {width}" + f", or {', '.join(names)}" * bool(names)
    require(name.isdigit() and 1 <= int(name) <= width, f"{file.path} has no column {name!r}; its columns are {known}")
    return int(name) - 1
