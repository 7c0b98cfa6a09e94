"""The lists that `evaluate` gives beside its scores, as tables for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

TITLES = {
    "groups": "Groups, the worst of each field first",
    "classes": "Classes, the worst first",
    "confusions": "Confusions, the most frequent first",
    "mislabelled": "Most likely mislabelled",
}
LONGEST_TEXT = 160  # Characters.
_COLUMNS = (
    "field",
    "group",
    "example",
    "word",
    "label",
    "predicted",
    "count",
    "examples",
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "precision",
    "recall",
    "f1",
    "log_odds",
    "text",
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def breakdown_tables(scores: Mapping[str, Any], most_rows: int) -> Iterator[Table]:
    for name, title in TITLES.items():
        entries = scores.get(name, [])[:most_rows]
        header = [column for column in _COLUMNS if any(entry.get(column) is not None for entry in entries)]
        if entries:
            yield Table(title, header, [[_cell(entry[column]) for column in header] for entry in entries])


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2f}"
    text = " ".join(str(value).split())
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
