"""A source of fine-tuning examples: labelled texts, tagged sentences, or queries with their documents."""

import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from jax_mlm.data.config import BUILTIN, Source, UnconvertedSource
from jax_mlm.data.readers.beir import Beir, read_run
from jax_mlm.data.readers.cloze import FEWEST_WORDS, cloze_pairs
from jax_mlm.data.readers.columns import USUAL_NAMES, Fields, Records
from jax_mlm.data.readers.conll import conll_sentences
from jax_mlm.data.readers.fields import TEXT_NAMES, id_field, texts_of
from jax_mlm.data.readers.files import format_of, is_converted, read_records, read_texts
from jax_mlm.data.readers.questions import read_questions
from jax_mlm.data.readers.streams import File, ReadStats
from jax_mlm.data.sources.base import OpenSource, Part, list_files, open_files, open_tfds
from jax_mlm.data.sources.tfds import TfdsSplit, names_tfds
from jax_mlm.text.examples import Example, ExampleFormat
from jax_mlm.utils import MAX_LABEL, InputError, Monitor, require
from jax_mlm.utils.storage import Path, digest, size_and_version

MINING_DEPTH = 30  # Negatives come from at least this many top-ranked documents.
READING_RULES = 3  # Raise it when a file would give other examples than before, so that no old cache is reused.
STRUCTURED = ("json", "jsonl", "parquet")
_MATCHES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_TRAINING_SPLIT = re.compile(r"train(ing)?(?![a-z])")
_OTHER_SPLIT = re.compile(r"(?<![a-z])(dev|test[ab]?|e?val|valid|validation)(?![a-z])")
Rankings = dict[str, list[str]]  # The ids of documents, by the id of their query.
# It takes the queries by id, the documents as (id, text), and how many documents to rank for each query.
Search = Callable[[Mapping[str, str], Iterable[tuple[str, str]], int], Rankings]


@dataclass(frozen=True)
class Mining:
    """Each query gets `count` hard negatives from a TREC run or a search. `identity` goes into the cache's key."""

    ranker: Path | Search
    identity: object
    count: int

    @property
    def pool_size(self) -> int:
        """From how many top-ranked documents a query's negatives are drawn."""
        return max(MINING_DEPTH, 2 * self.count)


def read_examples(file: File, task: ExampleFormat) -> Iterator[Example]:
    """The examples of one file, in any format."""
    if task.answers:
        return (question for question, _ in read_questions(file))
    form = format_of(file)
    if task.words and form not in STRUCTURED:
        return conll_sentences(file, tagged=bool(task.labelled))
    if form == "document":
        return _from_plain_text(file, read_texts(file), task)
    if _takes_plain_text(task):
        is_prose = form == "text" and not _has_tabs(file)
        if is_prose or len(file.options.field_names) == 1:
            return _from_plain_text(file, read_texts(file), task)
    return _from_records(file, _records, task)


def read_inputs(file: File, task: ExampleFormat) -> Iterator[tuple[Sequence[str], Any]]:
    """For a task that reads no labels: each example's texts, and its record's id if it has one."""
    if task.words and format_of(file) not in STRUCTURED:
        yield from ((sentence.texts, None) for sentence in read_examples(file, task))
        return
    latest: Any = None  # An example is made of the record that was read last.

    def remembered_records(file: File) -> Iterator[tuple[int, Any]]:
        nonlocal latest
        for number, record in _records(file):
            latest = record
            yield number, record

    for example in _from_records(file, remembered_records, task):
        yield example.texts, latest.get(id_field(list(latest))) if isinstance(latest, dict) else None


def _records(file: File) -> Iterator[tuple[int, Any]]:
    form = format_of(file)
    given_names = [name.casefold() for name in (*file.options.field_names, file.options.label) if name]
    return read_records(file, "tsv" if form == "text" else form, header_names=[*given_names, *USUAL_NAMES])


def _takes_plain_text(task: ExampleFormat) -> bool:
    return task.matching or task.for_teacher


def _tfds_examples(file: File, records: Records, task: ExampleFormat, split: TfdsSplit) -> Iterator[Example]:
    def plain_records(file: File) -> Iterator[tuple[int, Any]]:
        return ((number, split.plain(record)) for number, record in records(file))

    return _from_records(file, plain_records, task)


def _from_records(file: File, records: Records, task: ExampleFormat) -> Iterator[Example]:
    fields = Fields(file, records)
    if task.words:
        return fields.tagged(with_tags=bool(task.labelled))
    has_pairs = len(fields.text_fields(task.texts, label=None)) >= 2
    prose = [name for name, column in fields.columns.items() if column.is_prose or name in fields.present(TEXT_NAMES)]
    has_one_text = len(fields.given_texts or prose) == 1
    # For a teacher any text will do, so other fields of prose need not be told apart from a pair.
    if not has_pairs and (task.for_teacher or (task.matching and has_one_text)):
        texts = (record.text for record in texts_of(file, records(file)))
        return _from_plain_text(file, texts, task)
    return fields.examples(task)


