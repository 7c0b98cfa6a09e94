"""Which records are held out, and keeping their copies out of training."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from jax_mlm.data.config import Source
from jax_mlm.data.readers.streams import ReadStats
from jax_mlm.data.removals import count_removal
from jax_mlm.data.sources.base import OpenSource, Part
from jax_mlm.data.sources.hub_datasets import HUB_PREFIX
from jax_mlm.text.examples import Example, TaggedSentence
from jax_mlm.text.words import folded
from jax_mlm.utils.storage import as_path, digest, size_and_version

SHARD_CHARACTERS = 4 << 20
HELD_OUT = "held_out"  # The stage under which the removed copies are counted.
FOLDING_RULES = 2  # From this version of a source's `rules` on, an example's case and spacing do not decide its split.
SENTENCE_RULES = 3  # Before this version, any example with a label for each text counted as a tagged sentence.
WHOLE_FILE_BYTES = 8 << 20
_PROSE = (".txt", ".md", ".rst", ".html", ".htm", ".pdf", ".docx")

Record = str | Example


def hash_fraction(text: str) -> float:
    """A number in [0, 1) that depends only on the text, so that all copies of a document are held out or none."""
    return _hash(text, 6) / (1 << 48)


def _hash(text: str, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=size).digest())


def record_texts(record: Record) -> Sequence[Any]:
    return [record] if isinstance(record, str) else record.texts


def whole_texts(record: Record, rules: int) -> Sequence[str]:
    """A record's texts. The words of a tagged sentence are one text."""
    if rules >= SENTENCE_RULES:
        is_tagged = isinstance(record, TaggedSentence)
    else:
        is_tagged = isinstance(record, Example) and len(record.labels) == len(record.texts)
    return [" ".join(record_texts(record))] if is_tagged else record_texts(record)


def split_fraction(record: Record, rules: int) -> float:
    """A record is held out if this is below the share. It is that of the first text, so that a query stays together."""
    text = whole_texts(record, rules)[0]
    return hash_fraction(folded(text) if rules >= FOLDING_RULES else text)


def identity(record: Record, rules: int) -> int:
    """It is the same for all copies of a text or a pair, whatever their labels, order, case and spacing."""
    texts = sorted(folded(text) for text in whole_texts(record, rules)[:2])
    return _hash("\n".join(texts), 8)


def shards(part: Part, stats: ReadStats) -> Iterator[list[Any]]:
    """A part's records, in lists of about `SHARD_CHARACTERS`."""
    records: list[Any] = []
    size = 0
    for record in part.documents(stats):
        records.append(record)
        size += sum(map(len, record_texts(record)))
        if size >= SHARD_CHARACTERS:
            yield records
            records = []
            size = 0
    if records:
        yield records


def are_held_out(records: Sequence[Record], share: float, rules: int, first: bool) -> list[bool]:
    """Which records of a shard to hold out. A source's `first` shard gives some to both splits, so neither is empty."""
    if not share:
        return [False] * len(records)
    fractions = [split_fraction(record, rules) for record in records]
    if not first:
        return [value < share for value in fractions]
    # The lowest is held out whatever the share, and the highest is trained on.
    lowest = min(fractions)
    highest = max(fractions)
    return [value < highest and (value < share or value == lowest) for value in fractions]


def held_out_part(source: OpenSource, share: float, least: float = 0.0) -> OpenSource:
    """The records that `share` holds out of `source`, without those whose `split_fraction` is below `least`."""
    parts = [
        Part(part.size, partial(_held_out_records, part, share, least, source.rules, number == 0))
        for number, part in enumerate(source.parts)
    ]
    return replace(source, parts=parts, fingerprint=digest([source.fingerprint, source.rules, share, least]))


def _held_out_records(
    part: Part, share: float, least: float, rules: int, first: bool, stats: ReadStats
) -> Iterator[Record]:
    for number, records in enumerate(shards(part, stats)):
        held_out = are_held_out(records, share, rules, first and number == 0)
        for record, held in zip(records, held_out, strict=True):
            if held and split_fraction(record, rules) >= least:
                yield record


def as_whole_files(sources: Sequence[Source]) -> list[Source]:
    """Those sources that are one file of prose, read as one document. A training folder would read the file so."""
    prose = [source for source in sources if source.path.lower().endswith(_PROSE) and not source.format]
    prose = [source for source in prose if not source.path.startswith(HUB_PREFIX)]
    return [replace(source, documents="file") for source in prose if _is_small_file(source.path)]


def _is_small_file(name: str) -> bool:
    path = as_path(name)
    return path.exists() and not path.is_dir() and size_and_version(path)[0] <= WHOLE_FILE_BYTES


def without_copies(source: OpenSource, identities: set[int]) -> OpenSource:
    """`source` without the records that have one of these `identities`. They are counted."""
    if not identities:
        return source
    parts = [Part(part.size, partial(_other_records, part, identities, source.rules)) for part in source.parts]
    return replace(source, parts=parts, fingerprint=digest([source.fingerprint, sorted(identities)]))


def _other_records(part: Part, identities: set[int], rules: int, stats: ReadStats) -> Iterator[Record]:
    for record in part.documents(stats):
        if identity(record, rules) in identities:
            count_removal(stats.removed, HELD_OUT, "a copy of held-out text", " ".join(record_texts(record)))
        else:
            yield record
