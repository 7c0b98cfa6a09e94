"""Sequences in FASTA, and in the alignment formats A2M and A3M."""

import re
from collections.abc import Iterator

from jax_mlm.data.readers.fields import Text
from jax_mlm.data.readers.streams import File

EXTENSIONS = ("fasta", "fa", "faa", "fna", "ffn", "fas", "fsa", "afa", "a2m", "a3m")
START = re.compile(r">.*\n[A-Za-z*.-]{20,}(\n|$)")  # A header, and then a sequence.
OTHER_ALIGNMENT = re.compile(r"# STOCKHOLM [0-9]|CLUSTAL.* alignment")
# Gaps, white space, and the NUL with which MMseqs2 ends an alignment.
_NOT_IN_THE_SEQUENCE = re.compile(r"[-.\s\0]+")
_NOT_A_SYMBOL = re.compile(r"[^A-Za-z*]")
# HH-suite stores secondary structure and the like as records with these names.
_ANNOTATIONS = re.compile(r"(ss|sa|aa)_(dssp|pred|conf|cons)|.*_consensus")


def fasta_records(file: File) -> Iterator[Text]:
    """Each sequence in capitals, without its gaps and its final stop sign. Its id is its header's first word."""
    from Bio.SeqIO.FastaIO import SimpleFastaParser  # Slow to import.

    file.note("FASTA, read in capitals and without gaps")
    for number, (header, row) in enumerate(SimpleFastaParser(_lines(file)), 1):
        name = next(iter(header.split()), None)
        if name and _ANNOTATIONS.fullmatch(name):
            continue
        sequence = _NOT_IN_THE_SEQUENCE.sub("", row).removesuffix("*")
        if wrong := _NOT_A_SYMBOL.search(sequence):
            file.unit = "record"
            file.broken(number, f"the sequence {name} has {wrong[0]!r}, which is no residue or base")
        else:
            yield Text(sequence.upper(), name)


def _lines(file: File) -> Iterator[str]:
    """The lines that are not comments. The parser would skip a sequence that has no header in silence."""
    header_line = 0
    size = 0
    for number, line in file.lines():
        line = line.lstrip(" \t\0")
        if line.startswith(">"):
            header_line = number
            size = 0
        if not line.strip() or line.startswith(("#", ";")):
            continue
        if not header_line:
            file.refuse(f"line {number} is not a header with >. For one sequence on each line, set format=text")
        size += len(line)
        file.check_size(header_line, size)
        yield line
