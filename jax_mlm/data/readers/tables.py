"""CSV and TSV as spreadsheets and scripts write them."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from jax_mlm.data.readers.fields import NO_VALUE, shape_of, summarise
from jax_mlm.data.readers.streams import File
from jax_mlm.utils import MAX_FIELDS, MAX_RECORD

Row = tuple[int, list[str]]  # A line number, and the cells of the row that begins there.


def _filled(cells: list[str]) -> list[str]:
    return [text for cell in cells if (text := cell.strip())]


def _folded(cells: list[str]) -> list[str]:
    return [cell[:100].strip().casefold() for cell in cells if cell]


def table_records(file: File, tabs: bool, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells by column name, or by "1", "2", ... A header is recognised by the lower-case `wanted` names."""
    sample = choose_dialect(file, tabs, wanted)
    if not sample:
        list(rows_of(file))  # The sample passes over broken lines. This reports them.
        return
    if max(len(cells) for _, cells in sample) > MAX_FIELDS:
        file.refuse(f"it is past the limit of {MAX_FIELDS:,} fields")
    header = None if file.options.header is False else _named_row(sample, wanted)
    wide = 2 * sum(len(_filled(cells)) > 1 for _, cells in sample) > len(sample)
    start, first = header or next(row for row in sample if len(_filled(row[1])) > 1 or not wide)  # Not a title.
    # A known name beside other words may still be a label, such as "question". The whole file shows whether it recurs.
    known = [n for n, cell in enumerate(first) if header and cell.strip().casefold() in wanted]
    sure = header and (len(known) != 1 or header != sample[0] or set(map(shape_of, _filled(first))) == {"word"})
    headed = bool(sure or _is_header(file, start, first, known))
    width, cells = max(n for n, cell in enumerate(first, 1) if cell.strip()), list(map(str.strip, first))
    names = [x if x and cells.count(x) == 1 else f"{x or 'Unnamed:'} {n}" for n, x in enumerate(cells[:width], 1)]
    names = names if headed and not _is_numbering(first) else list(map(str, range(1, width + 1)))
    if above := headed * sum(number < start for number, _ in sample):
        file.note(f"{above} line(s) above the table left out")
    file.note(f"table with the columns {names}" if headed else "table without a header: columns are 1, 2, ...")
    # Without a header, a TSV whose columns are chosen or many may have more on some lines, as STS-B does.
    ragged = not headed and file.delimiter == "\t" and (width > 3 or file.options.field_names)
    for number, row in rows_of(file, start if headed else 1, padded=headed and any(x[:1] == " " for x in first[1:])):
        if not ragged and (_filled(row[width:]) or (not headed and 1 < len(row) < width)):
            file.broken(number, f"{len(row)} cells under {width} columns; is a {file.delimiter!r} not quoted?")
        elif not headed or (number > start and _folded(row) != _folded(first)):
            yield number, dict(zip(names if headed else map(str, range(1, len(row) + 1)), row, strict=False))


def rows_of(file: File, start: int = 1, padded: bool = False) -> Iterator[Row]:
    """The rows that are not empty, from the line `start`. If `padded`, a space follows each delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = (line for number, line in file.lines() if number >= start)
    quoting: Any = csv.QUOTE_MINIMAL if file.quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=str(file.delimiter), quoting=quoting, strict=True, skipinitialspace=padded)
    while True:
        number = start + reader.line_num
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            file.broken(number, f"a quote is stray or never closed, up to line {start + reader.line_num - 1} ({error})")
            file.stats.broken += start + reader.line_num - 1 - number
            continue
        if any(map(str.strip, cells)):
            yield number, cells


def choose_dialect(file: File, tabs: bool, wanted: Collection[str]) -> list[Row]:
    """Sets the file's `delimiter` and `quoted`, and returns its first rows. A later row that differs is an error."""

    def evidence(delimiter: str) -> tuple[bool, float]:
        """Whether a header is found with this delimiter, and the share of the rows that it splits."""
        rows = _sample(file.preview(), delimiter, delimiter != "\t")
        share, named = sum(len(cells) > 1 for _, cells in rows) / max(len(rows), 1), _named_row(rows, wanted)
        return (True, len(named[1]) > 1) if named else (False, share * (share >= 0.7))

    # A tie goes to the earlier delimiter. The comma is last, because ordinary text is full of commas.
    (headed, split), best = max(((evidence(delimiter), delimiter) for delimiter in "\t;|,"), key=lambda x: x[0])
    file.delimiter = best if split and (headed or not tabs) else "\t" if tabs else ","
    file.quoted = file.delimiter != "\t" or _quotes_wrap_cells(file)
    return _sample(file.preview(), file.delimiter, file.quoted)


