"""Plain text: a document per file, per line or per block between blank lines."""

from collections.abc import Iterator

from jax_mlm.data.readers.streams import PREVIEW, File

MAX_BLOCK_LINES = 200  # If the mean block has more lines than this, each line is read as a document.
_DESCRIPTIONS = {"file": "file", "line": "line", "block": "block between blank lines"}


def plain_documents(file: File, default_unit: str | None) -> Iterator[tuple[int, str]]:
    """Yields each document with the number of its first line."""
    unit = file.options.documents or default_unit or _guess_unit(file.preview())
    file.note(f"plain text, a document per {_DESCRIPTIONS[unit]} (documents={unit})")
    if unit == "line":
        yield from _lines(file)
    else:
        yield from _blocks(file, blank_line_ends=unit == "block")


def _is_blank(line: str) -> bool:
    return not line or line.isspace()


def _lines(file: File) -> Iterator[tuple[int, str]]:
    for number, line in file.lines():
        if not _is_blank(line):
            file.check_size(number, len(line))
            yield number, line.rstrip("\n")


def _blocks(file: File, blank_line_ends: bool) -> Iterator[tuple[int, str]]:
    """Runs of lines that begin with one that is not blank. Unless a `blank_line_ends` them, there is only one."""
    block: list[str] = []
    first_line = 0
    size = 0
    for number, line in file.lines():
        blank = _is_blank(line)
        if not block:
            if blank:
                continue
            first_line = number
            size = 0
        size += len(line)
        file.check_size(first_line, size)
        if blank and blank_line_ends:
            yield first_line, "".join(block).rstrip("\n")
            block = []
        else:
            block.append(line)
    if block:
        yield first_line, "".join(block).rstrip("\n")


def _guess_unit(file: File) -> str:
    """It is "block" if blank lines separate the start of the file into short blocks, and otherwise "line"."""
    lines = 0
    blocks = 0
    size = 0
    after_blank = True
    for _, line in file.lines():
        blank = _is_blank(line)
        if not blank:
            lines += 1
            if after_blank:
                blocks += 1
        after_blank = blank
        size += len(line)
        if size > PREVIEW:
            break
    return "block" if blocks > 1 and lines <= MAX_BLOCK_LINES * blocks else "line"
