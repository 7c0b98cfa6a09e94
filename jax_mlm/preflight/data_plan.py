"""The part of `jax-mlm plan` that is about data: each source's size, and how often the run will read it."""

import math
from collections.abc import Sequence
from typing import Any

from jax_mlm.config.schema import RunConfig
from jax_mlm.data import (
    BUILTIN,
    HUB_PREFIX,
    OpenSource,
    Source,
    excluded_sources,
    names_tfds,
    open_source,
    sampled_parts,
)
from jax_mlm.data.config import CHARACTERS, shares_by_size
from jax_mlm.training.setup.job import Job
from jax_mlm.training.setup.sources import cache_root
from jax_mlm.utils import Hosts, InputError, Monitor, TrainingError
from jax_mlm.utils.storage import explained_network_faults

Entry = dict[str, Any]  # What the plan says about one source. Sizes are in bytes.

# Bytes of a file for each token of English in it. The figure for Parquet is FineWeb-Edu's; the others are Wikipedia's.
PLAIN_BYTES = 4.6
COMPRESSED_BYTES = {".parquet": 2.8, ".pq": 2.8} | dict.fromkeys([".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"], 1.7)


def listed_sources(config: RunConfig, monitor: Monitor, strict: bool) -> list[Entry]:
    """The sizes of `data.sources`. One that cannot be listed is an error if `strict`, and otherwise gets a `note`."""
    data = config.data
    entries: list[Entry] = [{"path": source.path} for source in data.sources]
    listed: dict[int, OpenSource] = {}
    for number, source in enumerate(data.sources):
        result = _listed(data.with_defaults(source), monitor, strict)
        if isinstance(result, str):
            entries[number]["note"] = result
        else:
            listed[number] = result
    if strict:  # A mistyped path should be found before the long wait.
        for source in excluded_sources(data):
            _listed(source, monitor, strict)

    trains_a_tokenizer = not (config.init_from or data.named_tokenizer)
    sampled = [number for number in listed if number < len(data.train)] if trains_a_tokenizer else []
    samples = dict(zip(sampled, sampled_parts([listed[number] for number in sampled]), strict=True))
    for number, opened in listed.items():
        sample_bytes = sum(part.size for part in samples.get(number, ()))
        entries[number] |= _sizes(opened, sample_bytes, config)
    return entries


def data_plan(config: RunConfig, entries: list[Entry], job: Job | None) -> dict[str, Any]:
    """Adds the epochs to the `listed_sources`. `job` is the run's job, if its data is prepared already."""
    for number, epochs in enumerate(_epochs(config, entries[: len(config.data.train)], job)):
        entries[number] |= epochs
    return {"sources": entries, "cache_dir": str(cache_root(config, Hosts()))}


def _listed(source: Source, monitor: Monitor, strict: bool) -> OpenSource | str:
    """The open source, or a note that says why there are no figures for it."""
    if source.path == BUILTIN:
        return "it is built in, and about 2 MB"
    try:
        with explained_network_faults():
            if names_tfds(source.path):  # Opening it would prepare it.
                return "TFDS downloads and prepares it once; its catalogue gives the size"
            return open_source(source, monitor)
    except (InputError, TrainingError, OSError) as error:
        if strict:
            raise
        return f"it could not be listed ({str(error).removeprefix(source.path + ': ')})"


def _sizes(source: OpenSource, sample_bytes: int, config: RunConfig) -> Entry:
    """`sample_bytes` are read a second time, to train the tokenizer."""
    part_sizes = [part.size for part in source.parts]
    size = sum(part_sizes)
    is_downloaded = source.name.startswith(HUB_PREFIX)
    tokens = size / COMPRESSED_BYTES.get(source.files[0].suffix.lower(), PLAIN_BYTES)
    if config.data.tokenizer == CHARACTERS or config.data.cluster_identity:
        tokens *= PLAIN_BYTES  # Each byte of the text is a token.
    id_bytes = 2 if config.model.vocab_size + (config.data.add_tokens or 0) <= 1 << 16 else 4
    return {
        "pinned": source.pinned,
        "files": len(source.files),
        "bytes": size,
        "download_bytes": size + sample_bytes if is_downloaded else 0,
        "temporary_bytes": max(part_sizes) if is_downloaded else 0,
        "estimated_tokens": round(tokens),
        "estimated_cache_bytes": round(tokens * (id_bytes + 1 / 8)),  # One bit says whether a token starts a word.
    }


def _epochs(config: RunConfig, entries: Sequence[Entry], job: Job | None) -> list[Entry]:
    """Each training source's `share` of the rows, and its `epochs`. They are estimates unless it is `prepared`."""
    if job:
        length = job.objective.layout.length
        counted = job.corpus.source_statistics(job.objective.layout)
        tokens = [source["tokens"] for source in counted]
        rows = [source["rows"] for source in counted]
        shares = [source["share"] for source in counted]
    elif all(entry.get("estimated_tokens") for entry in entries):
        length = config.data.length
        tokens = [entry["estimated_tokens"] for entry in entries]
        rows = [math.ceil(count / length) for count in tokens]
        shares = config.data.shares(tokens) or shares_by_size(tokens, 1)
    else:
        return []
    schedule = config.train.schedule(config.data.length)
    rows_taken = schedule.rows_before(schedule.total_steps(length, sum(rows)))
    return [
        {
            "prepared": job is not None,
            "tokens": source_tokens,
            "share": share,
            "epochs": share * rows_taken / source_rows,
        }
        for source_tokens, source_rows, share in zip(tokens, rows, shares, strict=True)
    ]


def all_sources(stages: Sequence[dict[str, Any]]) -> list[Entry]:
    """The sources of the stages' plans, each once, with its `epochs` in all and its `uses` by stage."""
    by_path: dict[str, Entry] = {}
    for stage in stages:
        for entry in stage["data"]["sources"]:
            sizes = {name: value for name, value in entry.items() if name not in ("share", "epochs")}
            whole = by_path.setdefault(entry["path"], sizes)
            if "epochs" in entry:
                whole["epochs"] = whole.get("epochs", 0) + entry["epochs"]
                whole["prepared"] = whole.get("prepared", True) and entry["prepared"]
                use = {"stage": stage["stage"], "share": entry["share"], "epochs": entry["epochs"]}
                whole.setdefault("uses", []).append(use)
    return list(by_path.values())
