"""A source of fine-tuning examples: labelled texts, tagged sentences, or queries with their documents."""

import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, takewhile

from jax_mlm.data.config import BUILTIN, Source, UnconvertedSource
from jax_mlm.data.readers.beir import Beir, read_run
from jax_mlm.data.readers.cloze import FEWEST_WORDS, cloze_pairs
from jax_mlm.data.readers.columns import USUAL_NAMES, Fields, Records
from jax_mlm.data.readers.conll import conll_sentences
from jax_mlm.data.readers.fields import TEXT_NAMES, texts_of
from jax_mlm.data.readers.files import format_of, is_converted, read_records, read_texts
from jax_mlm.data.readers.streams import File, ReadStats
from jax_mlm.data.sources.base import OpenSource, Part, list_files, open_files, open_tfds
from jax_mlm.data.sources.tfds import TfdsSplit, names_tfds
from jax_mlm.text.examples import Example, ExampleFormat
from jax_mlm.utils import MAX_LABEL, InputError, Monitor, require
from jax_mlm.utils.storage import Path, digest, size_and_version

MINING_DEPTH = 30  # Negatives come from this many top-ranked documents, or from 2 x `Mining.count` if that is more.
READING_RULES = 2  # Raise it when a file would give other examples than before, so that no old cache is reused.
STRUCTURED = ("json", "jsonl", "parquet")
_MATCHES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
Rankings = dict[str, list[str]]
Search = Callable[[Mapping[str, str], Iterable[tuple[str, str]], int], Rankings]


@dataclass(frozen=True)
class Mining:
    """Each query gets `count` hard negatives from a TREC run or a search. `identity` goes into the cache's key."""

    ranker: Path | Search
    identity: object
    count: int


def read_examples(file: File, wanted: ExampleFormat) -> Iterator[Example]:
    form = format_of(file)
    if wanted.words and form not in STRUCTURED:
        return conll_sentences(file, tagged=bool(wanted.labelled))
    takes_plain_text = wanted.matching or wanted.for_teacher
    is_prose = form == "document" or (takes_plain_text and form == "text" and not _has_tabs(file))
    if is_prose or (takes_plain_text and len(file.options.field_names) == 1):
        return _from_plain_text(file, read_texts(file), wanted)
    named = [name.casefold() for name in (*file.options.field_names, file.options.label or "") if name]
    records = partial(read_records, form="tsv" if form == "text" else form, wanted=[*named, *USUAL_NAMES])
    return _from_records(file, records, wanted)


def _tfds_examples(file: File, records: Records, wanted: ExampleFormat, split: TfdsSplit) -> Iterator[Example]:
    return _from_records(file, lambda file: ((number, split.plain(record)) for number, record in records(file)), wanted)


def _from_records(file: File, records: Records, wanted: ExampleFormat) -> Iterator[Example]:
    fields = Fields(file, records)
    if wanted.words:
        return fields.tagged(with_tags=bool(wanted.labelled))
    texts = fields.given or [
        name for name, x in fields.columns.items() if x.is_prose or name in fields.usual(TEXT_NAMES)
    ]
    no_pairs = len(fields.given or fields.texts(wanted.texts, None)) < 2
    # For a teacher any text will do, so other fields of prose need not be told apart from a pair.
    if no_pairs and (wanted.for_teacher or (wanted.matching and len(texts) == 1)):
        return _from_plain_text(file, (own.text for own in texts_of(file, records(file))), wanted)
    return fields.examples(wanted)


def _from_plain_text(file: File, texts: Iterable[str], wanted: ExampleFormat) -> Iterator[Example]:
    if label := file.options.label:
        advice = "To learn classes, train the config classify. To learn from the texts alone, leave data.label out"
        file.refuse(f"it holds single texts and no pairs, so the label {label!r} would not be used. {advice}")
    file.note("text without pairs: each query is a sentence, and its document the passage around it")
    for text in texts:
        if not text.strip():
            file.stats.empty += 1
        elif pairs := list(cloze_pairs(text, cut=not wanted.for_teacher)):
            yield from pairs
        else:
            file.note(f"{{:,}} text(s) of under {FEWEST_WORDS} words skipped, which is too short to cut into a pair")


def _has_tabs(file: File) -> bool:
    return all("\t" in line.strip() for _, line in islice(file.preview().lines(), 20) if line.strip())


def open_examples(
    source: Source, wanted: ExampleFormat, splits: tuple[str, ...], mining: Mining | None = None
) -> OpenSource:
    """Lists a source without reading it. In a BEIR folder or a TFDS dataset, the first of `splits` is used."""
    require(source.path != BUILTIN, "fine-tuning needs examples: set data.train")
    source = source if wanted.matching or wanted.for_teacher else UnconvertedSource.of(source)
    tfds = TfdsSplit(source.path, Monitor(), splits) if names_tfds(source.path) else None
    if beir := None if tfds else Beir.find(source.path, source, splits):
        require(wanted.ranked, f"{source.path} is a BEIR folder, and {wanted.name} does not read queries and documents")
        stamps = [size_and_version(file) for file in beir.files]
        size, identity = sum(size for size, _ in stamps), [str(beir.qrels), stamps, source.encoding, source.skip_broken]
        parts = [Part(size, partial(_judged_pairs, beir, mining))]
        notes = [f"BEIR, judged by {beir.qrels.name}"]
        opened = OpenSource(source.path, parts, digest(identity), f"{size:,} bytes", notes, beir.files)
        opened = replace(opened, is_test=_is_test(splits, beir.qrels.name))
    else:
        if tfds:
            notes = [f"TFDS's split {tfds.split}"]
            opened = replace(open_tfds(source, tfds, partial(_tfds_examples, wanted=wanted, split=tfds)), notes=notes)
            opened = replace(opened, is_test=_is_test(splits, tfds.split))
        else:
            check_one_split(source.path, _files_of_examples(source))
            read = partial(read_examples, wanted=wanted)
            opened = open_files(source, lambda _: read, any_extension=wanted.words, lenient=source.converts)
            opened = replace(opened, is_test=all(_is_test(splits, file.name) for file in opened.files))
        if mining:
            require(callable(mining.ranker), "a TREC run names documents by id, so it needs a BEIR folder")
            whole = Part(sum(part.size for part in opened.parts), partial(_mined_pairs, opened.parts, mining))
            opened = replace(opened, parts=[whole])
    parts = [Part(part.size, partial(_finished, source.path, part, wanted)) for part in opened.parts]
    mined = None if mining is None else [mining.identity, mining.count]
    fingerprint = digest([opened.fingerprint, wanted.name, mined, wanted.prefixes])
    return replace(opened, parts=parts, fingerprint=fingerprint, rules=READING_RULES)


