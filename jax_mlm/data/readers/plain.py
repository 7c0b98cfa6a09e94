"""Plain text: a document per file, per line or per block between blank lines."""

from collections.abc import Iterator

from jax_mlm.data.readers.streams import PREVIEW, File

MAX_BLOCK_LINES = 200  # If the mean block has more lines than this, each line is read as a document.
_DESCRIPTIONS = {"file": "file", "line": "line", "block": "block between blank lines"}


def plain_documents(file: File, default_unit: str | None) -> Iterator[tuple[int, str]]:
    """Yields each document with the number of its first line."""
    unit = file.options.documents or default_unit or _guess_unit(file.preview())
    file.note(f"plain text, a document per {_DESCRIPTIONS[unit]} (documents={unit})")
    held, first, size = list[str](), 0, 0
    for number, line in file.lines():
        blank = line.isspace() or not line
        if held or not blank:
            first, size = (first, size + len(line)) if held else (number, len(line))
            file.check_size(first, size)
            if not (blank and unit == "block"):
                held.append(line)
        if held and (unit == "line" or (blank and unit == "block")):
            yield first, "".join(held).rstrip("\n")
            held = []
    if held:
        yield first, "".join(held).rstrip("\n")


def _guess_unit(file: File) -> str:
    lines, blocks, size, after_blank = 0, 0, 0, True
    for _, line in file.lines():
        filled = bool(line.strip())
        lines, blocks, after_blank = lines + filled, blocks + (filled and after_blank), not filled
        if (size := size + len(line)) > PREVIEW:
            break
    return "block" if blocks > 1 and lines <= MAX_BLOCK_LINES * blocks else "line"
