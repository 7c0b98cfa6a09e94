"""Reads labels as people write them, and tells them from missing values, headers and totals."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from jax_mlm.data.readers.fields import MISSING, NO_VALUE, Column, lookup
from jax_mlm.data.readers.streams import File

FRACTION = re.compile(r"[-+−]?\d*[.,]\d+([eE][-+]?\d+|\s?%)?")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean|count)( ?\(.*\))?:?", re.IGNORECASE)


def label_text(value: Any) -> str:
    """One spelling for 1, 1.0 and "1", for 45% and 0.45, and for true and "TRUE". A label that is absent gives ""."""
    text = "" if value is None or value is MISSING or value != value else str(value).strip()
    if number := re.fullmatch(r"([-+]?\d*\.?\d+(?:e[-+]?\d\d?)?)(\s?%)?", text.replace("−", "-").lower()):
        return re.sub(r"(?<=\d)\.0+$", "", str(Decimal(number[1]) / 100) if number[2] else number[1])
    return text.lower() if text.lower() in ("true", "false") else unicodedata.normalize("NFC", text)


class LabelReader:
    """Reads the field `name` of a file's records, in order. With `several`, it may hold any number of labels."""

    def __init__(self, file: File, columns: dict[str, Column], name: str, several: bool) -> None:
        self.file, self.columns, self.name, self.several = file, columns, name, several
        self.column, self.seen, self.separator = columns[name], 0, file.options.label_separator if several else None
        self.skipped = {label_text(label).casefold() for label in file.options.skipped_labels}
        present = " ".join(map(label_text, self.column.values)).casefold()
        if unused := [label for label in self.skipped if label not in present]:
            file.note(f"no record has the label(s) {sorted(unused)} of data.skip_labels")
        commas = [value for value in self.column.values if "," in value and FRACTION.fullmatch(value)]
        thousands = all(re.fullmatch(r"\D?[1-9]\d{0,2},\d{3}", value) for value in commas)
        if commas and not self.separator and (file.delimiter != ";" or thousands):
            file.refuse(
                f"the comma in the label {commas[0]!r} may mark decimals or thousands, or separate several labels"
            )

    def read(self, number: int, record: Any) -> tuple[str, ...] | None:
        """The record's labels, or None if the record is left out."""
        value = lookup(record, self.name)
        if self.separator and isinstance(value, str) and not NO_VALUE.fullmatch(value.strip()):
            value = [part for item in value.strip(" []").split(self.separator) if (part := item.strip(" '\""))]
        if isinstance(value, list) and (self.several or len(value) == 1):
            return self._listed(number, value)
        written = str(value).strip()
        label = label_text(written.replace(",", ".") if FRACTION.fullmatch(written) else value)
        self.seen += bool(label)
        if label.casefold() in self.skipped:
            self.file.note(f"{{:,}} record(s) with the label {label!r} left out")
        elif isinstance(value, list | dict) or not label:
            advice = ". For any number of labels in a cell, set data.label_separator" if self.several else ""
            self.file.broken(number, f"{self.name!r} must hold one label{advice if self.file.delimiter else ''}")
        elif self.file.options.skip_labels is None and (doubt := self._doubt(written, record)):
            self.file.broken(number, f"{doubt}. If it is an example, set data.skip_labels=[]")
        else:
            return (label,)
        return None

    def _listed(self, number: int, values: list[Any]) -> tuple[str, ...] | None:
        labels = [label_text(value) for value in values if not isinstance(value, list | dict)]
        if len(set(labels) - {""}) == len(values):
            return tuple(label for label in labels if label.casefold() not in self.skipped)
        self.file.broken(number, f"{self.name!r} must hold the names of the example's labels, each of them once")
        return None

    def _doubt(self, label: str, record: dict[str, Any]) -> str | None:
        if NO_VALUE.fullmatch(label) and not (label == "-" and "+" in self.column.values):
            return f"the label {label!r} looks like a missing value, which data.skip_labels=['{label}'] leaves out"
        if self.file.delimiter is None:  # Only a table has headers and totals.
            return None
        near_end = self.seen > self.column.count - 2
        for name, cell in ((name, cell.strip()) for name, cell in record.items() if name != self.name):
            if _TOTAL.fullmatch(cell):
                lone = self.columns[name].values[cell] <= 1 and (near_end or self.column.values[label] == 1)
                if lone or cell.casefold().startswith("subtotal"):
                    return f"the row with {cell!r} looks like a total"
        stray = (near_end or self.seen <= 2) and not FRACTION.fullmatch(label) and self.column.is_stray(label)
        return f"the label {label!r} occurs only here, as that of a header or a total would" if stray else None
