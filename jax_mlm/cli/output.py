"""What a command returns, and the helpers that make its text."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax_mlm.utils import printable

# The result as data, for --json, and as text. If the data is None, nothing more is printed.
Result = tuple[Any, str]


def lines_of(lines: Iterable[str]) -> str:
    """Joins the lines, with their control characters escaped."""
    return "\n".join(map(printable, lines))


def table(rows: dict[str, Any]) -> str:
    """Two columns: the names and their values."""
    width = max(map(len, rows))
    return lines_of(f"{name:<{width}}  {value}" for name, value in rows.items())


def columns(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, indented."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return lines_of(f"  {'  '.join(map(str.ljust, row, widths)).rstrip()}" for row in rows)


def print_streamed(lines: Iterator[str], as_array: bool) -> Result:
    """Prints each line as it arrives. With `as_array`, the lines are JSON values and are wrapped in one array."""
    opening, separator, closing = ("[", ",\n", "]") if as_array else ("", "\n", "")
    first = next(lines, "")  # If the input is bad, this raises before anything is printed.
    sys.stdout.write(opening + first)
    for line in lines:
        sys.stdout.write(separator + line)
    print(closing)
    return None, ""