def _from_plain_text(file: File, texts: Iterable[str], task: ExampleFormat) -> Iterator[Example]:
    if label := file.options.label:
        advice = "To learn classes, train the config classify. To learn from the texts alone, leave data.label out"
        file.refuse(f"it holds single texts and no pairs, so the label {label!r} would not be used. {advice}")
    file.note("text without pairs: each query is a sentence, and its document the passage around it")
    for text in texts:
        if not text.strip():
            file.stats.empty += 1
        elif pairs := list(cloze_pairs(text, cut=not task.for_teacher)):
            yield from pairs
        else:
            file.note(f"{{:,}} text(s) of under {FEWEST_WORDS} words skipped, which is too short to cut into a pair")


def _has_tabs(file: File) -> bool:
    return all("\t" in line.strip() for _, line in islice(file.preview().lines(), 20) if line.strip())


def open_examples(
    source: Source, task: ExampleFormat, splits: tuple[str, ...], mining: Mining | None = None
) -> OpenSource:
    """Lists a source without reading it. In a BEIR folder or a TFDS dataset, the first of `splits` is used."""
    require(source.path != BUILTIN, "fine-tuning needs examples: set data.train")
    if not _takes_plain_text(task):
        source = UnconvertedSource.of(source)
    if names_tfds(source.path):
        opened = _with_mined_negatives(_open_tfds_examples(source, task, splits), mining)
    elif beir := Beir.find(source.path, source, splits):
        opened = _open_beir_examples(source, beir, task, splits, mining)
    else:
        opened = _with_mined_negatives(_open_example_files(source, task, splits), mining)
    parts = [Part(part.size, partial(_checked_examples, source.path, part, task)) for part in opened.parts]
    mined = None if mining is None else [mining.identity, mining.count]
    fingerprint = digest([opened.fingerprint, task.name, mined, task.prefixes])
    return replace(opened, parts=parts, fingerprint=fingerprint, rules=READING_RULES)


def _open_tfds_examples(source: Source, task: ExampleFormat, splits: tuple[str, ...]) -> OpenSource:
    require(not task.answers, f"{source.path}: questions are read from files or hf:// datasets, and not from TFDS")
    tfds = TfdsSplit(source.path, Monitor(), splits)
    opened = open_tfds(source, tfds, partial(_tfds_examples, task=task, split=tfds))
    return replace(opened, notes=[f"TFDS's split {tfds.split}"], is_test=_is_test(splits, tfds.split))


def _open_beir_examples(
    source: Source, beir: Beir, task: ExampleFormat, splits: tuple[str, ...], mining: Mining | None
) -> OpenSource:
    require(task.ranked, f"{source.path} is a BEIR folder, and {task.name} does not read queries and documents")
    versions = [size_and_version(file) for file in beir.files]
    total_bytes = sum(size for size, _ in versions)
    return OpenSource(
        name=source.path,
        parts=[Part(total_bytes, partial(_judged_pairs, beir, mining))],
        fingerprint=digest([str(beir.qrels), versions, source.encoding, source.skip_broken]),
        size_label=f"{total_bytes:,} bytes",
        notes=[f"BEIR, judged by {beir.qrels.name}"],
        files=beir.files,
        is_test=_is_test(splits, beir.qrels.name),
    )


def _open_example_files(source: Source, task: ExampleFormat, splits: tuple[str, ...]) -> OpenSource:
    listing, _ = list_files(source, any_extension=True)
    check_one_split(source.path, [file for file in listing.files if not is_converted(file, source)])
    read = partial(read_examples, task=task)
    opened = open_files(source, lambda sizes: read, any_extension=task.words, lenient=source.converts)
    return replace(opened, is_test=all(_is_test(splits, file.name) for file in opened.files))


def _with_mined_negatives(opened: OpenSource, mining: Mining | None) -> OpenSource:
    """Mining ranks all of the source's documents, so the source becomes one part."""
    if mining is None:
        return opened
    require(callable(mining.ranker), "a TREC run names documents by id, so it needs a BEIR folder")
    size = sum(part.size for part in opened.parts)
    return replace(opened, parts=[Part(size, partial(_mined_pairs, opened.parts, mining))])


def _is_test(splits: tuple[str, ...], chosen: str) -> bool:
    """Whether a run would validate on a test split. `splits` begins with "dev" if the source is for validation."""
    return splits[:1] == ("dev",) and bool(re.match("test(?![a-z])", chosen))


