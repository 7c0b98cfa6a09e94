"""What a command returns, and the helpers that make its text."""

from collections.abc import Iterable
from typing import Any

from jax_mlm.utils import printable

Result = tuple[Any, str]


def lines_of(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def table(rows: dict[str, Any]) -> str:
    width = max(map(len, rows))
    return lines_of(f"{name:<{width}}  {value}" for name, value in rows.items())
