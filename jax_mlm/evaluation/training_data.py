"""What a run has seen. It tells a score on training data from an honest one, and gives a run's held-out part."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from jax_mlm.data import Beir, Cache, Corpus, ReadStats, Source, held_out_part, names_tfds, open_examples, open_source
from jax_mlm.data.held_out import as_whole_files
from jax_mlm.evaluation.config import SPLITS
from jax_mlm.runs import RunDir
from jax_mlm.runs.stages import StagedRun
from jax_mlm.text.examples import Example, ExampleFormat
from jax_mlm.utils import InputError, Silent, require
from jax_mlm.utils.storage import Path, as_path, write_bytes

SAMPLED_RECORDS = 2000  # Of each scored source.
SCANNED_TOKENS = 100_000_000  # A larger training set is recognised only by its path.
LARGE_SHARE = 0.1  # If a model was trained on more of the scored data than this, its score says little.


def trained_share(name: str, sources: Sequence[Source]) -> float:
    """The share of the records of `sources` that the run `name` was trained on, in any stage or as an earlier run."""
    readings = [sources, as_whole_files(sources)]
    return max((_trained_share(run, own) for run in _lineage(name) for own in readings if own), default=0.0)


def _lineage(name: str) -> list[RunDir]:
    """A run's stages, and the runs of the same objective that it descends from."""
    runs = [run for run in StagedRun(name).stages or [RunDir(name)] if run.is_run and not run.config.rankers]
    while runs and runs[0].config.init_from:
        first, parent = runs[0], RunDir(runs[0].config.init_from)
        is_new = parent.is_run and all(parent.path != run.path for run in runs)
        if not is_new or parent.config.objective.kind != first.config.objective.kind:
            break
        runs.insert(0, parent)
    return runs


def _trained_share(run: RunDir, sources: Sequence[Source]) -> float:
    entries = run.record["sources"][: len(run.config.data.train)]
    caches = [Cache.open(as_path(entry["cache"])) for entry in entries]
    blocks = [(cache, block) for cache in caches if cache for block in cache.blocks if not block.held_out]
    if not all(caches) or sum(block.tokens for _, block in blocks) > SCANNED_TOKENS:
        paths = {os.path.normpath(entry["path"]) for entry in entries}
        # The same BEIR folder or TFDS dataset gives another split to score on.
        files = [x.path for x in sources if not (names_tfds(x.path) or Beir.find(x.path, x, SPLITS))]
        return sum(os.path.normpath(path) in paths for path in files) / len(sources)
    wanted = run.config.example_format
    scored = [_key(_encoded(run, record), wanted) for source in sources for record in _sample(source, wanted)]
    unseen = set(scored)
    for cache, block in blocks if scored else ():
        if wanted:
            stored = cache.read_examples(block)
            unseen.difference_update(_key(stored[number].texts, wanted) for number in range(len(stored)))
        else:
            unseen.difference_update(_key([ids], None) for ids in cache.read(block).documents())
    return sum(key not in unseen for key in scored) / max(len(scored), 1)


def _sample(source: Source, wanted: ExampleFormat | None) -> list[Any]:
    """The first records, as the run would read them. There are none if they are of another kind than the run's."""
    with suppress(InputError):
        opened = open_examples(source, wanted, SPLITS) if wanted else open_source(source, Silent())
        records = (record for part in opened.parts for record in part.documents(ReadStats()))
        return list(islice(records, SAMPLED_RECORDS))
    return []


def _encoded(run: RunDir, record: str | Example) -> list[np.ndarray]:
    if isinstance(record, str):
        return [run.tokenizer.encode_documents([record])[0][0]]
    return run.tokenizer.encode(record.texts, words=True)


def _key(texts: Sequence[np.ndarray], wanted: ExampleFormat | None) -> int:
    """Negatives do not count, because they may have been mined."""
    compared = texts if wanted and wanted.words else texts[:2]
    return hash(tuple(ids.astype(np.uint32).tobytes() for ids in compared))


def held_out_settings(run: RunDir, scratch: Path) -> dict[str, Any]:
    """The settings that score any model on what `run` held out. A part of its training files is copied to `scratch`."""
    data, wanted = run.config.data, run.config.example_format
    if data.validation:
        return {"data.validation": [vars(data.with_defaults(source)) for source in data.validation]}
    require(data.holdout and not run.config.rankers, f"{run.path} holds nothing out. Name data.validation=PATH")
    if wanted is None:
        return {"data.validation": _written(scratch / "held_out.jsonl", _documents(run))}
    examples = list(_examples(run, wanted))
    if wanted.ranked and not examples[0].labels:
        return {"data.validation": _as_beir(scratch, examples, wanted.prefixes or ("", ""))}
    path = _written(scratch / "held_out.jsonl", (_as_record(example, wanted) for example in examples))
    unset = dict.fromkeys(("data.field", "data.label", "data.label_separator"))
    return unset | {"data.validation": path, "data.skip_labels": []}


def _documents(run: RunDir) -> Iterator[dict[str, str]]:
    """They come from the cache, because cleaning may have removed some of those in the files."""
    caches = [Cache.open(as_path(entry["cache"])) for entry in run.record["sources"]]
    require(all(caches), f"the cache of {run.path} is gone. Run `jax-mlm prepare` again, or name data.validation=PATH")
    for cache, block in Corpus(run.config.data, list(filter(None, caches))).validation_blocks[:16]:
        yield from ({"text": run.tokenizer.decode(ids)} for ids in cache.read(block).documents())


def _examples(run: RunDir, wanted: ExampleFormat) -> Iterator[Example]:
    """They come from the files, because the other model may have another tokenizer."""
    data = run.config.data
    for source, entry in zip(data.train, run.record["sources"], strict=False):
        opened = replace(open_examples(data.with_defaults(source), wanted, ("train",)), rules=entry.get("rules", 0))
        require(opened.size_label == entry["extent"], f"{source.path} has changed. Name data.validation=PATH")
        for part in held_out_part(opened, data.holdout).parts:
            yield from part.read(ReadStats())


def _as_record(example: Example, wanted: ExampleFormat) -> dict[str, Any]:
    if wanted.words:
        return {"tokens": example.texts, "tags": example.labels}
    record: dict[str, Any] = dict(zip(("text", "text_pair"), example.texts, strict=False))
    if wanted.labelled is not False:
        record["label"] = example.labels[0] if len(example.labels) == 1 else example.labels
    return record


def _as_beir(folder: Path, examples: Sequence[Example], prefixes: Sequence[str]) -> str:
    """Each query must find its own document among those of all the examples."""
    queries, documents, judged = dict[str, int](), dict[str, int](), ["query-id\tcorpus-id\tscore\n"]
    for (query, *texts), _ in examples:
        numbers = [documents.setdefault(text.removeprefix(prefixes[1]), len(documents)) for text in texts]
        judged.append(f"q{queries.setdefault(query.removeprefix(prefixes[0]), len(queries))}\t{numbers[0]}\t1\n")
    _written(folder / "queries.jsonl", ({"_id": f"q{number}", "text": text} for text, number in queries.items()))
    _written(folder / "corpus.jsonl", ({"_id": number, "text": text} for text, number in documents.items()))
    write_bytes(folder / "qrels" / "test.tsv", "".join(judged).encode())
    return str(folder)


def _written(path: Path, records: Iterator[dict[str, Any]]) -> str:
    write_bytes(path, "".join(f"{json.dumps(record)}\n" for record in records).encode())
    return str(path)