def check_one_split(name: str, files: Sequence[Path]) -> None:
    """Refuses the source `name` if the names of its `files` show a training split beside another."""
    shared_levels = 0  # The folders that hold all of the files say nothing about them.
    for names in zip(*(file.parts for file in files), strict=False):
        if len(set(names)) > 1:
            break
        shared_levels += 1
    paths = ["/".join(file.parts[shared_levels:]) for file in files]
    training = [path for path in paths if _TRAINING_SPLIT.search(path.lower())]
    others = [path for path in paths if _OTHER_SPLIT.search(path.lower()) and path not in training]
    if training and others:
        raise InputError(f"{name} holds both {training[:1]} and {others[:1]}: name the files of one split")


def _checked_examples(name: str, part: Part, task: ExampleFormat, stats: ReadStats) -> Iterator[Example]:
    """The examples of a part as the task takes them: none is empty, and each has the task's labels and prefixes."""
    for texts, labels in part.read(stats):
        if any(len(label) > MAX_LABEL for label in labels):
            raise InputError(f"{name}: a label is past the limit of {MAX_LABEL:,} characters. Is data.label right?")
        labels = () if task.for_teacher else tuple(unicodedata.normalize("NFC", label) for label in labels)
        if task.matching and labels:
            if not _is_match(name, task, labels[0]):
                stats.notes["{:,} pair(s) labelled as no match left out"] += 1
                continue
            labels = ()
        if not texts or (not task.words and not all(map(str.strip, texts))):
            stats.empty += 1
            continue
        if task.prefixes:
            texts = [task.prefixes[0] + texts[0], *(task.prefixes[1] + text for text in texts[1:])]
        yield task.example_class(texts, labels)


def _is_match(name: str, task: ExampleFormat, label: str) -> bool:
    if label.casefold() not in _MATCHES:
        problem = f"{task.name} learns from matching pairs, so labels must be 0 or 1, not {label!r}"
        raise InputError(f"{name}: {problem}. Keep only the matching pairs, and give an empty data.label=")
    return _MATCHES[label.casefold()]


def _judged_pairs(beir: Beir, mining: Mining | None, stats: ReadStats) -> Iterator[Example]:
    """One example for each query and each of its relevant documents."""
    beir = replace(beir, stats=stats)
    relevant = {query: [key for key, grade in judged.items() if grade > 0] for query, judged in beir.grades.items()}
    queries = beir.queries
    rankings = _rank(mining, queries, beir.documents(), relevant) if mining else {}

    # The ids are chosen first, so that only the texts that are needed are held in memory.
    chosen = []
    needed: set[str] = set()
    for query, positives in relevant.items():
        for positive in positives:
            negatives = _draw_negatives(mining, rankings, relevant, query, positive) if mining else []
            chosen.append((query, positive, negatives))
            needed.update([positive, *negatives])
    texts = beir.texts(needed)

    for query, positive, negatives in chosen:
        barred = {texts[key] for key in relevant[query]} | {""}  # A copy of a positive must not become a negative.
        negative_texts = [texts[key] for key in negatives if texts[key] not in barred]
        yield Example([queries[query], texts[positive], *negative_texts])


def _mined_pairs(parts: list[Part], mining: Mining, stats: ReadStats) -> Iterator[Example]:
    """Adds negatives from among the source's other documents. They have no ids, so the text is used as the id."""
    examples = [example for part in parts for example in part.read(stats)]
    require(not any(example.labels for example in examples), "negatives are mined only for unlabelled pairs")
    relevant = defaultdict(list)
    for example in examples:
        query, positive = example.texts[:2]
        relevant[query].append(positive)
    queries = {query: query for query in relevant}
    documents = {text: text for example in examples for text in example.texts[1:] if text.strip()}
    rankings = _rank(mining, queries, iter(documents.items()), relevant)
    for example in examples:
        query, positive, *given = example.texts
        mined = _draw_negatives(mining, rankings, relevant, query, positive)
        distinct = dict.fromkeys([positive, *given, *mined])
        yield Example([query, *distinct])


def _rank(
    mining: Mining, queries: Mapping[str, str], documents: Iterable[tuple[str, str]], relevant: Rankings
) -> Rankings:
    """The best documents of each query. There are enough to fill its pool after its relevant ones are taken out."""
    most_relevant = max(map(len, relevant.values()), default=0)
    depth = mining.pool_size + min(most_relevant, MINING_DEPTH)
    if callable(mining.ranker):
        return mining.ranker(queries, documents, depth)
    return read_run(mining.ranker, queries, depth)


def _draw_negatives(mining: Mining, rankings: Rankings, relevant: Rankings, query: str, positive: str) -> list[str]:
    """Random documents from the query's pool. The draw depends only on the query and the positive."""
    pool = [key for key in rankings.get(query, ()) if key not in relevant[query]][: mining.pool_size]
    generator = random.Random(f"{query} {positive}")
    shuffled = sorted(pool, key=lambda _: generator.random())
    return shuffled[: mining.count]
