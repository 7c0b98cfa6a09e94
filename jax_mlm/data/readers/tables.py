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

DELIMITERS = "\t;|,"  # A tie goes to the earlier one. The comma is last, because ordinary text is full of commas.
SAMPLE_ROWS = 2000  # The layout of a table is chosen from so many rows.
HEADER_ROWS = 20  # A header is looked for among so many rows.
LEAST_SPLIT_SHARE = 0.7  # Without a header, a delimiter must split this share of the rows.


def table_records(file: File, tabs: bool, header_names: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's cells by column name, or by "1", "2", ... The lower-case `header_names` help to find the header.

    With `tabs`, the delimiter is a tab unless a header shows another.
    """
    sample = choose_dialect(file, tabs, header_names)
    if not sample:
        list(rows_of(file))  # The sample passes over broken lines. This reports them.
        return
    if max(len(cells) for _, cells in sample) > MAX_FIELDS:
        file.refuse(f"it is past the limit of {MAX_FIELDS:,} fields")
    first_row, has_header = _find_start(file, sample, header_names)
    if has_header:
        lines_above = sum(number < first_row[0] for number, _ in sample)
        if lines_above:
            file.note(f"{lines_above} line(s) above the table left out")
        yield from _records_under_header(file, first_row)
    else:
        yield from _records_without_header(file, _width(first_row[1]))


def _records_under_header(file: File, header_row: Row) -> Iterator[tuple[int, dict[str, str]]]:
    start, header = header_row
    names = _column_names(header)
    file.note(f"table with the columns {names}")
    folded_header = _folded(header)
    padded = any(cell.startswith(" ") for cell in header[1:])
    for number, cells in rows_of(file, start, padded):
        if _filled(cells[len(names) :]):
            _report_width(file, number, len(cells), len(names))
        elif number > start and _folded(cells) != folded_header:  # Files that were joined repeat their header.
            yield number, dict(zip(names, cells, strict=False))


def _records_without_header(file: File, width: int) -> Iterator[tuple[int, dict[str, str]]]:
    file.note("table without a header: columns are 1, 2, ...")
    # A TSV whose columns are chosen or many may have more on some lines, as STS-B does.
    may_be_ragged = file.delimiter == "\t" and (width > 3 or bool(file.options.field_names))
    for number, cells in rows_of(file):
        if not may_be_ragged and (_filled(cells[width:]) or 1 < len(cells) < width):
            _report_width(file, number, len(cells), width)
        else:
            yield number, {str(column): cell for column, cell in enumerate(cells, 1)}


def _report_width(file: File, line: int, cells: int, columns: int) -> None:
    file.broken(line, f"{cells} cells under {columns} columns; is a {file.delimiter!r} not quoted?")


def _column_names(header: list[str]) -> list[str]:
    """A name that is empty or repeated gets its column's number."""
    cells = [cell.strip() for cell in header]
    width = _width(header)
    if _is_numbering(header):
        return [str(column) for column in range(1, width + 1)]
    names = []
    for column, cell in enumerate(cells[:width], 1):
        if cell and cells.count(cell) == 1:
            names.append(cell)
        else:
            names.append(f"{cell or 'Unnamed:'} {column}")
    return names


def rows_of(file: File, start: int = 1, padded: bool = False) -> Iterator[Row]:
    """The rows that are not empty, from the line `start`. If `padded`, a space follows each delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = (line for number, line in file.lines() if number >= start)
    quoting: Any = csv.QUOTE_MINIMAL if file.quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=str(file.delimiter), quoting=quoting, strict=True, skipinitialspace=padded)
    while True:
        number = start + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last_line = start + reader.line_num - 1
            file.broken(number, f"a quote is stray or never closed, up to line {last_line} ({error})")
            file.stats.broken += last_line - number  # The lines that the quote has swallowed count too.
            continue
        if any(map(str.strip, cells)):
            yield number, cells


def choose_dialect(file: File, tabs: bool, header_names: Collection[str]) -> list[Row]:
    """Sets the file's `delimiter` and `quoted`, and returns its first rows. A later row that differs is an error."""
    evidence = {delimiter: _evidence_for(file, delimiter, header_names) for delimiter in DELIMITERS}
    best = max(DELIMITERS, key=evidence.__getitem__)
    has_header, split_share = evidence[best]
    if split_share > 0 and (has_header or not tabs):
        file.delimiter = best
    else:
        file.delimiter = "\t" if tabs else ","
    file.quoted = file.delimiter != "\t" or _quotes_wrap_cells(file)
    return _sample(file.preview(), file.delimiter, file.quoted)


def _evidence_for(file: File, delimiter: str, header_names: Collection[str]) -> tuple[bool, float]:
    """Whether this delimiter gives a header, and the share that it splits: of that header, or else of the rows."""
    rows = _sample(file.preview(), delimiter, quoted=delimiter != "\t")
    if header := _named_row(rows, header_names):
        return True, float(len(header[1]) > 1)
    share = sum(len(cells) > 1 for _, cells in rows) / max(len(rows), 1)
    return False, share if share >= LEAST_SPLIT_SHARE else 0.0


def _sample(preview: File, delimiter: str, quoted: bool, start: int = 1) -> list[Row]:
    """The first rows in this dialect. Broken ones are only counted, in `preview.stats`."""
    options = replace(preview.options, skip_broken=True)
    trial = replace(preview, options=options, delimiter=delimiter, quoted=quoted)
    return list(islice(rows_of(trial, start), SAMPLE_ROWS))


def _quotes_wrap_cells(file: File) -> bool:
    """In a TSV, quotes are text if one is inside a cell, if one is never closed, or if they would join whole rows."""
    lines_with_quotes = ((number, line) for number, line in file.preview().lines() if '"' in line)
    start, line = next(lines_with_quotes, (0, ""))
    if not line or re.match(r'[^"]*[^"\t]"', line):
        return False
    preview = file.preview()
    quoted_rows = _sample(preview, "\t", quoted=True, start=start)
    if preview.stats.broken:
        return False
    plain_rows = _sample(file.preview(), "\t", quoted=False, start=start)
    widths = {len(cells) for _, cells in plain_rows}
    lines_are_whole_rows = len(widths) == 1 and min(widths) > 1
    joins_lines = [number for number, _ in plain_rows] != [number for number, _ in quoted_rows]
    return not (lines_are_whole_rows and joins_lines)


def _find_start(file: File, sample: list[Row], header_names: Collection[str]) -> tuple[Row, bool]:
    """The table's first row, and whether it is a header."""
    named_row = None if file.options.header is False else _named_row(sample, header_names)
    if named_row is None:
        # In a table of several columns, a row with one cell at the top is a title.
        wide_rows = [row for row in sample if len(_filled(row[1])) > 1]
        first_row = wide_rows[0] if 2 * len(wide_rows) > len(sample) else sample[0]
        return first_row, _is_header(file, first_row, named_columns=[])
    named_columns = _named_columns(named_row[1], header_names)
    # One usual name beside other words may be a label, such as "question". The whole file shows whether it recurs.
    if len(named_columns) == 1 and named_row == sample[0] and _shapes(named_row[1]) != {"word"}:
        return named_row, _is_header(file, named_row, named_columns)
    return named_row, True


def _named_row(rows: list[Row], header_names: Collection[str]) -> Row | None:
    """The first row with one of `header_names` that does not recur in its column, as the label "question" would."""
    shapes_above: list[set[str]] = []  # The shapes in each earlier row that is as wide as the table.
    for number, cells in rows[:HEADER_ROWS]:
        if len(cells) > MAX_FIELDS:
            continue
        shapes = _shapes(cells)
        has_name = any(_is_unique(rows, cells, column) for column in _named_columns(cells, header_names))
        unlike_above = not shapes_above or (shapes == {"word"} and shapes not in shapes_above)
        if has_name and "number" not in shapes and unlike_above:
            return number, cells
        if len(shapes_above) < 2 and _is_numbering(cells):
            return number, cells
        width = len(rows[-1][1])
        if width > 1 and len(_filled(cells)) == width:
            shapes_above.append(shapes)
    return None


def _named_columns(cells: list[str], header_names: Collection[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.strip().casefold() in header_names]


def _is_unique(rows: list[Row], cells: list[str], column: int) -> bool:
    """Whether only the row `cells` and its copies have its value in this column."""
    return all(other[column : column + 1] != [cells[column]] for _, other in rows if other != cells)


def _is_header(file: File, first_row: Row, named_columns: list[int]) -> bool:
    """Whether the first row is a header, judged against the whole file. Its `named_columns` hold usual names."""
    start, first = first_row
    if file.options.header is not None:
        return file.options.header
    shapes = _shapes(first)
    if "number" in shapes or any(map(NO_VALUE.fullmatch, _filled(first))):
        return False

    other_rows = (cells for _, cells in rows_of(file.preview(), start) if cells != first)
    columns = summarise(file, map(enumerate, other_rows))
    cells = [cell.strip() for cell in first]
    # Each cell of the first row, with the values below it. It is cut to the 100 characters that a `Column` keeps.
    pairs = [(cell[:100], columns[number]) for number, cell in enumerate(cells) if cell and columns[number].count]
    if any(cell in column.values for cell, column in pairs):
        return False
    for number in named_columns:
        if "sentence" not in shapes or columns[number].is_rare_shape(cells[number]) or " " in cells[number]:
            return True
    if any(column.is_numeric for _, column in pairs):
        return True
    unlike_below = any(column.is_stray(cell) or column.is_rare_shape(cell) for cell, column in pairs)
    if unlike_below and shapes == {"word"}:
        return True
    if unlike_below and "sentence" not in shapes and pairs[0][1].count >= 10:
        file.refuse(f"its first row {first} may be a header. Set data.header to true or false")
    return False


def _is_numbering(cells: list[str]) -> bool:
    """Whether it is the header 0, 1, 2, ... that pandas writes. Above an index, its first cell is empty."""
    if len(cells) < 2:
        return False
    count = len(cells) if cells[0] else len(cells) - 1
    return _filled(cells) == [str(number) for number in range(count)]


def _width(cells: list[str]) -> int:
    """The number of cells, without the empty ones at the end."""
    return max(column for column, cell in enumerate(cells, 1) if cell.strip())


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def _folded(cells: list[str]) -> list[str]:
    return [cell[:100].strip().casefold() for cell in cells if cell]


def _shapes(cells: list[str]) -> set[str]:
    """Which of "number", "word", "phrase" and "sentence" occur among the cells."""
    return {shape_of(cell) for cell in _filled(cells)}