def _is_test(splits: tuple[str, ...], chosen: str) -> bool:
    """Whether a run would validate on a test split."""
    return splits[:1] == ("dev",) and bool(re.match("test(?![a-z])", chosen))


def _files_of_examples(source: Source) -> list[Path]:
    return [file for file in list_files(source, any_extension=True)[0].files if not is_converted(file, source)]


def check_one_split(name: str, files: Sequence[Path]) -> None:
    """Refuses the source `name` if the names of its `files` show a training split beside another."""
    paths = [file.parts for file in files]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))))
    names = ["/".join(parts[shared:]) for parts in paths]
    training = [own for own in names if re.search(r"train(ing)?(?![a-z])", own.lower())]
    other_split = re.compile(r"(?<![a-z])(dev|test[ab]?|e?val|valid|validation)(?![a-z])")
    others = [own for own in names if other_split.search(own.lower()) and own not in training]
    if training and others:
        raise InputError(f"{name} holds both {training[:1]} and {others[:1]}: name the files of one split")


def _finished(name: str, part: Part, wanted: ExampleFormat, stats: ReadStats) -> Iterator[Example]:
    for texts, labels in part.read(stats):
        if any(len(label) > MAX_LABEL for label in labels):
            raise InputError(f"{name}: a label is past the limit of {MAX_LABEL:,} characters. Is data.label right?")
        labels = () if wanted.for_teacher else tuple(unicodedata.normalize("NFC", label) for label in labels)
        if wanted.matching and labels:
            if (matches := _MATCHES.get(labels[0].casefold())) is None:
                problem = f"{wanted.name} learns from matching pairs, so labels must be 0 or 1, not {labels[0]!r}"
                raise InputError(f"{name}: {problem}. Keep only the matching pairs, and give an empty data.label=")
            if not matches:
                stats.notes["{:,} pair(s) labelled as no match left out"] += 1
                continue
            labels = ()
        if not texts or (not wanted.words and not all(map(str.strip, texts))):
            stats.empty += 1
        elif wanted.prefixes:
            yield Example([wanted.prefixes[bool(n)] + text for n, text in enumerate(texts)], labels)
        else:
            yield Example(texts, labels)


def _judged_pairs(beir: Beir, mining: Mining | None, stats: ReadStats) -> Iterator[Example]:
    beir = replace(beir, stats=stats)
    relevant = {query: [key for key, grade in judged.items() if grade > 0] for query, judged in beir.grades.items()}
    ranked = _ranked(mining, beir.queries, beir.documents(), relevant)
    pairs = [(query, key) for query, keys in relevant.items() for key in keys]
    chosen = [(query, [key, *_negatives(mining, ranked, relevant, query, key)]) for query, key in pairs]
    texts = beir.texts({key for _, keys in chosen for key in keys})
    for query, (positive, *others) in chosen:
        known = {texts[key] for key in relevant[query]} | {""}  # A copy of a positive must not become a negative.
        yield Example([beir.queries[query], texts[positive], *(texts[k] for k in others if texts[k] not in known)])


def _mined_pairs(parts: list[Part], mining: Mining, stats: ReadStats) -> Iterator[Example]:
    """Adds negatives from among the source's other documents. They have no ids, so the text is used as the id."""
    examples, relevant = [example for part in parts for example in part.read(stats)], defaultdict(list)
    require(not any(example.labels for example in examples), "negatives are mined only for unlabelled pairs")
    for (query, positive, *_), _ in examples:
        relevant[query].append(positive)
    documents = dict.fromkeys(text for example in examples for text in example.texts[1:] if text.strip())
    ranked = _ranked(mining, {query: query for query in relevant}, zip(documents, documents, strict=True), relevant)
    for texts, _ in examples:
        mined = _negatives(mining, ranked, relevant, texts[0], texts[1])
        yield Example([texts[0], *dict.fromkeys(chain(texts[1:], mined))])


def _ranked(
    mining: Mining | None, queries: Mapping[str, str], documents: Iterable[tuple[str, str]], relevant: Rankings
) -> Rankings:
    if mining is None:
        return {}
    depth = max(MINING_DEPTH, 2 * mining.count) + min(max(map(len, relevant.values()), default=0), MINING_DEPTH)
    ranker = mining.ranker
    return ranker(queries, documents, depth) if callable(ranker) else read_run(ranker, queries, depth)


def _negatives(mining: Mining | None, ranked: Rankings, relevant: Rankings, query: str, positive: str) -> list[str]:
    if mining is None:
        return []
    pool = [key for key in ranked.get(query, ()) if key not in relevant[query]][: max(MINING_DEPTH, 2 * mining.count)]
    draws = random.Random(f"{query} {positive}")
    return sorted(pool, key=lambda _: draws.random())[: mining.count]
