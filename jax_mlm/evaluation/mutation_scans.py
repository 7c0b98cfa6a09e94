"""Reads a wild type and its mutations, with their measured values if there are any, as ProteinGym stores them."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from jax_mlm.data import File, ReadStats, Source, lookup, open_files
from jax_mlm.data.readers.fields import METADATA, MISSING, NO_VALUE, SAMPLE_RECORDS, Text, named_field, summarise
from jax_mlm.data.readers.files import format_of, read_records, read_texts_with_ids
from jax_mlm.inference.mutations import is_mutation
from jax_mlm.metrics import as_number
from jax_mlm.utils import InputError, Monitor, require

MUTATION_NAMES = ("mutant", "mutation", "mutations", "variant")
MEASURED_NAMES = ("dms_score", "fitness", "measured")
_POSITION = re.compile(r"(?i)pos(ition)?|site|residue|unnamed.*|")
# Scans also list the wild type, synonymous changes, stop codons and deletions.
_NO_SUBSTITUTION = re.compile(r"(?i)_?wt|wild.?type|[A-Z*][0-9]+([*=_-]|del|stop|ter)|\*[0-9]+[A-Z]")
_RANGE = re.compile(r"/([0-9]+)-([0-9]+)$")  # As in NAME/24-286.


class WildType(NamedTuple):
    sequence: str
    first: int  # The number of its first residue.


class Mutation(NamedTuple):
    name: str
    measured: float | None = None


def read_wild_type(path: str) -> WildType:
    """A file's first sequence. In an alignment, that is the query."""
    opened = open_files(Source(path), lambda sizes: lambda file: read_texts_with_ids(file, default_unit="file"))
    record: Text = next(opened.parts[0].read(ReadStats()), Text(""))
    require(record.text, f"{path} has no sequence")
    advice = "Keep only the wild type, on one line or below a FASTA header"
    require("\n" not in record.text.strip(), f"{path} has several lines, which may be several sequences. {advice}")
    numbers = _RANGE.search(str(record.id))
    is_its_range = numbers and int(numbers[2]) - int(numbers[1]) + 1 == len(record.text)
    return WildType(record.text, int(numbers[1]) if numbers and is_its_range else 1)


def read_mutations(source: Source, monitor: Monitor) -> list[Mutation]:
    opened = open_files(source, lambda sizes: _mutations_of)
    stats = ReadStats()
    mutations = [mutation for part in opened.parts for mutation in part.read(stats)]
    for note in stats.remarks():
        monitor.note(f"{source.path}: {note}")
    require(mutations, f"{source.path} has no mutation")
    return mutations


def _mutations_of(file: File) -> Iterator[Mutation]:
    options = file.options
    form = format_of(file)
    if form not in ("json", "jsonl", "parquet") and all(map(_is_variant, file.first_lines()[:2])):
        for number, line in file.lines():
            if line.strip() and _can_be_scored(file, number, line.strip()):
                yield Mutation(line.strip())
        return
    given_names = [name.casefold() for name in (*options.field_names, options.label) if name]
    records = read_records(file, "tsv" if form == "text" else form, [*given_names, *MUTATION_NAMES, *MEASURED_NAMES])
    sample = list(islice(records, SAMPLE_RECORDS))
    rows = [record for _, record in sample if isinstance(record, dict)]
    if not rows:
        file.refuse("it is neither a table nor a list with one mutation on each line")
    field = _mutation_field(file, rows)
    label = _measured_field(file, rows)
    file.note(f"mutations taken from {field!r}" + (f", and measured values from {label!r}" if label else ""))
    for number, record in chain(sample, records):
        value = lookup(record, field)
        name = "" if value is MISSING else str(value).strip()
        if _can_be_scored(file, number, name):
            yield Mutation(name, _measured(file, number, lookup(record, label)) if label else None)


def _is_variant(text: str) -> bool:
    return is_mutation(text) or bool(_NO_SUBSTITUTION.fullmatch(text.strip()))


def _can_be_scored(file: File, number: int, name: str) -> bool:
    if _NO_SUBSTITUTION.fullmatch(name):
        file.note("{:,} variant(s) left out, because a stop codon, a deletion or the wild type is no substitution")
        return False
    if not is_mutation(name):
        file.refuse(f"{file.unit} {number}: {name[:100]!r} is not a substitution such as H24C. Remove that {file.unit}")
    return True


def _mutation_field(file: File, rows: list[dict[str, Any]]) -> str:
    names = list(rows[0])
    if file.options.field_names:
        return named_field(file, names, file.options.field_names[0])
    usual = [name for name in names if name.strip().casefold() in MUTATION_NAMES]
    fitting = usual or [name for name in names if any(is_mutation(str(row.get(name))) for row in rows)]
    if len(fitting) != 1:
        file.refuse(f"which of the columns {names} holds mutations such as H24C? Name it with --field")
    return fitting[0]


def _measured_field(file: File, rows: list[dict[str, Any]]) -> str | None:
    names = list(rows[0])
    if file.options.label:
        return named_field(file, names, file.options.label)
    columns = summarise(file, ([item for item in row.items() if not _is_gap(item[1])] for row in rows))
    numeric = [name for name, column in columns.items() if 2 * column.shapes["number"] > column.count]
    numeric = [name for name in numeric if not (METADATA.search(name) or _POSITION.fullmatch(name.strip()))]
    fitting = [name for name in names if name.strip().casefold() in MEASURED_NAMES] or numeric
    if len(fitting) > 1:
        file.refuse(f"which of the columns {fitting} holds the measured values? Name it with --label")
    return fitting[0] if fitting else None


def _is_gap(value: Any) -> bool:
    text = str(value).strip()
    return value is MISSING or not text or bool(NO_VALUE.fullmatch(text))


def _measured(file: File, number: int, value: Any) -> float | None:
    if _is_gap(value):
        file.note("{:,} mutation(s) have no measured value")
        return None
    written = str(value).strip().replace("−", "-")
    try:
        return as_number(written.replace(",", ".") if file.delimiter == ";" else written)
    except InputError:
        file.refuse(f"{file.unit} {number}: the measured value {written[:100]!r} is not a number")
