"""CSV and TSV as spreadsheets and scripts write them."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import dropwhile, islice
from typing import Any

from jax_mlm.data.readers.streams import MAX_RECORD, File

SAMPLE_LINES = 2000
HEADER_WITHIN = 20  # The header is looked for in this many rows.
_NAME = re.compile(r"(#(?=\d)|[^\W\d])[\w.#/()%-]*( [\w.#/()%:-]+){0,2}(?<!\.)|Unnamed: \d+")
_BARE_QUOTE = re.compile(r'[^"]*[^"\t]"')

Row = tuple[int, list[str]]


def table_records(file: File, tabs: bool, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """(line number, cells by column name). Without a header, columns are named "1", "2", ...

    `wanted` are lower-case column names by which the header is recognised.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    sample = [line for _, line in islice(file.preview().lines(), SAMPLE_LINES)]
    delimiter = _delimiter(sample, "\t" if tabs else ",", wanted)
    file.semicolons = delimiter == ";"
    quoted = delimiter != "\t" or (_uses_quoting(file.preview()) and not _joins_whole_rows(sample))
    header_line, names, start = _header(_sample_rows(sample, delimiter, quoted), wanted)
    if above := sum(bool(line.strip(delimiter + " \n")) for line in sample[: start - 1]):
        file.note(f"{above} line(s) above the table left out")
    file.note(f"table with the columns {names}" if names else "table without a header: columns are 1, 2, ...")

    lines = (line for number, line in file.lines() if number >= start)
    padded = bool(names) and f"{delimiter} " in sample[header_line - 1]  # A space follows each delimiter: "id, text".
    reader = _reader(lines, delimiter, quoted, strict=True, skipinitialspace=padded)
    while True:
        number = start + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = start + reader.line_num - 1
            file.broken(number, f"a quote is stray or never closed, up to line {last} ({error})")
            file.stats.broken += last - number
            continue
        if number == header_line or not any(map(str.strip, cells)) or (names and _names(cells) == names):
            continue
        if names and any(map(str.strip, cells[len(names) :])):
            file.broken(number, f"{len(cells)} cells under {len(names)} columns; is a {delimiter!r} not quoted?")
            continue
        yield number, dict(zip(names or map(str, range(1, len(cells) + 1)), cells, strict=False))


def _reader(lines: Iterable[str], delimiter: str, quoted: bool, **dialect: Any) -> Any:
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, **dialect)  # type: ignore[arg-type]


def _sample_rows(lines: list[str], delimiter: str, quoted: bool) -> list[Row]:
    reader, rows, number = _reader(lines, delimiter, quoted, strict=False), [], 1
    for cells in reader:
        if any(map(str.strip, cells)):
            rows.append((number, cells))
        number = reader.line_num + 1
    return rows


def _named_row(rows: list[Row], wanted: Collection[str]) -> Row | None:
    """Finds the header: the first row that has a wanted column name and does not look like data."""
    headers = set()  # The widths of earlier rows that would do as a header.
    for number, row in enumerate(rows[:HEADER_WITHIN]):
        cells = [cell.strip() for cell in row[1] if cell.strip()]
        named = any(cell.casefold() in wanted for cell in cells) and not any(map(is_number, cells))
        plain = all(map(_NAME.fullmatch, cells))
        data_above = any(len(earlier) == len(row[1]) == sum(map(bool, earlier)) > 1 for _, earlier in rows[:number])
        if named and (len(cells) == 1 or len(cells) not in headers) and (plain or not data_above):
            return row
        if plain:
            headers.add(len(cells))
    return None


def _delimiter(lines: list[str], default: str, wanted: Collection[str]) -> str:
    def evidence(delimiter: str) -> tuple[bool, float]:
        """Whether a header is found with this delimiter, and the share of rows that it splits into cells."""
        rows = _sample_rows(lines, delimiter, delimiter != "\t")
        named = _named_row(rows, wanted)
        if named is not None:
            return True, len(named[1]) > 1
        share = sum(len(cells) > 1 for _, cells in rows) / max(len(rows), 1)
        return False, share if share >= 0.7 else 0

    # A tie goes to the earlier delimiter. The comma is last, because ordinary text is full of commas.
    best = max(("\t", ";", "|", ",") if default == "," else ("\t",), key=evidence)
    if default == "\t" and not any("\t" in line for line in lines):
        best = max((";", ","), key=evidence)
        return best if all(evidence(best)) else default
    return best if evidence(best)[1] else default


def _joins_whole_rows(lines: list[str]) -> bool:
    """Whether each line is a whole row, although CSV quoting would join some lines. The quotes are then text."""
    filled = [line for line in lines if line.strip()]
    tabs = {line.count("\t") for line in filled}
    return len(tabs) == 1 and tabs != {0} and len(_sample_rows(filled, "\t", True)) < len(filled)


def _uses_quoting(file: File) -> bool:
    """Whether quotes in a TSV wrap cells, as a spreadsheet's do, or are just text."""
    lines = dropwhile(lambda line: '"' not in line, (line for _, line in file.lines()))
    first = next(lines, "")
    if not first or _BARE_QUOTE.match(first):  # A quote inside an unquoted cell means that quotes are text.
        return False
    try:
        reader = _reader((line for part in ([first], lines) for line in part), "\t", True, strict=True)
        return bool(list(islice(reader, SAMPLE_LINES)))
    except csv.Error:
        return False


def _header(rows: list[Row], wanted: Collection[str]) -> tuple[int, list[str], int]:
    """The header's line number, the column names, and the table's first line. With no header, (0, [], 1)."""
    row = _named_row(rows, wanted)
    if row is None and rows:
        filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
        wide = Counter(filled).most_common(1)[0][0] > 1
        row = next(row for row, count in zip(rows, filled, strict=True) if count > 1 or not wide)
        # A cell that is repeated in its column is a value, such as a label. A repeated whole header does not count.
        others = [cells for _, cells in rows if cells != row[1]]
        again = any(a == b != "" for cells in others for a, b in zip(row[1], cells, strict=False))
        if again or not all(_NAME.fullmatch(cell.strip()) for cell in row[1] if cell.strip()):
            row = None
    return (0, [], 1) if row is None else (row[0], _names(row[1]), row[0])


def _names(cells: list[str]) -> list[str]:
    """Distinct names, without the empty cells that a spreadsheet leaves at the end."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [name if name and names.count(name) == 1 else f"{name} {i}".strip() for i, name in enumerate(names, 1)]


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"\s*[-+]?[.,]?\d[\d.,:/ eE+-]*", text))
