"""Reads labels as people write them, and tells them from missing values, headers and totals."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from jax_mlm.data.readers.fields import MISSING, NO_VALUE, Column, lookup
from jax_mlm.data.readers.streams import File

FRACTION = re.compile(r"[-+−]?\d*[.,]\d+([eE][-+]?\d+|\s?%)?")
_NUMBER = re.compile(r"(?P<digits>[-+]?\d*\.?\d+(?:e[-+]?\d\d?)?)(?P<percent>\s?%)?")
_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2},\d{3}")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean|count)( ?\(.*\))?:?", re.IGNORECASE)


def label_text(value: Any) -> str:
    """One spelling for 1, 1.0 and "1", for 45% and 0.45, and for true and "TRUE". A label that is absent gives ""."""
    if value is None or value is MISSING or value != value:  # NaN differs from itself.
        return ""
    text = str(value).strip()
    if number := _NUMBER.fullmatch(text.replace("−", "-").lower()):
        digits = str(Decimal(number["digits"]) / 100) if number["percent"] else number["digits"]
        return re.sub(r"(?<=\d)\.0+$", "", digits)
    if text.lower() in ("true", "false"):
        return text.lower()
    return unicodedata.normalize("NFC", text)


class LabelReader:
    """Reads the field `name` of a file's records, in order. With `several`, it may hold any number of labels."""

    def __init__(self, file: File, columns: dict[str, Column], name: str, several: bool) -> None:
        self.file = file
        self.columns = columns
        self.name = name
        self.several = several
        self.column = columns[name]
        self.separator = file.options.label_separator if several else None
        self.skipped = {label_text(label).casefold() for label in file.options.skipped_labels}
        self.labels_read = 0
        self._note_unused_skips()
        self._check_commas()

    def read(self, number: int, record: Any) -> tuple[str, ...] | None:
        """The record's labels, or None if the record is left out."""
        value = lookup(record, self.name)
        if self.separator and isinstance(value, str) and not NO_VALUE.fullmatch(value.strip()):
            parts = [part.strip(" '\"") for part in value.strip(" []").split(self.separator)]
            value = [part for part in parts if part]
        if isinstance(value, list) and (self.several or len(value) == 1):
            return self._read_list(number, value)

        written = str(value).strip()
        label = label_text(written.replace(",", ".") if FRACTION.fullmatch(written) else value)
        if label:
            self.labels_read += 1
        if label.casefold() in self.skipped:
            self.file.note(f"{{:,}} record(s) with the label {label!r} left out")
            return None
        if isinstance(value, list | dict) or not label:
            problem = f"{self.name!r} must hold one label"
            if self.several and self.file.delimiter:
                problem += ". For any number of labels in a cell, set data.label_separator"
            self.file.broken(number, problem)
            return None
        if doubt := self._doubt(written, record):
            self.file.broken(number, f"{doubt}. If it is an example, set data.skip_labels=[]")
            return None
        return (label,)

    def _note_unused_skips(self) -> None:
        present = " ".join(map(label_text, self.column.values)).casefold()
        unused = sorted(label for label in self.skipped if label not in present)
        if unused:
            self.file.note(f"no record has the label(s) {unused} of data.skip_labels")

    def _check_commas(self) -> None:
        """A comma in a number marks decimals only in a table with semicolons, and if it cannot mark thousands."""
        numbers = [value for value in self.column.values if "," in value and FRACTION.fullmatch(value)]
        if not numbers or self.separator:
            return
        if self.file.delimiter != ";" or all(map(_THOUSANDS.fullmatch, numbers)):
            meanings = "may mark decimals or thousands, or separate several labels"
            self.file.refuse(f"the comma in the label {numbers[0]!r} {meanings}")

    def _read_list(self, number: int, values: list[Any]) -> tuple[str, ...] | None:
        labels = [label_text(value) for value in values if not isinstance(value, list | dict)]
        if len(set(labels) - {""}) == len(values):
            return tuple(label for label in labels if label.casefold() not in self.skipped)
        self.file.broken(number, f"{self.name!r} must hold the names of the example's labels, each of them once")
        return None

    def _doubt(self, label: str, record: dict[str, Any]) -> str | None:
        """Why the record may not be an example. A user who sets `skip_labels` has looked at the labels."""
        if self.file.options.skip_labels is not None:
            return None
        is_minus_class = label == "-" and "+" in self.column.values  # Beside "+", a dash is a class and not a gap.
        if NO_VALUE.fullmatch(label) and not is_minus_class:
            return f"the label {label!r} looks like a missing value, which data.skip_labels=['{label}'] leaves out"
        if self.file.delimiter is None:  # Only a table has headers and totals.
            return None

        # A header would be among the first two rows, and a total among the last two.
        near_start = self.labels_read <= 2
        near_end = self.labels_read > self.column.count - 2
        for name, value in record.items():
            cell = value.strip()
            if name == self.name or not _TOTAL.fullmatch(cell):
                continue
            occurs_once = self.columns[name].values[cell] <= 1
            stands_out = near_end or self.column.values[label] == 1
            if (occurs_once and stands_out) or cell.casefold().startswith("subtotal"):
                return f"the row with {cell!r} looks like a total"
        if (near_start or near_end) and not FRACTION.fullmatch(label) and self.column.is_stray(label):
            return f"the label {label!r} occurs only here, as that of a header or a total would"
        return None
