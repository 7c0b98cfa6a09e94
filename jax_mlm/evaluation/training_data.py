"""What a run has been trained on. That tells a score on training data from an honest one."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import Beir, Cache, CachedBlock, ReadStats, Source, names_tfds, open_examples, open_source
from jax_mlm.data.held_out import as_whole_files
from jax_mlm.evaluation.config import SPLITS, evaluate_config
from jax_mlm.evaluation.held_out_part import held_out_settings
from jax_mlm.runs import CROSS_VALIDATION, Progress, RunDir, migrations
from jax_mlm.runs.stages import StagedRun
from jax_mlm.text.examples import Example, ExampleFormat, token_key
from jax_mlm.training.hooks import Hook
from jax_mlm.training.setup.job import Job
from jax_mlm.utils import InputError, Silent
from jax_mlm.utils.storage import Path, as_path, is_remote

SAMPLED_RECORDS = 2000  # Of each scored source.
SCANNED_TOKENS = 100_000_000  # A larger training set is recognised only by its path.
LARGE_SHARE = 0.1  # If a model was trained on more of the scored data than this, its score says little.


def trained_share(name: str, sources: Sequence[Source]) -> float:
    """The share of the records of `sources` that the run `name` was trained on, in any stage or as an earlier run."""
    stages = _stages(name)
    return _highest_share([*stages, *_ancestors(stages)], sources)


def trained_share_of_held_out(name: str, scored: RunDir) -> float:
    """The same, for the data that `scored` held out. It is the run `name`, or one of its stages."""
    stages = _stages(name)
    runs = _ancestors(stages)  # The run itself, and its earlier stages, have left all of that data out of training.
    if stages and migrations.keeps_held_out_copies(scored) and scored.config.data.validation:
        runs += stages
    if not runs:
        return 0.0
    with tempfile.TemporaryDirectory() as scratch, suppress(InputError):  # The run's files may be gone.
        data = evaluate_config(scored, held_out_settings(scored, Path(scratch))).data
        return _highest_share(runs, [data.with_defaults(source) for source in data.validation])
    return 0.0


class SeenDataWarning(Hook):
    """Warns if a new run validates on what the run that it starts from was trained on."""

    def start(self, job: Job, progress: Progress) -> None:
        config = job.config
        if not job.hosts.is_main or job.resumed or job.later_stage:
            return
        parents = _parents(config, job.run_dir.path)
        is_cross_validated = CROSS_VALIDATION in job.record
        key = "data.train" if is_cross_validated else "data.validation"
        scored = config.data.train if is_cross_validated else config.data.validation
        sources = [config.data.with_defaults(source) for source in scored]
        if share := _highest_share([*parents, *_ancestors(parents)], sources):
            job.monitor.note(
                f"Warning: {config.init_from} was trained on {share:.0%} of {key}, so the scores of this "
                "run will be too high. Validate on other data."
            )


def _stages(name: str) -> list[RunDir]:
    """The run `name`, or its stages. One that was adapted (it has `rankers`) has seen no labels, so it is left out."""
    runs = StagedRun(name).stages or [RunDir(name)]
    return [run for run in runs if run.is_run and not run.config.rankers]


def _parents(config: RunConfig, folder: Path) -> list[RunDir]:
    """The run that `init_from` names, or those of its stages, if they have the objective of the run in `folder`."""
    name = str(config.init_from)
    if is_remote(name) and not is_remote(folder):  # A stranger's run must not send us to a bucket.
        return []
    try:
        return [run for run in _stages(name) if run.config.objective.kind == config.objective.kind]
    except InputError:  # It needs a plugin, so it has another objective or encoder.
        return []


def _ancestors(stages: Sequence[RunDir]) -> list[RunDir]:
    """The runs of the same objective that a run with these `stages` descends from, through `init_from`."""
    lineage = list(stages)
    while lineage and lineage[0].config.init_from:
        seen = [run.path for run in lineage]
        parents = [run for run in _parents(lineage[0].config, lineage[0].path) if run.path not in seen]
        if not parents:
            break
        lineage = parents + lineage
    return lineage[: len(lineage) - len(stages)]


def _highest_share(runs: Sequence[RunDir], sources: Sequence[Source]) -> float:
    return max((_trained_share(run, sources) for run in runs if sources), default=0.0)


def _trained_share(run: RunDir, sources: Sequence[Source]) -> float:
    blocks = _training_blocks(run)
    if blocks is None:
        return _share_by_path(run, sources)
    # A file of prose is many documents by itself, but one if the run read it as a part of a folder.
    readings = [_keys_of_sample(run, reading) for reading in (sources, as_whole_files(sources))]
    unseen = {key for keys in readings for key in keys}
    if unseen:
        unseen.difference_update(_stored_keys(blocks, run.config.example_format))
    return max(sum(key not in unseen for key in keys) / max(len(keys), 1) for keys in readings)


def _training_blocks(run: RunDir) -> list[CachedBlock] | None:
    """None if a cache is gone, or if they are too large to scan."""
    blocks = []
    for source in run.training_sources:
        cache = Cache.open(as_path(source["cache"]))
        if cache is None:
            return None
        blocks += [(cache, block) for block in cache.blocks if not block.held_out]
    return blocks if sum(block.tokens for _, block in blocks) <= SCANNED_TOKENS else None


def _share_by_path(run: RunDir, sources: Sequence[Source]) -> float:
    trained_on = {os.path.normpath(source["path"]) for source in run.training_sources}
    # The same BEIR folder or TFDS dataset gives another split to score on.
    files = [source for source in sources if not (names_tfds(source.path) or Beir.find(source.path, source, SPLITS))]
    return sum(os.path.normpath(source.path) in trained_on for source in files) / len(sources)


def _stored_keys(blocks: Sequence[CachedBlock], example_format: ExampleFormat | None) -> Iterator[int]:
    for cache, block in blocks:
        if example_format:
            examples = cache.read_examples(block)
            yield from (_key(examples[number].texts, example_format) for number in range(len(examples)))
        else:
            yield from (_key([ids], None) for ids in cache.read(block).documents())


def _keys_of_sample(run: RunDir, sources: Sequence[Source]) -> list[int]:
    example_format = run.config.example_format
    records = [record for source in sources for record in _sample(source, example_format)]
    return [_key(_encoded(run, record), example_format) for record in records]


def _sample(source: Source, example_format: ExampleFormat | None) -> list[Any]:
    """The first records, as the run would read them. There are none if they are of another kind than the run's."""
    try:
        opened = open_examples(source, example_format, SPLITS) if example_format else open_source(source, Silent())
        records = (record for part in opened.parts for record in part.documents(ReadStats()))
        return list(islice(records, SAMPLED_RECORDS))
    except InputError:
        return []


def _encoded(run: RunDir, record: str | Example) -> list[np.ndarray]:
    if isinstance(record, str):
        ids, _ = run.tokenizer.encode_documents([record])[0]
        return [ids]
    return run.tokenizer.encode(record.texts, words=True)  # The cache encodes every kind of example with `words`.


def _key(texts: Sequence[np.ndarray], example_format: ExampleFormat | None) -> int:
    """A hash of a record's token ids. A query's negatives do not count, because they may have been mined."""
    is_sentence = example_format and example_format.words
    compared = texts if is_sentence else texts[:2]
    return hash(token_key(compared))
