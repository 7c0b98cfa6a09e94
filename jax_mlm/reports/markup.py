"""The HTML of the report. Users' text is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

LONGEST_CELL = 240  # Characters.
# A file that begins with this is a report of ours, and may be overwritten.
MARK = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="jax-mlm">'
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1"><title>Run report</title><style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem; color: #1c1c1c;
  background: #fff }
h2 { margin-top: 2.2rem } h3 { margin: 1.4rem 0 .3rem; font-size: 1rem }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .35rem .8rem .35rem 0; border-bottom: 1px solid #ddd; vertical-align: top }
th, .note { color: #555 } th { font-size: .85rem }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)); gap: 1rem }
summary { cursor: pointer; color: #555; padding: .35rem 0 }
svg { width: 100%; height: auto }
.warning { background: #fff4dc; border-left: 4px solid #e69f00; padding: .5rem .8rem }
.name { font-weight: 600; white-space: nowrap; margin-right: .6rem }
.name i { display: inline-block; width: .7em; height: .7em; border-radius: 50%; margin-right: .4em }
</style></head><body><h1>Run report</h1>"""


class Html(str):
    """Markup of ours, which is not to be escaped again."""


def page(blocks: Iterable[str]) -> str:
    return "\n".join([MARK + _HEAD, *blocks, "</body></html>\n"])


def label(name: str, colour: str) -> Html:
    """A name, after a dot in its colour."""
    return Html(f'<span class="name"><i style="background:{colour}"></i>{escape(name)}</span>')


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def warning(subject: Html, text: str) -> str:
    return f'<p class="warning">{subject} {escape(text)}</p>'


def grid(charts: Iterable[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    body = "".join(_row(cells, "td") for cells in rows)
    return f'<div class="table"><table>{_row(header, "th")}{body}</table></div>'


def folded_table(header: Sequence[Any], rows: Sequence[Sequence[Any]], shown: int) -> str:
    """A table whose rows after the first `shown` open on a click."""
    if len(rows) <= shown:
        return table(header, rows)
    rest = f"<details><summary>{len(rows) - shown:,} more</summary>{table(header, rows[shown:])}</details>"
    return table(header, rows[:shown]) + rest


def _row(cells: Sequence[Any], tag: str) -> str:
    tagged = "".join(f"<{tag}>{_cell(cell)}</{tag}>" for cell in cells)
    return f"<tr>{tagged}</tr>"


def _cell(value: Any) -> str:
    if isinstance(value, Html):
        return value
    text = str(value)
    if len(text) > LONGEST_CELL:
        text = text[:LONGEST_CELL] + "…"
    return escape(text)