def _sample(ahead: File, delimiter: str, quoted: bool, start: int = 1) -> list[Row]:
    ahead.options, ahead.delimiter, ahead.quoted = replace(ahead.options, skip_broken=True), delimiter, quoted
    return list(islice(rows_of(ahead, start), 2000))


def _quotes_wrap_cells(file: File) -> bool:
    """In a TSV, quotes are text if one is inside a cell, if one is never closed, or if they would join whole rows."""
    start, line = next(((number, line) for number, line in file.preview().lines() if '"' in line), (0, 'a"'))
    if re.match(r'[^"]*[^"\t]"', line):
        return False
    plain, joined = _sample(file.preview(), "\t", False, start), _sample(ahead := file.preview(), "\t", True, start)
    whole_rows = len({len(cells) for _, cells in plain}) == 1 < len(plain[0][1])
    return not ahead.stats.broken and not (whole_rows and [n for n, _ in plain] != [n for n, _ in joined])


def _is_numbering(cells: list[str]) -> bool:
    return len(cells) > 1 and _filled(cells) == list(map(str, range(len(cells) - (not cells[0]))))  # As from pandas.


def _named_row(rows: list[Row], wanted: Collection[str]) -> Row | None:
    """The first row with a wanted name that does not recur in its column, as the label "question" would."""
    above: list[set[str]] = []  # The shapes in each earlier row that is as wide as the table.
    for number, cells in (row for row in rows[:20] if len(row[1]) <= MAX_FIELDS):
        shapes, others = set(map(shape_of, _filled(cells))), [row for _, row in rows if row != cells]
        known = [n for n, cell in enumerate(cells) if cell.strip().casefold() in wanted]
        unique = any(all(row[n : n + 1] != [cells[n]] for row in others) for n in known)
        named = unique and "number" not in shapes and (not above or (shapes == {"word"} and shapes not in above))
        if named or (len(above) < 2 and _is_numbering(cells)):
            return number, cells
        above += [shapes] * (len(_filled(cells)) == len(rows[-1][1]) > 1)
    return None


def _is_header(file: File, start: int, first: list[str], known: list[int]) -> bool:
    """Whether the first row is a header, judged against the whole file. The `known` cells are usual column names."""
    if file.options.header is not None or any(shape_of(x) == "number" or NO_VALUE.fullmatch(x) for x in _filled(first)):
        return bool(file.options.header)
    columns = summarise(file, (enumerate(row) for _, row in rows_of(file.preview(), start) if row != first))
    pairs = [(cell.strip()[:100], columns[n]) for n, cell in enumerate(first) if cell.strip() and columns[n].count]
    if any(cell in column.values for cell, column in pairs):
        return False
    shapes = set(map(shape_of, _filled(first)))
    unlike = any(column.is_stray(cell) or column.is_rare_shape(cell) for cell, column in pairs)
    named = any(
        "sentence" not in shapes or columns[n].is_rare_shape(first[n].strip()) or " " in first[n].strip() for n in known
    )
    if named or any(column.is_numeric for _, column in pairs) or (unlike and shapes == {"word"}):
        return True
    if unlike and "sentence" not in shapes and pairs[0][1].count >= 10:
        file.refuse(f"its first row {first} may be a header. Set data.header to true or false")
    return False
