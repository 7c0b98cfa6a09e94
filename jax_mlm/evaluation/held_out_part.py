"""The data that a run held out, as files on which any other model can be scored too."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jax_mlm.config.settings import Settings
from jax_mlm.data import ReadStats, held_out_part, open_examples
from jax_mlm.runs import RunDir
from jax_mlm.text.examples import Example, ExampleFormat
from jax_mlm.utils import InputError, require
from jax_mlm.utils.storage import Path, write_bytes

MOST_BLOCKS = 16  # Of held-out documents. That is far more text than `evaluate` scores.


def held_out_settings(run: RunDir, scratch: Path) -> Settings:
    """The settings that score any model on what `run` held out. A part of its training files is copied to `scratch`."""
    data = run.config.data
    if data.validation:
        return {"data.validation": [vars(data.with_defaults(source)) for source in data.validation]}
    require(data.holdout and not run.config.rankers, f"{run.path} holds nothing out. Name data.validation=PATH")
    example_format = run.config.example_format
    if example_format is None:
        return {"data.validation": _write_lines(scratch / "held_out.jsonl", _documents(run))}
    examples = list(_examples(run, example_format))
    require(examples, f"{run.path} holds nothing out. Name data.validation=PATH")
    if example_format.ranked and not examples[0].labels:
        return {"data.validation": _write_beir(scratch, examples, example_format.prefixes or ("", ""))}
    records = [_as_record(example, example_format) for example in examples]
    return {
        "data.validation": _write_lines(scratch / "held_out.jsonl", records),
        # The file has standard columns, and only labels that the run has accepted.
        "data.field": None,
        "data.label": None,
        "data.label_separator": None,
        "data.skip_labels": [],
    }


def _documents(run: RunDir) -> Iterator[dict[str, str]]:
    """They come from the cache, because cleaning may have removed some of those in the files."""
    corpus = run.cached_corpus()
    if corpus is None:
        advice = "Run `jax-mlm prepare` again, or name data.validation=PATH"
        raise InputError(f"the cache of {run.path} is gone. {advice}")
    for cache, block in corpus.validation_blocks[:MOST_BLOCKS]:
        for ids in cache.read(block).documents():
            yield {"text": run.tokenizer.decode(ids)}


def _examples(run: RunDir, example_format: ExampleFormat) -> Iterator[Example]:
    """They come from the files, because the other model may have another tokenizer."""
    data = run.config.data
    for source, stored in zip(data.train, run.training_sources, strict=True):
        opened = open_examples(data.with_defaults(source), example_format, ("train",))
        # The run has stored the source's `size_label` as "extent".
        require(opened.size_label == stored["extent"], f"{source.path} has changed. Name data.validation=PATH")
        for part in held_out_part(replace(opened, rules=stored["rules"]), data.holdout).parts:
            yield from part.read(ReadStats())


def _as_record(example: Example, example_format: ExampleFormat) -> dict[str, Any]:
    if example_format.words:
        return {"tokens": example.texts, "tags": example.labels}
    if example_format.answers:
        context, question, *answers = example.texts
        return {"context": context, "question": question, "answers": {"text": answers, "answer_start": example.labels}}
    record: dict[str, Any] = dict(zip(("text", "text_pair"), example.texts, strict=False))
    if example_format.labelled is not False:
        record["label"] = example.labels[0] if len(example.labels) == 1 else example.labels
    return record


def _write_beir(folder: Path, examples: Sequence[Example], prefixes: Sequence[str]) -> str:
    """Each query must find its own document among those of all the examples."""
    query_prefix, document_prefix = prefixes
    query_ids: dict[str, str] = {}
    document_ids: dict[str, int] = {}
    judgements = ["query-id\tcorpus-id\tscore\n"]
    for example in examples:
        query, *documents = example.texts
        query_id = query_ids.setdefault(query.removeprefix(query_prefix), f"q{len(query_ids)}")
        ids = [document_ids.setdefault(text.removeprefix(document_prefix), len(document_ids)) for text in documents]
        judgements.append(f"{query_id}\t{ids[0]}\t1\n")  # The first document is the right one.
    _write_lines(folder / "queries.jsonl", [{"_id": key, "text": text} for text, key in query_ids.items()])
    _write_lines(folder / "corpus.jsonl", [{"_id": key, "text": text} for text, key in document_ids.items()])
    write_bytes(folder / "qrels" / "test.tsv", "".join(judgements).encode())
    return str(folder)


def _write_lines(path: Path, records: Iterable[dict[str, Any]]) -> str:
    write_bytes(path, "".join(f"{json.dumps(record)}\n" for record in records).encode())
    return str(path)
